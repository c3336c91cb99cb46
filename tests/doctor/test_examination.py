"""The doctor's check and its measurements, on ranks that are threads."""

from types import SimpleNamespace

import pytest
import torch

from compressed_optim.cli.doctor import link, report, step_cost
from compressed_optim.cli.doctor.checks import check_all_reduce
from compressed_optim.cli.doctor.command import Doctor
from compressed_optim.cli.doctor.forecast import Workload
from compressed_optim.cli.launch.task import LaunchOptions, World
from compressed_optim.comm.group import Group
from compressed_optim.comm.transports.base import Done
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.kernels import select

CPU = torch.device("cpu")


@pytest.mark.parametrize("ranks", [1, 2, 7])
def test_sound_ranks_pass(ranks):
    assert (
        simulate(ranks, lambda transport: check_all_reduce(Group(transport, CPU))) == [[]] * ranks
    )


@pytest.mark.parametrize(
    ("collective", "fault"),
    [("all_to_all", "do not add up"), ("all_gather", "differs from rank 0's on rank(s) 2")],
)
def test_one_flipped_bit_fails_the_check_on_every_rank(collective, fault):
    def work(transport):
        sound = getattr(transport, collective)

        def faulty(received, sent):
            sound(received, sent).wait()
            if transport.rank == 2 and received.shape[1] > 300 and not flipped:
                received[0, 10] ^= 1
                flipped.append(True)
            return Done()

        setattr(transport, collective, faulty)
        return check_all_reduce(Group(transport, CPU))

    flipped = []
    first, *others = simulate(3, work)
    assert fault in " ".join(first)
    assert others == [first, first]


def test_kernels_that_send_nothing_fail_the_check(monkeypatch):
    monkeypatch.setattr(type(select(CPU)), "pack", lambda *_: None)
    faults, _ = simulate(2, lambda transport: check_all_reduce(Group(transport, CPU)))
    assert "do not approach the exact mean" in faults[-1]


@pytest.mark.parametrize(("latency", "bandwidth"), [(1e-4, 1e9), (0.1, 1e8), (0.01, 2e5)])
def test_a_link_is_measured_in_seconds_however_slow_it_is(monkeypatch, latency, bandwidth):
    """The clock is simulated: each collective takes what it would on such a link."""

    class Shaped(Group):
        def all_to_all(self, received, sent):
            before, pending = self.bytes_sent, super().all_to_all(received, sent)
            if self.rank == 0:
                clock.now += latency + 8 * (self.bytes_sent - before) / bandwidth
            return pending

    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(link, "time", clock)
    first, *others = simulate(
        3, lambda ranks: link.measure_link(Shaped(ranks, CPU), Group(ranks, CPU))
    )
    assert others == [first, first]
    assert (first.latency, first.bandwidth) == pytest.approx((latency, bandwidth), rel=0.1)
    assert clock.now < 6


def test_a_steps_cost_is_scaled_up_without_its_fixed_part(monkeypatch):
    monkeypatch.setattr(step_cost, "_step_seconds", lambda _, size, __: 0.002 + 1e-11 * size)
    assert step_cost.measure_step_costs(10**10, 2, CPU) == pytest.approx((0.102, 0.102))


@pytest.mark.filterwarnings("ignore:All ranks have the same")  # threads share the filters
def test_several_hosts_are_measured_hierarchically(monkeypatch, capsys):
    monkeypatch.setattr(link, "MOST_BYTES", 2**16)
    task = Doctor(LaunchOptions("cpu", "auto", False), Workload(50_000, 0.5, 30_000))
    statuses = simulate(6, lambda ranks: task.run(World("threads", ranks, CPU)), hosts="abcabc")
    assert statuses == [0] * 6
    output = capsys.readouterr().out
    assert "Hierarchical: 3 hosts of 2 ranks" in output
    assert output.count("Link between 3 hosts") == output.count("Link within a host") == 1
    (ddp,) = (line.split() for line in output.splitlines() if line.startswith("DDP "))
    assert ddp[2] == "8.00"  # the gigabytes of three replicas, not of six


def test_a_hosts_name_stays_text():
    assert report.table([{"host": "a\n\x1b[2J"}]) == "host\n'a\\n\\x1b[2J'"
