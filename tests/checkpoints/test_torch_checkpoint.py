"""Our state dicts in the hands of torch.distributed.checkpoint."""

import copy
import os
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from compressed_optim.checkpoints import rank_files
from tests.checkpoints.runs import IN_WINDOW, UNLIKE_DEEPSPEED, Job, assert_alike, assert_same, on
from tests.helpers import assert_identical, on_gloo

RELEASE = Path(__file__).parent / "saved" / "release"
SMALL = [(), (2, 3, 2, 2), (7,)]  # the shapes in those files
pytestmark = pytest.mark.filterwarnings(f"ignore:{UNLIKE_DEEPSPEED}")


def go_on(job, model, optimizer):
    set_state_dict(job.model, job.optimizer, model_state_dict=model, optim_state_dict=optimizer)
    job.scheduler.last_epoch = job.step
    return job.train(13).weights()


@pytest.mark.parametrize(
    ("kind", "hosts"),
    [("lamb", "aa"), ("local", "aabb"), ("published local", "aa"), ("overlap", "aabb")],
)
def test_each_rank_resumes_bit_for_bit_through_get_and_set_state_dict(kind, hosts):
    def work(transport):
        job = Job(transport, kind).train(IN_WINDOW)
        saved = copy.deepcopy(get_state_dict(job.model, job.optimizer))
        assert_same(go_on(Job(transport, kind, seed=1), *saved), job.train(13).weights())

    on(hosts, work)


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_exact_state_survives_its_files(tmp_path):
    def state_of(job):
        return dict(zip("mo", get_state_dict(job.model, job.optimizer), strict=True))

    job, fresh = Job(kind="exact").train(IN_WINDOW), Job(kind="exact", seed=1)
    # Files from before overlap lack its keys, and dcp.load wants all that a fresh header has.
    header = (state := state_of(job))["o"]["param_groups"][0]["compressed_optim"]
    for key in ("late_tensors", "late_lr", "late_decay", "ahead_lr"):
        header.pop(key, None)
    dcp.save(state, checkpoint_id=tmp_path)
    dcp.load(saved := state_of(fresh), checkpoint_id=tmp_path)
    assert_same(go_on(fresh, *saved.values()), job.train(13).weights())


class AppState:
    def __init__(self, job):
        self.job = job

    def state_dict(self):
        model, optimizer = get_state_dict(self.job.model, self.job.optimizer)
        return {"m": model, "o": optimizer}

    def load_state_dict(self, saved):
        parts = self.job.model, self.job.optimizer
        set_state_dict(*parts, model_state_dict=saved["m"], optim_state_dict=saved["o"])


def finish(job, stop):
    phase = job.train(stop + 2).optimizer.stats()["phase"]
    job.train(stop + 10).optimizer.synchronize()
    return job.weights(), phase


def save_and_resume(folder):
    warnings.simplefilter("ignore")
    os.environ["COMPRESSED_OPTIM_HOST"] = "aabb"[dist.get_rank()]
    pair, _ = dist.new_subgroups(2)
    aside = dist.new_group()  # the save's collectives must not meet those of training
    results, flat = {}, {"hierarchical": False}
    cases = [("adam", stop, how) for stop in (0, 2, 22) for how in ({}, flat)]
    cases += [(kind, 22, how) for kind in ("overlap", "local") for how in ({}, flat)]
    cases += [("lamb", 22, {"dtype": torch.bfloat16}), ("published lamb", 22, {})]
    cases += [("published local", stop, {}) for stop in (2, 22)]
    for number, (kind, stop, how) in enumerate(cases):
        job, path = Job(None, kind, **how).train(stop), folder / str(number)
        frozen = None
        if "published" in kind:
            frozen = job.optimizer.state[job.params[1]]["exp_avg_sq"].clone()
        saving = dcp.async_save({"app": AppState(job)}, checkpoint_id=path, process_group=aside)
        expected, _ = finish(job, stop)  # while it is being written
        saving.result()
        for group in (None, pair):
            dcp.load(
                {"app": AppState(fresh := Job(group, kind, seed=1, **how))}, checkpoint_id=path
            )
            assert fresh.step == stop
            if frozen is not None:
                assert_same(fresh.optimizer.state[fresh.params[1]]["exp_avg_sq"], frozen)
            begin = fresh.weights()
            results[kind, stop, str(how), group is None] = begin, expected, *finish(fresh, stop)
    return results


@pytest.mark.slow
def test_an_unsharded_model_resumes_in_every_phase_on_any_ranks(tmp_path):
    ranks = on_gloo(4, partial(save_and_resume, tmp_path))
    for case, (begin, expected, final, phase) in ranks[0].items():
        assert_identical([rank[case][2] for rank in ranks[: 4 if case[3] else 2]])
        assert phase != "warmup" or case[1] < 22 or case[0] == "published local", case
        if case[3] and (case[1] == 0 or case[:3] == ("adam", 2, "{'hierarchical': False}")):
            assert_same(final, expected)
        if "published" not in case[0]:  # DeepSpeed's rules lose much with their residuals
            assert_alike(final - begin, expected - begin, cosine=0.65, length=0.3)


def test_asking_a_fresh_optimizer_for_its_state_leaves_the_run_as_it_was():
    def work(transport, ask):
        job = Job(transport)
        if ask and transport.rank == 0:
            get_state_dict(job.model, job.optimizer)
        return job.train(6).weights()

    assert_identical([on("ab", partial(work, ask=ask))[0] for ask in (True, False)])


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_a_released_distributed_checkpoint_opens_whole():
    """It is from step 2, on two ranks."""

    def work(transport):
        app = AppState(fresh := Job(transport, "lamb", shapes=SMALL, seed=1))
        dcp.load(saved := app.state_dict(), checkpoint_id=RELEASE / "distributed")
        app.load_state_dict(saved)
        expected = Job(transport, "lamb", shapes=SMALL).train(2).optimizer.state_dict()
        torch.testing.assert_close(fresh.optimizer.state_dict()["state"], expected["state"])

    on("aa", work)


@pytest.mark.parametrize("hosts", ["aa", "aabb"])
def test_released_state_dicts_and_rank_files_open_whole(hosts):
    """They are from step 6."""
    snapshots = torch.load(RELEASE / "state-dicts.pt", weights_only=True)[hosts]

    def work(transport):
        job, saved = Job(transport, shapes=SMALL), snapshots[transport.rank]["optimizer"]
        files = RELEASE / f"ranks-{hosts}"
        step = rank_files.place(files / "compressed_optim_rank0.pt").step
        for state in (saved, rank_files.read(job.optimizer, files, step)):
            job.optimizer.load_state_dict(state)
            for number, p in enumerate(job.params):
                assert_same(dict(job.optimizer.state.get(p, {})), saved["state"].get(number, {}))
        return job.train(9).weights()

    assert_identical(on(hosts, work))


def test_an_exact_optimizers_moments_survive_flattening():
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    job, fresh = Job(kind="exact").train(3), Job(kind="exact", seed=1)
    model, saved = copy.deepcopy(get_state_dict(job.model, job.optimizer, options=options))
    parts = {"model_state_dict": model, "optim_state_dict": saved, "options": options}
    set_state_dict(fresh.model, fresh.optimizer, **parts)
    assert_same(*(j.optimizer.state[j.params[1]]["exp_avg"] for j in (job, fresh)))
