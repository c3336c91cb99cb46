"""``compressed-optim doctor``, as a task for ranks."""

from dataclasses import dataclass

import torch

from compressed_optim import kernels
from compressed_optim.cli.doctor import quantities, report
from compressed_optim.cli.doctor.checks import check_all_reduce
from compressed_optim.cli.doctor.forecast import StepCosts, Workload, forecast
from compressed_optim.cli.doctor.link import measure_link
from compressed_optim.cli.doctor.model import Link
from compressed_optim.cli.doctor.step_cost import measure_step_costs
from compressed_optim.cli.launch.task import LaunchOptions, World
from compressed_optim.comm.hosts import hierarchy, host_name, ranks_by_host

CHECK_FAILED = 1
DEFAULT_STEPS = 10_000


def workload(parameters: str | None, step_time: str | None, steps: str | None) -> Workload | None:
    if parameters is None and step_time is None and steps is None:
        return None
    if parameters is None or step_time is None:
        raise ValueError("a forecast needs both --parameters and --step-time")
    return Workload(
        quantities.parameter_count(parameters),
        quantities.step_seconds(step_time),
        DEFAULT_STEPS if steps is None else quantities.step_count(steps),
    )


@dataclass(frozen=True)
class Doctor:
    options: LaunchOptions
    workload: Workload | None

    def facts(self) -> dict[str, object]:
        return {"--parameters, --step-time and --steps": self.workload}

    def check(self, world: World) -> None:
        """Any ranks can be examined."""

    def begin(self, world: World) -> None:
        """It writes no files."""

    def run(self, world: World) -> int:
        group = world.group()
        ranks = report.table(group.gather(_describe(world)))
        _say(world, f"{group.world_size} rank(s), started by {world.launcher}\n{ranks}\n")
        if faults := check_all_reduce(group):
            _say(world, f"Compressed all-reduce: FAILED: {'; '.join(faults)}")
            return CHECK_FAILED
        _say(world, "Compressed all-reduce: passed")
        if group.world_size == 1:
            _say(world, "With one rank there is no link to measure.")
            return 0
        link, within_host = _measure_links(world)
        if self.workload:
            own = measure_step_costs(self.workload.parameters, link.replicas, world.device)
            costs = StepCosts(*map(max, *group.gather(own)))  # all wait for one
            _say(world, report.costs_line("measured", costs))
            forecasts = forecast(self.workload, link, costs, within_host)
            sender = "host" if within_host else "rank"
            _say(world, f"\n{report.verdict(self.workload, forecasts, sender)}")
        else:
            _say(
                world, "\nTo learn whether compression will pay, add --parameters and --step-time."
            )
        return 0


def _describe(world: World) -> dict[str, str]:
    device, transport = world.device, world.transport
    on_gpu = device.type == "cuda"
    return {
        "rank": str(transport.rank),
        "host": host_name(),
        "device": f"{device} ({torch.cuda.get_device_name(device)})" if on_gpu else str(device),
        "threads": str(torch.get_num_threads()),
        "kernels": kernels.select(device).name,
        "transport": transport.name + (" (CUDA-aware)" if on_gpu and transport.cuda_aware else ""),
    }


def _measure_links(world: World) -> tuple[Link, Link | None]:
    """The link that the bits would cross, and in a hierarchical run the one within a host."""
    transport, device, everyone = world.transport, world.device, world.group()
    hosts = len(ranks_by_host(transport, device))
    if (levels := hierarchy(transport, "auto", device)) is None:
        link = measure_link(transport, everyone)
        title = f"Link between {hosts} hosts" if hosts > 1 else "Link within the only host"
        _say(world, report.link_line(title, link, "rank"))
        return link, None
    _say(world, f"Hierarchical: {hosts} hosts of {levels.within.world_size} ranks")
    link = measure_link(levels.between, everyone, ranks_per_host=levels.within.world_size)
    _say(world, report.link_line(f"Link between {hosts} hosts", link, "host"))
    within_host = measure_link(levels.within, everyone)
    _say(world, report.link_line("Link within a host", within_host, "rank"))
    return link, within_host


def _say(world: World, text: str) -> None:
    if world.transport.rank == 0:
        print(text, flush=True)  # if the next stage hangs, the user sees which
