"""What NVRTC makes of the kernels, for GPUs that this machine need not have."""

import functools
import re
import shutil

import pytest

from compressed_optim.kernels import nvrtc
from compressed_optim.kernels.cuda import KERNELS, STATISTICS_TOTALS
from tests.kernels.cuda_emulator import compiler

NAMES = {*KERNELS.values(), STATISTICS_TOTALS}

# Each kernel's streams of 32-bit and of 16-bit elements: (loads, stores). Gradients count as both.
STREAMS = {
    "statistics": ((1, 1), (0, 0)),
    "adamw": ((4, 2), (3, 1)),
    "pack_float": ((2, 1), (1, 0)),
    "pack_half": ((1, 2), (0, 1)),
    "pack_update": ((2, 4), (1, 1)),
    "unpack": ((0, 0), (1, 0)),
    "apply_update": ((1, 1), (1, 1)),
    "find_nonzero": ((2, 1), (0, 0)),
    "follow": ((1, 1), (1, 0)),
    "reflect": ((1, 0), (0, 1)),
    "pack_variance": ((2, 1), (0, 1)),
    "average_variance": ((0, 1), (0, 1)),
    "store_bfloat16": ((0, 1), (0, 1)),
    "store_float": ((1, 0), (1, 0)),
    "collect": ((1, 1), (1, 0)),
}


@functools.cache
def ptx_by_kernel(major):
    """Asks for a GPU from the future, which is what gets PTX."""
    text = compiler(major).image_for(990).decode()
    assert f".target sm_{max(compiler(major).architectures)}" in text
    return {entry.partition("(")[0]: entry for entry in text.split(".entry ")[1:]}


@pytest.mark.slow
@pytest.mark.parametrize(("major", "target"), [(12, "sm_70"), (12, "sm_80"), (13, "sm_90")])
def test_every_kernel_compiles_without_warnings_or_spills(major, target):
    options = ["--ptxas-options=--verbose"]
    if compiler(major).version >= (12, 9):  # from its cache, it would have nothing to report
        options += ["--no-cache"]
    image, log = compiler(major).compile(target, *options)
    assert image.startswith(b"\x7fELF")
    assert "warning" not in log.replace("warning: Architectures prior to", "")
    pattern = r"properties for (\w+)\n.* (\d+) bytes stack frame, (\d+) bytes spill stores"
    found = {name: (stack, spilled) for name, stack, spilled in re.findall(pattern, log)}
    assert found == dict.fromkeys(NAMES, ("0", "0"))


@pytest.mark.slow
@pytest.mark.parametrize("major", [12, 13])
def test_whole_rows_move_in_single_global_accesses(major):
    kernels = ptx_by_kernel(major)
    assert set(kernels) == NAMES
    for name, code in kernels.items():
        spaces = set(re.findall(r"\b(?:ld|st)\.(\w+)", code))
        assert spaces <= {"global", "param", "shared"}, name
    for name, streams in STREAMS.items():
        for verb, counts in zip(("ld", "st"), streams, strict=True):
            for width, count in zip(("v4", "v2"), counts, strict=True):
                accesses = re.findall(rf"\b{verb}\.global\.{width}\.[ubf]32", kernels[name])
                assert len(accesses) >= 8 * count, (name, verb, width)


@pytest.mark.slow
@pytest.mark.parametrize("major", [12, 13])
def test_arithmetic_rounds_as_it_does_on_a_cpu(major):
    code = "".join(ptx_by_kernel(major).values())
    assert not re.search(r"\.(ftz|approx|full)\b", code)
    # Without .rn, the assembler would be free to fuse a product with a sum.
    used = set(re.findall(r"\b((?:add|sub|mul|fma|mad|div|rcp|sqrt)[.a-z]*)\.f32", code))
    assert used - {"rcp.rn"} == {"add.rn", "sub.rn", "mul.rn", "div.rn", "sqrt.rn"}


def test_a_gpu_that_is_too_old_for_the_compiler_is_refused():
    with pytest.raises(nvrtc.CudaError, match="NVRTC 13 cannot compile for sm_70"):
        compiler(13).image_for(70)


def test_an_error_quotes_the_compiler_even_from_a_folder_with_an_odd_name(tmp_path):
    sources = shutil.copytree(nvrtc.SOURCE.parents[1], tmp_path / "José's files")
    source = sources / "cuda" / "broken.cu"
    source.write_text('#include "job.h"\nstatic_assert(compressed_optim::kBlock == 0, "found it");')
    with pytest.raises(nvrtc.CudaError, match="found it"):
        compiler().compile("compute_80", source=source)
