"""How far the estimate that clips compressed steps is from the true norm of the mean gradient.

The convergence benchmark's GPT trains on four ranks, as threads.
"""

import numpy as np
import torch

from benchmarks.harness import save
from benchmarks.losses.small_gpt import CONTEXT, Gradients, Run
from compressed_optim import OneBitAdam
from compressed_optim.comm.threads import simulate
from compressed_optim.comm.transport import Transport
from compressed_optim.train.data import VOCABULARY
from compressed_optim.train.model import GPT

RUN = Run(ranks=4, steps=400, lr=2e-3)
EXACT_STEPS = 50


def ratios(gradients: Gradients, transport: Transport) -> list[float]:
    model = GPT(VOCABULARY, CONTEXT, RUN.width, layers=2)
    optimizer = OneBitAdam(
        model.parameters(),
        RUN.lr,
        freeze_step=EXACT_STEPS,
        max_grad_norm=1.0,
        process_group=transport,
    )
    found = []
    for step in range(RUN.steps):
        gradients.give(model, step, transport.rank)
        flat = [torch.cat([g.flatten() for g in own if g is not None]) for own in gradients.by_rank]
        optimizer.step()
        found.append(optimizer.stats()["grad_norm"] / torch.stack(flat).mean(0).norm().item())
    return found


def main() -> None:
    torch.set_num_threads(1)
    gradients = Gradients(RUN)
    found = np.array(simulate(RUN.ranks, lambda transport: ratios(gradients, transport))[0])
    estimated = found[EXACT_STEPS:]
    results = {
        "largest error in exact steps": np.abs(found[:EXACT_STEPS] - 1).max(),
        "mean ratio in compressed steps": estimated.mean(),
        "its standard deviation": estimated.std(),
        "its lowest": estimated.min(),
        "its highest": estimated.max(),
    }
    for name, value in results.items():
        print(f"{name:32}{value:10.3g}")
    save("norm_estimate", results)


if __name__ == "__main__":
    main()
