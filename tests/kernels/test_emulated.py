"""Holds the machine code for processors that this host may not have to the reference's bits."""

import sysconfig
from pathlib import Path

import pytest

from compressed_optim.kernels import _native, reference
from tests.kernels import contract
from tests.kernels.contract import assert_matches_reference
from tests.kernels.emulated import ties
from tests.kernels.emulated.arena import EmulatedKernels
from tests.kernels.emulated.machines import SOURCES, Bochs, Qemu

pytestmark = pytest.mark.slow

PATHS = {
    "aarch64-neon": (Qemu, "neon"),
    "aarch64-portable": (Qemu, "portable"),
    "x86_64-avx512": (Bochs, "avx512"),
}


@pytest.fixture(scope="module", params=PATHS)
def kernels(request, tmp_path_factory):
    machine, name = PATHS[request.param]
    if machine is Bochs and name in _native.instruction_sets():
        pytest.skip("this processor has AVX-512, so test_cpu.py covers it")
    with pytest.MonkeyPatch.context() as patch:
        # Real processors test the AVX2 kernels, so a wrong tie from those is the emulator's.
        if machine is Bochs and ties.round_away(build(Bochs, "avx2", tmp_path_factory)):
            patch.setattr(reference, "_compress", ties.compress_rounding_away)
            patch.setattr(reference, "rounded", ties.rounded_away)
        yield build(machine, name, tmp_path_factory)


def build(machine, name, tmp_path_factory):
    return EmulatedKernels(machine(tmp_path_factory.mktemp(name)), name)


@pytest.mark.parametrize("operation", contract.OPERATIONS)
@pytest.mark.parametrize("kind", contract.KINDS)
def test_edge_sizes_match_the_reference_bit_for_bit(kernels, operation, kind):
    assert_matches_reference(kernels, operation, contract.EDGE_SIZES, kind=kind)


# The first two use the count to choose which tensors a list leaves out.
@pytest.mark.parametrize(
    "operation",
    [contract.statistics, contract.pack_update, contract.pack, contract.average_variance],
)
@pytest.mark.parametrize("replicas", [1, 3, 4, 7])
def test_odd_and_even_peer_counts_match_the_reference_bit_for_bit(kernels, operation, replicas):
    assert_matches_reference(
        kernels, operation, contract.EDGE_SIZES, seed=replicas, replicas=replicas
    )


def test_the_extension_module_compiles_for_aarch64(tmp_path):
    machine = Qemu(tmp_path)
    headers = Path(sysconfig.get_path("include"))
    config = headers / "pyconfig.h"
    if not config.is_file() or "<aarch64-linux-gnu/" in config.read_text():
        pytest.skip("this Python has no headers, or keeps a separate set for each processor")
    machine.compile("-fopenmp", f"-I{headers}", "-c", SOURCES / "module.cpp")
