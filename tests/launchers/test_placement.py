"""Devices, transports and threads, for machines that are described and need not exist."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compressed_optim.comm.launchers import Launch
from compressed_optim.launch import slurm
from compressed_optim.launch.placement import Seat, place, threads
from compressed_optim.launch.task import Wishes


def seats(*gpus, local_ranks=None):
    """Ranks of one machine, each given as the GPUs that it sees, a letter for each."""
    numbers = local_ranks or range(len(gpus))
    return [Seat("host", n, list(seen), [0]) for n, seen in zip(numbers, gpus, strict=True)]


def placed(ranks, launcher="torchrun", device="auto", backend="auto", mpi=False):
    launch = Launch(launcher, 0, len(ranks), 0, mpi or launcher == "mpiexec")
    return place(ranks, Wishes(device, backend, False), launch)


@pytest.mark.parametrize(
    ("ranks", "indices"),
    [
        (seats("abcd", "abcd"), [0, 1]),
        (seats("abcd", "abcd", local_ranks=[3, 2]), [3, 2]),
        (seats("a", "b", "c"), [0, 0, 0]),
        (seats("ab", "ab", "cd", "cd"), [0, 1, 0, 1]),
        (seats("ab", "ab", local_ranks=[0, 0]), [0, 1]),
        ([Seat(host, n, ["a", "b"], [0]) for host in "xy" for n in (0, 1)], [0, 1, 0, 1]),
    ],
    ids=["all visible", "local rank", "one per task", "two per pair", "no local ranks", "hosts"],
)
@pytest.mark.parametrize("launcher", ["torchrun", "mpiexec", "srun"])
def test_each_rank_gets_a_gpu_of_its_own_and_nccl(ranks, indices, launcher):
    placement = placed(ranks, launcher)
    assert [str(device) for device in placement.devices] == [f"cuda:{n}" for n in indices]
    assert (placement.backend, placement.notice) == ("nccl", None)


@pytest.mark.parametrize(
    ("ranks", "options", "device", "backend"),
    [
        (seats("", ""), {}, "cpu", "gloo"),
        (seats("", ""), {"launcher": "mpiexec"}, "cpu", "mpi"),
        (seats("", ""), {"launcher": "mpiexec", "backend": "compressed"}, "cpu", "mpi"),
        (seats("", ""), {"launcher": "mpiexec", "backend": "gloo"}, "cpu", "gloo"),
        (seats("", ""), {"launcher": "srun", "mpi": True}, "cpu", "gloo"),
        (seats("a", "b"), {"launcher": "srun", "mpi": True, "backend": "mpi"}, "cuda", "mpi"),
        (seats("a", "b"), {"device": "cpu"}, "cpu", "gloo"),
        (seats("a", "a"), {"device": "cuda"}, "cuda", "gloo"),
        (seats("a", "a"), {"device": "cuda", "launcher": "mpiexec"}, "cuda", "mpi"),
    ],
)
def test_the_transport_follows_the_launcher_and_the_wishes(ranks, options, device, backend):
    placement = placed(ranks, **options)
    assert {each.type for each in placement.devices} == {device}
    assert (placement.backend, placement.notice) == (backend, None)


@pytest.mark.parametrize(
    ("ranks", "why"), [(seats("a", "a"), "0 and 1 would share"), (seats("a", ""), "1 sees no GPU")]
)
def test_too_few_gpus_mean_cpus_with_a_notice_or_for_nccl_an_error(ranks, why):
    placement = placed(ranks)
    assert {each.type for each in placement.devices} == {"cpu"}
    assert why in placement.notice
    with pytest.raises(ValueError, match=f"NCCL.*{why}"):
        placed(ranks, backend="nccl")


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="--device is cuda, but rank 1 sees no GPU"):
        placed(seats("a", ""), device="cuda")
    with pytest.raises(ValueError, match="srun --mpi="):
        placed(seats("", ""), "srun", backend="mpi")


@given(st.integers(1, 4), st.integers(1, 16), st.integers(1, 8))
def test_ranks_share_their_cores_without_oversubscribing(sockets, cores, ranks_per_socket):
    ranks = [
        Seat(host, 0, [], list(range(socket * cores, (socket + 1) * cores)))
        for host in "xy"
        for socket in range(sockets)
        for _ in range(ranks_per_socket)
    ]
    for rank in range(len(ranks)):
        count = threads(ranks, rank, most=sockets * cores)
        assert count == 1 or count * ranks_per_socket <= cores
        assert (count + 1) * ranks_per_socket > cores


def test_threads_stay_within_what_torch_would_take():
    assert threads([Seat("x", n, [], list(range(16))) for n in (0, 1)], 0, most=8) == 4


@given(st.integers(1, 2**26))
def test_neighbouring_jobs_and_steps_get_different_ports(first):
    ports = [
        slurm.port({"SLURM_JOB_ID": str(first + job), "SLURM_STEP_ID": str(step)})
        for job in range(50)
        for step in range(50)
    ]
    assert len(set(ports)) == len(ports)
    assert 1024 <= min(ports) <= max(ports) < 32768
