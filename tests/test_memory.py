"""A short form of benchmarks/memory.py."""

from functools import partial

import pytest

from benchmarks import memory, network


@pytest.mark.slow
def test_no_phase_needs_much_more_memory_than_fused_adamw(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(2**16))

    def peak(name):
        ranks = network.on_hosts(partial(memory.peaks, name, clip=True, width=1024), 2)
        return max(max(rank.values()) for rank in ranks)

    baseline = peak(memory.BASELINE)
    for name, most in memory.TARGETS.items():
        assert peak(name) < most * baseline, name
