"""Complex parameters train as pairs of reals."""

import copy

import pytest
import torch
from torch import nn

from compressed_optim import AdamW, OneBitAdam, ZeroOneAdam, load_checkpoint, save_checkpoint
from compressed_optim.comm.transports.threads import simulate
from tests.helpers import assert_identical, flat, gradient, parameters
from tests.kinds import KINDS, every_kind

SHAPES = [(2,), (0, 2), (7, 2), (33, 31, 2)]


def complex_parameters(dtype=torch.complex64):
    return [nn.Parameter(torch.view_as_complex(p.detach()).to(dtype)) for p in parameters(SHAPES)]


def reals(params):
    return flat(torch.view_as_real(p.resolve_conj()) if p.is_complex() else p for p in params)


def train(optimizer, steps, rank=0):
    params = optimizer.param_groups[0]["params"]
    for step in steps:
        for number, (p, shape) in enumerate(zip(params, SHAPES, strict=True)):
            grad = gradient(shape, number, step, rank)
            if p.is_complex():  # autograd can leave a conjugate view
                grad = torch.view_as_complex(grad).to(p.dtype).conj_physical().conj()
            p.grad = grad
        optimizer.step()
    return params


@every_kind
def test_they_take_the_steps_of_their_real_pairs_and_resume_exactly(kind):
    def rank(transport, make):
        def build():
            return kind(params, weight_decay=0.1, max_grad_norm=1.0, process_group=transport)

        params = make()
        train(first := build(), range(6), transport.rank)
        first.synchronize()
        if make is complex_parameters:
            saved, first = copy.deepcopy(first.state_dict()), build()
            first.load_state_dict(saved)
            first = copy.deepcopy(first)
        params = train(first, range(6, 10), transport.rank)
        first.synchronize()
        return reals(params)

    real = simulate(2, lambda transport: rank(transport, lambda: parameters(SHAPES)))
    assert_identical(simulate(2, lambda transport: rank(transport, complex_parameters)) + real)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(AdamW, torch.complex64), (AdamW, torch.complex128), (OneBitAdam, torch.complex64)],
)
def test_a_run_goes_from_torchs_adamw_to_ours_and_back(kind, dtype):
    params, expected = complex_parameters(dtype), complex_parameters(dtype)
    params[3].data = params[3].data.mT.contiguous().mT
    options = {"lr": 0.1, "weight_decay": 0.1}

    def with_torch(optimizer, steps):
        optimizer.register_step_pre_hook(lambda *_: resolve(optimizer))
        train(optimizer, steps)

    def resolve(optimizer):
        for p in optimizer.param_groups[0]["params"]:
            p.grad = p.grad.resolve_conj()

    with_torch(torch.optim.AdamW(expected, **options), range(9))
    with_torch(first := torch.optim.AdamW(params, **options), range(3))
    ours, last = kind(params), torch.optim.AdamW(params)
    ours.load_state_dict(first.state_dict())
    train(ours, range(3, 6))
    last.load_state_dict(ours.to_adamw_state_dict())
    with_torch(last, range(6, 9))
    torch.testing.assert_close(reals(params), reals(expected))


def test_a_parameter_may_be_a_conjugate_view_and_may_get_new_memory():
    params, expected = complex_parameters(), complex_parameters()
    params[2] = nn.Parameter(params[2].detach().conj_physical().conj())
    optimizer = OneBitAdam(params)
    train(optimizer, [0])
    params[3].data = params[3].data.clone()
    train(optimizer, [1])
    assert_identical([reals(params), reals(train(OneBitAdam(expected), range(2)))])


@pytest.mark.filterwarnings("ignore::compressed_optim.warnings.CompressedOptimWarning")
def test_a_checkpoint_from_a_hierarchy_in_local_steps_loads_on_other_ranks(tmp_path):
    def run(make, path):
        def parts(transport):
            model = nn.ParameterList(make())
            optimizer = KINDS["ZeroOneAdam"](model.parameters(), process_group=transport)
            return {"model": model, "optimizer": optimizer}

        def save(transport):
            train((own := parts(transport))["optimizer"], range(9), transport.rank)
            assert own["optimizer"].stats()["phase"] == "local"
            save_checkpoint(path, **own)

        def load(transport):
            load_checkpoint(path, **(own := parts(transport)))
            params = train(own["optimizer"], range(9, 12), transport.rank)
            state = own["optimizer"].to_adamw_state_dict()["state"]
            return torch.cat([reals(params), reals([state[3]["exp_avg"]])])

        simulate(4, save, hosts="aabb")
        return simulate(3, load)

    real = run(lambda: parameters(SHAPES), tmp_path / "real")
    assert_identical(run(complex_parameters, tmp_path / "complex") + real)


def test_an_imaginary_part_that_diverges_is_repaired():
    def rank(transport):
        params = complex_parameters()
        optimizer = OneBitAdam(params, drift_check_interval=1, process_group=transport)
        train(optimizer, range(2), transport.rank)
        params[2].data[0] += 1j * transport.rank
        return reals(train(optimizer, range(2, 4), transport.rank))

    with pytest.warns(UserWarning, match="differ"):
        assert_identical(simulate(2, rank))


@pytest.mark.parametrize("rule", ["live", "deepspeed"])
def test_a_mask_covers_both_parts(rule):
    def rank(transport):
        p = nn.Parameter(torch.zeros(3, 2, dtype=torch.complex64))
        groups = [{"params": [p], "exp_avg_mask": torch.tensor([1, 0])}]
        optimizer = OneBitAdam(groups, freeze_step=2, rule=rule, process_group=transport)
        for step in range(5):
            before = p.detach().clone()
            p.grad = torch.view_as_complex(gradient((3, 2, 2), 0, step, transport.rank))
            optimizer.step()
        return torch.view_as_real(p.detach() - before) != 0

    for moved in simulate(2, rank):
        assert moved[:, 0].all()
        assert not moved[:, 1].any()


@pytest.mark.parametrize("lazy", [False, True])
def test_sparse_gradients_keep_their_imaginary_parts(lazy):
    p = nn.Parameter(torch.zeros(3, 1, dtype=torch.complex64))
    p.grad = torch.tensor([[0], [1 - 1j], [0]]).to_sparse(1)
    AdamW([p], lr=1.0, lazy_mode=lazy).step()
    torch.testing.assert_close(p.detach(), torch.tensor([[0], [-1 + 1j], [0]]))


def test_complex128_is_refused_where_float64_is():
    with pytest.raises(TypeError, match="complex128"):
        ZeroOneAdam(complex_parameters(torch.complex128))


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_a_scripts_clipping_is_that_of_the_mean_gradient(dtype, maximize):
    def run(kind, ranks, **options):
        params = complex_parameters(dtype)
        optimizer = kind(params, lr=0.1, eps=1e-2, maximize=maximize, **options)
        for step in range(3):
            for number, (p, shape) in enumerate(zip(params, SHAPES, strict=True)):
                mean = sum(gradient(shape, number, step, rank) for rank in ranks) / len(ranks)
                p.grad = torch.view_as_complex(mean).to(dtype)
            nn.utils.clip_grad_norm_(params, 0.5)
            optimizer.step()
        return reals(params)

    for ours in simulate(2, lambda t: run(AdamW, [t.rank], process_group=t)):
        torch.testing.assert_close(ours, run(torch.optim.AdamW, [0, 1]), rtol=1e-4, atol=1e-5)
