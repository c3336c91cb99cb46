"""One contract for every transport."""

import io
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from compressed_optim.comm import hosts
from compressed_optim.comm.connect import connect
from compressed_optim.comm.transports.base import Solo
from compressed_optim.comm.transports.threads import simulate
from tests.comm import copies
from tests.comm.contract import CPU, exercise, train, train_in_windows, train_overlapped
from tests.conftest import ROOT
from tests.helpers import assert_identical, on_gloo


def on_gloo_ranks(folder):
    """As on_mpi.py. Rank 3 has joined fewer groups than the others, as pipelines' stages do."""
    rank = dist.get_rank()
    three, pair = dist.new_group([0, 1, 2]), dist.new_subgroups(2)[0]
    results = {
        "means": {4: exercise(), 3: exercise(three) if rank < 3 else None},
        "pair": train(pair, rank % 2),
        "overlap": [train_overlapped(pair)],
        "windows": [train_in_windows(pair)],
    }
    os.environ[hosts.OVERRIDE] = f"host {rank // 2}"
    results["overlap"].append(train_overlapped(None))
    results["windows"].append(train_in_windows(None))
    results |= {"hierarchy": train(None, rank), "again": train(None, rank)}

    def start_anew():
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{folder}/anew", rank=rank, world_size=4)
        dist.new_subgroups(2)

    return results | {"copies": copies.of_every_kind(pair, rank, folder, start_anew)}


@pytest.fixture(scope="module")
def gloo(tmp_path_factory):
    return on_gloo(4, partial(on_gloo_ranks, tmp_path_factory.mktemp("gloo")))


@pytest.fixture(scope="module")
def mpi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mpi")
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "4", sys.executable]
    command += ["-m", "mpi4py", "-m", "tests.comm.on_mpi", folder]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [torch.load(folder / str(rank)) for rank in range(4)]


def test_a_world_of_one_keeps_the_contract():
    assert torch.equal(exercise(Solo()), simulate(1, exercise)[0])


@pytest.mark.parametrize("ranks", [3, 4])
def test_gloo_mpi_and_threads_give_the_same_compressed_means(gloo, mpi, ranks):
    real = [results["means"][ranks] for results in gloo[:ranks] + mpi[:ranks]]
    assert_identical(real + simulate(ranks, exercise))


def test_gloo_mpi_and_threads_train_to_the_same_bits_on_two_ranks(gloo, mpi):
    simulated = simulate(2, lambda transport: train(transport, transport.rank))
    assert_identical([results["pair"] for results in gloo + mpi] + simulated)


def test_gloo_mpi_and_threads_train_to_the_same_bits_on_two_hosts_of_two(gloo, mpi):
    simulated = simulate(4, lambda transport: train(transport, transport.rank), hosts="aabb")
    assert_identical([results["hierarchy"] for results in gloo + mpi] + simulated)
    assert_identical([results["again"] for results in gloo] + simulated)
    assert not torch.equal(simulated[0], simulate(4, lambda t: train(t, t.rank))[0])


@pytest.mark.parametrize(("number", "hosts"), [(0, "aa"), (1, "aabb")])
def test_an_exchange_in_the_background_gives_the_bits_of_one_that_is_not(gloo, mpi, number, hosts):
    simulated = simulate(len(hosts), train_overlapped, hosts=hosts)
    assert_identical([results["overlap"][number] for results in gloo + mpi] + simulated)
    simulated = simulate(len(hosts), train_in_windows, hosts=hosts)
    assert_identical([results["windows"][number] for results in gloo + mpi] + simulated)


@pytest.mark.parametrize("case", copies.CASES)
def test_copies_and_pickles_go_on_as_the_optimizer_itself_does(gloo, mpi, case):
    for ranks in (gloo, mpi):  # whose exact sums round differently
        assert_identical([run for results in ranks for run in results["copies"]["runs"][case]])


def test_a_pickle_opens_anywhere_but_steps_only_on_its_own_rank(gloo, mpi):
    for results in (gloo, mpi):
        assert (
            "on rank 0 of 4, and holds that rank's state, but this is rank 1"
            in results[1]["copies"]["stranger"]
        )
    optimizer = torch.load(io.BytesIO(gloo[0]["copies"]["pickle"]), weights_only=False)
    assert optimizer.state_dict()["state"]
    with pytest.raises(RuntimeError, match=r"rank 0 of 1 \(was init_process_group called"):
        optimizer.step()


def test_under_mpiexec_the_default_is_mpi(mpi):
    assert [results["name"] for results in mpi] == ["mpi"] * 4


def test_device_buffers_are_staged_unless_mpi_is_cuda_aware(mpi):
    staged, buffers, finishes = mpi[0]["staged"]
    direct, sums, direct_finishes = mpi[0]["cuda_aware"]
    assert_identical([staged, direct, mpi[0]["means"][4]])
    assert sums == 12  # the contract's six all-reduces, on all the ranks and on a part of them
    assert buffers > finishes == direct_finishes > sums


def test_an_mpi_without_cuda_is_never_handed_device_buffers(mpi):
    direct, (warning,) = mpi[0]["not cuda-aware"]
    assert not direct
    assert "this MPI library says that it cannot take CUDA buffers" in warning


def test_no_count_that_mpi_gets_grows_with_the_message(mpi):
    sent = torch.arange(32000.0).view(4, 4, -1)
    for rank, results in enumerate(mpi):
        *arrived, largest = results["long rows"]
        expected = sent[:, rank], sent[:, 0], sent.sum(0), sent[rank or 3]
        assert all(map(torch.equal, arrived, expected))
        assert largest == 3000


def test_over_mpi_every_rank_is_told_what_is_wrong(mpi):
    for results in mpi:
        shapes, options, gloo, nccl, null = results["errors"]
        assert "(2,) torch.float32 on rank 0, (3,) torch.float32 on rank 2" in shapes
        assert "hierarchical: auto on rank 0, False on rank 1" in options
        assert "(mpiexec) started 4 ranks" in gloo
        assert "uses mpi" in nccl
        assert "includes this rank" in null


def test_an_optimizer_over_mpi_can_take_over_from_ddp(mpi):
    for rank, results in enumerate(mpi):
        refusal, grad = results["beside DDP"]
        assert "the optimizer does not" in refusal
        assert grad == [[rank, rank]]


def test_simulated_ranks_that_call_different_collectives_fail_rather_than_hang():
    def disagree(transport):
        collective = transport.broadcast if transport.rank else transport.all_reduce
        collective(torch.zeros(1)).wait()

    with pytest.raises(RuntimeError, match="called"):
        simulate(2, disagree)


@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": "4"},
        {"SLURM_STEP_ID": "0", "SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "4"},
    ],
)
def test_a_launcher_without_a_process_group_is_an_error(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RuntimeError, match=r"started 4 ranks.*init_process_group"):
        connect(None, "auto", CPU)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert connect(None, "auto", CPU).world_size == 1


def test_a_launcher_whose_ranks_each_make_a_world_of_one_is_an_error(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(RuntimeError, match=r"started 4 ranks, but torch\.distributed has one"):
            connect(None, "auto", CPU)
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
def test_a_launcher_that_mpi_does_not_understand_is_an_error():
    """As when Open MPI's mpiexec starts an mpi4py that loads MPICH."""
    script = "import compressed_optim; compressed_optim.CompressedAllReduce(1)"
    env = os.environ | {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4"}
    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert "rank 1: the launcher (mpiexec) started 4 ranks, but MPI sees one" in result.stderr


def test_without_mpi4py_the_error_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.delitem(sys.modules, "compressed_optim.comm.transports.mpi", raising=False)
    with pytest.raises(ImportError, match=r'pip install "\.\[mpi\]"'):
        connect(None, "mpi", CPU)


def test_a_wrong_group_or_back_end_is_refused():
    with pytest.raises(TypeError, match="includes this rank"):
        connect(-100, "auto", CPU)  # what new_group gives a rank that is not in it
    with pytest.raises(ValueError, match="choose from auto"):
        connect(None, "carrier pigeon", CPU)
    with pytest.raises(ValueError, match="'nccl', but the process group uses threads"):
        simulate(2, lambda transport: connect(transport, "nccl", CPU))
