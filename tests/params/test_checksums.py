import pytest
import torch

from compressed_optim.comm.fusing import pieces
from compressed_optim.params.checksums import digests

DTYPES = [torch.bfloat16, torch.float32, torch.float64, torch.complex128, torch.int8, torch.int64]


def values(dtype):
    """Of several pieces, each of which is a part of a row."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1, 100, (2, 300, 500), generator=generator).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_digest_sees_moved_elements_and_flipped_signs(dtype):
    own = values(dtype)
    signs, last = own.clone(), own.clone()
    signs[0, 0, :2] *= -1
    last[-1, -1, -1] += 1
    assert len({*digests([own, own.flip(0), own.flip(1), own.flip(2), signs, last])}) == 6


@pytest.mark.parametrize("dtype", [*DTYPES, torch.bool], ids=str)
def test_a_digest_does_not_depend_on_the_layout(dtype):
    own = values(dtype)
    backwards = own.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    spaced = own.repeat_interleave(2, dim=2)[..., ::2]
    assert len({*digests([own, backwards, spaced])}) == 1
    assert torch.equal(own, values(dtype))


@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (5, 2), (2, 3, 7)])
def test_pieces_are_small_and_cover_a_tensor_in_order(shape):
    own = torch.arange(torch.Size(shape).numel()).view(shape)
    found = [piece.flatten().tolist() for piece in pieces(own, 4)]
    assert all(0 < len(piece) <= 4 for piece in found)
    assert [value for piece in found for value in piece] == own.flatten().tolist()
