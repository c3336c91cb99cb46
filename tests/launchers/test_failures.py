"""Trouble on one rank ends the job. MPI is the hard case: it leaves the other ranks waiting."""

import pytest
import torch

from compressed_optim.cli.launch.interfaces import choose_interface
from compressed_optim.cli.train import job
from compressed_optim.cli.train.command import Training
from compressed_optim.comm.group import Group
from compressed_optim.comm.transports.threads import simulate
from tests.launchers.running import mpiexec, patched
from tests.train.runs import SHORT, TEXT, call_main, write_config

TRAIN = ["compressed-optim", "train", *SHORT]


def errors(result):
    return [line for line in result.stderr.splitlines() if line.startswith("error")]


def test_a_mistake_on_one_rank_is_reported_once_and_all_exit(tmp_path):
    write_config(tmp_path)
    result = mpiexec(tmp_path, TRAIN, [*TRAIN, "--steps", "many"])
    assert result.returncode == 2
    (line,) = errors(result)
    assert line.startswith("error: on rank 1: argument --steps: invalid int value: 'many'")
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_ranks_with_different_text_refuse_to_train(tmp_path):
    write_config(tmp_path)
    (tmp_path / "other.txt").write_text(TEXT.read_text().replace("Apache", "apache"))
    result = mpiexec(tmp_path, TRAIN, [*TRAIN, "--data", "other.txt"])
    assert result.returncode == 2
    (line,) = errors(result)
    assert "ranks differ in their text" in line
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_an_exception_on_one_rank_ends_a_job_that_never_used_torch_distributed(tmp_path):
    write_config(tmp_path)
    forbid = "import torch.distributed as d; d.init_process_group = d.TCPStore = None"
    fail = "from compressed_optim.cli.train.model import GPT; GPT.loss = lambda *_: 1 / 0"
    result = mpiexec(tmp_path, patched(forbid, *TRAIN[1:]), patched(fail, *TRAIN[1:]))
    assert result.returncode != 0
    assert errors(result) == ["error on rank 1:"]
    assert "ZeroDivisionError" in result.stderr
    assert result.stderr.count("Traceback") == 1


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"out": "elsewhere"}, "--out"),
        ({"steps": 5}, "--steps"),
        ({"seed": 1}, "--seed"),
        ({"compare": True}, "--compare"),
        ({"config_file": "warmer.json"}, "freeze_step"),
    ],
)
def test_ranks_that_differ_are_told_in_what(tmp_path, monkeypatch, change, named):
    monkeypatch.chdir(tmp_path)
    write_config(tmp_path)
    write_config(tmp_path, "warmer.json", {"freeze_step": 9})
    usual = {"config_file": "short.json", "out": None, "steps": 4, "seed": 0, "compare": False}
    facts = [
        Training(job.prepare(data=TEXT, world_size=2, **given), "cpu", given["out"]).facts()
        for given in (usual, usual | change)
    ]
    cpu = torch.device("cpu")
    with pytest.raises(ValueError, match=f"ranks differ in {named}"):
        simulate(2, lambda link: Group(link, cpu).require_agreement(facts[link.rank]))


ALONE = {"RANK": "0", "WORLD_SIZE": "1"}
SECOND = {"RANK": "1", "WORLD_SIZE": "2"}


@pytest.mark.parametrize(
    ("variables", "arguments", "problem"),
    [
        (ALONE, ["doctor", "--nproc", "2"], "drop --nproc"),
        (ALONE, ["--local_rank=0", "train", "--steps", "0"], "--steps must be at least 1"),
        (ALONE, ["train", "--local-rank=0", "--steps", "0"], "--steps must be at least 1"),
        (SECOND, ["doctor"], "set MASTER_ADDR and MASTER_PORT"),
        (SECOND | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "http"}, ["doctor"], "not 'http'"),
        ({"WORLD_SIZE": "4"}, ["doctor"], "RANK is not set"),
        ({"RANK": "one", "WORLD_SIZE": "2"}, ["doctor"], "RANK must be a whole number"),
    ],
)
def test_a_launch_that_cannot_work_gets_one_line(
    tmp_path, monkeypatch, variables, arguments, problem
):
    for name, value in ({"MASTER_ADDR": "", "MASTER_PORT": ""} | variables).items():
        monkeypatch.setenv(name, value)
    result = call_main(tmp_path, *arguments)
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert problem in line


def test_an_interface_that_a_host_lacks_is_named_with_the_right_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "wg77")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    with pytest.raises(OSError, match=r"rank 0 has no interface wg77.* rendezvous is lo"):
        choose_interface(lambda own: [own, "another host's"], 0)
