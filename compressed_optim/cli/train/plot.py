"""The plot of loss and traffic."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def plot(runs: dict[str, list[dict[str, Any]]], path: Path) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    loss, traffic = figure.subplots(1, 2)
    for number, (name, records) in enumerate(runs.items()):
        color = f"C{number}"
        steps = [r["step"] for r in records]
        checks = [(r["step"], r["validation_loss"]) for r in records if "validation_loss" in r]
        loss.plot(steps, [r["loss"] for r in records], color=color, alpha=0.25, linewidth=0.7)
        loss.plot(*zip(*checks, strict=True), ("o-", "x--")[number], color=color, label=name)
        traffic.plot(steps, [r["bytes_sent"] / 1e6 for r in records], color=color, label=name)
        if first := next((r["step"] for r in records if r["phase"] == "compressed"), None):
            for axes in (loss, traffic):
                axes.axvline(first, color="gray", linestyle=":", label="compression starts")
    loss.set(title="Validation loss (faint: training)", xlabel="step", ylabel="nats per token")
    traffic.set(title="Sent by each rank so far", xlabel="step", ylabel="MB")
    loss.legend()
    traffic.legend()
    figure.savefig(path, dpi=120)
