"""The passes over memory that make up a step: one interface, and a back end per device."""

import functools
import importlib
import os

import torch

from compressed_optim.kernels.cpu import CpuKernels
from compressed_optim.kernels.cuda import CudaKernels
from compressed_optim.kernels.interface import Kernels
from compressed_optim.kernels.nvrtc import CudaError
from compressed_optim.kernels.reference import ReferenceKernels
from compressed_optim.warnings import warn

OVERRIDE = "COMPRESSED_OPTIM_KERNELS"

_warn_once = functools.cache(warn)


def select(device: torch.device) -> Kernels:
    """The fastest kernels for ``device``, unless the environment names others."""
    wanted = os.environ.get(OVERRIDE)
    if wanted == ReferenceKernels.name:
        return ReferenceKernels()
    native = _native_kernels(device, wanted)
    if not wanted:
        return next(iter(native.values()), ReferenceKernels())
    if wanted not in native:
        choices = ", ".join([*native, ReferenceKernels.name])
        raise ValueError(f"{OVERRIDE} is {wanted!r}, but the kernels here are: {choices}")
    return native[wanted]


def _native_kernels(device: torch.device, wanted: str | None) -> dict[str, Kernels]:
    """The native kernels by name, fastest first. Says so if there are none."""
    fallback = "so steps run on the PyTorch reference, which is slow"
    kind = "ROCm" if device.type == "cuda" and torch.version.hip else device.type
    if kind == "cuda":
        try:
            return {CudaKernels.name: CudaKernels(device)}
        except CudaError as error:
            if wanted == CudaKernels.name:
                problem = f"{OVERRIDE} is {wanted!r}, but those kernels cannot run: {error}"
                raise CudaError(problem) from error
            _warn_once(f"compressed-optim's CUDA kernels cannot run, {fallback}: {error}")
            return {}
    if kind != "cpu":
        _warn_once(f"compressed-optim has no native kernels for {kind}, {fallback}.")
        return {}
    try:
        # Torch is imported by now, so the extension shares its OpenMP thread pool.
        native = importlib.import_module("compressed_optim.kernels._native")
    except ImportError as error:
        _warn_once(
            f"compressed-optim's native kernels are missing ({error}), {fallback}. "
            "Install a C++ compiler, then reinstall the package with pip's --no-cache-dir."
        )
        return {}
    if not native.threaded() and torch.get_num_threads() > 1:
        _warn_once("compressed-optim was built without OpenMP, so its kernels use one thread.")
    return {name: CpuKernels(name, native.run) for name in native.instruction_sets()}
