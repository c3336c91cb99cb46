"""The doctor's findings, in words."""

import json

from compressed_optim.cli.doctor.forecast import DDP, Forecast, StepCosts, Workload, recommend
from compressed_optim.cli.doctor.model import Link
from compressed_optim.cli.doctor.quantities import show_bandwidth, show_number, show_seconds

REASONS = {
    DDP: "Compression will not pay on this link, so keep exact AdamW.",
    "OneBitAdam": "It exchanges in every step, which keeps the loss closest to AdamW's.",
    "ZeroOneAdam": "Its local steps cost a little loss, but here they save much time.",
    "OneBitDiLoCo": "It exchanges only once in up to 32 steps, and can run Muon in between.",
}
# Per parameter, as benchmarks/memory.py measures them.
PEAK_BYTES = {
    DDP: 16.4,
    "OneBitAdam": 17.1,
    "ZeroOneAdam": 23.1,
    "OneBitLamb": 22.1,
    "OneBitDiLoCo": 28.2,
}
OFFLOADED_BYTES = 10


def table(rows: list[dict[str, str]]) -> str:
    cells = [list(rows[0]), *([_printable(cell) for cell in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def link_line(title: str, link: Link, sender: str) -> str:
    return (
        f"{title}: latency {show_seconds(link.latency)}, "
        f"bandwidth {show_bandwidth(link.bandwidth)} per {sender}"
    )


def costs_line(source: str, costs: StepCosts) -> str:
    return (
        f"Optimizer step, {source}: {show_seconds(costs.exact)} exact, "
        f"{show_seconds(costs.compressed)} compressed"
    )


def verdict(workload: Workload, forecasts: dict[str, Forecast], sender: str) -> str:
    rows = [
        {
            "optimizer": name,
            "hours": show_number(seconds / 3600),
            f"GB sent per {sender}": show_number(sent / 1e9),
            "mean step": show_seconds(seconds / workload.steps),
            "speed-up": show_number(forecasts[DDP].seconds / seconds),
            "GB of memory": show_number(PEAK_BYTES[name] * workload.parameters / 1e9),
        }
        for name, (seconds, sent) in forecasts.items()
    ]
    best, offloaded = recommend(forecasts), OFFLOADED_BYTES * workload.parameters / 1e9
    config = {"optimizer": {"type": "AdamW" if best == DDP else best, "params": {}}}
    return (
        f"Modelled, for {workload.parameters:,} parameters and a whole run of {workload.steps:,} "
        f"steps with default options,\nat {show_seconds(workload.step_time)} of forward and "
        f"backward per step:\n{table(rows)}\nOn its own, Muon sends what DDP does.\n"
        "Memory is that of a host's only rank, without activations.\n"
        f"With offload, OneBitDiLoCo moves {show_number(offloaded)} GB of it off the GPU."
        "\n\n"
        f"Recommended: {best}. {REASONS[best]}\n"
        f"Put your AdamW's lr, betas and weight_decay into this config's params:\n"
        f"{json.dumps(config)}"
    )


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)
