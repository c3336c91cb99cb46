"""The doctor's findings, in words."""

from compressed_optim.cli.doctor import model
from compressed_optim.cli.doctor.model import Forecast, Link, StepCosts
from compressed_optim.cli.doctor.quantities import show_bandwidth, show_seconds


def table(rows: list[dict[str, str]]) -> str:
    cells = [list(rows[0]), *([_printable(cell) for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def link_line(title: str, link: Link, sender: str) -> str:
    return (
        f"{title}: latency {show_seconds(link.latency)}, "
        f"bandwidth {show_bandwidth(link.bandwidth)} per {sender}"
    )


def verdict(
    parameters: int, compute: float, costs: StepCosts, replicas: int, times: Forecast
) -> str:
    exact, bits = (
        model.sent_bits(replicas, b) for b in (model.EXACT_BITS, model.compressed_bits())
    )
    rows = [
        ("AdamW, all-reduce after backward", exact, costs.exact, times.exact),
        ("AdamW, overlapped (DDP at best)", exact, costs.exact, times.overlapped),
        ("OneBitAdam, in steady state", bits, costs.compressed, times.compressed),
    ]
    steps = [
        {
            "": name,
            "bits/parameter": f"{sent:.2f}",
            "optimizer": show_seconds(cost),
            "whole step": show_seconds(seconds),
        }
        for name, sent, cost, seconds in rows
    ]
    least, most = times.overlapped / times.compressed, times.exact / times.compressed
    conclusion = {
        "yes": "will pay on this link",
        "without overlap": "will pay on this link unless your all-reduce hides behind backward",
        "no": "will not pay on this link",
    }[times.pays]
    return (
        f"Modelled, for {parameters:,} parameters and {show_seconds(compute)} of forward and "
        f"backward per step:\n{table(steps)}\nVerdict (modelled): compression {conclusion}.\n"
        f"After the warm-up, steps would be {least:.2f} to {most:.2f} times as fast."
    )


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)
