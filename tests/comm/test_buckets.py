import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from compressed_optim.comm import buckets as layout
from compressed_optim.comm.pipeline import Pipeline
from compressed_optim.kernels import wire
from compressed_optim.kernels.tables import Slices


def blocks_of(slices, shift=0):
    """Each block's tensor and start, with its range of bytes in the message."""
    for tensor, start, count, offset in slices.rows.tolist():
        for done in range(0, count, wire.BLOCK):
            first = shift + offset + slices.wire.size(done)
            yield (tensor, start + done), first, slices.wire.size(min(wire.BLOCK, count - done))


@settings(max_examples=100)
@given(
    sizes=st.lists(st.integers(0, 9000) | st.sampled_from([1, 1024, 2048]), max_size=12),
    ranks=st.integers(1, 7),
    bucket_bytes=st.sampled_from([200, 1000, 10**6]),
    format=st.sampled_from([wire.ONE_BIT, wire.BFLOAT16]),
)
def test_every_block_has_one_place_and_one_owner(monkeypatch, sizes, ranks, bucket_bytes, format):
    monkeypatch.setattr(layout, "BUCKET_BYTES", bucket_bytes)
    monkeypatch.setattr(layout, "MIN_CHUNK_BYTES", 1)
    sizes = np.array(sizes, np.int64)
    everything = Slices.whole(sizes, sizes >= 0, format)
    seen = []
    for buckets in zip(*(layout.plan(everything, r, ranks) for r in range(ranks)), strict=True):
        chunk, placed = buckets[0].chunk_bytes, list(blocks_of(buckets[0].everything))
        owned = [list(blocks_of(b.owned, rank * chunk)) for rank, b in enumerate(buckets)]
        assert [block for mine in owned for block in mine] == placed
        for bucket, mine in zip(buckets, owned, strict=True):
            assert sorted([*blocks_of(bucket.others), *mine]) == sorted(placed)
            assert bucket.chunk_bytes == chunk >= bucket.owned.message_bytes
            assert chunk - bucket.owned.message_bytes <= 2 * format.size(wire.BLOCK)
        used = [byte for _, first, size in placed for byte in range(first, first + size, 2)]
        assert len(used) == len(set(used))
        seen += [block for block, _, _ in placed]
    assert sorted(seen) == [block for block, _, _ in blocks_of(everything)]


def test_one_bucket_travels_while_the_next_is_packed():
    events = []

    class InFlight:
        def __init__(self, name):
            self.wait = lambda: events.append(f"wait {name}")

    def stages(name):
        events.append(f"pack {name}")
        yield InFlight(name)
        events.append(f"apply {name}")

    Pipeline(map(stages, "ab")).wait()
    assert events == ["pack a", "pack b", "wait a", "apply a", "wait b", "apply b"]
