"""Saving and resuming in a hierarchy, where each rank holds a shard of the state."""

import pytest
import torch

from compressed_optim import AdamW
from compressed_optim.checkpoints.state import own_form
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.rules.progress import REBUILD_STEPS
from compressed_optim.warnings import CompressedOptimWarning
from tests.checkpoints.test_saved_state import (
    SAVED,
    assert_close_to_uninterrupted,
    cost_of_a_start,
    resume,
    save,
    start,
    uninterrupted,
)
from tests.helpers import assert_identical, flat, take_steps


def saved_on(hosts, steps):
    return simulate(len(hosts), lambda transport: save(transport, steps), hosts=hosts)


def go_on(saved, hosts, steps, **how):
    """``saved`` holds what each rank loads. Returns the first rank's history and its phases."""

    def work(transport):
        params, optimizer = resume(saved[transport.rank], transport, **how)
        optimizer.load_state_dict(optimizer.state_dict())
        history, stats = [], []
        for step in steps:
            history.append(take_steps(optimizer, params, [step], transport.rank)[0])
            stats.append(optimizer.stats())
        return torch.stack(history), stats

    results = simulate(len(hosts), work, hosts=hosts)
    assert_identical([history for history, _ in results])
    return results[0]


@pytest.mark.parametrize("stop", [0, 2, 4, 5, 27])
def test_a_resumed_run_is_bit_identical(stop):
    history, stats = go_on(saved_on("aabb", stop), "aabb", range(stop, 40))
    expected, expected_stats = simulate(4, uninterrupted, hosts="aabb")[0]
    assert_identical([history[-1], expected])
    # Its first step takes statistics twice, to learn which tensors have gradients.
    more = (simulate(4, cost_of_a_start, hosts="aabb")[0] + 560) * (stop > 0)
    assert stats[-1] == expected_stats | {"bytes_sent": expected_stats["bytes_sent"] + more}


def test_more_hosts_can_go_on_from_the_shards_of_one():
    saved = saved_on("aabb", 27)
    with pytest.warns(CompressedOptimWarning, match="residuals restart from zero"):
        history, stats = go_on(saved[:2] * 3, "aabbcc", range(27, 40))
    assert {s["phase"] for s in stats} == {"compressed"}
    assert_close_to_uninterrupted(history[-1], saved[0], "aabb")


@pytest.mark.parametrize(
    ("hosts", "loaded"),
    [("aabb", [0] * 4), ("abab", range(4)), ("aaaa", range(4)), ("aaabbb", [0] * 6), ("a", [0])],
    ids=["rank 0's", "another placement", "one host", "more per host", "alone"],
)
@pytest.mark.parametrize("stop", [2, 27])
@pytest.mark.filterwarnings("ignore:Rank 2 of 4 loaded the state of rank 0")
def test_missing_shards_are_rebuilt_by_exact_steps_that_start_gently(hosts, loaded, stop):
    saved = torch.load(SAVED / "format-2.pt", weights_only=True)[stop]  # it has no host's copy
    with pytest.warns(CompressedOptimWarning, match="saved in shards"):
        history, stats = go_on([saved[n] for n in loaded], hosts, range(stop, stop + 34))
    phases = ["warmup"] * REBUILD_STEPS + ["compressed"] * 2 if len(hosts) > 1 else ["exact"] * 34
    assert [s["phase"] for s in stats] == phases
    assert stats[-1]["step"] == stop + 34
    assert 0 < (history[0] - flat(saved[0]["params"])).abs().max() < 0.01 / 20
    assert (history[-1] - history[-2]).abs().mean() > 0.01 / 4


def test_whole_state_from_the_warm_up_is_cut_into_shards_and_loses_nothing():
    saved = saved_on("aaaa", 2)
    history, stats = go_on(saved, "aabb", range(2, 4))
    assert stats[-1]["hierarchical"]
    torch.testing.assert_close(history, go_on(saved, "aaaa", range(2, 4))[0], atol=1e-6, rtol=0)


def test_a_run_that_compresses_flat_goes_on_bit_for_bit_unless_told_to_change():
    saved = saved_on("aaaa", 27)
    with pytest.warns(CompressedOptimWarning, match="stays flat"):
        history, _ = go_on(saved, "aabb", range(27, 40))
    assert_identical([history[-1], simulate(4, uninterrupted)[0][0]])
    with pytest.warns(CompressedOptimWarning, match="loaded a shard of the state"):
        history, stats = go_on(saved, "aabb", range(27, 40), hierarchical=True)
    assert all(s["hierarchical"] and s["phase"] == "compressed" for s in stats)
    assert_close_to_uninterrupted(history[-1], saved[0], "aabb")


def test_a_shard_of_another_model_is_refused_even_where_it_would_not_be_used():
    saved = own_form(saved_on("aabb", 27)[0]["optimizer"])
    saved["state"][2]["exp_avg_sq"] = torch.zeros(5)
    with pytest.raises(ValueError, match=r"shape \(5,\)"):
        start()[1].load_state_dict(saved)


def test_adamw_on_several_ranks_refuses_compressed_shards():
    with pytest.raises(ValueError, match="its own variance"):
        go_on(saved_on("aabb", 27), "aabb", [27], kind=AdamW)
