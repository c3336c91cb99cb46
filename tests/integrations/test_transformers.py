import pytest
import torch

from tests.conftest import slow
from tests.helpers import assert_identical
from tests.integrations.checks import assert_traffic, formula_bits, wants_slow
from tests.integrations.hugging_face import launch


@pytest.fixture(scope="module")
def ranks(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    return launch(
        "tests.integrations.trainer_scenarios",
        "transformers_trainer.py",
        folder,
        wants_slow(request),
    )


def logged(outcome, key):
    return [entry[key] for entry in outcome["logs"]]


@pytest.mark.parametrize("scenario", ["example", "traffic"])
def test_replicas_stay_identical_while_the_loss_falls(ranks, scenario):
    assert_identical([rank[scenario]["weights"] for rank in ranks])
    losses = logged(ranks[0][scenario], "loss")
    assert losses[-1] < 0.7 * losses[0]
    assert ranks[0][scenario]["stats"]["phase"] == "compressed"


def test_the_sockets_carry_what_the_formula_says(ranks):
    for run in (rank["traffic"] for rank in ranks):
        assert_traffic(run["sent"], parameters=len(run["weights"]), steps=8, refresh_interval=4)


def test_a_start_sends_only_the_weights_that_differ(ranks):
    first, second = (rank["start"] for rank in ranks)
    assert_identical([first["weights"], second["weights"]])
    assert first["sent"] < first["weights"].nbytes / 100


def test_traffic_reaches_the_history_and_the_loggers(ranks):
    run = ranks[0]["traffic"]
    bits = logged(run, "bits_per_parameter")
    assert bits[0] > 24  # three of its four steps were exact
    assert bits[-1] == pytest.approx(formula_bits(2, 4), rel=0.1)
    assert logged(run, "bytes_sent")[-1] == run["stats"]["bytes_sent"]
    assert {"train/bits_per_parameter", "train/bytes_sent"} <= set(run["tags"])


@pytest.mark.parametrize("limit", [0.0, 0.1])
def test_exact_steps_clip_decay_and_schedule_as_the_stock_trainer_does(ranks, limit):
    runs = ranks[0]["against_adamw"]
    stock, ours = runs[limit]
    assert (runs[0.0][0]["weights"] - runs[0.1][0]["weights"]).abs().max() > 1e-3
    torch.testing.assert_close(ours["weights"], stock["weights"], atol=1e-6, rtol=1e-5)
    assert logged(ours, "learning_rate") == logged(stock, "learning_rate")


def test_arguments_that_turn_clipping_off_overrule_from_configs_default(ranks):
    assert ranks[0]["against_adamw"]["first norm"] > 10


def test_the_logged_norm_is_that_of_the_same_steps_mean_gradient(ranks):
    stock, ours = ranks[0]["against_adamw"][0.1]
    assert logged(ours, "grad_norm") == pytest.approx(logged(stock, "grad_norm"), rel=1e-4)
    first, second = (rank["traffic"] for rank in ranks)
    assert logged(first, "grad_norm") == logged(second, "grad_norm")
    assert logged(first, "grad_norm")[-1] == pytest.approx(first["stats"]["grad_norm"])


def test_a_stock_trainers_checkpoint_resumes(ranks):
    runs = ranks[0]["against_adamw"]
    stock = runs[0.1][0]["weights"]
    torch.testing.assert_close(runs["switched"]["weights"], stock, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "OneBitAdam",
        "AdamScale",
        "OneBitDiLoCo",
        *slow(["ZeroOneAdam", "OneBitLamb", "overlap", "Muon"]),
    ],
)
def test_a_resumed_run_is_bit_identical(ranks, name):
    runs = [(rank["resumes"] | rank.get("more_resumes", {}))[name] for rank in ranks]
    assert_identical([run["weights"] for own in runs for run in own])
    whole, resumed = runs[0]
    assert logged(resumed, "loss") == logged(whole, "loss")
    assert resumed["stats"]["step"] == 10


def test_the_configs_schedule_takes_its_length_and_lr_from_the_arguments(ranks):
    rates = logged(ranks[0]["resumes"]["OneBitAdam"][0], "learning_rate")
    assert rates[0] == 0
    assert rates[3:] == pytest.approx([1e-2 * left / 8 for left in range(8, 1, -1)])


def test_a_run_resumes_on_fewer_ranks_and_on_more(ranks):
    before = logged(ranks[0]["resumes"]["OneBitAdam"][0], "loss")[5]
    (warning,) = ranks[0]["shrunk"]["said"]
    assert "from 2 ranks, and the run goes on with 1 rank." in warning
    (warning,) = ranks[1]["grown"]["said"]
    assert "from 1 rank, and the run goes on with 2 ranks." in warning
    assert_identical([rank["grown"]["weights"] for rank in ranks])
    for name, phase in (("shrunk", "exact"), ("grown", "compressed")):
        run = ranks[0][name]
        assert (run["stats"]["step"], run["stats"]["phase"]) == (10, phase)
        assert logged(run, "loss")[-1] < before


def test_a_checkpoint_that_lacks_a_ranks_file_resumes_from_the_others(ranks):
    assert_identical([rank["lost_file"]["weights"] for rank in ranks])
    for run in (rank["lost_file"] for rank in ranks):
        assert "has no files of ranks [1]" in run["said"][0]
        assert run["stats"]["step"] == 10


def test_a_checkpoint_without_the_trainers_state_gets_a_warning(ranks):
    for run in (rank["lost_state"] for rank in ranks):
        (warning,) = run["said"]
        assert "the optimizer starts afresh" in warning
        assert run["stats"]["step"] == 4


@pytest.mark.slow
def test_gradients_stay_local_when_the_trainer_starts_over_with_smaller_batches(ranks):
    first, second = (rank["out_of_memory"] for rank in ranks)
    assert list(map(torch.equal, first["grads"], second["grads"])) == [False] * (2 + 4)
    assert_identical([first["weights"], second["weights"]])


@pytest.mark.slow
def test_a_frozen_base_with_activation_checkpointing_trains_and_resumes(ranks):
    assert_identical([run["weights"] for rank in ranks for run in rank["adapter"]])
    assert ranks[0]["adapter"][1]["stats"]["phase"] == "compressed"


@pytest.mark.parametrize("moment", ["evaluated", "end"])
def test_local_steps_end_before_an_evaluation_and_with_the_run(ranks, moment):
    assert ranks[0]["local_steps"]["phases"][6] == "local"
    assert_identical([rank["local_steps"][moment] for rank in ranks])


def test_overlap_lasts_until_the_run_ends_and_then_its_last_update_is_applied(ranks):
    assert ranks[0]["overlap"] == [False] * 3 + [True] * 3 + [False] * 2


def test_an_optimizer_of_the_scripts_own_is_taken_over_and_can_train_twice(ranks):
    for number, steps in enumerate([8, 4]):
        assert_identical([rank["own_optimizer"][number]["weights"] for rank in ranks])
        stats = ranks[0]["own_optimizer"][number]["stats"]
        assert (stats["step"], stats["phase"]) == (steps, "compressed")


@pytest.mark.slow
def test_each_trial_of_a_search_is_as_a_new_trainer(ranks):
    assert_identical([run["weights"] for rank in ranks for run in rank["search"]])


def test_rotation_keeps_whole_checkpoints_and_the_best_model_is_loaded(ranks):
    runs = [rank["best_model"] for rank in ranks]
    assert_identical([run[key] for run in runs for key in ("best", "weights")])
    assert runs[0]["files"] == [
        f"best/checkpoint-{step}/compressed_optim_rank{r}.pt" for step in (10, 4) for r in (0, 1)
    ]


def test_every_rank_saves_its_state_at_each_checkpoint(ranks):
    assert [rank["best_model"]["saved"] for rank in ranks] == [{2, 4, 6, 8, 10}] * 2


def test_an_overflow_on_one_rank_skips_the_step_and_the_schedule_on_all(ranks):
    for whole, resumed in (rank["overflow"] for rank in ranks):
        assert whole["scales"] == [2.0**n for n in (10, 10, 11, 11, 10, 10, 10, 11, 11, 11)]
        assert resumed["scales"] == whole["scales"][6:]
        assert (whole["stats"]["step"], whole["schedule"]) == (9, 9)
    assert_identical([run["weights"] for rank in ranks for run in rank["overflow"]])


def test_a_fixed_loss_scale_outlasts_overflows(ranks):
    assert ranks[0]["fixed_scale"] == (2.0**100, 4)


def test_a_missing_setup_gets_a_warning(ranks):
    assert any("All ranks have the same gradients" in text for text in ranks[0]["without_setup"])


def test_the_arguments_fill_the_sample_config(ranks):
    run = ranks[0]["sample"]
    assert [group["weight_decay"] for group in run["groups"]] == [0.1, 0]
    assert [group["initial_lr"] for group in run["groups"]] == [1e-2, 1e-2]
    assert run["top"]["warmup_max_lr"] == 1e-2
    (warning,) = run["said"]
    assert "freeze_step is 200, of 2 steps in all" in warning


def test_arguments_that_the_config_displaces_get_a_warning(ranks):
    (warning,) = ranks[0]["displaced"]
    assert warning.endswith("TrainingArguments: optim, lr_scheduler_type, warmup_steps.")


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("clash", "clash.json contradicts the TrainingArguments: gradient_clipping is 0.5, but "),
        ("clash", "max_grad_norm is 1.0; optimizer.params.lr is 0.001, but learning_rate is 0.01"),
        ("length", "total_num_steps is 99, but the number of steps is 10"),
        ("precision", "bf16.enabled is True, but bf16 is False"),
        ("auto", '"auto" for optimizer.params.freeze_step'),
        ("nothing", "AdamW, so nothing would be compressed. Call setup(trainer, config)"),
        ("passed over", "its own OneBitLamb, not the config's optimizer"),
        ("both", "has an optimizer already"),
        ("two limits", "max_grad_norm is 0.5, but that of the TrainingArguments is 1.0"),
        ("deepspeed", "Remove deepspeed="),
        ("fsdp", "FSDP2 within each host"),
        ("sharded", "distributed_config reduces full gradients"),
        ("renamed", "has no _finalize_training, which compressed-optim needs"),
        ("late", "before trainer.train()"),
        ("twice", "on this Trainer already"),
        ("not a trainer", "takes a Trainer, not GPT2LMHeadModel"),
    ],
)
def test_a_wrong_set_up_is_refused(ranks, case, words):
    assert words in ranks[1]["refusals"][case]
