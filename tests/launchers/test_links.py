"""Hosts of the test bed that cannot reach each other, or only slowly."""

import os
import select
import subprocess

import pytest

from benchmarks.network import TESTBED, available, on_hosts
from tests.launchers.running import PATH

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not os.environ.get("CI") and not available(), reason="it needs iproute2, and namespaces"
    ),
]


def doctor(before):
    command = [*TESTBED, "sh", "-c", f"{before}; exec compressed-optim doctor"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=os.environ | {"PATH": PATH}, text=True, **pipes)


@pytest.mark.parametrize(
    ("before", "status", "words"),
    [
        ("unset GLOO_SOCKET_IFNAME", 0, ["Link between 2 hosts"]),
        (
            '[ "$RANK" = 1 ] && GLOO_SOCKET_IFNAME=lo',
            2,
            [
                "rank 0 cannot reach rank 1 at 127.0.0.1:",
                "on lo. Its way to the rendezvous is eth0",
            ],
        ),
    ],
    ids=["none", "wrong"],
)
def test_the_interface_is_found_and_a_wrong_one_is_named(before, status, words):
    with doctor(before) as process:
        output = process.communicate(timeout=90)[0]
    assert process.returncode == status, output
    assert all(each in output for each in words), output


def test_a_port_that_cannot_be_reached_is_named_long_before_the_ranks_give_up():
    with doctor('[ "$RANK" = 1 ] && MASTER_PORT=29501') as process:
        line = "the hostname cannot be retrieved"
        while "hostname" in line and select.select([process.stdout], [], [], 60)[0]:
            line = process.stdout.readline()
        process.kill()
    assert "cannot reach the rendezvous at 10.77.0.1:29501: nothing listens" in line


def long_transfers():
    """Each takes more than twice the timeout, while the third rank only looks on."""
    import io
    import time

    import torch

    from compressed_optim.comm.connect import connect
    from compressed_optim.comm.group import Group
    from compressed_optim.comm.transfer import transfer

    cpu = torch.device("cpu")
    group, seconds = Group(connect(None, "gloo", cpu), cpu), []
    group.gather(None)
    group, size = Group(group.transport, cpu, timeout=2), 50 * 10**6
    for work in (
        lambda: transfer(group, io.BytesIO(bytes(size)), 0, 1, "Fetching"),
        lambda: group.stack(torch.zeros(size // 2, dtype=torch.uint8)),
    ):
        start = time.monotonic()
        work()
        seconds.append(time.monotonic() - start)
    return seconds


def test_a_transfer_that_makes_progress_outlasts_the_timeout():
    assert min(on_hosts(long_transfers, 3, link=["--mbit=100"])[2]) > 2
