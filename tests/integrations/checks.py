"""What every integration must show."""

import pytest


def formula_bits(peers, refresh_interval):
    """Per parameter per step, as docs/algorithm.md gives it."""
    return 2 * (peers - 1) / peers * (33 / 32 + 16 / refresh_interval)


def assert_traffic(sent, *, parameters, steps, refresh_interval, peers=2):
    """``sent`` is a difference of ``bytes_on_sockets``, which also sees what a framework sends."""
    bits = 8 * sent / parameters / steps
    assert bits == pytest.approx(formula_bits(peers, refresh_interval), rel=0.1)
