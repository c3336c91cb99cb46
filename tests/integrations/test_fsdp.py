"""FSDP2 on a 2x2 mesh of real processes. One launch runs every scenario."""

import functools
import re

import pytest
import torch

from compressed_optim import (
    AdamW,
    OneBitAdam,
    OneBitLamb,
    ZeroOneAdam,
)
from tests.conftest import slow
from tests.helpers import assert_identical, on_gloo
from tests.integrations import fsdp_devices, fsdp_habits, fsdp_resuming, fsdp_training
from tests.integrations.checks import assert_traffic, formula_bits, wants_slow
from tests.integrations.fsdp_runs import STOP
from tests.integrations.fsdp_world import CLIP, END, FAST_KINDS, KINDS, run_all


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """By scenario, and then by rank."""
    scenarios = fsdp_training.SCENARIOS + fsdp_resuming.SCENARIOS + fsdp_habits.SCENARIOS
    scenarios += [fsdp_devices.on_a_device]
    if with_slow := wants_slow(request):
        scenarios += fsdp_training.SLOW + fsdp_resuming.SLOW
    folder = tmp_path_factory.mktemp("fsdp")
    by_rank = on_gloo(4, functools.partial(run_all, scenarios, folder, with_slow))
    return {name: [found[name] for found in by_rank] for name in by_rank[0]}


def for_kinds(*kinds):
    others = [kind for kind in kinds if kind not in FAST_KINDS]
    return pytest.mark.parametrize("kind", [k for k in kinds if k in FAST_KINDS] + slow(others))


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def assert_same_way(start, ours, theirs, cosine=0.75):
    ours, theirs = ours - start, theirs - start
    assert torch.cosine_similarity(ours, theirs, dim=0) > cosine
    assert ours.norm().item() == pytest.approx(theirs.norm().item(), rel=0.3)


@pytest.mark.parametrize("layout", ["replicas", "a group", "one replica"])
def test_exact_steps_are_those_of_torch_under_hsdp_with_clipping(results, layout):
    for found, _ in results["against_torch"]:
        assert found["torch"][1] > CLIP
        assert_close(found[layout], found["torch"])


def test_complex_parameters_train_as_under_torchs_adamw_and_change_hands(results):
    for ours, theirs in results["complex_parameters"]:
        assert_close(ours, theirs)


def test_a_copy_and_a_pickle_go_on_as_the_optimizer_does(results):
    for runs in results["copies"]:
        assert_identical(runs)


def test_one_replica_never_compresses(results):
    _, stats = results["against_torch"][0]
    assert (stats["phase"], stats["bytes_sent"]) == ("exact", 0)


@for_kinds(*KINDS)
def test_every_optimizer_trains_as_it_does_unsharded(results, kind):
    found = [own[kind] for own in results["family"]]
    assert_close(*found[0]["warm"])
    assert_identical([own["end"][0] for own in found])
    assert_same_way(found[0]["warm"][0], *found[0]["end"])
    phases = {OneBitAdam: "compressed", OneBitLamb: "compressed", ZeroOneAdam: "local"}
    assert found[0]["phase"] == phases.get(kind, "exact")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [OneBitAdam, OneBitLamb, ZeroOneAdam])
def test_weights_whose_gradient_is_always_zero_stand_still_also_after_a_resume(results, kind):
    for own in results["zero_gradients"]:
        for moved in own[kind]:
            assert torch.equal(moved, (torch.arange(6) > 0).expand(7, 6))


def test_state_is_sharded_with_the_parameters(results):
    # gain, shift, frozen, and then the weight and the bias of each layer
    expected = [[4, 1, 0, 24, 4, 7, 1], [3, 0, 0, 18, 3, 0, 0]] * 2
    assert [own[OneBitAdam]["sizes"] for own in results["family"]] == expected


def test_lamb_ratios_are_those_of_whole_tensors(results):
    found = [own[OneBitLamb] for own in results["family"]]
    for own in found:
        assert own["ratios"][0] == pytest.approx(own["ratios"][1], rel=1e-4)
        assert own["late ratios"][0] == found[0]["late ratios"][0]
    assert found[0]["late ratios"][0] == pytest.approx(found[0]["late ratios"][1], rel=0.3)


@for_kinds(AdamW, OneBitAdam, OneBitLamb, ZeroOneAdam)
def test_a_run_resumed_on_the_same_mesh_is_bit_identical(results, kind):
    for own in results["family"]:
        assert_identical([own[kind]["resumed"], own[kind]["end"][0]])


@pytest.mark.parametrize("layout", ["four shards", "columns", "unsharded"])
@for_kinds(AdamW, OneBitLamb, ZeroOneAdam)
def test_a_run_goes_on_with_other_shards_and_one_warning(results, kind, layout):
    found = [own[kind, layout] for own, _ in results["resharding"]]
    family = [own[kind] for own in results["family"]]
    start, end, stats, warned = found[0]
    assert_identical([own[1] for own in found])
    assert_close(start, (family[0]["saved"] + family[2]["saved"]) / 2)
    assert (stats["step"], len(warned)) == (END, 1)
    if kind is AdamW:
        assert_close(end, family[0]["end"][0])
    # After local steps, the two runs also differ in what their bits lose of a whole window.
    assert_same_way(start, end, family[0]["end"][0], 0.6 if kind is ZeroOneAdam else 0.75)


def test_a_hierarchical_run_goes_on_sharded(results):
    saved, expected, (start, end, stats, warned) = results["resharding"][3][1]
    assert torch.equal(start, saved)
    assert_same_way(start, end, expected)
    assert stats["phase"] == "compressed"
    assert "from an unsharded model on 4 ranks, and the run goes on with 2 replicas" in warned[0]


def test_a_model_on_another_device_loads_as_one_on_the_cpu_does(results):
    for problems in results["on_a_device"]:
        assert set(problems.values()) == {None}, problems


@pytest.mark.gpu
def test_a_model_on_a_gpu_loads_as_one_on_the_cpu_does(tmp_path):
    (problems,) = on_gloo(1, functools.partial(fsdp_devices.on_a_gpu, tmp_path))
    assert set(problems.values()) == {None}, problems


def test_state_that_was_gathered_on_a_rank_with_an_empty_shard_is_refused(results):
    errors = [own["own gathering"] for own in results["torch_checkpoints"]]
    assert ["Load the one from rank 0" in error for error in errors] == [False, True] * 2


@pytest.mark.parametrize(
    "way", ["memory", "files", "rollback", "four shards", "whole", "unsharded"]
)
@for_kinds(AdamW, OneBitAdam)
def test_a_run_goes_on_through_torch_distributed_checkpoint(results, kind, way):
    found, family = [own[kind, way] for own in results["torch_checkpoints"]], results["family"][0]
    start, end, stats, _ = found[0]
    assert_identical([own[1] for own in found])
    assert torch.equal(start, family[kind]["saved"])
    assert stats["step"] == END
    exact = way == "memory" or (kind is AdamW and way in ("files", "rollback"))
    assert [len(own[3]) for own in found] == [0 if exact else 1] * 4
    if exact:
        assert_identical([end, family[kind]["end"][0]])
    elif kind is AdamW:
        assert_close(end, family[kind]["end"][0])
    assert_same_way(start, end, family[kind]["end"][0])


@pytest.mark.slow
def test_overlap_trains_as_usual_and_resumes_bit_for_bit_on_the_same_mesh(results):
    found = results["overlap"]
    assert_identical([own[way][1] for own in found for way in ("straight", "same mesh")])
    assert not any(own[way][3] for own in found for way in ("straight", "same mesh"))
    usual = results["family"][0][OneBitLamb]
    assert_same_way(usual["warm"][0], found[0]["straight"][1], usual["end"][0])


@pytest.mark.slow
@pytest.mark.parametrize("way", ["one replica", "files"])
def test_the_common_state_says_that_it_drops_the_pending_update(results, way):
    assert_identical([own[way][1] for own in results["overlap"]])
    for own in results["overlap"]:
        (warning,) = own[way][3]
        assert "left pending is dropped" in warning


def test_state_comes_from_and_goes_to_torchs_adamw(results):
    for weights, moments, steps in results["switching"]:
        assert_close(*weights)
        assert_close(*moments)
        assert steps == STOP + 1


def test_a_checkpoint_of_the_first_sharded_format_opens_without_a_warning(results):
    assert all(torch.equal(saved, loaded) for saved, loaded, _ in results["first_format"])
    assert_identical([end for *_, end in results["first_format"]])


def test_between_hosts_each_rank_sends_one_bit_per_parameter_of_its_shard(results):
    for own in results["traffic"]:
        on_sockets, counted, stats, warned = own["ours"]
        for sent in (on_sockets, counted):
            assert_traffic(sent, parameters=1025 * 512, steps=8, refresh_interval=8)
        assert stats["bits_per_parameter"] == pytest.approx(formula_bits(2, 8), rel=0.1)
        assert not warned


def test_a_2d_mesh_sends_full_gradients_and_gets_one_warning_that_names_the_line(results):
    for own in results["traffic"]:
        on_sockets, _, _, (warning,) = own["torch's"]
        assert on_sockets > 4 * 1025 * 512 * 8
        assert "Import fully_shard from compressed_optim.integrations.fsdp" in warning


def test_an_overflow_on_one_rank_skips_the_step_on_all(results):
    for own in results["overflow"]:
        assert torch.equal(*own["weights"])
        assert (own["step"], own["skipped_steps"]) == (4, 1)
        assert "All ranks skipped step 5" in own["warned"][0]
        assert "on ranks [3]" in own["error"]


def test_all_ranks_share_one_loss_scale(results):
    for own in results["overflow"]:
        assert own["scale"] == 512
        assert_close(own["scaled"], own["weights"][0])


def test_a_shard_that_diverges_is_repaired(results):
    assert_identical([weights for weights, *_ in results["divergence"]])
    for _, repairs, (warning,) in results["divergence"]:
        assert repairs == 1
        assert "in 1 tensor(s), the first of which is parameter 3" in warning


@pytest.mark.parametrize("variant", ["reshard False", "reshard True", "accumulation", "config"])
def test_ways_to_use_fsdp_take_the_same_steps(results, variant):
    for own in results["variants"]:
        assert_close(own[variant], own["expected"])


def test_a_model_can_start_on_the_meta_device(results):
    for own in results["variants"]:
        assert_close(own["meta"], own["expected meta"])
        assert "Call model.to_empty()" in own["too early"]


@pytest.mark.slow
@pytest.mark.parametrize("what", ["policy", "weights"])
def test_bfloat16_trains_as_float32_does(results, what):
    own = results["narrow"][0]
    assert_identical([each[what] for each in results["narrow"]])
    assert_same_way(own["start"], own[what], results["family"][0][OneBitAdam]["end"][0])


@pytest.mark.slow
def test_masters_of_shards_resume_bit_for_bit(results):
    assert_identical([own[key] for own in results["narrow"] for key in ("weights", "resumed")])


@pytest.mark.slow
def test_all_replicas_start_from_the_first(results):
    assert_identical([results["narrow"][0]["start"], *(own[0] for own in results["groups"])])


def test_masks_and_added_groups_apply_to_shards(results):
    assert_identical([own[1] for own in results["groups"]])
    assert results["groups"][0][2] == [True, False, True, True, True, False, True]


def test_what_cannot_work_is_refused_on_every_rank(results):
    for errors, _ in results["refusals"]:
        assert {problem: text for problem, text in errors.items() if problem not in text} == {}


def test_shards_that_span_hosts_and_one_layer_on_a_2d_mesh_get_a_warning_each(results):
    for _, (spanning, forgotten) in results["refusals"]:
        assert "shards span 2 hosts" in spanning
        assert "sharded on a 2-D mesh" in forgotten


def test_another_optimizer_that_would_leave_replicas_unaveraged_is_stopped(results):
    for errors in results["other_optimizers"]:
        stopped = {name: text for name, text in errors.items() if text != "no error"}
        assert list(stopped) == ["torch's", "after ours", "from meta", "and then to train"]
        assert all("import fully_shard from torch." in text for text in stopped.values())


def test_a_scripts_clipping_is_that_of_hsdp(results):
    for own, (found, _) in zip(results["habits"], results["against_torch"], strict=True):
        assert_close(own["clipped"], found["torch"])
        assert own["norms"] == results["habits"][0]["norms"]


def test_weights_that_one_replica_loads_between_exchanges_reach_all(results):
    for own in results["habits"]:
        assert torch.equal(*own["loaded"])


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_weights_with_more_shards_than_the_optimizers_load_on_another_mesh(results, sharded):
    for own in results["untrained_shards"]:
        assert torch.equal(*own[sharded])


@pytest.mark.slow
def test_a_checkpoint_that_lacks_some_shards_is_refused_on_another_mesh(results):
    for own in results["untrained_shards"]:
        assert "some shards of 0.bias were on ranks outside" in own["half"]


@pytest.mark.slow
def test_tied_and_recomputed_weights_resume_from_an_async_save_after_an_evaluation(results):
    found = results["tied_and_recomputed"]
    assert_identical([weights for own in found for weights in own[AdamW][1:]])
    assert_identical([own[ZeroOneAdam][2] for own in found])
    assert_same_way(*found[0][ZeroOneAdam])


@pytest.mark.slow
def test_flattened_state_and_an_optimizer_of_gathered_weights_are_refused(results):
    for own in results["tied_and_recomputed"]:
        assert "flatten_optimizer_state_dict" in own["flattened"]
        assert "call model.reshard() first" in own["late"]


def test_the_example_learns(results):
    printed, _ = results["example"][0]
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 2
    assert "'phase': 'compressed'" in printed
    assert_identical([weights for _, weights in results["example"]])


def test_hosts_resume_from_disks_of_their_own_and_from_any_one_of_them(results):
    for runs in results["own_disks"]:
        for case in ("same", "swapped"):
            assert_identical([runs["straight"][1], runs[case][1]])
        assert_identical([runs["straight"][0], runs["one lost"][0]])
        assert "has no files of ranks [0, 1]" in runs["one lost"][3][0]
    assert_identical([runs["one lost"][1] for runs in results["own_disks"]])
