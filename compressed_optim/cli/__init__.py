"""The ``compressed-optim`` command."""

import argparse
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from compressed_optim.cli.doctor.command import DEFAULT_STEPS, Doctor, workload
from compressed_optim.cli.doctor.plan import DEFAULT_HOSTS, DEFAULT_LATENCY, plan
from compressed_optim.cli.launch.rank import BAD_INPUT, INTERRUPTED, USAGE_ERROR, complain
from compressed_optim.cli.launch.start import DEFAULT_RANKS, refuse, start
from compressed_optim.cli.launch.task import DEVICES, LaunchOptions, Task
from compressed_optim.cli.train import job
from compressed_optim.cli.train.command import Training
from compressed_optim.comm.connect import BACKENDS
from compressed_optim.comm.launchers import detect
from compressed_optim.config.check import check


def main(argv: list[str] | None = None) -> int:
    try:
        try:
            args = _parser().parse_args(argv)
        except _UsageError as error:
            return refuse(error)
        if args.command == "check":
            return check(args.file, args.steps, args.world_size)
        if args.command == "doctor" and {args.bandwidth, args.latency, args.hosts} != {None}:
            return _plan(args)
        alone = getattr(args, "lighthouse", None) is not None
        return start(partial(args.prepare, args), args.nproc, args.local_rank, alone=alone)
    except BAD_INPUT as error:
        complain(error)
        return USAGE_ERROR
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        return INTERRUPTED


def _training(args: argparse.Namespace, world_size: int) -> Task:
    basics = args.config, args.data, args.out, args.steps, world_size, args.seed, args.compare
    named = {"model": args.model, "window": args.window, "tensorboard": args.tensorboard}
    named |= {name: getattr(args, name) for name in ("lighthouse", "column", "lora", "wandb")}
    prepared = job.prepare(*basics, args.resume, args.save_every, args.timeout, **named)
    return Training(prepared, args.device, args.out)


def _doctor(args: argparse.Namespace, world_size: int) -> Task:
    asked = workload(args.parameters, args.step_time, args.steps)
    if asked and world_size == 1:
        raise ValueError("a forecast needs a link, so at least two ranks, or else --bandwidth")
    return Doctor(LaunchOptions(args.device, args.backend, args.cuda_aware), asked)


def _plan(args: argparse.Namespace) -> int:
    planning = "--bandwidth, --latency and --hosts plan a run without ranks"
    if (launch := detect()) and launch.world_size > 1:
        return refuse(ValueError(f"{planning}; drop them to measure the link, or the launcher"))
    if args.nproc is not None or args.backend != "auto" or args.cuda_aware:
        raise ValueError(f"{planning}, so they cannot go with --nproc, --backend or --cuda-aware")
    asked = workload(args.parameters, args.step_time, args.steps)
    print(plan(asked, args.bandwidth, args.latency, args.hosts, args.device))
    return 0


class _UsageError(ValueError):
    """Raised in place of argparse's exit, since other ranks may be waiting for this one."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("compressed-optim", description="1-bit optimizers for PyTorch.")
    parser.add_argument("--version", action="version", version=version("compressed-optim"))
    _add_local_rank(parser, default=None)  # deepspeed puts it before the command
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, about: str, prepare: object) -> argparse.ArgumentParser:
        about += ", on local ranks or on those of torchrun, mpiexec, deepspeed or srun."
        command = commands.add_parser(name, help=about, description=about)
        command.set_defaults(prepare=prepare)
        add = command.add_argument
        add("--nproc", type=int, metavar="N", help=f"local ranks (default: {DEFAULT_RANKS})")
        add("--device", choices=DEVICES, default="auto", help="auto: cuda if each rank has a GPU")
        _add_local_rank(command, default=argparse.SUPPRESS)
        return command

    add = command("train", "Train a small GPT or fine-tune a model", _training).add_argument
    add(
        "--model",
        metavar="NAME_OR_FOLDER",
        help="a Hugging Face causal language model to fine-tune (default: a new small GPT)",
    )
    add("--config", type=Path, metavar="FILE", help="a JSON config (default: OneBitAdam)")
    add(
        "--data",
        type=Path,
        metavar="FILE_OR_FOLDER",
        help="text, JSON, JSONL, CSV, TSV, Parquet or nanoGPT's .bin, compressed or not "
        "(default: Python's standard library)",
    )
    add("--column", metavar="NAME", help="of a table, to train on (default: messages, or text)")
    add("--lora", type=int, metavar="RANK", help="train only a LoRA adapter of --model")
    add(
        "--window",
        type=int,
        metavar="TOKENS",
        help=f"in each sequence (default: {job.CONTEXT}, or with --model up to 256)",
    )
    add("--steps", type=int, metavar="N", default=job.DEFAULT_STEPS, help="(default: %(default)s)")
    add("--out", type=Path, metavar="FOLDER", help="for the results (default: runs/DATE-TIME)")
    add("--seed", type=int, metavar="N", default=0, help="of the weights and batches (default: 0)")
    add(
        "--compare",
        action="store_true",
        help="also train with exact AdamW (or LAMB), and show both",
    )
    add(
        "--resume",
        action="store_true",
        help="go on from the checkpoint in --out (default: the newest in runs/)",
    )
    add(
        "--save-every",
        type=int,
        metavar="STEPS",
        default=job.DEFAULT_SAVE_EVERY,
        help="between checkpoints; 0: only at the end and on SIGTERM (default: %(default)s)",
    )
    add(
        "--tensorboard", action="store_true", help="also write the metrics to tensorboard/ in --out"
    )
    add("--wandb", action="store_true", help="also log the metrics to Weights & Biases")
    add(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="to wait for a stalled rank (default: the config's, or else the transport's)",
    )
    add(
        "--lighthouse",
        metavar="HOST[:PORT]",
        help="train with the hosts that meet at torchft's lighthouse there, with OneBitDiLoCo",
    )

    doctor = command("doctor", "Check the set-up, measure the link and forecast a run", _doctor)
    add = doctor.add_argument
    add("--parameters", metavar="COUNT", help="of your model, such as 124M or 1.5e9")
    add("--step-time", metavar="TIME", help="of its forward and backward passes, such as 350ms")
    add("--steps", metavar="COUNT", help=f"of the whole run (default: {DEFAULT_STEPS})")
    add("--backend", choices=BACKENDS, default="auto", help="as a config's comm_backend_name")
    add("--cuda-aware", action="store_true", help="as a config's cuda_aware")
    about = "Describe the link, and no ranks start. --device auto then goes by --step-time."
    add = doctor.add_argument_group(
        "to plan a run before any host is connected", about
    ).add_argument
    add("--bandwidth", metavar="RATE", help="of each host, each way, such as 50Mbit or 1Gbps")
    add(
        "--latency",
        metavar="TIME",
        help=f"a round trip, as ping shows (default: {DEFAULT_LATENCY})",
    )
    add("--hosts", type=int, metavar="N", help=f"(default: {DEFAULT_HOSTS})")

    about = "Print a config with its defaults filled in, and say how many steps will be exact."
    add = commands.add_parser("check", help=about, description=about).add_argument
    add("file", type=Path, metavar="FILE", help="a JSON config")
    add("--steps", type=int, metavar="N", help="of the run (default: the scheduler's total)")
    add("--world-size", type=int, metavar="N", help="the number of ranks, for the batch sizes")
    return parser


def _add_local_rank(parser: argparse.ArgumentParser, default: object) -> None:
    names = "--local_rank", "--local-rank"
    parser.add_argument(*names, type=int, metavar="N", default=default, help="passed by launchers")
