"""The CPU kernels stay inside their tensors, and do nothing that C++ leaves undefined."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from compressed_optim.kernels import _native
from tests.kernels import contract
from tests.kernels.contract import assert_matches_reference
from tests.kernels.sanitized import SanitizerError, build, running

pytestmark = pytest.mark.slow

# AVX-512 differs from AVX2 only in a few intrinsics that touch no memory.
PATHS = [name for name in _native.instruction_sets() if name != "avx512"]


@pytest.fixture(scope="module", params=PATHS)
def kernels(request, tmp_path_factory):
    with running(build(request.param, tmp_path_factory.mktemp(request.param))) as sanitized:
        yield sanitized


@pytest.fixture(scope="module")
def faulty_program(tmp_path_factory):
    """It reads whole vectors past a tensor's end, and stores them as if they were aligned."""
    edits = [
        ("access.h", "from + index(), (kWhole ? kLanes : lanes)", "from + index(), kLanes"),
        ("access.h", "UnalignedF*>(to + index())", "F*>(to + index())"),
    ]
    return build("portable", tmp_path_factory.mktemp("faulty"), edits)


@pytest.mark.parametrize("operation", contract.OPERATIONS)
@settings(max_examples=10)
@given(
    sizes=st.lists(st.integers(1, 70) | st.integers(1, 3100), min_size=1, max_size=4),
    seed=st.integers(0, 2**31),
    kind=st.sampled_from(contract.KINDS),
    replicas=st.integers(1, 4),
)
@example(sizes=[0, 1, 33, 1024, 1024 + 65536 + 9], seed=0, kind="broken", replicas=3)
def test_any_shapes_and_alignments_are_clean(kernels, operation, sizes, seed, kind, replicas):
    options = {"seed": seed, "kind": kind, "replicas": replicas, "shift": None}
    assert_matches_reference(kernels, operation, sizes, **options)


@pytest.mark.parametrize(
    ("size", "shift", "report"), [(33, 0, "heap-buffer-overflow"), (32, 1, "misaligned address")]
)
def test_a_planted_fault_is_caught(faulty_program, size, shift, report):
    with running(faulty_program) as faulty:
        assert_matches_reference(faulty, contract.adamw, [32], shift=0)
        with pytest.raises(SanitizerError, match=report):
            assert_matches_reference(faulty, contract.adamw, [size], shift=shift)
