"""What makes it a plain torch optimizer, and what it refuses."""

import copy
import pickle

import pytest
import torch

import compressed_optim
from compressed_optim import AdamW, OneBitAdam
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.warnings import CompressedOptimWarning
from tests.helpers import assert_identical, flat, parameters, set_gradients, take_steps


def test_the_public_names():
    names = ["Adam", "AdamScale", "AdamW", "CompressedAllReduce", "GradScaler"]
    names += ["Muon", "OneBitAdam", "OneBitDiLoCo", "OneBitLamb"]
    names += ["ZeroOneAdam", "from_config", "integrations", "load_checkpoint", "save_checkpoint"]
    names += ["schedules"]
    assert compressed_optim.__all__ == names


def test_a_closure_runs_first_with_gradients_on_and_its_loss_is_returned():
    p = torch.nn.Parameter(torch.tensor([3.0]))

    def closure():
        loss = p.square().sum()
        loss.backward()
        return loss

    assert OneBitAdam([p], lr=torch.tensor(0.5)).step(closure) == 9
    assert p.item() == pytest.approx(2.5)


def test_stats_follow_the_phases():
    def train(transport):
        params = parameters([(2**16,)])
        optimizer = OneBitAdam(params, freeze_step=2, refresh_interval=8, process_group=transport)
        stats = [optimizer.stats()]
        for step in range(3):
            take_steps(optimizer, params, [step], transport.rank)
            optimizer.synchronize()
            stats.append(optimizer.stats())
        return stats

    stats = simulate(2, train)[0]
    assert [s["step"] for s in stats] == [0, 1, 2, 3]
    assert [s["phase"] for s in stats] == ["warmup"] * 3 + ["compressed"]
    statistics = 4 * 80  # bytes: a row for the tensor, and three of claims
    bits = [s["bits_per_parameter"] - 8 * statistics / 2**16 for s in stats[1:]]
    assert bits == pytest.approx([32, 32, 3.03], abs=0.005)
    in_steps = stats[3]["bytes_sent"] - stats[0]["bytes_sent"]
    assert in_steps == pytest.approx(2**16 * 67.03 / 8 + 3 * statistics, rel=1e-4)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("when", [1, 5])
def test_a_gradient_that_is_not_finite_on_one_rank_makes_all_skip(bad, when):
    def train(transport, spoil):
        params = parameters()
        optimizer = OneBitAdam(params, freeze_step=3, process_group=transport)
        take_steps(optimizer, params, when, transport.rank)
        for _ in range(2 * spoil):
            set_gradients(params, 99, transport.rank)
            if transport.rank == 1:
                params[5].grad[9] = bad
            optimizer.step()
        assert optimizer.stats()["skipped_steps"] == 2 * spoil
        return take_steps(optimizer, params, range(when, 9), transport.rank)

    with pytest.warns(
        CompressedOptimWarning, match=f"skipped step {when + 1}.*parameter 5 of group 0"
    ) as seen:
        disturbed = simulate(2, lambda transport: train(transport, True))
    assert len(seen) == 2  # once on each rank
    assert_identical(disturbed + simulate(2, lambda transport: train(transport, False)))


@pytest.mark.parametrize("ranks", [2, 67])
def test_identical_gradients_on_all_ranks_get_one_warning(ranks):
    def train(transport):
        params = parameters([(20,)] * 100)
        take_steps(OneBitAdam(params, freeze_step=2, process_group=transport), params, 2, rank=0)

    with pytest.warns(CompressedOptimWarning, match=r"optimizer\.attach\(model\)") as seen:
        simulate(ranks, train)
    assert len(seen) == ranks


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_by_itself(clone):
    params = parameters()
    optimizer = OneBitAdam(params)
    take_steps(optimizer, params, 3, 0)
    their_params, theirs = clone((params, optimizer))
    before = flat(params)
    copied = take_steps(theirs, their_params, 3, 0)
    assert torch.equal(flat(params), before)
    assert_identical([copied, take_steps(optimizer, params, 3, 0)])


def test_a_step_inside_a_compiled_function_or_inference_mode_is_the_same_step():
    def train(transport, wrap):
        params = parameters()
        optimizer = OneBitAdam(params, freeze_step=2, process_group=transport)
        for step in range(6):
            set_gradients(params, step, transport.rank)
            (optimizer.step if step % 2 else wrap(optimizer.step))()
        return flat(params)

    wraps = [lambda step: step, torch.inference_mode(), torch.compile(backend="eager")]
    assert_identical([simulate(2, lambda t, wrap=wrap: train(t, wrap))[0] for wrap in wraps])


@pytest.mark.parametrize(
    "edit",
    [
        lambda groups: groups[0]["params"].extend(parameters([(2,)])),
        lambda groups: groups[0].update(params=parameters([(2,)])),
        lambda groups: groups[0]["params"].clear(),
        lambda groups: groups.reverse(),
    ],
)
def test_editing_the_parameters_of_a_group_is_an_error(edit):
    optimizer = AdamW([{"params": [p]} for p in parameters([(2,), (2,)])])
    edit(optimizer.param_groups)
    with pytest.raises(RuntimeError, match="Use add_param_group"):
        optimizer.step()


@pytest.mark.parametrize("difference", ["lr of group 0", "steps taken"])
def test_ranks_that_come_to_differ_all_raise_before_they_diverge(difference):
    def train(transport):
        params = parameters()
        optimizer = OneBitAdam(params, freeze_step=2, process_group=transport)
        fresh = optimizer.state_dict()
        before = take_steps(optimizer, params, 4, transport.rank)[-1]
        if transport.rank == 2 and difference == "steps taken":
            optimizer.load_state_dict(fresh)
        elif transport.rank == 2:
            optimizer.param_groups[0]["lr"] *= 0.999
        with pytest.raises(ValueError, match=f"{difference}.* on rank 2"):
            optimizer.step()
        assert torch.equal(flat(params), before)

    simulate(3, train)


@pytest.mark.parametrize(
    "option",
    [
        {"lr": -1},
        {"lr": float("nan")},
        {"lr": "3e-4"},
        {"betas": (0.9, 1.0)},
        {"betas": 0.9},
        {"eps": 0},
        {"weight_decay": -0.1},
        {"max_grad_norm": -1},
        {"freeze_step": -1},
        {"freeze_step": 1.5},
        {"freeze_step": "100"},
        {"refresh_interval": 0},
        {"comm_backend_name": "tcp"},
        {"rule": "frozen"},
        {"hierarchical": "yes"},
        {"bias_correction": "no"},
        {"eps_inside_sqrt": 2},
        {"amsgrad": True},
    ],
)
def test_a_bad_or_unsupported_option_is_named(option):
    with pytest.raises((ValueError, TypeError), match=f"^{next(iter(option))}"):
        OneBitAdam(parameters(), **option)


@pytest.mark.parametrize(
    "option",
    [{"lr": -1}, {"differentiable": True}, {"exp_avg_mask": torch.ones(2)}, {"freeze_step": 5}],
)
def test_a_group_that_is_refused_leaves_the_optimizer_as_it_was(option):
    optimizer = AdamW(parameters())
    with pytest.raises(ValueError, match=f"^{next(iter(option))}"):
        optimizer.add_param_group({"params": parameters([(2,)]), **option})
    assert len(optimizer.param_groups) == 1


def test_cuda_aware_is_not_silently_ignored():
    with pytest.warns(CompressedOptimWarning, match="cuda_aware is unused") as seen:
        OneBitAdam(parameters(), cuda_aware=True)
    assert seen[0].filename == __file__


@pytest.mark.parametrize(
    ("build", "difference"),
    [
        (lambda r: {"params": parameters([(4 + r,)])}, r"parameter 0 of group 0: \(4,\).*\(5,\)"),
        (lambda r: {"params": parameters([(4,)] * (1 + r))}, "the number of parameters: 1"),
        (lambda r: {"params": parameters(), "freeze_step": r}, "freeze_step: 0 on rank 0, 1 on"),
        (lambda r: {"params": parameters(), "lr": 1 + r}, "lr of group 0"),
    ],
)
def test_ranks_that_differ_all_get_an_error_that_names_the_difference(build, difference):
    def construct(transport):
        with pytest.raises(ValueError, match=difference):
            OneBitAdam(**build(transport.rank), process_group=transport)

    simulate(2, construct)
