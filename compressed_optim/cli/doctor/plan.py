"""The doctor's forecast for a link that the user describes. It starts no ranks."""

from compressed_optim.cli.doctor import quantities, report
from compressed_optim.cli.doctor.forecast import StepCosts, Workload, forecast
from compressed_optim.cli.doctor.model import Link

DEFAULT_HOSTS, DEFAULT_LATENCY = 2, "1ms"


def plan(
    workload: Workload | None,
    bandwidth: str | None,
    latency: str | None,
    hosts: int | None,
    device: str,
) -> str:
    if bandwidth is None:
        raise ValueError(
            "--hosts and --latency describe a planned link, so add --bandwidth; or drop them to "
            "measure the link between ranks"
        )
    if workload is None:
        raise ValueError("a plan needs both --parameters and --step-time")
    hosts = DEFAULT_HOSTS if hosts is None else hosts
    if hosts < 2:
        raise ValueError(f"a plan needs a link, so --hosts must be at least 2, but is {hosts}")
    line_rate = quantities.bits_per_second(bandwidth)
    round_trip = quantities.latency_seconds(DEFAULT_LATENCY if latency is None else latency)
    device = workload.likely_device if device == "auto" else device
    costs = StepCosts.typical(workload.parameters, device)
    forecasts = forecast(workload, Link.nominal(hosts, round_trip, line_rate), costs)
    return (
        f"Planned link between {hosts:,} hosts: {quantities.show_bandwidth(line_rate)} each way, "
        f"round trip {quantities.show_seconds(round_trip)}\n"
        f"{report.costs_line(f'assumed for --device {device}', costs)}\n\n"
        f"{report.verdict(workload, forecasts, 'host')}"
    )
