"""The race as bars: a panel per link."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure


def plot(links: dict[str, dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(2.2 + 2.4 * len(links), 4.2), layout="constrained")
    panels = figure.subplots(1, len(links), sharey=True, squeeze=False)[0]
    for axes, (link, results) in zip(panels, links.items(), strict=True):
        ratios = [row["over no communication"] for row in results.values()]
        medians = [ratio["median"] for ratio in ratios]
        errors = [[abs(ratio[end] - ratio["median"]) for ratio in ratios] for end in ("q1", "q3")]
        colors = ["tab:blue" if row["ours"] else "silver" for row in results.values()]
        bars = axes.barh(list(results), medians, xerr=errors, color=colors)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
        axes.set_title(link)
        axes.margins(x=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel(
        "Time of a step, over that of one with no communication (median and quartiles)"
    )
    figure.savefig(path, dpi=110)
