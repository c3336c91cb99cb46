import torch

from compressed_optim import AdamW
from tests.helpers import parameters


def optimizer(kind=AdamW):
    first, second = parameters([(1,), (1,)])
    return kind([{"params": [first]}, {"params": [second], "lr": 0.5}], lr=1.0)


def rates(optimizer, scheduler, steps, read=lambda group: group["lr"]):
    """What each group has at each step, in a loop that steps the scheduler last."""
    seen = []
    for _ in range(steps):
        seen.append([read(group) for group in optimizer.param_groups])
        optimizer.step()
        scheduler.step()
    return torch.tensor(seen, dtype=torch.float64)


def with_betas(group):
    return [float(group["lr"]), *group["betas"]]
