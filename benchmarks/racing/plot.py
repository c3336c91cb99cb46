"""Held-out loss against seconds: a panel per link."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.losses.field import DDP, ENTRANTS, OURS
from benchmarks.racing.standings import Rows

COLORS = "black tab:blue tab:green navy tab:cyan gold darkviolet orchid teal crimson tab:gray"
COLORS += " tab:red tab:orange tab:brown tab:olive tab:purple tab:pink indigo"


def plot(links: dict[str, Rows], path: Path) -> None:
    figure = Figure(figsize=(2 + 4.5 * len(links), 4.5), layout="constrained")
    panels = figure.subplots(1, len(links), sharey=True, squeeze=False)[0]
    colors, lines = dict(zip(ENTRANTS, COLORS.split(), strict=True)), {}
    for axes, (link, rows) in zip(panels, links.items(), strict=True):
        axes.axhline(rows[DDP]["loss"], color="silver", linewidth=1)
        for name, row in rows.items():
            (lines[name + " (modelled)" * row["modelled"]],) = axes.plot(
                [point["seconds"] for point in row["points"]],
                [point["loss"] for point in row["points"]],
                color=colors[name],
                linewidth=2 if name in OURS else 1,
                linestyle="--" if row["modelled"] else "-",
                marker="o",
                markersize=3,
                markevery=[-1],
            )
        axes.set(title=link, xlabel="Seconds", xscale="log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Held-out loss; the grey line is AdamW's last")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
