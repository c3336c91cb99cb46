from pathlib import Path

import pytest
import torch

from compressed_optim.checkpoints.state import own_form
from compressed_optim.comm.transports.threads import simulate
from tests.helpers import assert_identical, flat, take_steps
from tests.rules.deepspeed.runs import (
    OPTIONS,
    STEPS,
    assert_same_state,
    build,
    each_optimizer,
    recorded_warnings,
    through_a_file,
)

SAVED = Path(__file__).parent / "saved"
STOP = 8  # for ZeroOneAdam, between two exchanges


def checkpoint(optimizer, params):
    return through_a_file({"params": [p.detach() for p in params], "saved": optimizer.state_dict()})


def checkpoints(name, ranks):
    def work(transport):
        optimizer, params = build(name, transport)
        take_steps(optimizer, params, STOP, transport.rank)
        return checkpoint(optimizer, params)

    return simulate(ranks, work)


def resume(name, transport, kept):
    optimizer, params = build(name, transport)
    for p, values in zip(params, kept["params"], strict=True):
        p.detach().copy_(values)
    optimizer.load_state_dict(kept["saved"])
    return optimizer, params


@each_optimizer
def test_a_run_resumed_before_every_step_is_bit_identical(name):
    def work(transport):
        straight, resumed = build(name, transport), build(name, transport)
        for step in range(STEPS + 2):
            resumed = resume(name, transport, checkpoint(*resumed))
            assert resumed[0].stats()["phase"] == straight[0].stats()["phase"]
            assert_identical([take_steps(*r, [step], transport.rank) for r in (straight, resumed)])
        assert_same_state(*(own_form(r[0].state_dict()) for r in (resumed, straight)))

    simulate(2, work)


@each_optimizer
@pytest.mark.parametrize(
    ("before", "sources", "told"), [(2, [0], 1), (2, [0, 0], 1), (2, [0, 1, 0], 3), (1, [0, 0], 2)]
)
def test_another_ranks_state_goes_on_with_identical_replicas(name, before, sources, told):
    kept = checkpoints(name, before)

    def work(transport):
        run = resume(name, transport, kept[sources[transport.rank]])
        return take_steps(*run, range(STOP, STEPS + 1), transport.rank)[-1]

    with recorded_warnings() as texts:
        results = simulate(len(sources), work)
    assert_identical(results)
    assert (results[0] != flat(kept[0]["params"])).all()
    assert len(texts) == told
    assert all("residuals restart from zero" in text for text in texts)


def test_a_rank_that_did_not_load_is_found_before_any_local_step():
    kept = checkpoints("ZeroOneAdam", 2)

    def work(transport):
        run = build("ZeroOneAdam", transport)
        if transport.rank:
            run[0].load_state_dict(kept[1]["saved"])
        with pytest.raises(ValueError, match="did every rank load its state"):
            take_steps(*run, 1, transport.rank)

    simulate(2, work)


@each_optimizer
def test_state_that_does_not_fit_is_refused_and_changes_nothing(name):
    kept = {other: own_form(checkpoints(other, 2)[0]["saved"]) for other in OPTIONS}
    misfits = [(kept[other], "another optimizer|lacks") for other in OPTIONS if other != name]
    for key, value, message in [
        ("exp_avg", torch.zeros(8), r"exp_avg of parameter 2 of group 0 has shape \(8,\)"),
        ("exp_avg_sq", 1.0, "must be a tensor"),
        ("exp_avg_sq", None, "lacks exp_avg_sq"),
        ("worker_error", torch.zeros(3), "worker_error .* has shape|lacks server_error"),
    ]:
        damaged = through_a_file(kept[name])
        entry = damaged["state"][2] | {key: value}
        damaged["state"][2] = {k: v for k, v in entry.items() if v is not None}
        misfits.append((damaged, message))
    optimizer, params = build(name, None, lr=0.02)
    misfits.append((type(optimizer)(params).state_dict(), "saved under the live rule"))
    take_steps(optimizer, params, 6, 0)
    before = through_a_file(own_form(optimizer.state_dict()))
    for saved, message in misfits:
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(saved)
        assert_same_state(own_form(optimizer.state_dict()), before)
        assert own_form(optimizer.state_dict())["param_groups"] == before["param_groups"]


@each_optimizer
def test_a_state_saved_by_an_earlier_release_opens_whole_and_goes_on(name):
    """The file holds ``checkpoints(name, 2)`` from 0.1.0, and the parameters three steps later."""
    file = torch.load(SAVED / f"{name}.pt", weights_only=True)

    def work(transport):
        kept = file["ranks"][transport.rank]
        optimizer, params = resume(name, transport, kept)
        opened = own_form(optimizer.state_dict())
        assert_same_state(opened, kept["saved"])
        was, now = (s["param_groups"][0]["compressed_optim"] for s in (kept["saved"], opened))
        assert now["bytes_sent"] > was.pop("bytes_sent")  # by this start's
        assert all(now[key] == was[key] for key in was)
        return take_steps(optimizer, params, range(STOP, STEPS + 1), transport.rank)[-1]

    results = simulate(2, work)
    assert_identical(results)
    torch.testing.assert_close(results[0], file["later"], rtol=0, atol=1e-5)
