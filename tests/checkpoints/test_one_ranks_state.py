"""All ranks go on from what one rank saved, as most scripts have them do."""

import io

import pytest
import torch

from tests.checkpoints.runs import IN_WINDOW, Job, assert_alike, on
from tests.helpers import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore::compressed_optim.warnings.CompressedOptimWarning")
SHAPES = [(), (2, 3, 20, 20), (3000,)]


def new_job(transport, kind, seed=0):
    """The first 1,500 elements of the last tensor never have a gradient, and no decay."""
    job = Job(transport, kind, shapes=SHAPES, seed=seed)
    job.optimizer.param_groups[1]["weight_decay"] = 0.0

    def hold(*_):
        job.params[2].grad[:1500] = 0

    job.optimizer.register_step_pre_hook(hold)
    return job


@pytest.mark.parametrize(
    ("kind", "stop", "saver", "hosts"),
    [
        ("adam", 2, 0, "aabb"),
        ("adam", 4, 1, "aabb"),
        ("adam", 90, 0, "aabb"),
        ("adam", 20, 3, "abc"),
        ("adam", 20, 0, "a"),
        ("overlap", 4, 0, "aabb"),
        ("overlap", 20, 0, "aabb"),
        ("lamb", 20, 0, "aabb"),
        ("lamb", 20, 0, "aaabbb"),
        ("local", IN_WINDOW + 12, 0, "aabb"),
        ("local", IN_WINDOW + 12, 1, "ab"),
    ],
)
def test_one_ranks_shard_resumes_all_ranks_with_no_new_warm_up(kind, stop, saver, hosts):
    def save(transport):
        job, file = new_job(transport, kind).train(stop), io.BytesIO()
        if transport.rank == saver:
            torch.save({name: part.state_dict() for name, part in job.parts().items()}, file)
        begin = job.weights()
        job.train(stop + 10).optimizer.synchronize()
        return file.getvalue(), begin, job.weights()

    file, begin, expected = (ranks := on("aabb", save))[saver]
    mean = torch.stack([own for _, own, _ in ranks]).mean(dim=0)  # local steps part them

    def resume(transport):
        job, saved = new_job(transport, kind, seed=1), torch.load(io.BytesIO(file))
        for name, part in job.parts().items():
            part.load_state_dict(saved[name])
        phase = job.train(stop + 2).optimizer.stats()["phase"]
        assert phase != "warmup"
        job.train(stop + 10).optimizer.synchronize()
        return job.weights()

    assert_identical(finals := on(hosts, resume))
    assert torch.equal(finals[0][-3000:-1500], begin[-3000:-1500])
    assert_alike(
        finals[0] - begin, expected - mean, cosine=0.7 if kind == "local" else 0.8, length=0.2
    )
