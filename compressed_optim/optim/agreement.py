"""What all ranks must agree on, apart from their weights: options, step and learning rates."""

import zlib
from typing import TYPE_CHECKING

import numpy as np

from compressed_optim.comm.transport import require_agreement
from compressed_optim.kernels.tables import upload
from compressed_optim.optim import masks
from compressed_optim.optim.parameters import Hyperparameters

if TYPE_CHECKING:
    from compressed_optim.optim.run import Run


def follow_first_rank(run: "Run", hyper: Hyperparameters, flag: bool) -> bool:
    """Take rank 0's learning rates, and return its ``flag``.

    A script that skips a step on one rank may hold that rank's scheduler back, for good.
    """
    progress, window = run.progress, len(run.progress.window_lr)
    own = np.concatenate([*hyper, progress.window_lr, progress.window_decay])
    first = upload(np.append(own, flag), run.device)
    run.watched.broadcast(first).wait()
    values, flags = np.split(first.cpu().numpy(), [-1])
    table, sums = np.split(values, [np.size(hyper)])
    for field, row in zip(hyper, table.reshape(len(hyper), -1), strict=True):
        field[:] = row
    progress.window_lr, progress.window_decay = sums[:window].tolist(), sums[window:].tolist()
    if not np.array_equal(own, values):
        run.notify_once(
            "schedule",
            "A rank has skipped a step alone, and its learning rate is no longer rank 0's. "
            "Every step that exchanges now takes rank 0's, which costs it more round trips.",
        )
    return bool(flags[0])


def checksums(run: "Run", *, rates: bool = True) -> dict[str, int]:
    """Of what must agree, besides options and this step's hyperparameters."""
    sums = {
        f"exp_avg_mask of group {number} (by its checksum)": masks.checksum(mask)
        for number, group in enumerate(run.groups)
        if (mask := group.get("exp_avg_mask")) is not None
    }
    if resets := run.progress.resets:
        name = "the parameters whose state was reset (by their checksum)"
        sums[name] = zlib.crc32(repr(resets).encode())
    if rates and (window := run.progress.window_lr + run.progress.window_decay):
        name = "lr or weight_decay during the last local steps (by their checksum)"
        sums[name] = zlib.crc32(np.array(window, np.float32).tobytes())
    return sums


def require(run: "Run", *, rates: bool = True) -> None:
    facts: dict[str, object] = {"the optimizer": run.name}
    local = ("comm_backend_name", "cuda_aware", "timeout")
    facts |= {key: str(value) for key, value in run.options.items() if key not in local}
    facts["the number of steps taken (did every rank load its state?)"] = run.progress.step
    for number, group in enumerate(run.groups if rates else ()):
        settings = Hyperparameters.of_group(group, run.options)
        settings["betas"] = [settings.pop("beta1"), settings.pop("beta2")]
        facts |= {f"{key} of group {number}": value for key, value in settings.items()}
    require_agreement(run.transport, facts | checksums(run, rates=rates), run.device)
