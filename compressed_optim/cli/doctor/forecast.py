"""The time and the traffic of a whole run, for DDP and for each compressed optimizer.

A run begins with DDP's broadcast of the weights. Each step then takes its forward and backward
passes, the optimizer's computation, and its time on the link. The forecast compares equal numbers
of steps, and says nothing of the loss. It leaves out the bytes of the gradient statistics and of
early variance syncs, and takes all replicas to be equally fast.
"""

from typing import NamedTuple

from compressed_optim.cli.doctor import schedule
from compressed_optim.cli.doctor.model import Link
from compressed_optim.config.optimizer_params import COMPRESSED, DILOCO
from compressed_optim.kernels.wire import FLOAT32
from compressed_optim.rules.one_bit import OneBitOptions

DDP = "DDP"
# How many times as fast as DDP each must be. The model cannot tell 5% from nothing, and local steps
# cost some loss. OneBitLamb is left out: it is another rule, which needs its own learning rate.
HANDICAPS = {DDP: 1.0, "OneBitAdam": 1.05, "ZeroOneAdam": 1.2, DILOCO: 1.3}
FASTEST_CPU_STEP = 10e-9  # seconds of forward and backward per parameter, for a few hundred tokens


class Workload(NamedTuple):
    parameters: int
    step_time: float  # the seconds of one step's forward and backward passes
    steps: int

    @property
    def likely_device(self) -> str:
        return "cpu" if self.step_time >= FASTEST_CPU_STEP * self.parameters else "cuda"


class StepCosts(NamedTuple):
    """The seconds of an optimizer step's own computation."""

    exact: float
    compressed: float

    @classmethod
    def typical(cls, parameters: int, device: str) -> "StepCosts":
        """For one core of a server, or a GPU that moves 1.4 TB/s. The fixed part is Python's."""
        exact = parameters * {"cpu": 1.5e-9, "cuda": 2e-11}[device]
        return cls(exact, 1.35 * exact + 4e-3)


class Forecast(NamedTuple):
    seconds: float
    bytes_sent: float  # of payload, by the mean replica


def forecast(
    workload: Workload, link: Link, costs: StepCosts | None = None, within_host: Link | None = None
) -> dict[str, Forecast]:
    """By the name of the optimizer, with its default options, and the model wrapped in DDP.

    Args:
        costs: By default, those that are typical of the workload's likely device.
        within_host: In a hierarchical run, what every step also averages exactly over.
    """
    parameters, step_time, steps = workload
    own = costs or StepCosts.typical(parameters, workload.likely_device)
    weights = FLOAT32.size(parameters)
    shared = step_time + (within_host.exact_seconds(weights) if within_host else 0.0)
    ranks_per_host = within_host.replicas if within_host else 1

    def uncompressed(count: int, size: int, on_link: float) -> Forecast:
        return Forecast(count * (shared + own.exact + on_link), count * link.sent(size))

    def compressed(count: int, pace: schedule.Pace) -> Forecast:
        exchanges, size = count / pace.steps_per_exchange, pace.exchange_size(parameters)
        on_link = exchanges * link.compressed_seconds(size, own.compressed, ranks_per_host)
        return Forecast(count * (shared + own.compressed) + on_link, exchanges * link.sent(size))

    def phases(options: schedule.Options) -> list[Forecast]:
        parts = [compressed(*each) for each in schedule.stretches(options, steps, link.replicas)]
        if isinstance(options, OneBitOptions):  # which begins with a warm-up
            size = parameters * options.warm_up_dtype.itemsize
            on_link = link.statistics_seconds + link.exact_seconds(size)
            parts.append(uncompressed(min(options.exact_steps, steps), size, on_link))
        return parts

    broadcast = Forecast(link.travel(weights), link.sent(weights) / 2)  # as DDP wraps the model
    runs = {DDP: [uncompressed(steps, weights, link.exact_seconds(weights, step_time))]}
    runs |= {name: phases(schedule.default_options(name)) for name in (*COMPRESSED, DILOCO)}
    return {
        name: Forecast(*map(sum, zip(broadcast, *parts, strict=True)))
        for name, parts in runs.items()
    }


def recommend(forecasts: dict[str, Forecast]) -> str:
    return min(HANDICAPS, key=lambda name: HANDICAPS[name] * forecasts[name].seconds)
