#!/usr/bin/env python3
"""Run a command on simulated hosts with a slow link between them, as torchrun would on real ones.

    comm/testbed.py --hosts 2 --mbit 100 --round-trip 20 compressed-optim doctor

Each host is a network namespace, joined to one switch. All of it lives inside private namespaces:
nothing leads to the machine's own network, and the kernel removes it, with every process, however
this script ends. It needs Linux and iproute2, and root unless users may make namespaces.
The hosts cannot download anything, so fetch models first.

A link queues 200 ms of traffic or 1,000 frames, whichever is more. The delay comes from a relay in
this script, which shares the processor with the ranks. If it falls behind, the script says so.
"""

import argparse
import fcntl
import os
import select
import shutil
import signal
import struct
import subprocess
import sys
import threading
import time
from collections import deque

INTERFACE = "eth0"
MAX_HOSTS = 250
FRAME, LARGEST_PACKET = 1514, 65536
QUEUE_MS, QUEUE_FRAMES = 200, 1000  # whichever is more; an interface in Linux has that many frames
CROSSINGS = 4  # of a link between a host and the switch, in a round trip
TOLERANCE = 0.1  # of the round trip
# From linux/if_tun.h. With offloads, the relay handles one large packet in place of many frames.
TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
TAP_WITH_OFFLOAD_HEADER, CHECKSUMS_AND_SEGMENTS = 0x5002, 0x3


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--hosts", type=int, default=2)
    add("--ranks-per-host", type=int, default=1)
    add("--mbit", type=float, help="each host's bandwidth each way; unshaped if left out")
    add("--round-trip", type=float, default=0, metavar="MS", help="between two hosts")
    add("--frames", action="store_true", help="no offload, so that counters see every header")
    add(
        "--on-switch",
        action="store_true",
        help="run the command once, where it can use `ip netns exec host<n>` and the links port<n>",
    )
    add("--inside", action="store_true", help=argparse.SUPPRESS)
    add("command", nargs=argparse.REMAINDER)
    args = parser.parse_args(arguments)
    if args.command[:1] == ["--"]:
        del args.command[0]
    if not args.command or not shutil.which(args.command[0]):
        parser.error(f"no such command: {args.command[0]}" if args.command else "give a command")
    if not 1 <= args.hosts <= MAX_HOSTS or args.ranks_per_host < 1:
        parser.error(f"--hosts must be from 1 to {MAX_HOSTS}, and --ranks-per-host at least 1")
    if args.mbit is not None and not 0.1 <= args.mbit <= 100_000:
        parser.error("--mbit must be from 0.1 to 100000")
    if not 0 <= args.round_trip <= 1000:
        parser.error("--round-trip must be from 0 to 1000")
    if missing := [tool for tool in ("ip", "tc", "unshare", "setpriv") if not shutil.which(tool)]:
        parser.error(f"{missing[0]} is not on the PATH; install iproute2 and util-linux")
    return args


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def tap(name: str) -> int:
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(
        descriptor, TUNSETIFF, struct.pack("16sH22x", name.encode(), TAP_WITH_OFFLOAD_HEADER)
    )
    fcntl.ioctl(descriptor, TUNSETOFFLOAD, CHECKSUMS_AND_SEGMENTS)
    return descriptor


class Relay:
    """Carries packets between taps, late. Not every kernel has netem."""

    def __init__(self, round_trip: float) -> None:
        self.far_ends: dict[int, int] = {}
        self._delay = round_trip / CROSSINGS
        self._packets, self._overdue = 0, 0.0

    def run(self) -> None:
        travelling: deque[tuple[float, int, bytes]] = deque()
        while True:
            patience = max(travelling[0][0] - time.monotonic(), 0) if travelling else None
            for end in select.select(self.far_ends, [], [], patience)[0]:
                packet = os.read(end, 2 * LARGEST_PACKET)
                travelling.append((time.monotonic() + self._delay, self.far_ends[end], packet))
            while travelling and (overdue := time.monotonic() - travelling[0][0]) >= 0:
                os.write(*travelling.popleft()[1:])
                self._packets += 1
                self._overdue += overdue

    def excess(self) -> float:
        """The least that it has added to the mean round trip by falling behind, in seconds."""
        return CROSSINGS * self._overdue / max(self._packets, 1)


def build(args: argparse.Namespace) -> Relay:
    """This namespace becomes the switch."""
    # A shaped link may run ahead of its rate by one packet, which lasts about a millisecond.
    packet = min(max(int(125 * (args.mbit or 1e6)), 2 * FRAME), LARGEST_PACKET)
    segments = 1 if args.frames else packet // FRAME
    burst = max(2 * packet, int(125 * (args.mbit or 0)))
    queue = burst + max(int(125 * (args.mbit or 0) * QUEUE_MS), QUEUE_FRAMES * FRAME)
    shape = f"root tbf rate {args.mbit}mbit burst {burst} limit {queue}"
    relay = Relay(args.round_trip / 1000)
    run("mount -t tmpfs tmpfs /run")
    run("ip link add switch up type bridge")
    for host in range(args.hosts):
        name, port = f"host{host}", f"port{host}"
        run(f"ip netns add {name}")
        if args.round_trip:
            near, far = tap(INTERFACE), tap(port)
            relay.far_ends |= {near: far, far: near}
        else:
            run(f"ip link add {INTERFACE} type veth peer name {port}")
        run(f"ip link set {INTERFACE} netns {name}")
        run(f"ip link set {port} master switch up")
        run(f"ip -n {name} address add {address(host)}/24 dev {INTERFACE}")
        run(f"ip -n {name} link set {INTERFACE} gso_max_segs {segments} up")
        run(f"ip -n {name} link set lo up")
        if args.mbit:
            run(f"tc -n {name} qdisc add dev {INTERFACE} {shape}")
            run(f"tc qdisc add dev {port} {shape}")
    if args.round_trip:
        threading.Thread(target=relay.run, daemon=True).start()
    return relay


def address(host: int) -> str:
    return f"10.77.0.{host + 1}"


def start_ranks(args: argparse.Namespace) -> int:
    """Returns the exit status of the first that fails, which ends the others."""
    ranks = []
    for rank in range(args.hosts * args.ranks_per_host):
        host, local_rank = divmod(rank, args.ranks_per_host)
        variables = {
            "RANK": rank,
            "WORLD_SIZE": args.hosts * args.ranks_per_host,
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": args.ranks_per_host,
            "MASTER_ADDR": address(0),
            "MASTER_PORT": 29500,
            "GLOO_SOCKET_IFNAME": INTERFACE,
            "NCCL_SOCKET_IFNAME": INTERFACE,
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", 1),
        }
        environment = os.environ | {key: str(value) for key, value in variables.items()}
        command = ["ip", "netns", "exec", f"host{host}", *args.command]
        ranks.append(subprocess.Popen(command, env=environment))
    while set(statuses := [process.poll() for process in ranks]) != {0}:
        if failed := next(filter(None, statuses), 0):
            return failed if failed > 0 else 128 - failed
        time.sleep(0.2)
    return 0


def main() -> int:
    args = parse(sys.argv[1:])
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if args.inside:
        relay = build(args)
        status = subprocess.run(args.command).returncode if args.on_switch else start_ranks(args)
        if (excess := 1000 * relay.excess()) > TOLERANCE * args.round_trip:
            print(
                f"testbed: the relay fell behind, and added at least {excess:.3g} ms to the mean "
                "round trip. Use fewer hosts, a slower link or a longer delay.",
                file=sys.stderr,
            )
        return status
    # Each of these dies with its parent, and the last takes its whole namespace with it.
    private = "setpriv --pdeathsig KILL unshare --net --mount-proc --pid --fork --kill-child"
    as_root = ["--map-root-user"] if os.geteuid() else []
    again = [sys.executable, __file__, "--inside", *sys.argv[1:]]
    return subprocess.run([*private.split(), *as_root, *again]).returncode


if __name__ == "__main__":
    sys.exit(main())
