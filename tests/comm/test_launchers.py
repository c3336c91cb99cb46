"""Reading a launcher's variables. tests/launchers runs the real ones."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from compressed_optim.comm.launchers import Launch, detect

BATCH = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "8"}
# Each launcher's rank, number of ranks and local rank; what else it sets; and whether it is MPI's.
LAUNCHERS = [
    ("torchrun", "RANK WORLD_SIZE LOCAL_RANK", {"TORCHELASTIC_RUN_ID": "none"}, False),
    ("deepspeed", "RANK WORLD_SIZE LOCAL_RANK", {"CROSS_RANK": "0"}, False),
    ("environment", "RANK WORLD_SIZE LOCAL_RANK", {}, False),
    ("mpiexec", "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK", {}, True),
    ("mpiexec", "MV2_COMM_WORLD_RANK MV2_COMM_WORLD_SIZE MV2_COMM_WORLD_LOCAL_RANK", {}, True),
    ("mpiexec", "PMI_RANK PMI_SIZE MPI_LOCALRANKID", {}, True),
    ("srun", "SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_LOCALID", {"SLURM_STEP_ID": "0"}, False),
]


def variables(launcher, *numbers):
    _, names, others, _ = launcher
    return others | dict(zip(names.split(), map(str, numbers), strict=True))


STEP = BATCH | variables(LAUNCHERS[-1], 5, 8, 1)


@given(st.sampled_from(LAUNCHERS), st.integers(0, 999), st.integers(1, 999), st.integers(0, 7))
def test_each_launcher_is_read(launcher, rank, more, local_rank):
    expected = Launch(launcher[0], rank, rank + more, local_rank, mpi=launcher[3])
    assert detect(variables(launcher, rank, rank + more, local_rank)) == expected


@pytest.mark.parametrize("outer", [BATCH, STEP], ids=["allocation", "step"])
@pytest.mark.parametrize("inner", LAUNCHERS[:-1], ids=lambda launcher: launcher[1].split()[0])
def test_the_innermost_launcher_counts(outer, inner):
    assert detect(outer | variables(inner, 11, 16, 3)) == Launch(inner[0], 11, 16, 3, inner[3])


def test_torchrun_under_mpiexec_is_not_an_mpi_launch():
    both = variables(LAUNCHERS[5], 1, 2, 0) | variables(LAUNCHERS[0], 1, 2, 0)
    assert detect(both) == Launch("torchrun", 1, 2, 0, mpi=False)


@pytest.mark.parametrize(
    "environ",
    [
        {},
        {"RANK": "", "WORLD_SIZE": " ", "PMI_RANK": "", "SLURM_STEP_ID": ""},
        {"RANK": "3"},
        BATCH,
        STEP | {"SLURM_STEP_ID": "4294967290"},
    ],
    ids=["nothing", "empty", "a rank alone", "batch script", "salloc's shell"],
)
def test_what_is_not_a_launch(environ):
    assert detect(environ) is None


@pytest.mark.parametrize("offer", [{"PMI_RANK": "5", "PMI_SIZE": "8"}, {"PMIX_RANK": "5"}])
def test_srun_that_offers_pmi_is_an_mpi_launch(offer):
    assert detect(STEP | offer) == Launch("srun", 5, 8, 1, mpi=True)


def test_world_size_alone_announces_ranks_but_gives_way_to_a_launcher():
    assert detect({"WORLD_SIZE": "4"}).world_size == 4
    assert detect(STEP | {"WORLD_SIZE": "8"}) == detect(STEP)


def test_a_wrapper_that_copies_the_rank_keeps_the_local_rank_and_mpi():
    copied = variables(LAUNCHERS[3], 5, 8, 1) | {"RANK": "5", "WORLD_SIZE": "8"}
    assert detect(copied) == Launch("environment", 5, 8, 1, mpi=True)


def test_a_local_rank_of_minus_one_means_none():
    assert detect({"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "-1"}).local_rank == 0


@pytest.mark.parametrize(
    ("environ", "problem"),
    [
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE must be a whole number, not 'two'"),
        ({"RANK": "0", "WORLD_SIZE": "0"}, "WORLD_SIZE must be at least 1"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK is 2, but WORLD_SIZE is 2"),
        ({"RANK": "0", "WORLD_SIZE": "2", "LOCAL_RANK": "0,1"}, "LOCAL_RANK must be a whole"),
        ({"PMI_RANK": "0"}, "PMI_SIZE is not set"),
    ],
)
def test_malformed_variables_are_named(environ, problem):
    with pytest.raises(ValueError, match=problem):
        detect(environ)
