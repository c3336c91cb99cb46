import gc
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

from compressed_optim.kernels import image_cache

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"


@pytest.fixture(scope="session", autouse=True)
def _kernels_are_cached_apart(tmp_path_factory):
    with mock.patch.object(image_cache, "folder", return_value=tmp_path_factory.mktemp("cache")):
        yield


@pytest.fixture(scope="module", autouse=True)
def _collections_are_brief():
    """Scanning all that the frameworks have imported takes seconds, and stops every thread."""
    gc.collect()
    gc.freeze()


def slow(values):
    """Values of a test's parameter that `make test` leaves to `make test-slow`."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
