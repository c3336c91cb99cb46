"""Our state dicts in the hands of torch.distributed.checkpoint."""

import copy

import pytest
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.checkpoints.runs import IN_WINDOW, UNLIKE_DEEPSPEED, Job, assert_same, on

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
