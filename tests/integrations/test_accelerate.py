import math

import pytest
import torch

from tests.helpers import assert_identical
from tests.integrations.checks import assert_traffic, formula_bits
from tests.integrations.hugging_face import launch


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accelerate")
    return launch("tests.integrations.accelerate_scenarios", "accelerate_loop.py", folder)


@pytest.mark.parametrize("scenario", ["example", "traffic"])
def test_replicas_stay_identical_while_the_loss_falls(ranks, scenario):
    assert_identical([rank[scenario]["weights"] for rank in ranks])
    run = ranks[0][scenario]
    assert run["losses"][-1] < 0.5 * run["losses"][0]
    assert run["stats"]["phase"] == "compressed"


def test_the_sockets_carry_what_the_formula_says(ranks):
    for run in (rank["traffic"] for rank in ranks):
        assert_traffic(run["sent"], parameters=len(run["weights"]), steps=16, refresh_interval=4)


def test_prepare_sends_only_the_weights_that_differ(ranks):
    first, second = (rank["start"] for rank in ranks)
    assert_identical([first["weights"], second["weights"]])
    assert first["sent"] < first["weights"].nbytes / 20


def test_logs_gain_the_traffic_since_the_last_one(ranks):
    run = ranks[0]["traffic"]
    first, second, third = run["logs"]
    assert first["bits_per_parameter"] > 12  # three of its eight steps were exact
    assert second == {
        "loss": 2,
        "bits_per_parameter": pytest.approx(formula_bits(2, 4), rel=0.1),
        "bytes_sent": run["stats"]["bytes_sent"],
    }
    assert third == {"accuracy": 3}


def test_exact_steps_accumulate_and_clip_as_with_torchs_adamw(ranks):
    runs = ranks[0]["against_adamw"]
    torch.testing.assert_close(
        runs["ours"]["weights"], runs["stock"]["weights"], atol=1e-6, rtol=1e-5
    )
    assert (runs["ours"]["weights"] - runs["unclipped"]["weights"]).abs().max() > 1e-3


def test_the_returned_norm_is_this_steps_on_every_rank(ranks):
    for runs in (rank["against_adamw"] for rank in ranks):
        assert runs["ours"]["norms"] == pytest.approx(runs["stock"]["norms"], rel=1e-4)


def test_a_script_that_skips_by_the_norm_skips_only_the_spiked_batches(ranks):
    assert [rank["spiked"] for rank in ranks] == [[2, 9]] * 2


def test_our_schedules_step_once_and_others_once_per_rank_as_before(ranks):
    assert ranks[0]["traffic"]["schedule"] == 24
    assert ranks[0]["three_optimizers"][0][1] == 2 * 8


@pytest.mark.parametrize(
    "name", ["OneBitAdam", "ZeroOneAdam", "OneBitLamb", "AdamW", "overlap", "OneBitDiLoCo", "Muon"]
)
def test_a_resumed_run_is_bit_identical(ranks, name):
    assert_identical([run["weights"] for rank in ranks for run in rank["resumes"][name]])
    whole, resumed = ranks[0]["resumes"][name]
    assert resumed["losses"] == whole["losses"][6:]


def test_several_optimizers_train_and_resume_in_any_order_of_preparing(ranks):
    assert_identical([weights for rank in ranks for weights, _ in rank["three_optimizers"]])


def test_torchs_optimizer_takes_over_from_ours_only_with_a_new_wrapper(ranks):
    assert "nothing would average this SGD's gradients" in ranks[0]["changed_over"]["refusal"]
    assert_identical([rank["changed_over"]["weights"] for rank in ranks])


def test_a_run_resumes_on_one_rank(ranks):
    run = ranks[0]["shrunk"]
    (warning,) = run["said"]
    assert "from 2 ranks, and the run goes on with 1 rank." in warning
    assert (run["stats"]["step"], run["stats"]["phase"]) == (10, "exact")
    on_two = ranks[0]["resumes"]["OneBitAdam"][0]["losses"][6:]  # of the same batches
    assert run["losses"] == pytest.approx(on_two, rel=0.02)


def test_a_save_by_the_main_process_alone_resumes_with_a_warning(ranks):
    assert_identical([rank["saved_by_one"]["weights"] for rank in ranks])
    (warning,) = ranks[1]["saved_by_one"]["said"]
    assert "residuals restart from zero" in warning
    assert ranks[1]["saved_by_one"]["stats"]["step"] == 8


def test_the_main_process_alone_can_save_between_two_exchanges(ranks):
    phases, outcomes = zip(*(rank["local_saved_by_one"] for rank in ranks), strict=True)
    assert set(phases) == {"local"}
    assert_identical([outcome["weights"] for outcome in outcomes])
    assert outcomes[1]["stats"]["step"] == 8


def test_with_overlap_one_process_can_save_and_waiting_for_everyone_applies_the_last_update(ranks):
    pending, applied, never_saved = zip(*(r["overlap_saved_by_one"] for r in ranks), strict=True)
    assert_identical(pending + never_saved)
    assert_identical(applied)
    assert not torch.equal(applied[0], pending[0])


def test_files_left_by_an_earlier_save_are_passed_over(ranks):
    assert [rank["overwritten"] for rank in ranks] == [5, 5]


def test_an_overflow_on_one_rank_skips_the_step_and_the_schedule_on_all(ranks):
    assert_identical([rank["overflow"]["weights"] for rank in ranks])
    for run in (rank["overflow"] for rank in ranks):
        assert run["skips"] == [step == 5 for step in range(8)]
        assert (run["scale"], run["schedule"], run["stats"]["step"]) == (512, 7, 7)
        assert [n for n, norm in enumerate(run["norms"]) if not math.isfinite(norm)] == [5]


def test_an_overflow_in_a_local_step_keeps_the_schedules_together_and_a_save_the_scales(ranks):
    apart, saved = zip(*(rank["local_overflow"] for rank in ranks), strict=True)
    assert [(run["scale"], run["schedule"]) for run in apart] == [(1024, 6), (512, 6)]
    assert [run["scale"] for run in saved] == [512, 512]
    assert_identical([run["weights"] for run in saved])


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("without setup", "All ranks have the same gradients"),
        ("without ours", "Nothing is compressed"),
    ],
)
def test_a_wrong_set_up_gets_a_warning(ranks, case, words):
    (warning,) = ranks[0]["wrong_set_ups"][case]
    assert words in warning


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("late", "before accelerator.prepare()"),
        ("not an accelerator", "takes an Accelerator, not OneBitAdam"),
        ("hook", "Remove comm_hook"),
        ("device", "Call model.to('cuda:1') before building it"),
        ("DEEPSPEED", "DeepSpeed reduces full gradients itself"),
        ("FSDP", "FSDP2 within each host"),
    ],
)
def test_what_cannot_work_is_refused(ranks, case, words):
    assert words in ranks[1]["refusals"][case]
