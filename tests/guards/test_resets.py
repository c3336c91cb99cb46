"""A script resets moments by removing state, as it would in torch."""

import copy
from collections import defaultdict
from functools import partial

import pytest
import torch

from compressed_optim import OneBitAdam
from compressed_optim.comm.transports.threads import simulate
from tests.checkpoints.runs import IN_WINDOW, Job, on
from tests.helpers import assert_identical, parameters, take_steps

pytestmark = pytest.mark.filterwarnings("ignore::compressed_optim.warnings.CompressedOptimWarning")
WAYS = {
    "clear": lambda o, _: o.state.clear(),
    "replace": lambda o, _: setattr(o, "state", defaultdict(dict)),
    "del": lambda o, ps: [o.state.__delitem__(p) for p in ps],
    "assign": lambda o, ps: [o.state.__setitem__(p, {}) for p in ps],
    "clear each": lambda o, ps: [o.state[p].clear() for p in ps],
}


@pytest.mark.parametrize("hosts", ["ab", "aabb"])
@pytest.mark.parametrize("kind", ["adam", "overlap", "lamb", "local", "published local"])
def test_every_way_resets_alike_and_replicas_stay_identical(kind, hosts):
    def work(transport, way):
        job = Job(transport, kind).train(IN_WINDOW)
        if way:
            WAYS[way](job.optimizer, job.params)
        if way == "assign":  # a reset survives a save
            job.optimizer.load_state_dict(job.optimizer.state_dict())
        job.train(IN_WINDOW + 3).optimizer.synchronize()
        if way and "published" not in kind:
            assert job.optimizer.state[job.params[1]]["step"] == 3
        return job.weights()

    assert_identical(finals := [w for way in WAYS for w in on(hosts, lambda t, k=way: work(t, k))])
    assert not torch.equal(finals[0], on(hosts, lambda t: work(t, None))[0])


@pytest.mark.parametrize(("kind", "stop"), [("overlap", 2), ("overlap", 9), ("local", IN_WINDOW)])
def test_one_parameter_forgets_its_momentum_and_the_others_keep_theirs(kind, stop):
    def work(transport):
        job = Job(transport, kind).train(stop)
        del job.optimizer.state[job.params[1]]
        job.optimizer.synchronize()
        before = [p.detach().clone() for p in job.params]
        for _ in range(2):
            for p in job.params:
                p.grad = torch.zeros_like(p)
            job.optimizer.step()
        job.optimizer.synchronize()
        assert [torch.equal(*pair) for pair in zip(before, job.params, strict=True)][:2] == [0, 1]
        job.train(stop + 6).optimizer.synchronize()
        return job.weights()

    assert_identical(on("aabb", work))


def test_reading_or_assigning_the_momentum_says_how_to_reset_it():
    def work(transport, meddle):
        job = Job(transport).train(6)
        if meddle:
            state = job.optimizer.state[job.params[1]]
            with pytest.raises(KeyError, match=r"optimizer\.state\.clear\(\)"):
                state["exp_avg"].zero_()
            assert {type(s) for s in job.optimizer.state_dict()["state"].values()} == {dict}
            state["exp_avg"] = torch.zeros_like(job.params[1])
            with pytest.raises(ValueError, match="assigned a momentum"):
                job.train(7)
        return job.train(9).weights()

    assert_identical([on("ab", lambda t, m=meddle: work(t, m))[0] for meddle in (True, False)])


def test_a_reset_on_only_some_ranks_is_an_error():
    def work(transport):
        job = Job(transport).train(6)
        if transport.rank:
            job.optimizer.state.clear()
        with pytest.raises((ValueError, RuntimeError), match="whose state was reset"):
            job.train(7)

    on("ab", work)


def test_a_copy_can_be_reset_before_its_first_step():
    def work(transport, copying):
        optimizer = OneBitAdam(parameters(), freeze_step=1, overlap=True, process_group=transport)
        take_steps(optimizer, optimizer.param_groups[0]["params"], 4, transport.rank)
        optimizer = copy.deepcopy(optimizer) if copying else optimizer
        optimizer.state.clear()
        return take_steps(optimizer, optimizer.param_groups[0]["params"], 2, transport.rank)

    assert_identical([simulate(2, partial(work, copying=each))[0] for each in (False, True)])
