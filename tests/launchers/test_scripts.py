"""The scripts in comm/, each with its real launcher."""

import shutil
import subprocess

import pytest

from compressed_optim.cli.launch.slurm import first_node
from tests.launchers import slurm_cluster
from tests.launchers.running import PATH, SCRIPTS, launch, require, require_mpi
from tests.train.runs import SHORT, expected_losses, metrics, write_config


@pytest.fixture(scope="module")
def slurm():
    missing = slurm_cluster.missing_programs()
    require(not missing, f"Slurm ({', '.join(missing)})")
    with slurm_cluster.cluster() as variables:
        yield variables


def train(folder, *command, transport, **variables):
    write_config(folder)
    result = launch(folder, *command, "train", *SHORT, **variables)
    output = result.stdout + result.stderr
    assert result.returncode == 0, output
    assert f"2 rank(s) on cpu over {transport}" in output
    assert output.count("Results are in") == 1
    (out,) = (folder / "runs").iterdir()  # though each rank read the clock for itself
    assert [record["loss"] for record in metrics(out)] == expected_losses()


@pytest.mark.slow
def test_torchrun_gives_the_same_run(tmp_path):
    train(tmp_path, SCRIPTS / "torchrun.sh", transport="gloo")


@pytest.mark.slow
def test_mpiexec_gives_the_same_run(tmp_path):
    require_mpi()
    train(tmp_path, SCRIPTS / "mpiexec.sh", transport="mpi")


@pytest.mark.slow
def test_deepspeed_gives_the_same_run(tmp_path):
    require(shutil.which("deepspeed", path=PATH), "DeepSpeed")
    (port,) = slurm_cluster.free_ports(1)
    variables = {"DS_ACCELERATOR": "cpu", "MASTER_PORT": str(port)}
    train(tmp_path, SCRIPTS / "deepspeed.sh", transport="gloo", **variables)


@pytest.mark.slow
def test_an_allocation_of_two_nodes_gives_the_same_run(tmp_path, slurm):
    allocation = ["salloc", "--nodes=2", "--ntasks-per-node=1"]
    train(tmp_path, *allocation, SCRIPTS / "srun.sh", transport="gloo", **slurm)


@pytest.mark.slow
def test_srun_can_start_mpi(tmp_path, slurm):
    require_mpi()
    command = SCRIPTS / "srun.sh", "doctor", "--backend", "mpi", "--device", "cpu"
    variables = {"NODES": "2", "RANKS_PER_HOST": "1", "SLURM_MPI_TYPE": "pmi2"}
    variables["MPIR_CVAR_CH4_NETMOD"] = "ofi"  # Slurm's PMI cannot parse some of UCX's addresses
    result = launch(tmp_path, *command, **variables, **slurm)
    assert result.returncode == 0, result.stderr
    assert "2 rank(s), started by srun" in result.stdout
    assert [line.split()[-1] for line in result.stdout.splitlines()[2:4]] == ["mpi", "mpi"]
    assert "all-reduce: passed" in result.stdout


@pytest.mark.parametrize(
    "nodes",
    ["a", "a,b", "gpu[07-09,12],login3", "x,gpu[1-2]", "r[1-2]-n[3,5]", "10.0.0.[9-11]", "n[4]"],
)
def test_the_first_node_is_the_one_that_slurm_lists_first(slurm, nodes):
    command = ["scontrol", "show", "hostnames", nodes]
    listed = subprocess.check_output(command, env={"PATH": PATH, **slurm}, text=True)
    assert first_node(nodes) == listed.split()[0]
