"""Real ranks that are told to stop, are killed, or stall."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import HashStore

from compressed_optim.cli.launch.rendezvous import name_attempt
from compressed_optim.comm.launchers import Launch
from tests.launchers.running import launch, mpiexec, patched, require_mpi
from tests.train.runs import SHORT, expected_losses, metrics, write_config

TRAIN = ["train", *SHORT, "--save-every", "5"]
TORCHRUN = ["torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


def signalling_itself(name, method, step, rank_variable):
    """Code with which rank 1 does so, once, as it enters a method of Learner after that step."""
    return f"""
import os, signal
from compressed_optim.cli.train.learner import Learner
def method(self, *arguments, real=Learner.{method}):
    due = os.environ["{rank_variable}"] == "1" and self.optimizer.stats()["step"] == {step}
    if due and not os.path.exists("signalled"):
        os.mkdir("signalled")
        os.kill(os.getpid(), signal.{name})
    return real(self, *arguments)
Learner.{method} = method
"""


@pytest.mark.slow
def test_under_torchrun_a_killed_rank_costs_only_the_steps_since_the_last_checkpoint(tmp_path):
    write_config(tmp_path)
    command = patched(signalling_itself("SIGKILL", "step", 13, "RANK"), *TRAIN)
    result = launch(tmp_path, *TORCHRUN, "--max-restarts", "1", "--no-python", *command)
    assert result.returncode == 0, result.stderr
    assert "Resuming OneBitAdam after step 10" in result.stderr
    (out,) = (tmp_path / "runs").iterdir()
    assert [record["loss"] for record in metrics(out)] == expected_losses()


@pytest.mark.slow
def test_sigterm_to_mpiexec_saves_and_local_ranks_go_on_from_there(tmp_path):
    def terminate(job):
        while job.poll() is None and not list(tmp_path.glob("runs/*/*/*/checkpoint.json")):
            time.sleep(0.02)
        job.send_signal(signal.SIGTERM)

    require_mpi()
    write_config(tmp_path)
    command = "mpiexec", "-n", "2", "compressed-optim", *TRAIN, "--steps", "100000"
    stopped = launch(tmp_path, *command, meanwhile=terminate)
    (out,) = (tmp_path / "runs").iterdir()
    step = len(metrics(out))
    assert f"Stopped OneBitAdam after step {step}. It is saved" in stopped.stderr
    steps = str(max(24, step))
    resumed = launch(tmp_path, "compressed-optim", *TRAIN, "--resume", "--steps", steps)
    assert resumed.returncode == 0, resumed.stderr
    assert f"Resuming OneBitAdam after step {step}," in resumed.stderr
    assert [record["loss"] for record in metrics(out)][:24] == expected_losses()


@pytest.mark.parametrize("launcher", ["mpiexec", "torchrun"])
@pytest.mark.slow
def test_a_stalled_rank_ends_the_job_with_an_error_that_names_the_step(tmp_path, launcher):
    write_config(tmp_path)
    arguments = *TRAIN, "--timeout", "3"
    if launcher == "mpiexec":
        command = patched(signalling_itself("SIGSTOP", "step", 4, "PMI_RANK"), *arguments)
        result = mpiexec(tmp_path, command, command)
    else:  # in a save; a stopped rank would make torchrun wait 30 s more before it kills
        stall = signalling_itself("SIGSTOP", "save", 5, "RANK")
        stall = stall.replace("os.kill(os.getpid(), signal.SIGSTOP)", "signal.pause()")
        result = launch(tmp_path, *TORCHRUN, "--no-python", *patched(stall, *arguments))
    assert result.returncode != 0
    assert "rank 0 lost touch with rank 1 in step 5" in result.stderr


def test_restarted_ranks_agree_on_a_new_name_whatever_the_store_holds():
    store, names = HashStore(), []
    with ThreadPoolExecutor(3) as pool:
        for size in (3, 2, 3):
            ranks = [Launch("torchrun", rank, size, rank, mpi=False) for rank in range(size)]
            (name,) = set(pool.map(lambda launch: name_attempt(launch, store), ranks))
            names.append(name)
    assert len(set(names)) == 3
