"""On other ranks than those that saved."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from compressed_optim import OneBitAdam, load_checkpoint, save_checkpoint
from compressed_optim.checkpoints.state import own_form
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.warnings import CompressedOptimWarning
from tests.checkpoints.runs import IN_WINDOW, UNLIKE_DEEPSPEED, Job, assert_alike, on
from tests.helpers import assert_identical, flat, parameters, take_steps

pytestmark = pytest.mark.filterwarnings(f"ignore:{UNLIKE_DEEPSPEED}")
END = 20


def resumed(path, hosts, work, **how):
    """What ``work(job)`` gave on each rank, and the one warning that each rank had."""

    def load(transport):
        job = Job(transport, seed=1, **how)
        job.extra = job.load(path)
        return work(job)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CompressedOptimWarning)
        warnings.filterwarnings("ignore", UNLIKE_DEEPSPEED)
        results = on(hosts, load)
    warned = [str(w.message) for w in caught if w.category is CompressedOptimWarning]
    assert warned == warned[:1] * len(hosts) != []
    return results, warned[0]


@pytest.mark.parametrize(
    ("kind", "stop", "before", "after", "said"),
    [
        ("exact", 2, "aa", "aaa", "None of the optimizer's state is lost"),
        ("adam", 2, "aabb", "aa", "shards of the optimizer's state were put together"),
        ("adam", 8, "aa", "aaa", "from 2 ranks, and the run goes on with 3 ranks"),
        ("adam", 8, "aa", "a", "momentum was rebuilt"),
        ("adam", 8, "a", "aa", "from 1 rank,"),
        ("adam", 8, "aabb", "abab", "placed otherwise"),
        ("adam", 8, "aabb", "aaaa", "differed by rank was averaged"),
        ("overlap", 8, "aabb", "aaa", "shards of the optimizer's state were put together"),
        ("overlap", 8, "aa", "aabb", "2 to a host"),
        ("overlap", 8, "aa", "a", "left pending is dropped"),
        ("lamb", 8, "aabb", "aaabbb", "3 to a host"),
        ("local", IN_WINDOW, "aaa", "aabb", "weights and momenta were averaged"),
        ("local", IN_WINDOW, "aabb", "aaa", "weights and momenta were averaged"),
        ("local", IN_WINDOW, "aa", "a", "weights and momenta were averaged"),
        ("published lamb", 8, "aa", "aaa", "Residuals restart from zero"),
        ("published local", IN_WINDOW, "aaa", "aa", "weights and momenta were averaged"),
    ],
)
def test_training_goes_on_with_identical_replicas(tmp_path, kind, stop, before, after, said):
    def finish(job):
        start = job.weights()
        job.train(END).optimizer.synchronize()
        assert job.optimizer.stats()["repairs"] == 0
        return start, job.weights()

    def original(transport):
        job = Job(transport, kind).train(stop)
        job.save(tmp_path, extra=transport.rank)
        return finish(job)

    def go_on(job):
        assert job.extra == (job.rank if len(before) == len(after) else 0)
        assert job.model.seen == stop * (1 + job.extra)
        return finish(job)

    starts, ends = zip(*on(before, original), strict=True)
    results, warning = resumed(tmp_path, after, go_on, kind=kind)
    assert said in warning
    assert_identical([torch.cat(result) for result in results])
    start, end = results[0]
    torch.testing.assert_close(start, torch.stack(starts).mean(0))
    if "published" not in kind:  # their steps are mostly the noise of dividing by a small variance
        assert_alike(end - start, ends[0] - start, length=0.15)


def test_shards_are_put_together_and_variances_averaged(tmp_path):
    def original(transport):
        job = Job(transport).train(8)
        job.save(tmp_path)
        return job.optimizer.state[job.params[1]]

    averaged = "exp_avg_sq", "residual"

    def state(job):
        return {
            key: value.permute(0, 2, 3, 1).flatten() if key in averaged else value
            for key, value in job.optimizer.state[job.params[1]].items()
        }

    a1, a0, b1, b0 = on("aabb", original)  # the shards of this tensor start at a host's second rank
    (whole, _), _ = resumed(tmp_path, "aa", state)
    means = [(a["exp_avg_sq"] + b["exp_avg_sq"]) / 2 for a, b in ((a0, b0), (a1, b1))]
    torch.testing.assert_close(whole["exp_avg_sq"], torch.cat(means))
    assert torch.equal(whole["update_bits"], torch.cat([a0["update_bits"], a1["update_bits"]]))
    assert whole["variance_sum"] == pytest.approx(whole["exp_avg_sq"].sum().item(), rel=1e-4)
    residuals = [(a["residual"].float() + b["residual"]) / 2 for a, b in ((a0, b0), (a1, b1))]
    torch.testing.assert_close(whole["residual"], torch.cat(residuals).half())


def test_the_noise_ratio_is_at_once_that_of_the_new_number_of_ranks(tmp_path):
    on("aa", lambda transport: Job(transport).train(20).save(tmp_path))
    ratios, _ = resumed(tmp_path, "a" * 6, lambda job: job.train(21).optimizer.rule.own_to_mean())
    assert ratios[0] > 2  # the most that two ranks can have


def test_masters_are_averaged_and_still_count(tmp_path):
    def masters(job):
        return own_form(job.optimizer.state_dict())["state"][1]["master"].clone()

    def original(transport):
        job = Job(transport, "local", dtype=torch.bfloat16).train(IN_WINDOW)
        job.save(tmp_path)
        return masters(job)

    expected = torch.stack(on("aaa", original)).mean(0)
    results, _ = resumed(tmp_path, "aa", masters, kind="local", dtype=torch.bfloat16)
    torch.testing.assert_close(results[0], expected)


@settings(max_examples=8)
@given(sizes=st.lists(st.integers(1, 5000), min_size=1, max_size=4), per_host=st.integers(2, 4))
@pytest.mark.filterwarnings("ignore::compressed_optim.warnings.CompressedOptimWarning")
def test_joining_shards_undoes_cutting_them(tmp_path_factory, sizes, per_host):
    folder = tmp_path_factory.mktemp("run")

    def work(transport, steps=0):
        model = torch.nn.ParameterList(parameters([(size,) for size in sizes]))
        optimizer = OneBitAdam(model.parameters(), freeze_step=2, process_group=transport)
        if steps:
            take_steps(optimizer, list(model), steps, transport.rank)
        else:
            load_checkpoint(folder, model=model, optimizer=optimizer)
        save_checkpoint(folder, model=model, optimizer=optimizer)
        return optimizer.rank_state()["state"]

    simulate(3, lambda transport: work(transport, steps=4))
    whole = simulate(2, work)[0]
    simulate(2 * per_host, work, hosts="a" * per_host + "b" * per_host)
    torch.testing.assert_close(simulate(2, work)[0], whole, rtol=1e-12, atol=0)


@pytest.mark.filterwarnings("ignore::compressed_optim.warnings.CompressedOptimWarning")
def test_a_model_with_activation_checkpointing_is_resized_between_exchanges(tmp_path):
    def work(transport, saving):
        job = Job(transport, "local")
        parts = job.parts(model=torch.nn.Sequential(checkpoint_wrapper(job.model)))
        if saving:
            take_steps(job.optimizer, job.params, IN_WINDOW, transport.rank)
        (save_checkpoint if saving else load_checkpoint)(tmp_path, **parts)
        return flat(job.params)

    saved = simulate(2, lambda transport: work(transport, True))
    assert not torch.equal(*saved)
    for loaded in simulate(3, lambda transport: work(transport, False)):
        torch.testing.assert_close(loaded, sum(saved) / 2)
