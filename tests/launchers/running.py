"""Runs real launchers, as from a shell in which the environment is active."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.conftest import ROOT

PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
SCRIPTS = ROOT / "comm"


def require(present, what):
    """CI installs every launcher, so there a missing one is a fault."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{what} is not installed")


def require_mpi():
    require(shutil.which("mpiexec", path=PATH) and importlib.util.find_spec("mpi4py"), "MPI")


def launch(folder, *command, meanwhile=None, **variables):
    """A job that hangs fails the test, and is ended. ``meanwhile`` is called with its process."""
    unset = ("SLURM", "MASTER_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(unset)}
    environment |= {"PATH": PATH, "OMP_NUM_THREADS": "1", **variables}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with psutil.Popen(command, cwd=folder, env=environment, text=True, **pipes) as job:
        try:
            if meanwhile:
                meanwhile(job)
            stdout, stderr = job.communicate(timeout=180)
        except BaseException:
            for process in [*job.children(recursive=True), job]:
                process.kill()
            raise
    return subprocess.CompletedProcess(command, job.returncode, stdout, stderr)


def mpiexec(folder, *ranks, **variables):
    """Each rank gets a command of its own."""
    require_mpi()
    words = [word for command in ranks for word in (":", "-n", "1", *command)]
    return launch(folder, "mpiexec", *words[1:], **variables)


def patched(code, *arguments):
    """The command, in a process that runs ``code`` first."""
    main = "import sys; from compressed_optim.cli import main; sys.exit(main())"
    return [sys.executable, "-c", f"{code}\n{main}", *arguments]
