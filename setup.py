"""Builds the CPU kernels. They use Python's limited API and no torch, so one wheel fits all.

The CUDA kernels are compiled when they are first used, so a wheel carries their source.
"""

import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import CCompilerError

# Contraction into fused multiply-adds would make results differ between processors.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]


def instruction_sets(target: str) -> dict[str, list[str]]:
    """Each path for the target processor, with the flags that only its own file may get."""
    paths: dict[str, list[str]] = {"portable": []}
    if target.endswith("x86_64"):
        paths |= {"avx2": ["-mavx2", "-mf16c"], "avx512": ["-mavx512f"]}
    elif target.endswith(("aarch64", "arm64")):
        paths |= {"neon": []}
    return paths


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        try:
            self.build_with(ext, ["-fopenmp"])
        except CCompilerError:
            self.warn("building with OpenMP failed; trying single-threaded kernels")
            self.build_with(ext, [])

    def build_with(self, ext: Extension, threading: list[str]) -> None:
        ext.extra_compile_args = FLAGS + threading
        ext.extra_link_args = threading
        ext.extra_objects = []
        paths = instruction_sets(sysconfig.get_platform())
        if len(paths) == 1:  # another processor, or a macOS build for two at once
            ext.extra_compile_args.append("-DPORTABLE_ONLY")
        for name, flags in paths.items():
            ext.extra_objects += self.compiler.compile(
                [f"csrc/cpu/{name}.cpp"],
                output_dir=self.build_temp,
                extra_postargs=ext.extra_compile_args + flags,
            )
        super().build_extension(ext)


class BuildWithCudaSource(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            for folder in ("csrc/common", "csrc/cuda"):
                self.copy_tree(
                    folder, str(Path(self.build_lib, "compressed_optim/kernels", folder))
                )


if __name__ == "__main__":  # the tests import the flags
    setup(
        ext_modules=[
            Extension(
                "compressed_optim.kernels._native",
                sources=["csrc/cpu/module.cpp"],
                depends=sorted(str(path) for path in Path("csrc").rglob("*.*")),
                define_macros=[("Py_LIMITED_API", "0x030B0000")],
                py_limited_api=True,
                language="c++",
                optional=True,  # without a compiler, the package runs on the PyTorch reference
            )
        ],
        cmdclass={"build_ext": BuildKernels, "build_py": BuildWithCudaSource},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
