"""What all ranks must agree on, apart from their weights: options, step and learning rates."""

import zlib
from typing import Any

import numpy as np

from compressed_optim.kernels.tables import upload
from compressed_optim.params import masks
from compressed_optim.rules.base import Rule

_EACH_RANKS_OWN = "comm_backend_name", "cuda_aware", "timeout"


class Consistency:
    """``resets`` are the tensors whose state the script has removed, and ``lr`` says whether the
    learning rates must agree too."""

    def __init__(self, optimizer: str) -> None:
        self._optimizer = optimizer
        self.compared = False  # all ranks have met since the start or a load

    def checksum(self, rule: Rule, hyper: Any, resets: list[int]) -> int:
        settings = zlib.crc32(np.array(hyper, np.float32).tobytes(), rule.progress.step)
        others = _checksums(rule, resets, lr=True)
        return zlib.crc32(repr(others).encode(), settings) if others else settings

    def require(self, rule: Rule, resets: list[int], *, lr: bool) -> None:
        """Raise on all ranks, naming the first difference."""
        facts: dict[str, object] = {"the optimizer": self._optimizer}
        facts |= options_of(rule)
        causes = "did every rank load its state? Did every rank call synchronize()?"
        facts[f"the number of steps taken ({causes})"] = rule.progress.step
        for number, group in enumerate(rule.groups if lr else ()):
            values = zip(rule.hyper_type._fields, rule.group_values(group), strict=True)
            facts |= {f"{name} of group {number}": value for name, value in values}
        rule.placement.world.require_agreement(facts | _checksums(rule, resets, lr=lr))


def options_of(rule: Rule) -> dict[str, object]:
    """Those that must be the same on all ranks."""
    return {key: str(value) for key, value in rule.options if key not in _EACH_RANKS_OWN}


def follow_first_rank(rule: Rule, hyper: Any, flag: bool) -> bool:
    """Take rank 0's learning rates, and return its ``flag``.

    A script that skips a step on one rank may hold that rank's scheduler back, for good.
    """
    progress, window = rule.progress, len(rule.progress.window_lr)
    own = np.concatenate([*hyper, progress.window_lr, progress.window_decay])
    first = upload(np.append(own, flag), rule.placement.device)
    rule.placement.world.broadcast(first).wait()
    values, flags = np.split(first.cpu().numpy(), [-1])
    table, sums = np.split(values, [np.size(hyper)])
    for field, row in zip(hyper, table.reshape(len(hyper), -1), strict=True):
        field[:] = row
    progress.window_lr, progress.window_decay = sums[:window].tolist(), sums[window:].tolist()
    if not np.array_equal(own, values):
        rule.warn_once(
            "schedule",
            "A rank has skipped a step alone, and its learning rate is no longer rank 0's. "
            "Every step that exchanges now takes rank 0's, which costs it more round trips.",
        )
    return bool(flags[0])


def _checksums(rule: Rule, resets: list[int], *, lr: bool) -> dict[str, int]:
    sums = {
        f"exp_avg_mask of group {number} (by its checksum)": masks.checksum(mask)
        for number, group in enumerate(rule.groups)
        if (mask := group.get("exp_avg_mask")) is not None
    }
    if resets:
        name = "the parameters whose state was reset (by their checksum)"
        sums[name] = zlib.crc32(repr(resets).encode())
    if lr and (window := rule.progress.window_lr + rule.progress.window_decay):
        name = "lr or weight_decay during the last local steps (by their checksum)"
        sums[name] = zlib.crc32(np.array(window, np.float32).tobytes())
    return sums
