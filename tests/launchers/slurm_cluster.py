"""A private Slurm cluster of two nodes, on this machine's loopback addresses."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

PROGRAMS = ("munged", "slurmctld", "slurmd", "srun", "salloc", "scontrol", "sinfo", "scancel")
PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
# Addresses as names: they resolve with no entry in /etc/hosts, and Slurm lists them as a range.
NODES = ("127.0.0.1", "127.0.0.2")

CONFIG = """\
ClusterName=private
SlurmctldHost={machine}(127.0.0.1)
SlurmctldPort={ports[0]}
# Ranks meet at a port that follows from the job's number, and other clusters may be running.
FirstJobId={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
NodeName={nodes[0]} NodeHostname={nodes[0]} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2
NodeName={nodes[1]} NodeHostname={nodes[1]} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


def missing_programs():
    return [name for name in PROGRAMS if shutil.which(name, path=PATH) is None]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


@contextlib.contextmanager
def cluster():
    """Yields the environment variables that point Slurm's commands at it."""
    with contextlib.ExitStack() as stack:
        # Not pytest's folder: a socket's path must be short, and munged wants it open to all.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)
        (key := folder / "munge.key").touch(0o600)
        key.write_bytes(os.urandom(128))
        machine, user = socket.gethostname().split(".")[0], getpass.getuser()
        (folder / "slurm.conf").write_text(
            CONFIG.format(
                machine=machine, user=user, folder=folder, nodes=NODES, ports=free_ports(3)
            )
        )
        variables = {"SLURM_CONF": str(folder / "slurm.conf")}
        environment = _without_slurm(os.environ) | variables | {"PATH": PATH}
        log = stack.enter_context((folder / "log").open("w"))

        def daemon(*command):
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            stack.callback(_stop, process)

        def ask(*command):
            return subprocess.run(command, env=environment, capture_output=True, text=True).stdout

        def wait_until(ready):
            deadline = time.monotonic() + 60
            while not ready():
                assert time.monotonic() < deadline, (folder / "log").read_text()
                time.sleep(0.1)

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        daemon("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists)
        daemon("slurmctld", "-D", "-c", "-i")
        for node in NODES:
            daemon("slurmd", "-D", "-N", node)
        wait_until(lambda: ask("sinfo", "--noheader", "--format=%D %t").strip() == "2 idle")
        try:
            yield variables
        finally:  # a job's processes would outlive the daemons
            ask("scancel", "--partition=all")
            wait_until(lambda: not ask("squeue", "--noheader"))


def _without_slurm(environment):
    return {name: value for name, value in environment.items() if not name.startswith("SLURM")}


def _stop(process):
    process.terminate()
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
