"""Runs csrc/cpu under AddressSanitizer and UBSan, in a process of its own."""

import shutil
import subprocess
import sysconfig
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch

import setup
from compressed_optim.kernels import cpu
from compressed_optim.kernels.native import MAX_LISTS
from tests.kernels.emulated.arena import CACHE_LINE
from tests.kernels.emulated.machines import SOURCES, require

# Optimizing the instrumented kernels would take minutes, and could remove a faulty access.
FLAGS = [*setup.FLAGS, "-O0", "-fsanitize=address,undefined"]
FLAGS += ["-fno-sanitize-recover=all", "--param=asan-instrumentation-with-call-threshold=0"]


class SanitizerError(AssertionError):
    pass


def build(name, folder, edits=()):
    """Returns the program. An edit is a file in csrc/cpu, some text, and its replacement."""
    require(["g++"], ["g++"])
    sources = shutil.copytree(SOURCES.parent, folder / "csrc") / "cpu"
    for file, old, new in edits:
        text = (sources / file).read_text()
        assert text.count(old) == 1
        (sources / file).write_text(text.replace(old, new))
    flags = [*FLAGS, *setup.instruction_sets(sysconfig.get_platform())[name], f"-DRUN=run_{name}"]
    files = sources / f"{name}.cpp", Path(__file__).with_name("harness.cpp")
    program = folder / name
    subprocess.run(["g++", *flags, f"-I{sources}", *files, "-o", program], check=True, timeout=600)
    return program


@contextmanager
def running(program):
    log = program.with_suffix(".log")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    # The kernels allocate nothing, and the leak checker cannot run in every container.
    options = {"ASAN_OPTIONS": "detect_leaks=0:symbolize=0"}
    with (
        log.open("w") as errors,
        subprocess.Popen(program, stderr=errors, env=options, **pipes) as process,
    ):
        yield SanitizedKernels(program.name, process, log)


class SanitizedKernels(cpu.CpuKernels):
    def __init__(self, name, process, log):
        self.name, self.process, self.log = name, process, log

    def execute(self, job):
        request = _Request(job)
        with suppress(BrokenPipeError):
            self.process.stdin.write(request.encode())
            self.process.stdin.flush()
        for memory, _, written in request.buffers:
            answer = self.process.stdout.read(len(memory))
            if len(answer) < len(memory):
                self.process.wait()
                raise SanitizerError(self.log.read_text())
            if written:
                memory[:] = np.frombuffer(answer, np.uint8)


class _Request:
    """As harness.cpp reads it. Each ``add`` returns a buffer's number, or None for no buffer."""

    def __init__(self, job):
        self.buffers = []
        counts = cpu.counts(job)
        pointers = [
            self.add(job.slices.rows),
            self.add(job.table and job.table.rows),
            self.add_tensor(job.input),
            self.add_tensor(job.output),
            *(c and self.add_list(c, c.entries) for c in cpu.narrow(job)),
            *(self.add_list(each, each.rows[:, None]) for each in job.lists),
        ]
        fields = np.array([*counts, *[0] * (6 + MAX_LISTS)], np.uint64)
        self.add(fields, enumerate(pointers, start=len(counts)))

    def add(self, array, links=(), *, written=False):
        if array is None or not array.size:
            return None
        links = [link for link in links if link[1] is not None]
        self.buffers.append((array.reshape(-1).view(np.uint8), links, written))
        return len(self.buffers) - 1

    def add_tensor(self, tensor):
        if tensor is None or not tensor.numel():
            return None
        return self.add(tensor.view(-1).view(torch.uint8).numpy(), written=True)

    def add_list(self, each, table):
        width = table.shape[1]
        return self.add(
            table, [(width * n, self.add_tensor(t)) for n, t in enumerate(each.tensors)]
        )

    def encode(self):
        def words(*numbers):
            return np.array(numbers, np.uint64).tobytes()

        parts = [words(len(self.buffers))]
        for memory, links, _ in self.buffers:
            parts += [words(len(memory), memory.ctypes.data % CACHE_LINE), memory.tobytes()]
            parts += [words(len(links)), *(words(*link) for link in links)]
        return b"".join(parts)
