"""OneBitDiLoCo and Muon under FSDP2, DDP and torch.distributed.checkpoint, on real processes."""

import copy
import functools
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import set_state_dict

from compressed_optim import Muon, OneBitDiLoCo
from tests.helpers import assert_identical, flat, on_gloo
from tests.integrations import test_ddp_habits as habits
from tests.integrations.checks import recording_warnings
from tests.integrations.fsdp_runs import Job
from tests.integrations.fsdp_world import run_all, state_of

STOP, END = 6, 11


def diloco(params, lr, weight_decay=0.0, inner=torch.optim.AdamW, **options):
    return OneBitDiLoCo(inner(params, lr, weight_decay=weight_decay), **options)


KINDS = {
    "AdamW": diloco,
    "overlap": functools.partial(diloco, overlap=True),
    "inner Muon": functools.partial(diloco, inner=Muon),
    "Muon": Muon,
}


def finish(job):
    job.train(END).optimizer.synchronize()
    return job.weights()


def sharded(world):
    def from_files(job, name):
        dcp.load(state := state_of(job), checkpoint_id=world.folder / name)
        set_state_dict(job.model, job.optimizer, **state)
        job.step = STOP

    found = {}
    for name, kind in KINDS.items():
        build = functools.partial(Job, kind=kind, max_grad_norm=0.3)
        job, path = build(world.mesh), world.folder / name
        own = found[name] = {"third": [j.train(3).weights() for j in (job, build(None))]}
        own["saved"] = job.train(STOP).save(path).weights()
        kept = copy.deepcopy(state_of(job))
        dcp.save(kept, checkpoint_id=world.folder / f"dcp {name}")
        own["straight"] = finish(job)
        (job := build(world.mesh, seed=1)).load(path)
        own["resumed"] = finish(job)
        set_state_dict(job.model, job.optimizer, **kept)
        job.step = STOP
        own["from memory"] = finish(job)
        with recording_warnings():
            for way, mesh, load in (
                ("four shards", world.line, lambda job, path=path: job.load(path)),
                ("unsharded", None, lambda job, path=path: job.load(path)),
                ("files", world.mesh, functools.partial(from_files, name=f"dcp {name}")),
            ):
                load(job := build(mesh, seed=1))
                steps = {
                    int(state["step"]) for state in job.optimizer.state.values() if "step" in state
                }
                own[way] = finish(job), steps
    return found


def unsharded_in_files(world):
    job = Job(None, diloco).train(STOP)
    job.optimizer.synchronize()
    dcp.save(state_of(job), checkpoint_id=world.folder / "unsharded")
    with recording_warnings():
        dcp.load(
            state := state_of(job := Job(None, diloco, seed=1)),
            checkpoint_id=world.folder / "unsharded",
        )
        set_state_dict(job.model, job.optimizer, **state)
        job.step = STOP
        return finish(job), int(job.optimizer.state[job.params[0]]["step"])


def narrow(world):
    jobs = [Job(world.mesh, diloco, dtype=dtype) for dtype in (torch.bfloat16, torch.float32)]
    return [finish(job) for job in jobs]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    scenarios, folder = [sharded, unsharded_in_files, narrow], tmp_path_factory.mktemp("inner")
    return on_gloo(4, functools.partial(run_all, scenarios, folder, False))


@pytest.mark.parametrize("name", KINDS)
def test_a_sharded_model_trains_as_a_whole_one_and_resumes_bit_for_bit(results, name):
    found = [rank["sharded"][name] for rank in results]
    if name != "overlap":  # which has exchanged by then, in other blocks
        torch.testing.assert_close(*found[0]["third"], atol=2e-3, rtol=0)
    assert_identical([own[way] for own in found for way in ("straight", "resumed", "from memory")])


@pytest.mark.parametrize("way", ["four shards", "unsharded", "files"])
@pytest.mark.parametrize("name", KINDS)
def test_it_goes_on_with_other_shards_and_keeps_the_moments(results, name, way):
    found = [rank["sharded"][name] for rank in results]
    assert_identical([own[way][0] for own in found])
    assert [own[way][1] for own in found] == [{STOP}] * 4
    ours, theirs = (end - found[0]["saved"] for end in (found[0][way][0], found[0]["straight"]))
    assert torch.cosine_similarity(ours, theirs, dim=0) > (0.999 if name == "Muon" else 0.6)


def test_an_unsharded_run_goes_on_from_torchs_files(results):
    weights, steps = zip(*(rank["unsharded_in_files"] for rank in results), strict=True)
    assert_identical(weights)
    assert steps == (END,) * 4


def test_16_bit_shards_follow_float32_ones(results):
    assert_identical([rank["narrow"][0] for rank in results])
    narrow, wide = results[0]["narrow"]
    assert (narrow - wide).abs().mean() < 0.03


def taking_turns():
    """Rank 1 begins a window only when rank 0 has all but ended it. The model has buffers."""
    (model, optimizer), rank, buffers = habits.start(diloco), dist.get_rank(), []
    for step in range(12):
        if step == (8 if rank else 11):
            dist.monitored_barrier(timeout=timedelta(seconds=30))
        habits.loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
        buffers.append(flat(model.buffers()))
    return buffers


def adversarial():
    model, optimizer = habits.start(diloco)
    for step in range(16):
        for part in range(2):
            optimizer.zero_grad()
            habits.loss_of(model, 100 * part + step).backward()
        optimizer.step()
    return habits.weights_of(model, optimizer), optimizer.stats()["skipped_steps"]


def with_own_layer():
    model, optimizer = habits.start(diloco, ignored=["3.weight", "3.bias"])
    start = flat(model.module[3].parameters())
    for step in range(8):
        habits.loss_of(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    own = flat(model.module[3].parameters())
    return flat(model.module[:3].parameters()), own, (own - start).abs().max()


def under_ddp():
    warnings.filterwarnings("ignore", ".* skipped step")
    found = {"turns": taking_turns(), "adversarial": adversarial(), "own": with_own_layer()}
    for skip in (habits.by_norm, habits.by_own_gradients, habits.by_clearing):
        found[skip.__name__] = habits.skipping(diloco, skip)
    return found


@pytest.fixture(scope="module")
def pair():
    return on_gloo(2, under_ddp)


def test_under_ddp_a_step_waits_for_nobody_and_buffers_come_with_the_exchange(pair):
    first, second = (rank["turns"] for rank in pair)
    assert [step for step in range(12) if torch.equal(first[step], second[step])] == [0, 3, 7, 11]


@pytest.mark.parametrize("skip", ["by_norm", "by_own_gradients", "by_clearing"])
def test_a_batch_that_is_bad_on_one_rank_is_skipped_there(pair, skip):
    weights, steps = zip(*(rank[skip] for rank in pair), strict=True)
    assert_identical(weights)
    assert steps == (20, 20)


def test_gradients_that_are_thrown_away_in_every_step_count_as_one_skip(pair):
    weights, skipped = zip(*(rank["adversarial"] for rank in pair), strict=True)
    assert_identical(weights)
    assert skipped == (1, 1)


def test_a_layer_on_the_ignore_list_trains_on_each_rank_alone(pair):
    shared, own, moves = zip(*(rank["own"] for rank in pair), strict=True)
    assert_identical(shared)
    assert (own[0] - own[1]).abs().max() > 0.1
    assert min(moves) > 0.03
