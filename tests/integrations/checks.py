"""What every integration must show."""

import contextlib
import warnings

import pytest

from compressed_optim.notices import Notice


@contextlib.contextmanager
def noticing(ignored=None):
    """Yields a list, which has the notices' texts once the block ends. ``ignored`` is a pattern."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", Notice)
        if ignored:
            warnings.filterwarnings("ignore", ignored, Notice)
        yield texts
    texts += [str(warning.message) for warning in caught if warning.category is Notice]


def formula_bits(peers, refresh_interval):
    """Per parameter per step, as docs/algorithm.md gives it."""
    return 2 * (peers - 1) / peers * (33 / 32 + 16 / refresh_interval)


def assert_traffic(sent, *, parameters, steps, refresh_interval, peers=2):
    """``sent`` is a difference of ``bytes_on_sockets``, which also sees what a framework sends."""
    bits = 8 * sent / parameters / steps
    assert bits == pytest.approx(formula_bits(peers, refresh_interval), rel=0.1)
