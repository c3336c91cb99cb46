"""Any tensor, on any number of ranks, in both phases."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from compressed_optim import OneBitAdam
from compressed_optim.comm.transports.threads import simulate
from tests.helpers import assert_identical, flat, gradient, parameters, set_gradients, take_steps


@pytest.mark.filterwarnings("ignore:All ranks have the same")
@given(
    ranks=st.integers(1, 5),
    shapes=st.lists(st.lists(st.integers(0, 17), max_size=3).map(tuple), min_size=1, max_size=6),
    freeze_step=st.integers(0, 4),
    presence=st.sampled_from([0.2, 0.7, 1.0]),
    seed=st.integers(0, 1000),
)
def test_replicas_are_bit_identical_after_every_step(ranks, shapes, freeze_step, presence, seed):
    def has_gradient(number, step, rank):
        return random.Random(f"{seed} {number} {step} {rank}").random() < presence

    def train(transport):
        params = parameters(shapes, seed=transport.rank)
        optimizer = OneBitAdam(
            params, 0.01, freeze_step=freeze_step, weight_decay=0.1, process_group=transport
        )
        history = []
        for step in range(12):
            before = [p.detach().clone() for p in params]
            for n, p in enumerate(params):
                mine = has_gradient(n, step, transport.rank)
                p.grad = gradient(p.shape, n, step, transport.rank) if mine else None
            optimizer.step()
            for n, p in enumerate(params):
                anywhere = any(has_gradient(n, step, rank) for rank in range(ranks))
                assert torch.equal(p, before[n]) != (anywhere and p.numel() > 0)
            history.append(flat(params))
        return torch.stack(history)

    assert_identical(simulate(ranks, train))


def history_of(make, fill=set_gradients, ranks=2):
    def train(transport):
        params = make(transport.rank)
        optimizer = OneBitAdam(params, 0.01, freeze_step=3, process_group=transport)
        for step in range(10):
            fill(params, step, transport.rank)
            optimizer.step()
        return flat(params)

    results = simulate(ranks, train)
    assert_identical(results)
    return results[0]


SHAPE = (6, 5, 8, 9)


def channels_last(_rank=0):
    return [nn.Parameter(parameters([SHAPE])[0].detach().to(memory_format=torch.channels_last))]


def test_a_missing_gradient_counts_as_zero():
    def leaving(replacement):
        def fill(params, step, rank):
            set_gradients(params, step, rank)
            if rank == 1:
                params[4].grad = replacement(params[4])

        return history_of(lambda _: parameters(), fill)

    assert_identical([leaving(lambda _: None), leaving(torch.zeros_like)])


def test_channels_last_is_stepped_in_place_as_the_memory_that_it_is():
    def permuted(_rank):
        return [nn.Parameter(parameters([SHAPE])[0].detach().permute(0, 2, 3, 1).contiguous())]

    def fill(params, step, rank):
        params[0].grad = gradient(SHAPE, 0, step, rank).permute(0, 2, 3, 1)

    expected = history_of(permuted, fill).view(6, 8, 9, 5).permute(0, 3, 1, 2).flatten()
    assert_identical([history_of(channels_last), expected])


def test_ranks_may_hold_a_tensor_in_different_memory_formats():
    mixed = history_of(lambda rank: parameters([SHAPE]) if rank else channels_last())
    assert_identical([mixed, history_of(channels_last)])


def test_a_parameter_with_gaps_is_stepped_and_its_gaps_are_left_alone():
    bases = [torch.zeros(40, 60) for _ in range(2)]
    values = parameters([(40, 30)])[0].detach()
    gapped = history_of(lambda rank: [nn.Parameter(bases[rank][:, ::2].copy_(values))])
    assert_identical([gapped, history_of(lambda _: parameters([(40, 30)]))])
    assert not bases[0][:, 1::2].any()


def test_a_sparse_gradient_equals_its_dense_form():
    def sparse(params, step, rank):
        params[0].grad = gradient((50, 8), 0, step, rank).to_sparse()

    assert_identical(
        [history_of(lambda _: parameters([(50, 8)]), f) for f in (sparse, set_gradients)]
    )


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_tied_parameter_that_is_listed_twice_steps_once():
    def fill(params, step, rank):
        set_gradients(params[:1], step, rank)

    twice = history_of(lambda _: parameters([(300,)]) * 2, fill)
    assert_identical([twice[:300], history_of(lambda _: parameters([(300,)]))])


def test_distinct_parameters_on_the_same_memory_are_refused():
    shared = torch.zeros(4)
    with pytest.raises(ValueError, match="share their memory"):
        OneBitAdam([nn.Parameter(shared), nn.Parameter(shared)])


def test_a_frozen_tensor_of_any_type_is_broadcast_and_then_costs_nothing():
    def train(transport):
        frozen = nn.Parameter(torch.full((10**6 + 1,), transport.rank + 1.0).bfloat16(), False)
        params = parameters([(2048,)])
        optimizer = OneBitAdam(
            [frozen, *params], weight_decay=0.1, freeze_step=2, process_group=transport
        )
        take_steps(optimizer, params, 5, transport.rank)
        assert (frozen == 1).all()
        assert frozen not in optimizer.state
        return optimizer.stats()["bytes_sent"] - frozen.nbytes

    assert 0 < simulate(2, train)[0] < 40_000


@pytest.mark.parametrize("how", ["unfrozen", "added"])
def test_a_layer_that_joins_during_compression_takes_steps_of_adams_size(how):
    def train(transport):
        early, late = parameters([(3000,), (2000,)], seed=transport.rank)
        first = [early, late.requires_grad_(False)] if how == "unfrozen" else [early]
        optimizer = OneBitAdam(first, 0.01, freeze_step=2, process_group=transport)
        take_steps(optimizer, [early], 20, transport.rank)
        if how == "added":
            optimizer.add_param_group({"params": [late]})
        start = late.requires_grad_().detach().clone()
        history = take_steps(optimizer, [early, late], range(20, 50), transport.rank)
        downhill = gradient(2000, 1, 0, 0).sign() * (start - late.detach())
        return history, downhill.mean() / 0.01 / 30

    histories, speeds = zip(*simulate(4, train), strict=True)
    assert_identical(histories)
    assert 0.25 < speeds[0] < 1


def test_autograd_sees_that_a_step_changed_the_parameters():
    (p,) = params = parameters([(8,)])
    loss = (p * p).sum()
    take_steps(OneBitAdam(params), params, 1, 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_tensors_whose_memory_was_replaced_are_found_again():
    def train(transport, move):
        params = parameters()
        optimizer = OneBitAdam(params, freeze_step=2, process_group=transport)
        for step in range(6):
            take_steps(optimizer, params, [step], transport.rank)
            state = [v for s in optimizer.state.values() for v in s.values() if torch.is_tensor(v)]
            for tensor in params + state if move else ():
                old, tensor.data = tensor.data, tensor.data.clone()
                old.zero_()
        return flat(params)

    assert_identical([simulate(2, lambda t, m=move: train(t, m))[0] for move in (False, True)])


def test_float64_is_refused_by_name():
    model, dtype = nn.Linear(2, 2), torch.float64
    optimizer = OneBitAdam(model.named_parameters())
    model.to(dtype)(torch.ones(2, dtype=dtype)).sum().backward()
    for call in (optimizer.step, lambda: OneBitAdam(model.named_parameters())):
        with pytest.raises(TypeError, match=f"parameter weight of group 0 is {dtype}"):
            call()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_that_start_at_any_byte_of_a_file_train_like_others(dtype):
    def train(transport, offset):
        values = parameters([(40, 50)])[0].detach().to(dtype)
        file = bytearray(offset) + values.view(torch.uint8).numpy().tobytes()
        params = [nn.Parameter(torch.frombuffer(file, dtype=dtype, offset=offset).view(40, 50))]
        optimizer = OneBitAdam(params, freeze_step=2, process_group=transport)
        for step in range(4):
            params[0].grad = gradient((40, 50), 0, step, transport.rank).to(dtype)
            optimizer.step()
        return flat(params).float()

    assert_identical([w for offset in (0, 1) for w in simulate(2, lambda t, o=offset: train(t, o))])
