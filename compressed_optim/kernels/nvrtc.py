"""Finds NVIDIA's run-time compiler, and compiles csrc/cuda with it. None of this needs a GPU."""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

import torch

from compressed_optim.kernels.image_cache import cached

_HERE = Path(__file__).resolve().parent
# A wheel has its own copy. An editable install and a plain checkout use the checkout's.
SOURCE = (_HERE if (_HERE / "csrc").is_dir() else _HERE.parents[1]) / "csrc/cuda/kernels.cu"

# Each operation must round as it does on a CPU, or replicas on different machines diverge.
OPTIONS = ["--std=c++17", "--fmad=false", "--prec-div=true", "--prec-sqrt=true", "--ftz=false"]

# By CUDA's major version: where NVIDIA's wheel puts the library, and that wheel.
_WHEELS = {
    13: ("nvidia/cu13/lib", "nvidia-cuda-nvrtc==13.*"),
    12: ("nvidia/cuda_nvrtc/lib", "nvidia-cuda-nvrtc-cu12"),
}


class CudaError(RuntimeError):
    """NVRTC or the driver is missing, or reported a failure."""


class Compiled(NamedTuple):
    image: bytes  # a cubin, or PTX
    log: str


def _majors() -> list[int]:
    """Torch's own comes first, because the driver is known to run what that compiles."""
    own = [int(torch.version.cuda.split(".")[0])] if torch.version.cuda else []
    return list(dict.fromkeys([*own, *_WHEELS]))


def install_advice() -> str:
    major = next(major for major in _majors() if major in _WHEELS)
    return (
        f'Install NVRTC with `pip install "{_WHEELS[major][1]}"`, which is the extra cuda{major}.'
    )


def _places(major: int) -> Iterator[str]:
    name = f"libnvrtc.so.{major}"
    wheel = _WHEELS[major][0] if major in _WHEELS else f"nvidia/cu{major}/lib"
    yield from (str(Path(folder, wheel, name).absolute()) for folder in sys.path)
    yield name  # wherever the loader finds it, as in a conda environment or a container
    for toolkit in (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"):
        if toolkit:
            yield str(Path(toolkit, "lib64", name))


def compilers() -> Iterator["Compiler"]:
    """One for each major version of CUDA that is installed, the best first."""
    for major in _majors():
        for place in _places(major):
            try:
                compiler = _open(place)
            except OSError:
                continue
            yield compiler
            break


class Compiler:
    def __init__(self, place: str) -> None:
        self._library = ctypes.CDLL(place)
        self._library.nvrtcGetErrorString.restype = c_char_p
        major, minor, count = c_int(), c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        self.version = major.value, minor.value
        # NVRTC asks the loader for this by name, which may not look beside it.
        builtins = Path(place).with_name(f"libnvrtc-builtins.so.{major.value}.{minor.value}")
        if builtins.is_absolute() and builtins.exists():
            ctypes.CDLL(str(builtins))
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        known = (c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", known)
        self.architectures: list[int] = list(known)
        self._images: dict[int, bytes] = {}

    def image_for(self, architecture: int) -> bytes:
        """The kernels for a GPU (90 is an H100): a cubin, or PTX if NVRTC does not know it."""
        if architecture not in self._images:
            older = [known for known in self.architectures if known <= architecture]
            if not older:
                raise CudaError(f"NVRTC {self.version[0]} cannot compile for sm_{architecture}")
            target = f"sm_{architecture}" if architecture in older else f"compute_{max(older)}"
            sources = sorted([SOURCE, *SOURCE.parents[1].glob("*/*.h")])
            recipe = self.version, target, OPTIONS, [path.read_bytes() for path in sources]
            self._images[architecture] = cached(recipe, lambda: self.compile(target).image)
        return self._images[architecture]

    def compile(self, target: str, *extra: str, source: Path = SOURCE) -> Compiled:
        """A cubin for a target such as ``sm_90``, or PTX for one such as ``compute_90``."""
        words = [
            *OPTIONS,
            f"--gpu-architecture={target}",
            f"--include-path={source.parent}",
            *extra,
        ]
        options = (c_char_p * len(words))(*map(os.fsencode, words))
        program = c_void_p()
        text, name = source.read_bytes(), source.name.encode()
        self._call("nvrtcCreateProgram", byref(program), text, name, 0, None, None)
        try:
            status = self._library.nvrtcCompileProgram(program, len(options), options)
            log = self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status:
                raise CudaError(f"NVRTC could not compile {source} for {target}:\n{log}")
            return Compiled(self._output(program, "CUBIN" if "sm_" in target else "PTX"), log)
        finally:
            self._call("nvrtcDestroyProgram", byref(program))

    def _output(self, program: c_void_p, kind: str) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{kind}Size", program, byref(size))
        output = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{kind}", program, output)
        return output.raw

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            reason = self._library.nvrtcGetErrorString(status).decode()
            raise CudaError(f"{function} failed: {reason}")


_open = functools.cache(Compiler)
