"""What a host runs: our trainer, or the same model and batches under torchft's own DiLoCo.

Steps are held to a pace, so that on a fast machine too a run outlasts its faults.
"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.losses import torchft_peer
from benchmarks.outages.hosts import OUT, PACE, address
from compressed_optim import cli
from compressed_optim.cli.train import job
from compressed_optim.cli.train.data import load_corpus
from compressed_optim.cli.train.learner import Learner
from compressed_optim.cli.train.model import GPT
from compressed_optim.comm.reach import own_address

WINDOW, OWN_BATCH = 32, 4


@contextmanager
def paced() -> Iterator[None]:
    start = time.monotonic()
    yield
    with suppress(OSError, ValueError):
        time.sleep(max(float(PACE.read_text()) - (time.monotonic() - start), 0))


def under_torchft(lighthouse: str, data: str | None = None) -> None:
    """It never ends. Hosts that join or fall behind are healed by torchft."""
    corpus = load_corpus(Path(data) if data else None, job.CONTEXT)
    model = GPT(len(corpus.vocabulary), job.CONTEXT, job.WIDTH, job.LAYERS, seed=0)
    inner, random = torch.optim.AdamW(model.parameters(), 0.002, fused=True), torch.Generator()
    random.seed()
    # torchft serves its state under the host's name, which the test bed's hosts share.
    patch("socket.gethostname", lambda: own_address(address(0))).start()
    manager, *_ = torchft_peer.join(model, inner, WINDOW, lighthouse, replicas=1)
    Path(OUT).mkdir(exist_ok=True)
    rounds = taken = 0
    while True:
        with paced():
            model.loss(corpus.batch(OWN_BATCH, random)).backward()
            inner.step()
            inner.zero_grad()
        taken = taken + 1 if rounds == manager.current_step() else 0
        rounds = manager.current_step()
        with suppress(OSError), Path(OUT, "metrics.jsonl").open("a") as file:
            print(json.dumps({"step": WINDOW * rounds + min(taken, WINDOW - 1)}), file=file)


if __name__ == "__main__":
    if sys.argv[1] == "torchft":
        under_torchft(*sys.argv[2:])
    with patch.object(Learner, "step", paced()(Learner.step)):
        sys.exit(cli.main())
