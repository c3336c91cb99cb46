"""A short training run, and ways to make it without starting Python again."""

import contextlib
import functools
import io
import itertools
import json
import subprocess
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from compressed_optim import cli
from compressed_optim.cli.launch.task import World
from compressed_optim.cli.train import job, loop
from compressed_optim.comm.transports.threads import simulate
from tests.conftest import ROOT

TEXT = ROOT / "LICENSE"
SHORT = ["--data", str(TEXT), "--config", "short.json", "--steps", "24", "--device", "cpu"]


def write_config(folder, name="short.json", params=(), **top):
    params = {"lr": 0.003, "freeze_step": 8, **dict(params)}
    config = {"optimizer": {"type": "OneBitAdam", "params": params}, "gradient_clipping": 1, **top}
    (folder / name).write_text(json.dumps(config))


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def events(out, optimizer, name):
    """The step and value of every such event in the files, even one that a viewer would hide."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    return [
        (event.step, value.simple_value)
        for file in sorted((out / "tensorboard" / optimizer).iterdir())
        for event in LegacyEventFileLoader(str(file)).Load()
        for value in event.summary.value
        if value.tag == name
    ]


def call_main(folder, *arguments):
    """For input that is refused before any rank starts."""
    with (
        contextlib.chdir(folder),
        contextlib.redirect_stderr(io.StringIO()) as stderr,
        warnings.catch_warnings(),
        mock.patch.object(warnings, "formatwarning"),
    ):
        warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
        status = cli.main(list(arguments))
    return subprocess.CompletedProcess(arguments, status, stderr=stderr.getvalue())


def simulated(folder, hosts, steps, compare=False):
    """Train on threads, a rank for each of ``hosts``, and return the metrics."""
    prepared = job.prepare(folder / "short.json", TEXT, folder, steps, len(hosts), 0, compare)
    on_threads(prepared, hosts)
    return metrics(folder)


def on_threads(prepared, hosts, stop_after=None):
    """The last rank is told to stop during step ``stop_after``, counted from here."""

    def rank(transport):
        torch.set_num_threads(1)  # sums round differently on more
        steps, last = itertools.count(1), transport.rank == len(hosts) - 1
        world = World("threads", transport, torch.device("cpu"))
        loop.run(replace(prepared, plot=False), world, lambda: last and next(steps) == stop_after)

    threads = torch.get_num_threads()
    try:
        with warnings.catch_warnings():  # ranks that overlap would not restore the filters
            simulate(len(hosts), rank, hosts=hosts)
    finally:
        torch.set_num_threads(threads)


@functools.cache
def expected_losses():
    """Of SHORT on two ranks. Every launcher and transport must give them to the last bit."""
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder))
        return [record["loss"] for record in simulated(Path(folder), hosts="aa", steps=24)]
