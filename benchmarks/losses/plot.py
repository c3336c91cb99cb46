"""Held-out loss against steps, bytes and modelled time: a row of panels per model."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.losses.clock import LINK
from benchmarks.losses.models import TASKS
from benchmarks.losses.standings import SECONDS
from benchmarks.racing.entrants import DDP

AXES = {"steps": "Steps", "MB": "MB sent by a rank", SECONDS: f"Seconds at {LINK} (modelled)"}
OURS = ["tab:blue", "tab:cyan", "navy", "tab:green"]
PEERS = {"DDP": "black", "PowerSGD": "tab:red", "Post": "tab:orange", "DeepSpeed": "tab:purple"}


def plot(models: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(11, 1.2 + 2.8 * len(models)), layout="constrained")
    rows = figure.subplots(len(models), len(AXES), sharey="row", squeeze=False)
    styles = _styles({n: row["ours"] for m in models.values() for n, row in m["entrants"].items()})
    lines = {}
    for panels, (model, result) in zip(rows, models.items(), strict=True):
        firsts = {name: row["seeds"][0] for name, row in result["entrants"].items()}
        target = firsts[DDP]["loss"]
        for axes, (key, label) in zip(panels, AXES.items(), strict=True):
            axes.axhline(target, color="silver", linewidth=1)
            for name, curve in ((name, seed["curve"]) for name, seed in firsts.items()):
                if key in curve:
                    (lines[name],) = axes.plot(curve[key], curve["loss"], **styles[name])
            axes.set_xlabel(label)
            if key != "steps":
                axes.set_xscale("log")
                axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
                axes.xaxis.set_major_formatter("{x:g}")
                axes.xaxis.set_minor_formatter("")
            axes.spines[["top", "right"]].set_visible(False)
        # The end of training is where entrants differ.
        top = firsts[DDP]["curve"]["loss"][2]
        best = min(loss for seed in firsts.values() for loss in seed["curve"]["loss"] if loss)
        panels[0].set(ylabel=TASKS[model].title, ylim=(best - (top - best) / 20, top))
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle("Held-out loss, first seed. The grey line is AdamW's final loss.")
    figure.savefig(path, dpi=100)


def _styles(ours: dict[str, bool]) -> dict[str, dict[str, Any]]:
    names = [name for name in ours if ours[name]]
    styles = {n: {"color": c, "linewidth": 2} for n, c in zip(names, OURS, strict=False)}
    for prefix, color in PEERS.items():
        family = [name for name in ours if name.startswith(prefix)]
        for name, dashes in zip(family, ["-", "--", ":"], strict=False):
            styles[name] = {"color": color, "linewidth": 1, "linestyle": dashes}
    return styles
