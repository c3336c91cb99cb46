"""Sparse gradients in the exact optimizers, with and without lazy_mode."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from compressed_optim import Adam, AdamW
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.warnings import CompressedOptimWarning
from tests.helpers import assert_identical, flat, gradient, parameters

SHAPES = [(7, 3), (6,), (5, 2, 2)]


def sparse(rows, values, shape):
    rows = torch.tensor([rows], dtype=torch.int64)
    return torch.sparse_coo_tensor(rows, values, shape, check_invariants=True)


def any_gradient(p, seed, number, step, rank):
    """Returns it, and the rows that it lists."""
    chance = random.Random(f"{seed} {number} {step} {rank}")
    form = chance.choices(["none", "dense", "rows", "elements"], [2, 1, 6, 2])[0]
    whole = gradient(p.shape, number, step, rank).to(p.dtype)
    rows = chance.choices(range(len(p)), k=chance.randrange(4))
    if form in ("none", "dense"):
        return (None, []) if form == "none" else (whole, list(range(len(p))))
    grad = sparse(rows, whole[rows], p.shape)
    return grad if form == "rows" else grad.to_dense().to_sparse(), rows


@pytest.mark.filterwarnings("ignore:All ranks have the same")
@given(
    ranks=st.integers(1, 3),
    kind=st.sampled_from([Adam, AdamW]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    lazy=st.sampled_from([True, True, False]),
    amsgrad=st.booleans(),
    clip=st.sampled_from([0, 1.0]),
    seed=st.integers(0, 1000),
)
def test_a_step_is_that_of_torch_on_the_listed_rows(ranks, kind, dtype, lazy, amsgrad, clip, seed):
    options = {"lr": 0.01, "betas": (0.9, 0.7), "weight_decay": 0.3, "amsgrad": amsgrad}

    def model():
        first, *others = (p.detach().to(dtype) for p in parameters(SHAPES))
        return [nn.Parameter(p) for p in (first.T.contiguous().T, *others)]

    def ours(transport):
        params = model()
        optimizer = kind(
            params, **options, lazy_mode=lazy, max_grad_norm=clip, process_group=transport
        )
        for step in range(5):
            for number, p in enumerate(params):
                p.grad, _ = any_gradient(p, seed, number, step, transport.rank)
            optimizer.step()
        return flat(params)

    params = model()
    theirs = getattr(torch.optim, kind.__name__)(params, **options)
    for step in range(5):
        kept = []
        for number, p in enumerate(params):
            drawn = [any_gradient(p, seed, number, step, rank) for rank in range(ranks)]
            grads = [grad.to_dense() for grad, _ in drawn if grad is not None]
            p.grad = sum(grads) / ranks if grads else None
            unlisted = [r for r in range(len(p)) if not any(r in rows for _, rows in drawn)]
            before = {key: value.clone() for key, value in theirs.state[p].items()}
            kept.append((p, unlisted, before | {"param": p.detach().clone()}))
        if clip:
            nn.utils.clip_grad_norm_(params, clip)
        theirs.step()
        for p, unlisted, before in kept if lazy else ():
            for key, value in (theirs.state[p] | {"param": p.detach()}).items():
                if key != "step":
                    value[unlisted] = before[key][unlisted] if key in before else 0

    assert_identical(finals := simulate(ranks, ours))
    tolerance = 1e-6 if dtype is torch.float32 else 1e-13
    torch.testing.assert_close(finals[0], flat(params), atol=tolerance, rtol=0)


class LargestAllocation(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        fresh = not (operation.is_view or operation._schema.is_mutable)
        if fresh and torch.is_tensor(result) and not result.is_sparse:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_lazy_step_sends_and_allocates_the_same_for_any_size_of_table(dtype):
    def run(transport, size):
        table = nn.Embedding(size, 4, sparse=True, dtype=dtype)
        optimizer = AdamW(
            table.parameters(), lazy_mode=True, max_grad_norm=1, process_group=transport
        )
        table(torch.tensor([1, 1, 5 + transport.rank])).sum().backward()
        before = optimizer.stats()["bytes_sent"]
        optimizer.step()  # this one allocates the state
        with LargestAllocation() as largest:
            optimizer.step()
        return optimizer.stats()["bytes_sent"] - before, largest.elements

    small, large = (simulate(2, lambda t, size=size: run(t, size))[0] for size in (100, 50_000))
    assert small == large
    assert 0 < small[1] < 100


@pytest.mark.parametrize("bad", [torch.nan, 1e30])
def test_a_lazy_row_that_is_not_finite_makes_all_skip(bad):
    def run(transport):
        table, other = params = parameters([(4, 1), (3,)])
        optimizer, before = Adam(params, lazy_mode=True, process_group=transport), flat(params)
        table.grad = sparse([2], torch.tensor([[bad]]), (4, 1)) if transport.rank else None
        other.grad = gradient(3, 0, 0, transport.rank)
        optimizer.step()
        assert torch.equal(flat(params), before)
        return optimizer.stats()["skipped_steps"]

    with pytest.warns(CompressedOptimWarning, match="skipped step 1.*parameter 0 of"):
        assert simulate(2, run) == [1, 1]
