import pytest
import torch

from compressed_optim import AdamW
from compressed_optim.comm.transports.threads import simulate
from tests.helpers import flat, gradient, parameters, set_gradients, take_steps
from tests.kinds import every_kind

SHAPES = [(300,)] * 12


@every_kind
def test_stats_give_the_norm_of_the_mean_gradient_exactly_in_exact_steps(kind):
    def work(transport):
        params = parameters(SHAPES)
        optimizer = kind(params, max_grad_norm=1, process_group=transport)
        assert optimizer.stats()["grad_norm"] is None
        for step in range(12):
            take_steps(optimizer, params, [step], transport.rank)
            mean = flat(sum(gradient(300, n, step, r) for r in range(3)) / 3 for n in range(12))
            tolerance = 1e-5 if optimizer.stats()["phase"] in ("exact", "warmup") else 0.3
            assert optimizer.stats()["grad_norm"] == pytest.approx(
                mean.norm().item(), rel=tolerance
            )

    simulate(3, work)


@every_kind
def test_in_every_phase_a_longer_gradient_is_clipped_to_the_same_step(kind):
    def work(transport, factor):
        params = parameters(SHAPES)
        optimizer = kind(params, 0.01, max_grad_norm=1, process_group=transport)
        for step in range(14):
            set_gradients(params, step, transport.rank)
            for p in params:
                p.grad *= factor if step % 3 == 1 else 1
            optimizer.step()
        return flat(params) - flat(parameters(SHAPES))

    plain, spiky = (simulate(2, lambda t, f=f: work(t, f))[0] for f in (1, 1024))
    assert torch.cosine_similarity(plain, spiky, dim=0) > 0.97
    assert spiky.norm() / plain.norm() == pytest.approx(1, abs=0.1)


def test_float64_gradients_count_in_the_norm():
    params = [torch.zeros(1, dtype=dtype, requires_grad=True) for dtype in (torch.float32, float)]
    optimizer = AdamW(params)
    (3 * params[0] + 4 * params[1]).backward()
    optimizer.step()
    assert optimizer.stats()["grad_norm"] == pytest.approx(5)


@every_kind
def test_a_norm_that_is_given_to_a_step_counts_for_that_step_alone(kind):
    def work(transport, built_with, given):
        params = parameters(SHAPES)
        optimizer = kind(params, 0.01, max_grad_norm=built_with, process_group=transport)
        for step in range(10):
            set_gradients(params, step, transport.rank)
            optimizer.step(max_grad_norm=given[step % 2])
        return flat(params)

    first, second, unclipped = (
        simulate(2, lambda t, case=case: work(t, *case))[0]
        for case in [(1e9, (2, 0)), (2, (0, 1e9)), (0, (0, 0))]
    )
    assert torch.equal(first, second)
    assert not torch.equal(first, unclipped)
