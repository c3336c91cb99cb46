from functools import partial

import pytest
import torch

from tests.conftest import slow
from tests.helpers import assert_identical, on_gloo
from tests.integrations.checks import assert_traffic, wants_slow

RUNS = [
    "ZeroOneAdam",
    "fp16",
    "OneBitDiLoCo",
    *slow(["OneBitAdam", "OneBitLamb", "overlap", "bf16"]),
]


def work(folder, with_slow):
    from tests.integrations import deepspeed_runs

    return deepspeed_runs.everything(folder, with_slow)


@pytest.fixture(scope="module")
def ranks(request, tmp_path_factory):
    return on_gloo(2, partial(work, tmp_path_factory.mktemp("deepspeed"), wants_slow(request)))


@pytest.mark.parametrize("name", RUNS)
def test_replicas_are_identical_when_saved_and_the_loss_falls(ranks, name):
    runs = [rank["runs"][name] for rank in ranks]
    assert_identical([run["saved"] for run in runs])
    assert_identical([run["straight"] for run in runs])
    losses = runs[0]["losses"]
    assert sum(losses[-5:]) < 0.85 * sum(losses[:5])
    types = {"bf16": torch.bfloat16, "OneBitDiLoCo": torch.bfloat16, "fp16": torch.float16}
    assert runs[0]["dtype"] == types.get(name, torch.float)


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_is_the_run_that_never_stopped(ranks, name):
    for run in (rank["runs"][name] for rank in ranks):
        assert_identical([run["straight"], run["resumed"]])
        assert run["epoch"] == 3
        assert run["scales"][0] == run["scales"][1]
        assert run["scheduled"] == 30 - run["skipped"]


def test_a_start_sends_only_the_weights_that_differ(ranks):
    first, second = (rank["start"] for rank in ranks)
    assert_identical([first["weights"], second["weights"]])
    assert first["sent"] < first["weights"].nbytes / 50


@pytest.mark.slow
def test_an_overflow_in_a_local_step_parts_no_schedules_and_resumes_exactly(ranks):
    runs = [rank["local overflow"] for rank in ranks]
    assert_identical([run[key] for run in runs for key in ("straight", "resumed")])
    assert [run["scheduled"] for run in runs] == [30, 30]
    assert len({scale for run in runs for scale in run["scales"]}) == 1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_engine_sends_nothing_beyond_the_formula(ranks, precision):
    for rank in ranks:
        assert_traffic(**rank["traffic"][precision], steps=16, refresh_interval=8)


def test_another_optimizer_gets_deepspeeds_own_engine(ranks):
    traffic = ranks[0]["traffic"]["DeepSpeed's"]
    assert 8 * traffic["sent"] / traffic["parameters"] / 16 == pytest.approx(32, rel=0.1)


@pytest.mark.parametrize("clipping", ["default", "given", "off", "off in params"])
def test_exact_steps_are_adamw_on_the_clipped_mean_of_all_micro_batches(ranks, clipping):
    result = ranks[0]["clipping"][clipping]
    assert result["torch"][2] > 2
    torch.testing.assert_close(result["ours"][:2], result["torch"][:2], rtol=1e-3, atol=1e-5)
    if "off" not in clipping:  # or it is an estimate
        assert result["ours"][2] == pytest.approx(result["torch"][2], rel=1e-3)


@pytest.mark.parametrize(("name", "scale"), [("fp32", 1), ("fp16", 0.5), ("fixed", 1)])
def test_an_overflow_on_one_rank_makes_all_skip_the_step(ranks, name, scale):
    skipped = {"moved": False, "applied": False, "skipped": 1, "scheduled": 6, "scale": scale}
    assert [rank["overflow"][name] for rank in ranks] == [skipped, skipped]


def test_gradients_that_the_optimizer_lacks_are_averaged_as_by_deepspeeds_engine(ranks):
    for ours, theirs in (rank["left out"] for rank in ranks):
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    first, second = (rank["left out"][0] for rank in ranks)
    assert not torch.equal(first[0], second[0])  # before the boundary
    assert_identical([first[-1], second[-1]])


def test_float16_autocast_has_one_scale_for_all_ranks(ranks):
    first, second = (rank["overflow"]["autocast"] for rank in ranks)
    assert first == second
    assert (first["moved"], first["scale"]) == (False, 0.5)


def test_it_takes_deepspeeds_arguments_and_returns_its_four_results(ranks):
    assert ranks[0]["arguments"] == {
        "engine": True,
        "kinds": ["OneBitAdam", "DeepSpeedDataLoader", "StepLR"],
        "rates": [0.125],
        "name": "OneBitAdam",
        "torch's scheduler": "StepLR",
    }
    assert ranks[0]["configs kept"]


def test_an_optimizer_that_the_script_built_trains_as_the_configs_does(ranks):
    assert_identical([each for rank in ranks for each in rank["own optimizer"]])


def test_a_checkpoint_of_deepspeeds_own_engine_loads_with_no_new_warm_up(ranks):
    switch = ranks[0]["switch"]
    phases = [(stats["step"], stats["phase"]) for stats in switch["stats"]]
    assert phases == [(7, "compressed"), (1, "warmup")]
    assert switch["same"]
    assert switch["scheduled"] == 7
    assert switch["none"] == (None, None)


def test_tags_may_differ_by_rank_and_a_loaded_client_state_can_be_saved_again(ranks):
    assert [rank["tutorial"] for rank in ranks] == [(8, 8), (8, 8)]


@pytest.mark.parametrize("case", ["overlap", "OneBitDiLoCo", "timer off"])
def test_no_step_waits_for_the_whole_device(ranks, case):
    assert [rank["synchronizing"][case] for rank in ranks] == [(0, [])] * 2


def test_a_timer_that_is_told_to_synchronize_does_so_with_a_warning_under_overlap(ranks):
    found = ranks[0]["synchronizing"]
    count, (warning,) = found["asked"]
    assert count == 3 * 2 * 2  # at both ends of each micro-batch
    assert "Under timers.throughput.synchronized, DeepSpeed waits" in warning
    assert found["asked, no overlap"] == (count, [])


def test_traffic_goes_to_the_engines_monitors(ranks):
    bits = ranks[0]["monitored"]
    assert len(bits) == 6
    assert bits[0] > 30 > bits[-1]


@pytest.mark.parametrize(
    ("case", "text"),
    [
        ("nccl", "gloo is used here"),
        ("unused", "ignores fp16.hysteresis."),
        ("waiting", "synchronize_checkpoint_boundary, DeepSpeed waits"),
        ("replaced", "Nothing will be compressed"),
        ("window", "optimizer.synchronize()"),
        ("cut short", "lacks the files that each rank saved"),
        ("plain", "All ranks have the same gradients"),
    ],
)
def test_a_doubtful_set_up_gets_one_warning(ranks, case, text):
    (warning,) = ranks[0]["doubtful"][case]
    assert text in warning


@pytest.mark.parametrize(
    ("case", "text"),
    [
        ("zero", "FSDP2"),
        ("pipeline", "PipelineModule"),
        ("moe", "MoE layers"),
        ("mpu", "mpu that splits the model"),
        ("tensor", "tensor_parallel"),
        ("sum", "gradient_allreduce_op"),
        ("type", "did you mean 'OneBitAdam'"),
        ("key", "did you mean 'gradient_clipping'"),
        ("function", "Pass the optimizer itself"),
        ("scheduler", "lr_scheduler=lambda"),
        ("limits", "keep one"),
        ("no config", "needs one config"),
        ("renamed", "has no _get_gradients_for_reduction"),
    ],
)
def test_what_cannot_work_gets_an_error(ranks, case, text):
    assert all(text in rank["errors"][case] for rank in ranks)


def test_configs_as_users_bring_them(ranks):
    results = ranks[0]["shared"]
    for name in ("clean", "typed_on_windows", "engine_keys"):
        assert results[name] == "no error"
    faults = {
        "auto": "lr",
        "duplicate_key": "lr",
        "misspelt": "freeze_step",
        "zero_stage_2": "FSDP2",
    }
    for name, text in faults.items():
        assert f"{name}.json: " in results[name]
        assert text in results[name]


@pytest.mark.slow
def test_the_example_trains(ranks):
    assert_identical([rank["example"][0] for rank in ranks])
    _, loss, phase = ranks[0]["example"]
    assert loss < 0.2
    assert phase == "compressed"
