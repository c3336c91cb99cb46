"""Sends a stream of bytes from one rank to another, however long that takes.

All ranks meet after each round, which is sized to take about a second. So none of them waits
long, and only a transfer that has stalled can time out.
"""

import hashlib
import sys
import time
from typing import IO

import torch
from tqdm import tqdm

from compressed_optim.comm.group import Group

FEWEST_BYTES, MOST_BYTES = 2**15, 2**26
ROUND_SECONDS = 1.0


def transfer(group: Group, stream: IO[bytes] | None, src: int, dst: int, label: str) -> None:
    """Every rank must call it: ``src`` with a stream to read, and ``dst`` with one to write.

    Raises:
        OSError: On every rank, if either stream fails or the bytes arrive changed.
    """
    sending, receiving = group.rank == src, group.rank == dst
    total = group.gather(stream.seek(0, 2) if stream and sending else 0)[src]
    device = group.device if group.name == "nccl" else torch.device("cpu")
    digest, size, done = hashlib.sha256(), FEWEST_BYTES, 0
    every = 0.2 if sys.stderr.isatty() else 10
    with tqdm(
        desc=label, total=total, unit="B", unit_scale=True, mininterval=every, disable=not receiving
    ) as bar:
        while done < total:
            start, size, problem = time.monotonic(), min(size, total - done), None
            values = torch.empty(size, dtype=torch.uint8, device="cpu")
            try:
                if stream and sending:
                    stream.seek(done)
                    digest.update(data := stream.read(size))
                    values.numpy().data[:] = data
            except (OSError, ValueError) as error:  # the file has shrunk
                problem = str(error)
            group.send(values := values.to(device), src, dst).wait()
            try:
                if stream and receiving:
                    digest.update(arrived := values.cpu().numpy().data)
                    stream.write(arrived)
                    stream.flush()
            except OSError as error:
                problem = str(error)
            reports = group.gather([problem, time.monotonic() - start > ROUND_SECONDS])
            for rank, (failure, _) in enumerate(reports):
                if failure:
                    raise OSError(f"{label} failed on rank {rank}: {failure}")
            bar.update(size)
            done, slow = done + size, reports[dst][1]
            size = max(size // 2, FEWEST_BYTES) if slow else min(2 * size, MOST_BYTES)
    digests = group.gather(digest.hexdigest())
    if digests[src] != digests[dst]:
        raise OSError(f"{label} failed: what rank {dst} received is not what rank {src} sent")
