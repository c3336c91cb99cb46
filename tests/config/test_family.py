"""Every optimizer and scheduler, and the keys that DeepSpeed's users bring."""

from functools import partial

import pytest
import torch

import compressed_optim
from compressed_optim import from_config, schedules
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.config.baseline import baseline
from compressed_optim.config.constructors import options
from compressed_optim.config.loading import load_config
from compressed_optim.config.optimizer_params import COMPRESSED
from compressed_optim.warnings import CompressedOptimWarning
from tests.config.helpers import config, scheduled, the_warning
from tests.helpers import assert_identical, parameters, take_steps
from tests.schedules.helpers import optimizer, rates, with_betas

SMALL = [(5,), (40, 30)]
SCHEDULERS = {
    "CosineDecay": {"step_each_epoch": 2, "epochs": 9},
    "ExponentialDecay": {"decay_rate": 0.5, "decay_steps": 4, "staircase": True},
    "InverseTimeDecay": {"gamma": 0.5},
    "LRRangeTest": {"lr_range_test_step_size": 3, "lr_range_test_min_lr": [0.1, 0.2]},
    "NaturalExpDecay": {"gamma": 0.1, "learning_rate": [0.3, 0.2]},
    "NoamDecay": {"d_model": 64, "warmup_steps": 4, "learning_rate": [2, 1]},
    "OneCycle": {"cycle_min_lr": 0.1, "cycle_max_lr": [0.7, 0.2], "cycle_first_step_size": 4},
    "PiecewiseDecay": {"boundaries": [3, 5, 7], "values": [[0.3, 0.2], 0.1, 0.05, 0]},
    "PolynomialDecay": {"decay_steps": 5, "cycle": True, "power": 2},
    "Pow2DecayWithLinearWarmup": {"warmup_steps": 4, "total_steps": 9},
    "WarmupCosineLR": {"total_num_steps": 9, "warmup_num_steps": 4},
    "WarmupDecayLR": {"total_num_steps": 9, "warmup_num_steps": 4, "warmup_max_lr": [2, 1]},
    "WarmupLR": {"warmup_num_steps": 4},
}


def on_two_ranks(build):
    def train(transport):
        params = parameters(SMALL)
        built = build(params, transport)
        return take_steps(built, params, 8, transport.rank), built.stats()["bytes_sent"]

    return simulate(2, train)[0]


@pytest.mark.filterwarnings("ignore::compressed_optim.warnings.CompressedOptimWarning")
@pytest.mark.parametrize(
    ("kind", "params", "meant", "implied"),
    [
        ("Adam", {"weight_decay": 0.5}, "AdamW", {}),
        ("Adam", {"weight_decay": 0.5, "adam_w_mode": False}, "Adam", {}),
        ("AdamW", {"weight_decay": 0.5, "adam_w_mode": False}, "AdamW", {}),
        ("AdamW", {"amsgrad": True}, "AdamW", {"weight_decay": 0}),
        ("AdamW", {"torch_adam": True}, "AdamW", {"weight_decay": 0.01}),
        ("Adam", {"torch_adam": True, "adam_w_mode": False}, "Adam", {"weight_decay": 0}),
        ("adamscale", {"new_param_scale": 2}, "AdamScale", {}),
        ("OnebitAdam", {"freeze_step": 3, "rule": "deepspeed"}, "OneBitAdam", {}),
        ("ZeroOneAdam", {"freeze_step": 2, "var_freeze_step": 3, "local_step_scaler": 1},
         "ZeroOneAdam", {}),
        ("OneBitLamb", {"freeze_step": 3, "max_coeff": 0.3}, "OneBitLamb", {}),
    ],
)  # fmt: skip
def test_a_type_trains_as_the_class_that_it_means(kind, params, meant, implied):
    passed = {k: v for k, v in params.items() if k not in ("adam_w_mode", "torch_adam")} | implied
    passed["max_grad_norm"] = 1.0
    source, by_hand = config(params | {"lr": 0.1}, kind), getattr(compressed_optim, meant)
    loaded, _ = on_two_ranks(lambda p, group: from_config(p, source, process_group=group)[0])
    direct, _ = on_two_ranks(lambda p, group: by_hand(p, 0.1, **passed, process_group=group))
    assert_identical([loaded, direct])


@pytest.mark.parametrize("name", schedules.__all__)
def test_a_scheduler_type_gives_the_learning_rates_of_its_class(name):
    groups = [{"params": g["params"], "lr": g["lr"]} for g in optimizer().param_groups]
    loaded = from_config(groups, scheduled(name.upper(), SCHEDULERS[name], kind="AdamW"))
    direct = getattr(schedules, name)(adam := optimizer(), **SCHEDULERS[name])
    assert torch.equal(rates(*loaded, 10, with_betas), rates(adam, direct, 10, with_betas))


@pytest.mark.parametrize(
    ("top", "overrides", "dtype"),
    [
        ({"communication_data_type": "BF16"}, {}, torch.bfloat16),
        ({"communication_data_type": "fp16"}, {}, torch.float16),
        ({"communication_data_type": "auto"}, {"communication_dtype": torch.half}, torch.half),
    ],
)
def test_the_communication_type_reaches_the_exact_steps(top, overrides, dtype):
    source = config({"freeze_step": 100}, gradient_clipping=0, **top)
    adam = partial(compressed_optim.OneBitAdam, freeze_step=100)
    loaded = on_two_ranks(lambda p, g: from_config(p, source, process_group=g, **overrides)[0])
    direct = on_two_ranks(lambda p, g: adam(p, process_group=g, communication_dtype=dtype))
    assert_identical([loaded[0], direct[0]])
    assert loaded[1] < 0.6 * on_two_ranks(lambda p, g: adam(p, process_group=g))[1]


@pytest.mark.parametrize("rule", ["live", "deepspeed"])
@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("OnebitAdam", {"freeze_step": 2000, "comm_backend_name": "nccl"}),
        ("OneBitAdam", {"freeze_step": 300, "comm_backend_name": "compressed", "eps": 1e-6}),
        ("ZeroOneAdam", {"var_freeze_step": 9000, "local_step_scaler": 32678}),
        ("ZeroOneAdam", {"var_freeze_step": 4, "var_update_scaler": 1, "local_step_scaler": 1,
                         "local_step_clipper": 2}),
        ("OneBitLamb", {"freeze_step": 700, "max_coeff": 0.4, "min_coeff": 0.02, "coeff_beta": 0.8,
                        "factor_max": 3.0, "factor_min": 0.6, "factor_threshold": 0.2}),
    ],
)  # fmt: skip
def test_configs_shaped_like_deepspeeds_examples_build_with_one_warning(kind, params, rule):
    common = {"lr": 5e-4, "weight_decay": 0.02, "bias_correction": False, "cuda_aware": False}
    source = config(
        common | params | {"rule": rule},
        kind,
        train_batch_size=256,
        train_micro_batch_size_per_gpu=32,
        prescale_gradients=False,
        gradient_clipping=1.0,
        pipeline={"seed_layers": True},
        fp16={"enabled": True, "loss_scale": 0, "initial_scale_power": 12, "hysteresis": 2},
    )
    said = the_warning(source)
    scaler = "GradScaler(device, init_scale=4096.0, growth_interval=1000)"
    assert "unused: prescale_gradients, pipeline, fp16.hysteresis." in said
    for part in (*options(load_config(source)).remarks, "8 micro-batches", scaler):
        assert said.count(part) == 1


def test_the_constructors_remarks_are_folded_into_the_warning():
    params = {"factor_max": 3.0}
    with pytest.warns(CompressedOptimWarning, match="factor_max"):
        compressed_optim.OneBitLamb(parameters(SMALL), **params)
    assert "factor_max" in the_warning(config(params, "OneBitLamb", steps_per_print=1))
    with pytest.warns(
        CompressedOptimWarning, match="factor_max"
    ):  # and the constructor has its voice back
        compressed_optim.OneBitLamb(parameters(SMALL), **params)


@pytest.mark.parametrize("params", [{}, {"refresh_interval": 4}])
def test_remarks_on_group_keys_are_folded_in_too(params):
    groups = [{"params": parameters(SMALL), "eps_inside_sqrt": True}]
    source = config({"rule": "deepspeed", "freeze_step": 9, **params}, steps_per_print=1)
    assert "group keys unused: eps_inside_sqrt" in the_warning(source, groups)


def test_keys_that_the_rule_leaves_unused_need_not_fit_each_other():
    params = {"factor_max": 0.25}  # below the default of factor_min
    assert "unused: factor_max" in the_warning(config(params, "OneBitLamb"))
    with pytest.raises(ValueError, match="more than factor_max"):
        from_config(parameters(SMALL), config(params | {"rule": "deepspeed"}, "OneBitLamb"))


CYCLE = {"cycle_min_lr": 0.1, "cycle_max_lr": 0.2}


@pytest.mark.parametrize(
    ("source", "steps", "remark"),
    [
        (config({"adam_w_mode": False}, "AdamW"), None, "for L2 decay, use type Adam"),
        (config({"foreach": True}, "Adam"), None, "unused: optimizer.params.foreach"),
        ({"optimizer": {"type": "Adam", "legacy_fusion": False}}, None, "optimizer.legacy_fusion"),
        (config() | {"a\nb": 1}, None, r"unused: 'a\nb'."),
        (config(bfloat16={"enabled": True}), None, "apply bf16"),
        (config({"rule": "deepspeed"}), None, "is 100,000, which is probably a mistake"),
        (config({"rule": "deepspeed"}), 5000, "Nothing will be compressed"),
        (scheduled("CosineDecay", {"step_each_epoch": 4, "epochs": 4}), None, "Nothing will"),
        (scheduled("CosineDecay", {"step_each_epoch": 9, "epochs": 9}), 500, "ends after 81 of"),
        (scheduled("WarmupDecayLR", {"total_num_steps": 5000}, lr=0.1), None,
         "warmup_max_lr (0.001) takes the place of lr (0.1)"),
        (scheduled("OneCycle", CYCLE, betas=[0.9, 0.999]), None, "OneCycle replaces betas"),
        (scheduled("OneCycle", CYCLE | {"decay_lr_rate": 1}), None, "without decay_step_size"),
    ],
)  # fmt: skip
def test_what_will_not_work_as_written_is_remarked(source, steps, remark):
    assert remark in the_warning(source, total_steps=steps)


def test_a_floor_is_set_against_the_groups_own_learning_rates_and_not_the_configs():
    groups = [{"params": parameters(SMALL), "lr": 0.5}]
    source = scheduled("PolynomialDecay", {"decay_steps": 2, "end_lr": 0.25})
    assert rates(*from_config(groups, source), 3).tolist() == [[0.5], [0.375], [0.25]]


def test_one_learning_rate_for_groups_that_differ_is_remarked():
    groups = [{"params": [p], "lr": lr} for p, lr in zip(parameters(SMALL), (1, 2), strict=True)]
    with pytest.warns(
        CompressedOptimWarning,
        match="warmup_max_lr gives one learning rate to groups whose own differ",
    ):
        from_config(groups, scheduled("WarmupLR", {"warmup_max_lr": 1}))


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (config(kind="Lamb"), "optimizer.type: .*exact LAMB is OneBitLamb with a freeze_step"),
        (config(kind="1BitAdam"), "optimizer.type: .*did you mean 'OneBitAdam'"),
        (config({"bias_correction": False}, "Adam"), "params.bias_correction: .*always correct"),
        (config({"adamw_mode": False}, "Adam"), "did you mean 'adam_w_mode'"),
        (config({"max_coeff": 1}), "optimizer.params: unknown key 'max_coeff'"),
        (config({"communication_dtype": "fp16"}), "give communication_data_type, at the top"),
        (config({"betas": 0.9}), "optimizer.params.betas: should be a list of two numbers"),
        (config({"min_coeff": 2, "max_coeff": 1}, "OneBitLamb"), "optimizer.params: .*min_coeff"),
        (config(communication_data_type="fp8"), "communication_data_type: should be 'fp32', "),
        ({"optimizer": {"params": {}}}, "optimizer.type: is missing"),
        (config(scheduler={"type": "NoamDecay"}), "scheduler.params.d_model: is missing"),
        (scheduled("WarmupLR", {"total_num_steps": 9}), "scheduler.params: unknown key 'total_"),
        (scheduled("WarmupLR", {"warmup_min_lr": [-1]}), "warmup_min_lr: should be greater than"),
        (scheduled("WarmupLR", {"warmup_num_steps": 2.5}), "steps: should be a valid integer"),
        (scheduled("WarmupDecayLR", {"total_num_steps": 9}), "scheduler.params: warmup_num_steps"),
    ],
)
def test_an_error_names_the_key_and_the_remedy(source, problem):
    with pytest.raises(ValueError, match=f"^config: .*{problem}"):
        from_config(parameters(SMALL), source)


@pytest.mark.parametrize("rule", ["live", "deepspeed"])
@pytest.mark.parametrize("kind", COMPRESSED)
def test_the_baseline_is_exact_and_shares_the_settings(kind, rule):
    shared = {"lr": 0.5, "betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.2}
    source = config(shared | {"rule": rule, "bias_correction": False}, kind, gradient_clipping=3)
    name, exact = baseline(load_config(source), steps=500)
    values, exact_steps, _ = options(exact)
    assert (name, exact.optimizer) == (("LAMB", kind) if "Lamb" in kind else ("AdamW", "AdamW"))
    assert exact_steps is None or exact_steps >= 500
    assert {key: values[key] for key in shared} == shared
    assert values["max_grad_norm"] == 3


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "AdamScale"])
def test_an_exact_optimizer_has_no_baseline(kind):
    with pytest.raises(ValueError, match="which is exact, so drop --compare"):
        baseline(load_config(config(kind=kind)), steps=5)


def test_two_precisions_at_once_load_with_a_warning():
    with pytest.warns(CompressedOptimWarning, match="both enabled"):
        from_config(parameters(), config(fp16={"enabled": True}, bf16={"enabled": True}))


@pytest.mark.parametrize("kind", ["OneBitAdam", "AdamW"])
def test_null_lifts_the_limit_on_skipped_steps(kind):
    for params, limit in (({}, 100), ({"max_skipped_steps": None}, None)):
        optimizer, _ = from_config(parameters(), config(params, kind))
        assert optimizer.options.max_skipped_steps == limit


def test_a_fixed_loss_scale_leaves_the_keys_of_an_adapting_one_unused():
    fp16 = {"enabled": True, "loss_scale": 128, "loss_scale_window": 9, "min_loss_scale": 1}
    said = the_warning(config(fp16=fp16 | {"initial_scale_power": "auto"}))
    assert "GradScaler(device, init_scale=128.0) (held by update(128.0))" in said
    assert "unused: fp16.min_loss_scale, fp16.loss_scale_window." in said
