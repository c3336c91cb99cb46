"""Devices, transports and threads, for machines that are described and need not exist."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compressed_optim.cli.launch import slurm
from compressed_optim.cli.launch.binding import Resources, bind, threads
from compressed_optim.cli.launch.task import LaunchOptions
from compressed_optim.comm.launchers import Launch


def resources(*gpus, local_ranks=None):
    """Ranks of one machine, each given as the GPUs that it sees, a letter for each."""
    numbers = local_ranks or range(len(gpus))
    return [Resources("host", n, list(seen), [0]) for n, seen in zip(numbers, gpus, strict=True)]


def bound(ranks, launcher="torchrun", device="auto", backend="auto", mpi=False):
    launch = Launch(launcher, 0, len(ranks), 0, mpi or launcher == "mpiexec")
    return bind(ranks, LaunchOptions(device, backend, False), launch)


@pytest.mark.parametrize(
    ("ranks", "indices"),
    [
        (resources("abcd", "abcd"), [0, 1]),
        (resources("abcd", "abcd", local_ranks=[3, 2]), [3, 2]),
        (resources("a", "b", "c"), [0, 0, 0]),
        (resources("ab", "ab", "cd", "cd"), [0, 1, 0, 1]),
        (resources("ab", "ab", local_ranks=[0, 0]), [0, 1]),
        ([Resources(host, n, ["a", "b"], [0]) for host in "xy" for n in (0, 1)], [0, 1, 0, 1]),
    ],
    ids=["all visible", "local rank", "one per task", "two per pair", "no local ranks", "hosts"],
)
@pytest.mark.parametrize("launcher", ["torchrun", "mpiexec", "srun"])
def test_each_rank_gets_a_gpu_of_its_own_and_nccl(ranks, indices, launcher):
    binding = bound(ranks, launcher)
    assert [str(device) for device in binding.devices] == [f"cuda:{n}" for n in indices]
    assert (binding.backend, binding.warning) == ("nccl", None)


@pytest.mark.parametrize(
    ("ranks", "options", "device", "backend"),
    [
        (resources("", ""), {}, "cpu", "gloo"),
        (resources("", ""), {"launcher": "mpiexec"}, "cpu", "mpi"),
        (resources("", ""), {"launcher": "mpiexec", "backend": "compressed"}, "cpu", "mpi"),
        (resources("", ""), {"launcher": "mpiexec", "backend": "gloo"}, "cpu", "gloo"),
        (resources("", ""), {"launcher": "srun", "mpi": True}, "cpu", "gloo"),
        (resources("a", "b"), {"launcher": "srun", "mpi": True, "backend": "mpi"}, "cuda", "mpi"),
        (resources("a", "b"), {"device": "cpu"}, "cpu", "gloo"),
        (resources("a", "a"), {"device": "cuda"}, "cuda", "gloo"),
        (resources("a", "a"), {"device": "cuda", "launcher": "mpiexec"}, "cuda", "mpi"),
    ],
)
def test_the_transport_follows_the_launcher_and_the_options(ranks, options, device, backend):
    binding = bound(ranks, **options)
    assert {each.type for each in binding.devices} == {device}
    assert (binding.backend, binding.warning) == (backend, None)


@pytest.mark.parametrize(
    ("ranks", "why"),
    [(resources("a", "a"), "0 and 1 would share"), (resources("a", ""), "1 sees no GPU")],
)
def test_too_few_gpus_mean_cpus_with_a_warning_or_for_nccl_an_error(ranks, why):
    binding = bound(ranks)
    assert {each.type for each in binding.devices} == {"cpu"}
    assert why in binding.warning
    with pytest.raises(ValueError, match=f"NCCL.*{why}"):
        bound(ranks, backend="nccl")


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="--device is cuda, but rank 1 sees no GPU"):
        bound(resources("a", ""), device="cuda")
    with pytest.raises(ValueError, match="srun --mpi="):
        bound(resources("", ""), "srun", backend="mpi")


@given(st.integers(1, 4), st.integers(1, 16), st.integers(1, 8))
def test_ranks_share_their_cores_without_oversubscribing(sockets, cores, ranks_per_socket):
    ranks = [
        Resources(host, 0, [], list(range(socket * cores, (socket + 1) * cores)))
        for host in "xy"
        for socket in range(sockets)
        for _ in range(ranks_per_socket)
    ]
    for rank in range(len(ranks)):
        count = threads(ranks, rank, most=sockets * cores)
        assert count == 1 or count * ranks_per_socket <= cores
        assert (count + 1) * ranks_per_socket > cores


def test_threads_stay_within_what_torch_would_take():
    assert threads([Resources("x", n, [], list(range(16))) for n in (0, 1)], 0, most=8) == 4


@given(st.integers(1, 2**26))
def test_neighbouring_jobs_and_steps_get_different_ports(first):
    ports = [
        slurm.port({"SLURM_JOB_ID": str(first + job), "SLURM_STEP_ID": str(step)})
        for job in range(50)
        for step in range(50)
    ]
    assert len(set(ports)) == len(ports)
    assert 1024 <= min(ports) <= max(ports) < 32768
