"""What every integration must show."""

import contextlib
import warnings

import pytest

from compressed_optim.warnings import CompressedOptimWarning


@contextlib.contextmanager
def recording_warnings(ignored=None):
    """Yields a list that has the warnings' texts once the block ends. ``ignored`` is a pattern."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CompressedOptimWarning)
        if ignored:
            warnings.filterwarnings("ignore", ignored, CompressedOptimWarning)
        yield texts
    texts += [
        str(warning.message) for warning in caught if warning.category is CompressedOptimWarning
    ]


def wants_slow(request):
    """Whether a slow test of this module is to run. If not, its launch leaves their work out."""
    items = (item for item in request.session.items if item.path == request.path)
    return any(item.get_closest_marker("slow") for item in items)


def formula_bits(replicas, refresh_interval):
    """Per parameter per step, as docs/algorithms.md gives it."""
    return 2 * (replicas - 1) / replicas * (33 / 32 + 16 / refresh_interval)


def assert_traffic(sent, *, parameters, steps, refresh_interval, replicas=2):
    """``sent`` is a difference of ``bytes_on_sockets``, which also sees what a framework sends."""
    bits = 8 * sent / parameters / steps
    assert bits == pytest.approx(formula_bits(replicas, refresh_interval), rel=0.1)
