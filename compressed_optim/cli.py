"""The ``compressed-optim`` command."""

import argparse
import os
import sys
from importlib.metadata import version
from pathlib import Path

from compressed_optim.notices import show_as_lines
from compressed_optim.train import job, launch

USAGE_ERROR = 2
INTERRUPTED = 130


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    show_as_lines(quiet=os.environ.get("LOCAL_RANK", "0") != "0")
    try:
        try:
            prepared = job.prepare(
                args.config, args.data, args.out, args.steps, args.nproc, args.seed, args.compare
            )
        except (ValueError, OSError) as error:
            print(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)
            return USAGE_ERROR
        return launch.launch(prepared)
    except KeyboardInterrupt:
        print("\ninterrupted", file=sys.stderr)
        return INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "compressed-optim", description="1-bit optimizers for PyTorch."
    )
    parser.add_argument("--version", action="version", version=version("compressed-optim"))
    about = "Train a small GPT on local ranks, or on those that torchrun started."
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser("train", help=about, description=about)
    add = train.add_argument
    add("--config", type=Path, metavar="FILE", help="a JSON config (default: OneBitAdam)")
    add("--nproc", type=int, metavar="N", help=f"local ranks (default: {job.DEFAULT_RANKS})")
    add(
        "--data",
        type=Path,
        metavar="FILE_OR_FOLDER",
        help="UTF-8 text (default: Python's standard library)",
    )
    add("--steps", type=int, metavar="N", default=job.DEFAULT_STEPS, help="(default: %(default)s)")
    add("--out", type=Path, metavar="FOLDER", help="for the results (default: runs/DATE-TIME)")
    add("--seed", type=int, metavar="N", default=0, help="of the weights and batches (default: 0)")
    add("--compare", action="store_true", help="also train with exact AdamW, and show both")
    return parser
