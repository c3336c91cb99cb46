"""Kills, freezes, unplugs and wipes the hosts of a run, and measures what that costs."""

import argparse
import json
import pickle
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.network import ROOT, TESTBED
from benchmarks.outages import campaign
from benchmarks.outages.campaign import KINDS, Plan

# The faults by default, and the steps that the run needs for each.
ENGINES = {"lighthouse": (100, 200), "torchrun": (7, 200), "torchft": (7, 1000)}
TOLERANCE = 0.01


def planned(engine: str, count: int, seed: int) -> Plan:
    """Each kind of fault comes equally often."""
    faults = [KINDS[number % len(KINDS)] for number in range(count)]
    random.Random(seed).shuffle(faults)
    return Plan(engine, faults, Plan.calm[1] + count * ENGINES[engine][1], seed)


def run(plan: Plan, folder: Path, link: list[str]) -> dict[str, Any]:
    """The hosts' logs stay in ``folder``."""
    folder.mkdir(parents=True, exist_ok=True)
    for log in folder.glob("*.log"):
        log.unlink()
    (folder / "plan").write_bytes(pickle.dumps(plan))
    bed = [*TESTBED, f"--hosts={campaign.STEADY + campaign.SPARE}", *link, "--on-switch"]
    subprocess.run([*bed, sys.executable, "-m", campaign.__name__, folder], cwd=ROOT, check=True)
    return dict(json.loads((folder / "outcome.json").read_text()))


def undisturbed(plan: Plan, folder: Path) -> float:
    """The final loss with the same config and batches, on as many local ranks."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "compressed_optim", "train", f"--nproc={campaign.STEADY}"]
        command += [f"--config={folder}/config.json", f"--steps={plan.steps}", f"--out={out}"]
        subprocess.run([*command, "--save-every=0"], check=True)
        last = Path(out, "metrics.jsonl").read_text().splitlines()[-1]
    return float(json.loads(last)["validation_loss"])


def report(engine: str, outcome: dict[str, Any]) -> str:
    lines = [f"\n{engine}: {len(outcome['lost'])} faults. Seconds lost: mean (most)"]
    for kind in (*KINDS, "all"):
        if seconds := [lost for each, lost in outcome["lost"] if kind in (each, "all")]:
            lines.append(f"  {kind:20}{statistics.mean(seconds):6.1f} ({max(seconds):.1f})")
    lines.append(f"  Commands that failed, and were started again: {outcome['exits']}")
    if "loss" in outcome:
        cost = outcome["loss"] / outcome["undisturbed"] - 1
        lines += [
            f"  Replicas identical: {outcome['identical']}, after {outcome['repairs']} repairs",
            f"  Loss {outcome['loss']:.4f}, and undisturbed {outcome['undisturbed']:.4f}: "
            f"{cost:+.2%}, where the target is {TOLERANCE:.0%}",
        ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=[*ENGINES])
    parser.add_argument("--faults", type=int, help="by default 100 at a lighthouse, and else 7")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--mbit", type=float, default=100)
    args = parser.parse_args()
    for engine in args.engines:
        plan = planned(engine, args.faults or ENGINES[engine][0], args.seed)
        folder = Path("runs", "benchmarks", "faults", engine).absolute()
        outcome = run(plan, folder, [f"--mbit={args.mbit}"])
        if engine != "torchft":
            outcome["undisturbed"] = undisturbed(plan, folder)
        folder.with_suffix(".json").write_text(json.dumps(outcome))
        print(report(engine, outcome), flush=True)


if __name__ == "__main__":
    main()
