"""What either way of timing a step reports."""

from typing import Any

from benchmarks.harness import ratio, spread
from compressed_optim import OneBitAdam

FUSED, OURS = "torch AdamW, fused", "OneBitAdam"
Figures = dict[str, Any]


def step_figures(optimizer: OneBitAdam, times: dict[str, list[float]]) -> Figures:
    stats = optimizer.stats()
    finite = all(p.isfinite().all() for group in optimizer.param_groups for p in group["params"])
    if stats["phase"] != "compressed" or stats["skipped_steps"] or not finite:
        raise RuntimeError(f"the timed steps were not sound compressed ones: {stats}")
    return {
        "kernel": stats["kernel"],
        "step_ms": {name: spread(samples) for name, samples in times.items()},
        "ratio": ratio(times[OURS], times[FUSED]),
    }


def show(rows: dict[str, dict[str, float]]) -> None:
    for title, row in rows.items():
        others = f"quartiles {row['q1']:.2f} to {row['q3']:.2f}, mean {row['mean']:.2f}"
        print(f"  {title:34}{row['median']:7.2f} ({others})")
