"""Runs csrc/cuda on the host, behind a stand-in for the driver, through the real launch code."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import torch

import setup
from compressed_optim.kernels import driver, nvrtc
from compressed_optim.kernels.cuda import CudaKernels
from tests.kernels.emulated.machines import require, unavailable

HERE = Path(__file__).parent
FLAGS = [*setup.FLAGS, "-fPIC", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-Wno-psabi"]
_own_compiler = functools.cache(nvrtc.Compiler)  # whose images no other test gets


def compiler(major=None):
    """The best NVRTC, or that of one version of CUDA."""
    for found in nvrtc.compilers():
        if major in (None, found.version[0]):
            return found
    return unavailable(f"NVRTC {major or ''} is missing: install the extra dev")


@functools.cache
def _workshop():
    """A folder that lasts as long as this process, with all but the kernels compiled in it."""
    require(["g++"], ["g++"])
    folder = tempfile.TemporaryDirectory()
    sources = HERE / "machine.cpp", HERE / "driver.cpp"
    _compile(folder.name, "-O1", f"-I{nvrtc.SOURCE.parent}", "-c", *sources)
    return folder


def _compile(folder, *arguments):
    done = subprocess.run(["g++", *FLAGS, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@functools.cache
def build(mutation=None):
    """The library's path. A mutation is a file in csrc/cuda, some text, and its replacement."""
    workshop = _workshop().name
    folder = Path(tempfile.mkdtemp(dir=workshop))
    sources = shutil.copytree(nvrtc.SOURCE.parents[1], folder / "csrc") / "cuda"
    if mutation:
        name, old, new = mutation
        text = (sources / name).read_text()
        assert text.count(old) == 1
        (sources / name).write_text(text.replace(old, new))
    kernels = "-include", HERE / "language.h", "-x", "c++", sources / nvrtc.SOURCE.name
    library = folder / "libcuda.so"
    speed = "-O0" if mutation else "-O1"
    _compile(workshop, speed, "-shared", "machine.o", "driver.o", *kernels, "-ldl", "-o", library)
    return str(library)


class Emulator:
    """Takes the place of the driver, and of torch's current streams, for one test."""

    def __init__(self, monkeypatch, mutation=None):
        # The stand-in only looks up names in the image, so optimizing it would waste ten seconds.
        if compiler().version >= (12, 9):
            monkeypatch.setattr(nvrtc, "OPTIONS", [*nvrtc.OPTIONS, "--Ofast-compile=max"])
            monkeypatch.setattr(nvrtc, "_open", _own_compiler)
        path = build(mutation)
        self.library = ctypes.CDLL(path)
        self.library.allow.argtypes = ctypes.c_void_p, ctypes.c_size_t
        self.library.bytes_moved.restype = ctypes.c_size_t
        self.streams = {0: 0, 1: 0}  # by device
        monkeypatch.setattr(driver, "LIBRARY", path)
        monkeypatch.setattr(driver, "load", functools.cache(driver.Module))
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", self.streams.get, raising=False)

    def read(self, name):
        return ctypes.c_int64.in_dll(self.library, name).value

    def kernels(self, ordinal=0):
        return EmulatedKernels(self.library, ordinal)


class EmulatedKernels(CudaKernels):
    """On CPU tensors. It tells the emulator what memory a launch may reach, to the byte."""

    _turn = threading.Lock()

    def __init__(self, library, ordinal):
        super().__init__(torch.device("cpu", ordinal))
        self.device, self._library = torch.device("cpu"), library

    def _launch(self, name, blocks, job):
        with self._turn:
            lists = filter(None, [*job.lists, job.mirror])
            for tensor in (job.input, job.output, *(t for c in lists for t in c.tensors)):
                if tensor is not None:
                    self._library.allow(tensor.data_ptr(), tensor.nbytes)
            super()._launch(name, blocks, job)

    def _address(self, table, lay_out, place):
        address = super()._address(table, lambda t: lay_out(t).copy(), place)
        self._library.allow(address, table.uploads[place][1].nbytes)
        return address
