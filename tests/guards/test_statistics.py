from dataclasses import asdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compressed_optim import AdamW
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.guards.statistics import grad_stats
from tests.helpers import flat, gradient, parameters, set_gradients


def placed(transport, sizes):
    params = parameters([(size,) for size in sizes])
    set_gradients(params, 0, transport.rank)
    return params, AdamW(params, process_group=transport)


@given(sizes=st.lists(st.integers(0, 3000), min_size=1, max_size=4), ranks=st.integers(1, 3))
def test_statistics_are_the_same_on_all_ranks_and_at_each_call_and_change_nothing(sizes, ranks):
    def work(transport):
        params, optimizer = placed(transport, sizes)
        placement, before = optimizer.placement, flat(params + [p.grad for p in params])
        saved = optimizer.state_dict()
        found = [asdict(grad_stats(placement.gradients(), placement, seed=1)) for _ in range(2)]
        assert torch.equal(flat(params + [p.grad for p in params]), before)
        assert optimizer.state_dict() == saved
        return found

    first, *others = (each for calls in simulate(ranks, work) for each in calls)
    np.testing.assert_equal(others, [first] * len(others))
    squares = [
        sum(gradient(size, n, 0, rank).square().sum().item() for rank in range(ranks)) / ranks
        for n, size in enumerate(sizes)
    ]
    assert first["own_squared_norms"].tolist() == pytest.approx(squares, rel=1e-5)


def test_all_ranks_learn_what_only_one_has_or_lacks():
    def work(transport):
        params, optimizer = placed(transport, [5, 5, 5])
        params[0].grad = None
        if transport.rank:
            params[1].grad, params[2].grad[3] = None, torch.inf
        stats = grad_stats(optimizer.placement.gradients(), optimizer.placement)
        return stats.stepping.tolist(), stats.finite.tolist(), stats.usable

    assert simulate(2, work) == [([False, True, True], [True, True, False], False)] * 2
