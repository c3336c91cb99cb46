from functools import partial

import pytest
import torch

from tests.conftest import slow
from tests.helpers import assert_identical, on_gloo
from tests.integrations.checks import assert_traffic, wants_slow

RUNS = [
    *("from_config", "16-mixed", "OneBitDiLoCo"),
    *slow(["ZeroOneAdam", "OneBitLamb", "exact", "manual", "pytorch_lightning"]),
    *slow(["bf16-mixed", "bf16-true", "16-mixed, local", "overlap"]),
]


def work(folder, with_slow):
    from tests.integrations import lightning_runs

    return lightning_runs.everything(folder, with_slow)


@pytest.fixture(scope="module")
def ranks(request, tmp_path_factory):
    return on_gloo(2, partial(work, tmp_path_factory.mktemp("lightning"), wants_slow(request)))


@pytest.mark.parametrize("name", RUNS)
def test_replicas_are_identical_and_the_loss_falls(ranks, name):
    assert_identical([rank["runs"][name]["straight"] for rank in ranks])
    losses = ranks[0]["runs"][name]["losses"]
    assert sum(losses[-14:]) < 0.85 * sum(losses[:14])


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_is_the_run_that_never_stopped(ranks, name):
    for run in (rank["runs"][name] for rank in ranks):
        assert run["batches after resuming"] == len(run["losses"]) / 2
        assert_identical([run["straight"], run["resumed"]])


@pytest.mark.parametrize("name", ["16-mixed", *slow(["16-mixed, local"])])
def test_an_overflow_on_one_rank_lowers_the_scale_on_all(ranks, name):
    assert [rank["runs"][name]["scales"] for rank in ranks] == [[128, 128], [128, 128]]


def test_the_schedule_of_a_config_advances_once_per_step(ranks):
    assert ranks[0]["runs"]["from_config"]["scheduled"] == [28]


def test_lightning_sends_nothing_beyond_the_formula(ranks):
    for traffic, warned in (rank["traffic"] for rank in ranks):
        assert_traffic(**traffic, steps=14, refresh_interval=8)
        assert not warned


@pytest.mark.slow
def test_without_the_callback_full_gradients_are_sent_and_a_warning_says_so(ranks):
    traffic, warned = ranks[0]["no callback"]
    assert 8 * traffic["sent"] / traffic["parameters"] / 14 > 32
    assert any("All ranks have the same gradients" in warning for warning in warned)


@pytest.mark.parametrize("when", ["always", "at times", "by value", "to infinity", "in a hook"])
def test_exact_steps_accumulate_and_clip_as_lightning_does_for_adamw(ranks, when):
    torch.testing.assert_close(*ranks[0]["clipping"][when], rtol=1e-3, atol=1e-5)


def test_traffic_is_logged(ranks):
    one = ranks[0]["runs"]["16-mixed"]["logged"]
    assert 1 < one["compressed_optim/bits_per_parameter"] < 16
    assert one["compressed_optim/skipped_steps"] == 1


@pytest.mark.slow
def test_traffic_is_logged_for_each_optimizer(ranks):
    several = ranks[0]["runs"]["manual"]["logged"]
    sent = [several.get(f"compressed_optim/{number}/bytes_sent") for number in range(3)]
    assert sent[0] is None
    assert sent[1] > sent[2] > 0


def test_local_steps_end_before_validation(ranks):
    seen = [torch.stack(rank["files"]["validated"]) for rank in ranks]
    assert len(seen[0]) == 4
    assert_identical(seen)


def test_the_last_update_comes_before_any_callback_replaces_the_weights(ranks):
    assert not any(rank["replaced"].any() for rank in ranks)


def test_only_checkpoints_that_are_kept_have_a_folder_with_one_save_in_it(ranks):
    files, best = ranks[0]["files"], ["score=21.ckpt", "score=21.ckpt.ranks"]
    assert files["copy"] == (["last.ckpt", "last.ckpt.ranks", *best], 2)
    assert files["link"] == (["last.ckpt", *best], 1)
    bare = ["alone.ckpt", "hpc_ckpt_1.ckpt", "hpc_ckpt_1.ckpt.ranks", "weights.ckpt"]
    assert files["after"] == ([*bare, "whole.ckpt", "whole.ckpt.ranks"], 2)


def test_only_saves_are_removed_from_a_checkpoints_folder(ranks):
    assert ranks[0]["files"]["not ours"] == [".DS_Store", "notes"]


def test_a_tilde_means_the_home_folder_as_it_does_to_lightning(ranks):
    assert ranks[0]["files"]["home"] == (["last.ckpt", "last.ckpt.ranks"], 1)


@pytest.mark.slow
def test_a_run_resumes_with_the_groups_that_a_finetuning_callback_added(ranks):
    assert_identical([each for rank in ranks for each in rank["unfrozen"]])


def test_a_link_and_a_renamed_checkpoint_find_each_ranks_state(ranks):
    resumed = [each for rank in ranks for each in rank["files"]["resumed"]]
    assert_identical([weights for weights, _ in resumed])
    assert not any(warned for _, warned in resumed)


def test_a_checkpoint_without_its_folder_resumes_with_a_warning(ranks):
    assert_identical([rank["files"]["moved"][0] for rank in ranks])
    weights, (warning,) = ranks[0]["files"]["moved"]
    assert "final.ckpt.ranks is missing" in warning
    assert not torch.equal(weights, ranks[0]["files"]["resumed"][0][0])


@pytest.mark.slow
def test_another_number_of_ranks_resumes_with_one_warning(ranks):
    (warning,), step = ranks[0]["one rank"]
    assert "from 2 ranks, and the run goes on with 1 rank" in warning
    assert step == 21


@pytest.mark.slow
def test_training_goes_on_after_a_search_for_the_learning_rate(ranks):
    assert_identical([rank["tuned"][0] for rank in ranks])
    _, rate, steps, files = ranks[0]["tuned"]
    assert rate >= 1e-4
    assert steps >= 14
    assert files == ([], 0)


def test_a_save_after_an_exception_exchanges_nothing_and_can_be_resumed(ranks):
    result = ranks[0]["exception"]
    assert (result["error"], result["phase"]) == ("bad batch", "local")
    assert result["files"] == (["on_exception.ckpt", "on_exception.ckpt.ranks"], 1)
    assert not result["warned"]
    assert "Not every rank saved" in result["one missing"][0]
    for rank in ranks:
        assert_identical([rank["exception"][when] for when in ("stopped", "loaded")])
    for way in ("resumed", "from rank 0"):
        assert_identical([rank["exception"][way] for rank in ranks])


@pytest.mark.slow
def test_a_crash_in_a_save_leaves_the_old_checkpoint_or_the_new_one(ranks):
    for resumes, _ in (rank["crashed"] for rank in ranks):
        assert {batches for batches, *_ in resumes} == {2 * 7, 0}
        assert all(rest == [14, []] for _, *rest in resumes)


@pytest.mark.slow
def test_a_damaged_file_of_one_rank_is_named_on_all(ranks):
    assert all("rank1.pt is truncated or corrupted" in rank["crashed"][1] for rank in ranks)


def test_a_released_checkpoint_opens_whole(ranks):
    for loaded, saved, warned in (rank["released"] for rank in ranks):
        torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
        assert not warned


@pytest.mark.parametrize(
    ("case", "text"),
    [
        ("none of ours", "Nothing will be compressed"),
        ("by epoch", '"interval": "step"'),
        ("url", "only rank 0's optimizer state"),
    ],
)
def test_a_doubtful_set_up_gets_one_warning(ranks, case, text):
    (warning,) = ranks[0]["doubtful"][case]
    assert text in warning


@pytest.mark.parametrize(
    ("case", "text"),
    [
        ("fsdp", "cannot work under FSDPStrategy"),
        ("deepspeed", "cannot work under DeepSpeedStrategy"),
        ("hook", "remove ddp_comm_hook"),
        ("limits", "keep one"),
    ],
)
def test_what_cannot_work_gets_an_error(ranks, case, text):
    assert all(text in rank["errors"][case] for rank in ranks)


@pytest.mark.slow
def test_the_example_trains(ranks):
    assert_identical([rank["example"][0] for rank in ranks])
    assert ranks[0]["example"][1] < 0.2
