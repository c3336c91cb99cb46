"""A compressed step's own computation beside fused AdamW's, and each large kernel's bandwidth.

On the CPU it times a transformer of 12.6M parameters on its real gradients. On a GPU, or with
--models, it times tensors of GPT-2's shapes. --host times the host's part without a GPU.
"""

import argparse
import gc
from collections.abc import Iterator

import torch

from benchmarks.harness import save
from benchmarks.steps import mirrored, threaded
from benchmarks.steps.figures import Figures, show

STEP_TARGET, BANDWIDTH_TARGET, HOST_TARGET = 1.25, 0.8, 1


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=40)
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument(
        "--models", nargs="+", choices=mirrored.MODELS, help="on a GPU, 124M and 1B"
    )
    subject.add_argument("--threads", type=int, nargs="+", help="for the transformer; 1 and 2")
    subject.add_argument("--host", choices=mirrored.MODELS, help="against a driver that is idle")
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("quartiles need at least two rounds")
    if args.device == "cuda" and args.threads:
        parser.error("--threads is for the CPU")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. To try the script itself: --models toy")
    return args


def measure(args: argparse.Namespace) -> Iterator[tuple[str, Figures]]:
    on_gpu = args.device == "cuda"
    if not (on_gpu or args.models):
        yield from threaded.measure(args.threads or [1, 2], args.rounds).items()
        return
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    for name in args.models or ["124M", "1B"]:
        gc.collect()
        torch.cuda.empty_cache()
        needed = mirrored.BYTES_PER_PARAMETER * mirrored.MODELS[name].size()
        if on_gpu and torch.cuda.mem_get_info(device)[0] < needed:
            print(f"\n{name} is left out: it needs {needed / 2**30:.0f} GiB of free GPU memory.")
            continue
        yield name, mirrored.measure(mirrored.MODELS[name], device, args.rounds)


def show_host(figures: dict[str, float]) -> None:
    print(f"  The host in a compressed step, mean to step {mirrored.HOST_STEPS}", end=" ")
    print(f"(target at 124M: {HOST_TARGET} ms in all)")
    for name, value in figures.items():
        print(f"    {name:32}{value:7.2f}")


def main() -> None:
    args, runs = arguments(), {}
    if args.host:
        show_host(mirrored.host_without_a_gpu(mirrored.MODELS[args.host]))
        return
    device = torch.cuda.get_device_name(0) if args.device == "cuda" else "CPU"
    for name, figures in measure(args):
        runs[name] = figures
        print(f"\n{name} on {device}, {figures['kernel']} kernels, medians")
        show({f"{optimizer}, ms": ms for optimizer, ms in figures["step_ms"].items()})
        show({f"OneBitAdam / fused (target {STEP_TARGET})": figures["ratio"]})
        print(f"  Bandwidth over a copy's (target on a GPU {BANDWIDTH_TARGET})")
        show({f"  {kernel}": row for kernel, row in figures["bandwidth_over_copy"].items()})
        if "host" in figures:
            show_host(figures["host"])
    save(f"kernels-{args.device}", {"device": device, "runs": runs})


if __name__ == "__main__":
    main()
