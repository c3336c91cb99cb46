"""What FSDP's support does without a mesh."""

from pathlib import Path

import pytest
import torch

from compressed_optim import load_checkpoint
from compressed_optim.comm.hosts import hierarchy
from compressed_optim.comm.transports.base import gather_json
from compressed_optim.comm.transports.grid import Grid
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.params.shards import Box
from compressed_optim.warnings import CompressedOptimWarning
from tests.helpers import assert_identical
from tests.integrations.fsdp_runs import Job

SAVED = Path(__file__).parent / "saved"


@pytest.mark.parametrize(("rows", "shards"), [(1, 2), (5, 4), (6, 3), (7, 2), (0, 2)])
def test_boxes_cut_as_torch_chunks(rows, shards):
    whole = torch.arange(rows * 3).view(rows, 3)
    parts = [Box.of(whole.shape, 0, place, shards).cut(whole) for place in range(shards)]
    assert [p.tolist() for p in parts if len(p)] == [
        c.tolist() for c in whole.chunk(shards) if rows
    ]


@pytest.mark.parametrize("old", [(0, 1), (0, 4), (1, 3)])
@pytest.mark.parametrize("new", [(0, 1), (0, 3), (1, 2)])
def test_any_shards_fill_any_others(old, new):
    whole = torch.arange(30).view(5, 6)
    theirs, ours = ([Box.of(whole.shape, d, p, n) for p in range(n)] for d, n in (old, new))
    for box in ours:
        own = torch.full_like(box.cut(whole), -1)
        for other in theirs:
            box.fill(own, other, other.cut(whole))
        assert torch.equal(own, box.cut(whole))


def test_a_grid_acts_as_all_its_ranks():
    def work(transport):
        grid = Grid(hierarchy(transport, True, torch.device("cpu"))).limited(60)
        total, first = (torch.tensor([transport.rank + 1.0]) for _ in range(2))
        grid.all_reduce(total).wait()
        grid.broadcast(first).wait()
        return grid.rank, total.item(), first.item(), gather_json(grid, grid.rank, total.device)

    assert simulate(6, work, hosts="aabbcc") == [(r, 21, 1, [*range(6)]) for r in range(6)]


def test_a_checkpoint_of_the_first_sharded_format_opens_on_an_unsharded_model():
    """It is ``Job(mesh).train(STOP).save(...)`` on a 2x2 mesh, with the whole weights as extra."""

    def work(transport):
        job = Job(None, process_group=transport, rank=transport.rank, seed=1)
        assert torch.equal(job.load(SAVED / "fsdp-2"), job.weights())
        assert job.train(10).optimizer.stats()["phase"] == "compressed"
        return job.weights()

    with pytest.warns(
        CompressedOptimWarning, match="from 2 replicas of 2 shards.* unsharded model on 2 ranks"
    ):
        assert_identical(simulate(2, work))


def test_shards_of_another_shape_are_refused():
    job = Job(None, rank=0)
    job.model.first.weight.data = torch.zeros(9, 6)
    with pytest.raises(ValueError, match=r"of shape \(7, 6\), but this model's is .* \(9, 6\)"):
        load_checkpoint(SAVED / "fsdp-2", model=job.model, optimizer=job.optimizer)
