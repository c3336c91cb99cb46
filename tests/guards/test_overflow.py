import copy

import pytest
import torch

from compressed_optim import OneBitAdam
from compressed_optim.checkpoints.state import KEY, own_form
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.optimizers.scaler import GradScaler
from compressed_optim.warnings import CompressedOptimWarning
from tests.helpers import assert_identical, flat, parameters, set_gradients, take_steps
from tests.kinds import KINDS, every_kind

pytestmark = pytest.mark.filterwarnings("ignore:clip_grad_value_.. needs the exact mean")
SHAPES = [(5,), (40, 60)]


@every_kind
@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 1e30], ids=["nan", "inf", "its square"])
def test_an_overflow_on_one_rank_changes_nothing_anywhere_in_any_phase(kind, value):
    def work(transport):
        params = parameters(SHAPES)
        optimizer, skipped = kind(params, max_grad_norm=1, process_group=transport), 0
        for step in range(12):
            twins, trial = copy.deepcopy((params, optimizer), {id(transport): transport})
            set_gradients(twins, step, transport.rank)
            twins[1].grad[0, 0] = value if transport.rank else 0
            trial.step()
            if trial.stats()["phase"] != "local" or trial.stats()["step"] == step:
                before, after = optimizer.state_dict(), trial.state_dict()
                assert torch.equal(flat(twins), flat(params))
                before, after = own_form(before), own_form(after)
                torch.testing.assert_close(after["state"], before["state"], rtol=0, atol=0)
                headers = [saved["param_groups"][0][KEY] for saved in (before, after)]
                changed = {key for key in headers[0] if headers[0][key] != headers[1][key]}
                assert changed == {"skipped_steps", "skip_streak", "bytes_sent"}
                skipped += trial.stats()["skipped_steps"]
            else:  # a local step, which that rank skips alone
                assert torch.equal(flat(twins), flat(params)) == bool(transport.rank)
            take_steps(optimizer, params, [step], transport.rank)
        return skipped

    with pytest.warns(CompressedOptimWarning, match="skipped step"):
        assert min(simulate(2, work)) >= 7


@every_kind
@pytest.mark.parametrize("start", [1, 9])
@pytest.mark.filterwarnings("ignore:.* skipped step")
def test_a_long_streak_of_skips_raises_on_all_ranks_and_names_the_parameter_and_rank(kind, start):
    def work(transport):
        params = parameters(SHAPES)
        named = list(zip(["bias", "weight"], params, strict=True))
        optimizer = kind(named, max_skipped_steps=3, process_group=transport)
        take_steps(optimizer, params, start, transport.rank)
        params[1].grad[0, 0] = torch.nan if transport.rank == 2 else 0
        with pytest.raises(RuntimeError, match=r"4 times in a row.*parameter weight.*ranks \[2\]"):
            [optimizer.step() for _ in range(8)]

    simulate(3, work)


@pytest.mark.filterwarnings("ignore:All ranks skipped")
@pytest.mark.parametrize(("limit", "good_every"), [(2, 3), (None, 1000)])
def test_a_good_step_ends_a_streak_and_none_is_no_limit(limit, good_every):
    (p,) = parameters([(2,)])
    optimizer = OneBitAdam([p], max_skipped_steps=limit)
    for step in range(1, 121):
        p.grad = torch.full((2,), torch.nan if step % good_every else 1.0)
        optimizer.step()
    assert optimizer.stats()["skipped_steps"] == 120 - 120 // good_every


def scaled_run(transport, kind, scaler, overflows=(), *, unscale=False, steps=16):
    """Gradients are as in take_steps. ``overflows`` holds (step, rank) pairs."""
    params = parameters(SHAPES)
    optimizer, scales = kind(params, max_grad_norm=30, process_group=transport), []
    for step in range(steps):
        set_gradients(params, step, transport.rank)
        loss = sum((p * p.grad).sum() for p in params)
        optimizer.zero_grad()
        scaler.scale(loss * (torch.inf if (step, transport.rank) in overflows else 1)).backward()
        if unscale:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_value_(params, 100)  # which hides an infinity
        scaler.step(optimizer)
        scaler.update()
        scales.append((scaler.get_scale(), optimizer.stats()["phase"]))
    optimizer.synchronize()
    return flat(params), scales, optimizer.stats()["skipped_steps"]


@every_kind
@pytest.mark.parametrize("unscale", [False, True])
def test_scaling_by_powers_of_two_changes_no_bit(kind, unscale):
    def run(transport, **options):
        return scaled_run(transport, kind, GradScaler("cpu", **options), unscale=unscale)[0]

    plain = simulate(2, lambda transport: run(transport, enabled=False))
    assert_identical(plain + simulate(2, lambda transport: run(transport, growth_interval=3)))


@every_kind
@pytest.mark.parametrize("unscale", [False, True])
def test_all_ranks_have_one_scale_after_every_exchange(kind, unscale):
    overflows = {(1, 0), (5, 2), (10, 1), (11, 1), (14, 2)}

    def work(transport):
        scaler = GradScaler("cpu", init_scale=2.0 ** (10 + transport.rank), growth_interval=4)
        return scaled_run(transport, kind, scaler, overflows, unscale=unscale, steps=22)

    finals, scales, skipped = zip(*simulate(3, work), strict=True)
    assert_identical(finals)
    assert [scale for scale, _ in scales[0][:3]] == [1024, 512, 512]
    for ranks in zip(*scales, strict=True):
        assert len(set(ranks)) == 1 or ranks[0][1] == "local"
    assert sum(skipped) >= len(overflows)
    assert max(scale for scale, _ in scales[0][15:]) > min(scale for scale, _ in scales[0][12:16])


def test_a_rank_lowers_its_scale_alone_in_a_local_step():
    def work(transport):
        scaler = GradScaler("cpu", init_scale=8.0)
        return scaled_run(transport, KINDS["ZeroOneAdam"], scaler, {(9, 1)})[1][8:12]

    with pytest.warns(CompressedOptimWarning, match="Unlike in DeepSpeed"):
        scales = [[scale for scale, _ in rank] for rank in simulate(2, work)]
    assert scales == [[8, 8, 8, 4], [8, 4, 4, 4]]


def test_it_serves_torchs_optimizers_too():
    p, scaler = parameters([(2,)])[0], GradScaler("cpu", init_scale=4.0)
    before, sgd = p.detach().clone(), torch.optim.SGD([p], lr=1)
    scaler.scale(p.sum()).backward()
    scaler.step(sgd)
    torch.testing.assert_close(p.detach(), before - 1)


@every_kind
def test_float16_parameters_train_under_a_scaler_that_starts_too_high(kind):
    def work(transport):
        torch.manual_seed(transport.rank)
        model, scaler = torch.nn.Linear(8, 1).half(), GradScaler("cpu", init_scale=2.0**20)
        optimizer = kind(model.parameters(), 0.01, process_group=transport)
        losses = []
        for _ in range(40):
            x = torch.randn(64, 8).half()
            losses.append((model(x).float() - x[:, :1] / 4).square().mean())
            scaler.scale(losses[-1]).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        optimizer.synchronize()
        assert 3 <= optimizer.stats()["skipped_steps"] < 15
        # The published rules need a longer warm-up than this to learn anything.
        assert losses[-1] < 0.95 * losses[0] or "rule" in getattr(kind, "keywords", {})
        return flat(model.parameters()).float()

    assert_identical(simulate(2, work))


@pytest.mark.filterwarnings("ignore:Unlike in DeepSpeed", "ignore:Rank 1 skipped")
def test_a_rank_that_keeps_skipping_local_steps_raises():
    def work(transport):
        params = parameters(SHAPES)
        optimizer = KINDS["ZeroOneAdam"](params, max_skipped_steps=5, process_group=transport)
        take_steps(optimizer, params, 8, transport.rank)
        params[0].grad *= torch.nan if transport.rank else 1
        for _ in range(9):
            optimizer.step()
            optimizer.synchronize()

    with pytest.raises(RuntimeError, match=r"6 times in a row.*ranks \[1\]"):
        simulate(2, work)


@pytest.mark.filterwarnings("ignore:Unlike in DeepSpeed", "ignore:All ranks have the same")
@pytest.mark.parametrize("order", [1, -1])
def test_two_optimizers_unscale_by_the_scale_that_their_gradients_have(order):
    def work(transport):
        a, b = parameters([(1,), (1,)])
        exact = KINDS["AdamW"]([a], process_group=transport)
        local = KINDS["ZeroOneAdam"]([b], process_group=transport)
        scaler = GradScaler("cpu")
        for step in range(16):
            broken = step == 10 and transport.rank == 1
            scaler.scale(a + b * (torch.inf if broken else 1)).backward()
            for optimizer in [exact, local][::order]:
                scaler.step(optimizer, None)  # as Accelerate passes its closure
                optimizer.zero_grad()
            scaler.update()
            assert exact.stats()["grad_norm"] == pytest.approx(1)
            assert broken or local.stats()["grad_norm"] == pytest.approx(1)
        return scaler.get_scale()

    assert simulate(2, work) == [2.0**15] * 2
