"""comm/testbed.py, with commands that start faster than torch does."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from benchmarks.network import TESTBED, available

pytestmark = pytest.mark.skipif(
    not os.environ.get("CI") and not available(), reason="it needs iproute2, and namespaces"
)

# Rank 0 serves, and every other rank has a megabyte echoed.
ECHO = """
import json, os, socket, subprocess, time
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
rank, ranks, payload = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), os.urandom(10**6)
facts = {"rank": rank, "local": os.environ["LOCAL_RANK"], "host": os.readlink("/proc/self/ns/net")}
if rank == 0:
    with socket.create_server(address) as server:
        for _ in range(ranks - 1):
            with server.accept()[0] as client:
                client.sendall(client.makefile("rb").read(len(payload)))
else:
    while (link := socket.socket()).connect_ex(address):
        time.sleep(0.05)
    link.sendall(payload)
    facts["echoed"] = link.makefile("rb").read() == payload
    facts["microseconds"] = int.from_bytes(link.getsockopt(6, socket.TCP_INFO, 152)[148:], "little")
shape = json.loads(subprocess.check_output("tc -s -j qdisc show dev eth0".split()))[0]
os.write(1, (json.dumps(facts | {"shape": shape}) + "\\n").encode())
"""


def bed(*arguments):
    return subprocess.run([*TESTBED, *arguments], capture_output=True, text=True, timeout=60)


def echo(*options):
    result = bed(*options, sys.executable, "-c", ECHO)
    assert result.returncode == 0, result.stderr
    return sorted(map(json.loads, result.stdout.splitlines()), key=lambda facts: facts["rank"])


def test_ranks_are_numbered_host_by_host_and_reach_each_other():
    ranks = echo("--hosts=3", "--ranks-per-host=2")
    assert [facts["local"] for facts in ranks] == list("010101")
    hosts = [facts["host"] for facts in ranks]
    assert hosts[::2] == hosts[1::2]
    assert len(set(hosts)) == 3
    assert all(facts["echoed"] for facts in ranks[1:])


def test_everything_crosses_the_shaper_and_the_delay():
    _, client = echo("--mbit=100", "--round-trip=20", "--")
    assert client["echoed"]
    assert client["shape"]["options"]["rate"] == 100e6 / 8
    assert client["shape"]["bytes"] > 10**6
    assert client["microseconds"] >= 20_000  # the least round trip that TCP saw


def test_a_relay_that_cannot_keep_its_delay_says_so():
    result = bed("--round-trip=0.001", sys.executable, "-c", ECHO)
    assert result.returncode == 0
    assert "the relay fell behind" in result.stderr


def test_a_rank_that_fails_ends_the_others_and_gives_its_status():
    assert bed("sh", "-c", '[ "$RANK" = 1 ] && exit 7; sleep 600').returncode == 7


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_it(ending):
    command = [*TESTBED, "sh", "-c", "setsid sleep 600 & echo started; wait"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert [process.stdout.readline() for _ in range(2)] == [b"started\n"] * 2
        descendants = psutil.Process(process.pid).children(recursive=True)
        assert b"host0" not in subprocess.check_output(["ip", "netns"])
        process.send_signal(ending)
        assert process.stdout.read() == b""  # which returns once all that hold the pipe are gone
    assert len(descendants) >= 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a command"),
        (["no-such-program"], "no such command: no-such-program"),
        (["--hosts=0", "true"], "--hosts must be"),
        (["--mbit=nan", "true"], "--mbit must be"),
        (["--round-trip=-1", "true"], "--round-trip must be"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    result = bed(*arguments)
    assert result.returncode == 2
    assert message in result.stderr
