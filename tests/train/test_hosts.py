"""The trainer on hosts with a disk each. Ranks are threads, and each host has its own --out."""

import errno
import shutil
import warnings
from dataclasses import replace

import pytest
import torch

from compressed_optim.checkpoints import store
from compressed_optim.checkpoints.ranks import Ranks
from compressed_optim.cli.launch.task import World
from compressed_optim.cli.train import folder, job, loop
from compressed_optim.comm.transports.threads import simulate
from tests.train.runs import TEXT, call_main, metrics, write_config
from tests.train.test_resume import contents, same_weights


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "WIDTH", 8)
    monkeypatch.setattr(loop, "LAYERS", 1)
    write_config(tmp_path, params={"freeze_step": 3}, train_batch_size=6)

    def run(hosts, steps=9, stop_after=None, resume=True):
        """Returns the losses in each host's metrics, and the warnings."""
        files = tmp_path / "short.json", TEXT, tmp_path
        prepared = job.prepare(*files, steps, len(hosts), 0, False, resume, save_every=2)

        def rank(transport):
            world, calls = World("threads", transport, torch.device("cpu")), iter(range(1, 99))
            own = replace(prepared, out=tmp_path / hosts[transport.rank], plot=False)
            own = folder.claim(own, Ranks(world.group()))
            loop.run(own, world, lambda: next(calls) == stop_after)

        with warnings.catch_warnings(record=True, action="always") as seen:
            simulate(len(hosts), rank, hosts=hosts)
        run.warnings = " ".join(str(warning.message) for warning in seen)
        return [[record["loss"] for record in metrics(tmp_path / host)] for host in hosts]

    return run


def test_a_stopped_run_goes_on_bit_for_bit_and_every_host_has_the_results(train, tmp_path):
    whole, _ = train("ww")
    assert train("ab", stop_after=5) == [whole[:5]] * 2
    assert train("ab") == [whole] * 2
    assert same_weights(tmp_path / "w/model.pt", tmp_path / "b/model.pt")


@pytest.mark.parametrize("hosts", ["xb", "sb", "bxy"])
def test_an_empty_or_stale_host_takes_the_run_and_its_metrics_from_another(train, tmp_path, hosts):
    whole, _ = train("ww")
    train("ab", stop_after=2)
    shutil.copytree(tmp_path / "a", tmp_path / "s")
    before, _ = train("ab", stop_after=3)
    for losses in train(hosts):
        assert losses[:5] == before
        assert losses == pytest.approx(whole, rel=0.02)  # so it saw the same batches


def test_what_would_overwrite_another_hosts_run_is_refused(train, tmp_path):
    train("b", stop_after=3)
    train("c", stop_after=2)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"on rank 1: .* holds an unfinished run"):
        train("ab", resume=False)
    with pytest.raises(ValueError, match=r"two different runs: .* at step 3, .* at step 2"):
        train("bc")
    assert contents(tmp_path) == before


def test_a_full_disk_ends_nothing(train, tmp_path, monkeypatch):
    def sync(path, real=store.sync):
        if tmp_path / "a" in path.parents and "trainer.json" not in path.name and path.is_file():
            raise OSError(errno.ENOSPC, "No space left")
        real(path)

    whole, _ = train("ww")
    with monkeypatch.context() as patch:
        patch.setattr(store, "sync", sync)
        assert train("ab", stop_after=5)[1] == whole[:5]
    assert "No space left. The other hosts have saved it." in train.warnings
    assert train("ab")[0][:5] == whole[:5]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["host:port"], "must be HOST or HOST:PORT"),
        (["host", "--nproc", "2"], "one process for each replica"),
        (["host", "--compare"], "cannot go with --compare"),
        (["host", "--config", "short.json"], "needs OneBitDiLoCo, but the config has OneBitAdam"),
    ],
)
def test_what_a_lighthouse_cannot_serve_is_refused(tmp_path, arguments, problem):
    write_config(tmp_path)
    result = call_main(tmp_path, "train", "--data", str(TEXT), "--lighthouse", *arguments)
    assert (result.returncode, problem in result.stderr) == (2, True)
