"""The metrics and their events on each disk, and rank 0's progress bar and summary."""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from torch import Tensor
from tqdm import tqdm

from compressed_optim.checkpoints import store
from compressed_optim.cli.doctor.model import Link
from compressed_optim.cli.doctor.quantities import show_bandwidth
from compressed_optim.cli.launch.task import World
from compressed_optim.cli.train.folder import METRICS_FILE, PLOT_FILE, TENSORBOARD
from compressed_optim.cli.train.job import Job
from compressed_optim.warnings import warn

Record = dict[str, Any]  # one line of metrics.jsonl
SLOW_LINE_RATE = 100e6


class Logger(Protocol):
    def add(self, record: Record) -> None: ...

    def close(self) -> None: ...


class Report:
    def __init__(self, job: Job, *, shown: bool) -> None:
        self._job, self._visible, self._has_gaps = job, shown, False
        self._runs: dict[str, list[Record]] = {}
        self._metrics = job.out / METRICS_FILE
        self._shown: list[str] = []
        if job.resume and self._metrics.exists():
            for line in self._metrics.read_bytes().splitlines():
                with suppress(ValueError):  # a kill can cut the last line short
                    record = json.loads(line)
                    self._runs.setdefault(record["optimizer"], []).append(record)

    def before(self, optimizer: str, step: int) -> list[Record]:
        return [record for record in self._runs.get(optimizer, []) if record["step"] < step]

    def begin(self, optimizer: str, earlier: list[Record]) -> None:
        """The steps that follow these will be reported, whether or not they were before."""
        self._runs[optimizer] = earlier
        self._shown.append(optimizer)
        self._rewrite()
        self._loggers: list[Logger] = []
        if self._job.tensorboard:
            from compressed_optim.cli.train.board import Board  # tensorboard is an extra

            self._loggers.append(Board(self._job.out / TENSORBOARD / optimizer, earlier))
        if self._job.wandb and self._visible:
            from compressed_optim.cli.train.wandb_run import WandbRun  # and so is wandb

            self._loggers.append(WandbRun(self._job.out, optimizer, self._job.settings(), earlier))
        self._bar = tqdm(
            desc=f"{optimizer:12}",
            initial=earlier[-1]["step"] if earlier else 0,
            disable=not self._visible,
            total=self._job.steps,
            bar_format="{desc} {bar} {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]",
            mininterval=0.2 if sys.stderr.isatty() else 10,
        )

    def add(self, record: Record) -> None:
        self._runs[record["optimizer"]].append(record)
        with self._writing(), self._metrics.open("a") as file:
            file.write(_line(record))
        for logger in self._loggers:
            logger.add(record)
        sent = record["bytes_sent"] / 1e6
        status = f"loss {record['loss']:.3f}, {record['phase']}, {sent:.0f} MB sent"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update(record["step"] - self._bar.n)

    def sync(self) -> None:
        """Before a checkpoint, whose steps will never be taken again."""
        if self._has_gaps:
            self._rewrite()
        with self._writing():
            store.sync(self._metrics)

    def end(self) -> None:
        self._bar.close()
        for logger in self._loggers:
            logger.close()
        self._rewrite()  # the lines of an extended run go before its baseline's

    def finish(self, parameters: list[Tensor], world: World) -> None:
        job, runs = self._job, {name: self._runs[name] for name in self._shown}
        if job.plot and all(runs.values()):
            from compressed_optim.cli.train.plot import plot  # matplotlib is an extra

            plot(runs, job.out / PLOT_FILE)
        if not self._visible:
            return
        if job.lighthouse:  # this host's records may have gaps, and may not reach the end
            (records,) = runs.values()
            print(f"\nThe run has taken its {job.steps:,} steps.")
            for last in [record for record in records if "validation_loss" in record][-1:]:
                print(f"Validation loss after step {last['step']:,}: {last['validation_loss']:.4f}")
            print(f"Results are in {job.out}")
            return
        finals = [_final(records) for records in runs.values()]
        model = f"{job.pretrained.name}, a model" if job.pretrained else "GPT"
        size = f"{sum(p.numel() for p in parameters):,} parameters"
        if job.pretrained and job.pretrained.lora:
            size += f" ({sum(p.numel() for p in parameters if p.requires_grad):,} in its adapter)"
        print(
            f"\n{model} of {size}, {job.steps:,} steps, {job.world_size} "
            f"rank(s) on {world.device.type} over {world.transport.name}, "
            f"{finals[0]['kernel']} kernels"
            + ("" if job.precision == "fp32" else f", {job.precision} autocast")
        )
        print(summary(finals))
        # In a hierarchy ranks share a link, and the baseline's bytes are counted otherwise.
        if job.world_size > 1 and not finals[0]["hierarchical"]:
            print(on_a_slow_link(finals, job.world_size))
        print(f"Results are in {job.out}")

    def _rewrite(self) -> None:
        lines = (_line(record) for records in self._runs.values() for record in records)
        with self._writing():
            store.write(self._metrics, "".join(lines).encode())
            self._has_gaps = False

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A full disk must not end the run. The file is written anew before the next checkpoint."""
        try:
            yield
        except OSError as error:
            if not self._has_gaps:
                warn(f"The run goes on, but {self._metrics} cannot be written: {error.strerror}.")
            self._has_gaps = True


def _line(record: Record) -> str:
    """JSON has no spelling for the loss of a run that has diverged."""
    broken = [k for k, v in record.items() if isinstance(v, float) and not math.isfinite(v)]
    return json.dumps(record | dict.fromkeys(broken)) + "\n"


def _final(records: list[Record]) -> Record:
    """The last record. Local steps send nothing, so they share the bits of the last exchange."""
    exchanges = [-1, *(n for n, record in enumerate(records) if record["phase"] != "local")]
    if len(exchanges) == 1:  # every step was local
        return records[-1] | {"steps_per_exchange": 1}
    window = exchanges[-1] - exchanges[-2]
    bits = records[exchanges[-1]]["bits_per_parameter"] / window
    return records[-1] | {"bits_per_parameter": bits, "steps_per_exchange": window}


def summary(finals: list[Record]) -> str:
    """A table of each run's last record, and how the first compares with the baseline."""
    lines = ["optimizer     validation loss  MB sent per rank  bits/parameter, last step  seconds"]
    lines += [
        f"{r['optimizer']:13}{r['validation_loss']:16.4f}{r['bytes_sent'] / 1e6:18.1f}"
        f"{r['bits_per_parameter']:27.2f}{r['seconds']:9.1f}"
        for r in finals
    ]
    lines += [
        f"{r['optimizer']} skipped {r['skipped_steps']} step(s) whose gradients were not finite."
        for r in finals
        if r["skipped_steps"]
    ]
    if (window := finals[0]["steps_per_exchange"]) > 1:
        lines.append(f"The bits of the last exchange are spread over its {window} steps.")
    if hierarchical := finals[0]["hierarchical"]:
        lines.append(
            f"{finals[0]['optimizer']} ran hierarchically, so its traffic counts only what a rank "
            "sends to other hosts."
        )
    if len(finals) == 2 and finals[0]["bits_per_parameter"] and finals[1]["validation_loss"]:
        loss, total, last = (
            finals[0][key] / finals[1][key] if finals[1][key] else math.nan
            for key in ("validation_loss", "bytes_sent", "bits_per_parameter")
        )
        traffic = f"traffic 1/{1 / total:.1f} over the run, 1/{1 / last:.1f} in the last step"
        baseline = finals[1]["optimizer"]
        if hierarchical:
            traffic = f"{baseline}'s traffic includes what stays within a host"
        lines.append(f"Against {baseline}: loss {loss - 1:+.2%}; {traffic}.")
    return "\n".join(lines)


def on_a_slow_link(finals: list[Record], ranks: int) -> str:
    """Each run's measured seconds, and those that its bytes would add."""
    link = Link.nominal(ranks, 0.0, SLOW_LINE_RATE)
    times = {r["optimizer"]: r["seconds"] + link.travel(r["bytes_sent"]) for r in finals}
    each = " and ".join(f"{name} {seconds:,.1f} s" for name, seconds in times.items())
    ours, *baseline = times.values()
    gain = f", a speed-up of {baseline[0] / ours:.1f}" if baseline else ""
    return f"Time on a link of {show_bandwidth(SLOW_LINE_RATE)} (modelled): {each}{gain}."
