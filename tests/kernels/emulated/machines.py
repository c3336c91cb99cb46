"""Builds one instruction set's kernels with setup.py's flags, and runs images on them."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import setup
from tests.kernels.emulated import arena

HERE = Path(__file__).parent
SOURCES = Path(setup.__file__).parent / "csrc" / "cpu"
TIMEOUT = 120  # seconds for one command

# What setuptools adds from Python's own build, less the flags that are for the host's processor.
PYTHON_FLAGS = ["-fPIC", "-fwrapv"]


def require(programs, packages):
    missing = [program for program in programs if not shutil.which(program)]
    if missing:
        unavailable(f"no {', '.join(missing)}: install Debian's {' '.join(packages)}")


def unavailable(reason):
    """Skips, except in CI, which has installed everything."""
    in_ci = os.environ.get("CI") == "true"
    if in_ci and (sys.platform, platform.machine()) == ("linux", "x86_64"):
        pytest.fail(reason)
    pytest.skip(reason)


class Machine:
    target: str
    programs: tuple[str, ...]  # the compiler comes first
    packages: tuple[str, ...]

    def __init__(self, folder):
        require(self.programs, self.packages)
        self.folder = folder

    def call(self, *command, **environment):
        done = subprocess.run(
            command,
            cwd=self.folder,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=TIMEOUT,
        )
        assert done.returncode == 0, f"{command[0]} ended with {done.returncode}:\n{done.stdout}"

    def compile(self, *arguments):
        self.call(self.programs[0], *PYTHON_FLAGS, *setup.FLAGS, *arguments)

    def link(self, name, harness, flags):
        """Links an instruction set's file and a harness into the program ``kernels``."""
        own_flags = setup.instruction_sets(self.target)[name]
        self.compile(*flags, *own_flags, "-c", SOURCES / f"{name}.cpp")
        macros = [f"-DRUN=run_{name}", f"-DARENA={arena.ADDRESS}", f"-DCAPACITY={arena.CAPACITY}"]
        self.compile(
            *flags, *macros, f"-I{SOURCES}", f"{name}.o", *harness, "-static", "-o", "kernels"
        )


class Qemu(Machine):
    """64-bit Arm Linux, in user mode."""

    target = "linux-aarch64"
    programs = ("aarch64-linux-gnu-g++", "qemu-aarch64")
    packages = ("g++-aarch64-linux-gnu", "qemu-user")

    def build(self, name):
        self.link(name, [HERE / "linux.cpp"], ["-fopenmp"])

    def run(self, image):
        file = self.folder / "arena"
        file.write_bytes(image)
        # The oldest kind of core, so that an instruction from a later extension faults.
        self.call("qemu-aarch64", "-cpu", "cortex-a53", "kernels", file)
        return file.read_bytes()


class Bochs(Machine):
    """A PC with AVX-512, which QEMU lacks. It has no operating system, and so no threads."""

    target = "linux-x86_64"
    programs = ("x86_64-linux-gnu-g++", "x86_64-linux-gnu-objcopy", "bochs")
    packages = ("g++", "bochs", "bochs-term")

    def build(self, name):
        harness = [HERE / "boot.S", HERE / "bare_metal.cpp", "-nostdlib", "-T", HERE / "rom.ld"]
        # The ROM lies above 2 GiB, where the linker cannot turn a load into a signed immediate.
        self.link(name, [*harness, "-Wl,--no-relax"], ["-fno-stack-protector"])
        self.call("x86_64-linux-gnu-objcopy", "-O", "binary", "kernels", "rom.bin")

    def run(self, image):
        result = self.folder / "arena.out"
        result.unlink(missing_ok=True)
        (self.folder / "arena.in").write_bytes(image)
        script = f'continue\nwritemem "{result.name}" {arena.ADDRESS} {len(image)}\nquit\n'
        (self.folder / "debugger").write_text(script)
        settings = {"ARENA": hex(arena.ADDRESS), "TERM": "dumb"}
        self.call("bochs", "-q", "-f", HERE / "bochsrc", "-rc", "debugger", **settings)
        return result.read_bytes()
