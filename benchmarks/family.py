"""ZeroOneAdam, OneBitLamb and a short warm-up beside their exact baselines, by the trainer itself.

Each run is ``compressed-optim train`` for 800 steps of 16 windows. Each baseline gets the learning
rate that suits it best, and runs as one rank on the same batches.
"""

import argparse
import functools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import STEADY_INTERVAL, save

STEPS, EXACT_STEPS, SHORT_WARMUP = 800, 100, 16
LAST_STEPS = 200  # whose traffic is reported
RATES = {"AdamW": (1e-3, 2e-3, 4e-3), "LAMB": (8e-3, 1.6e-2, 3.2e-2)}


class Entrant(NamedTuple):
    baseline: str
    kind: str
    params: dict[str, Any]


def local_steps(most: int) -> Entrant:
    """They begin as the warm-up ends, and refreshes are as rare as in steady state from then on."""
    params = {"freeze_step": EXACT_STEPS, "var_freeze_step": EXACT_STEPS, "local_step_scaler": 1}
    params |= {"local_step_clipper": most, "refresh_interval": STEADY_INTERVAL}
    return Entrant("AdamW", "ZeroOneAdam", params)


BASELINES = {
    "AdamW": Entrant("AdamW", "AdamW", {}),
    "LAMB": Entrant("LAMB", "OneBitLamb", {"freeze_step": STEPS}),
}
ENTRANTS = {
    "lamb": Entrant("LAMB", "OneBitLamb", {"freeze_step": EXACT_STEPS}),
    "4-local-steps": local_steps(4),
    "16-local-steps": local_steps(16),
    "short-live": Entrant("AdamW", "OneBitAdam", {"freeze_step": SHORT_WARMUP}),
    # DeepSpeed's count is one ahead.
    "short-published": Entrant(
        "AdamW", "OneBitAdam", {"freeze_step": SHORT_WARMUP + 1, "rule": "deepspeed"}
    ),
}


def train(name: str, lr: float, seed: int, ranks: int) -> tuple[float, float]:
    """The final validation loss, and the bits per parameter per step near the end."""
    entrant = (BASELINES | ENTRANTS)[name]
    params = {"lr": lr, "betas": [0.9, 0.99], "weight_decay": 0.01, **entrant.params}
    schedule = {"total_num_steps": STEPS, "warmup_num_steps": 50, "warmup_type": "linear"}
    config = {
        "train_batch_size": 16,
        "gradient_clipping": 1.0,
        "optimizer": {"type": entrant.kind, "params": params},
        "scheduler": {"type": "WarmupCosineLR", "params": schedule | {"cos_min_ratio": 0.1}},
    }
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text(json.dumps(config))
        options = {"config": path, "steps": STEPS, "seed": seed, "nproc": ranks, "out": folder}
        command = [sys.executable, "-m", "compressed_optim", "train", "--device", "cpu"]
        command += [f"--{option}={value}" for option, value in options.items()]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"{name} failed:\n{result.stderr}")
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    records = [json.loads(line) for line in lines[-LAST_STEPS - 1 :]]
    size = int(result.stdout.split("GPT of ")[1].split()[0].replace(",", ""))
    bits = 8 * (records[-1]["bytes_sent"] - records[0]["bytes_sent"]) / LAST_STEPS / size
    loss = records[-1]["validation_loss"] or math.inf  # null if it diverged
    print(f"  {name}, lr {lr}, seed {seed}: {loss:.4f}", file=sys.stderr, flush=True)
    return loss, bits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entrants", nargs="+", choices=ENTRANTS, default=list(ENTRANTS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2])
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    # Otherwise glibc returns the activations' memory at each step, which takes a third longer.
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(2**25), MALLOC_TRIM_THRESHOLD_=str(2**30))
    os.environ["OMP_NUM_THREADS"] = "1"
    results: dict[str, Any] = {}
    with ThreadPoolExecutor(args.jobs) as pool:

        @functools.cache
        def start(name: str, lr: float, seed: int, ranks: int) -> Future[tuple[float, float]]:
            return pool.submit(train, name, lr, seed, ranks)

        needed = dict.fromkeys(ENTRANTS[name].baseline for name in args.entrants)
        searches = {name: {lr: start(name, lr, 0, 1) for lr in RATES[name]} for name in needed}
        best = {}
        for name, runs in searches.items():
            losses = {lr: [run.result()[0]] for lr, run in runs.items()}
            # The best rate for one seed can be unstable for the next.
            finalists = sorted(losses, key=losses.__getitem__)[:2]
            for lr, run in [(lr, start(name, lr, 1, 1)) for lr in finalists]:
                losses[lr].append(run.result()[0])
            best[name] = min(finalists, key=lambda lr: sum(losses[lr]))
            results[f"{name} by rate"] = losses
            print(f"{name} is best at {best[name]}. By rate and seed: {losses}", flush=True)

        pairs: dict[tuple[str, int], list[list[Future[tuple[float, float]]]]] = {}
        for seed in range(args.seeds):
            for ranks in args.ranks:
                for name in args.entrants:
                    lr = best[baseline := ENTRANTS[name].baseline]
                    pair = [start(name, lr, seed, ranks), start(baseline, lr, seed, 1)]
                    pairs.setdefault((name, ranks), []).append(pair)
        print(f"{'entrant':17}ranks   exact    ours     cost   bits  cost by seed")
        for (name, ranks), by_seed in pairs.items():
            ours, exact = ([pair[n].result()[0] for pair in by_seed] for n in (0, 1))
            bits = statistics.fmean(pair[0].result()[1] for pair in by_seed)
            costs = [100 * (a / b - 1) for a, b in zip(ours, exact, strict=True)]
            results[f"{name}, {ranks} ranks"] = {"exact": exact, "ours": ours, "bits": bits}
            print(
                f"{name:17}{ranks:5}{statistics.fmean(exact):8.4f}{statistics.fmean(ours):8.4f}"
                f"{statistics.fmean(costs):+8.2f}%{bits:7.3f}  "
                + " ".join(f"{cost:+.2f}" for cost in costs),
                flush=True,
            )
    save("family", results)


if __name__ == "__main__":
    main()
