"""On the ranks that saved."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

from compressed_optim import AdamW, load_checkpoint, save_checkpoint
from compressed_optim.checkpoints.folder import FORMAT_VERSION
from tests.checkpoints.released_rule import released_rule
from tests.checkpoints.runs import IN_WINDOW, KINDS, UNLIKE_DEEPSPEED, Job, assert_same, on

pytestmark = pytest.mark.filterwarnings(f"ignore:{UNLIKE_DEEPSPEED}")
SAVED = Path(__file__).parent / "saved"
CASES = [(kind, "aa", torch.float32) for kind in KINDS]
CASES += [(kind, "aabb", torch.float32) for kind in ("lamb", "local")]
CASES += [(kind, "aa", torch.bfloat16) for kind in ("exact", "local", "published local")]
CASES += [("adam", "a", torch.float32), ("local", "aabb", torch.bfloat16)]
CASES += [("overlap", "aabb", torch.bfloat16)]


@pytest.mark.parametrize(("kind", "hosts", "dtype"), CASES, ids=str)
def test_neither_saving_nor_resuming_changes_a_bit(tmp_path, kind, hosts, dtype):
    stops, end = (0, 2, 4, IN_WINDOW) if kind == "adam" else (2, IN_WINDOW), 13

    def work(transport):
        expected = Job(transport, kind, dtype=dtype).train(end).snapshot()
        saving = Job(transport, kind, dtype=dtype)
        for stop in stops:
            saving.train(stop).save(tmp_path / str(stop), extra=(stop, transport.rank))
        assert ("local" in kind) == (saving.optimizer.stats()["phase"] == "local")
        assert_same(saving.train(end).snapshot(), expected)
        for stop in stops:
            job = Job(transport, kind, dtype=dtype, seed=1)
            assert job.load(tmp_path / str(stop)) == (stop, transport.rank)
            assert_same(job.train(end).snapshot(), expected)

    on(hosts, work)


def test_a_run_can_go_back_to_its_own_checkpoint(tmp_path):
    def work(transport):
        job = Job(transport, "local").train(IN_WINDOW)
        job.save(tmp_path)
        expected = job.train(13).snapshot()
        job.load(tmp_path)
        assert job.step == IN_WINDOW
        assert_same(job.train(13).snapshot(), expected)

    on("aa", work)


class Counting(nn.Linear):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_compiled_parts_tied_weights_and_extra_state_load_into_a_plain_model(tmp_path):
    def build():
        model = nn.Sequential(Counting(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
        model[2].weight = model[0].weight
        return model, AdamW(model.parameters())

    model, optimizer = build()
    model(torch.randn(4, 3)).square().sum().backward()
    optimizer.step()
    model[0].calls = 5
    expected = model.state_dict()
    model[1] = torch.compile(model[1], backend="eager")
    save_checkpoint(tmp_path, model=torch.compile(model, backend="eager"), optimizer=optimizer)
    for wrap in (lambda m: m, lambda m: torch.compile(m, backend="eager")):
        model, optimizer = build()
        assert load_checkpoint(str(tmp_path), model=wrap(model), optimizer=optimizer) is None
        assert_same(model.state_dict(), expected)


class Quantized(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight.absmax"] = self.weight.detach().abs().max()


def test_a_module_may_add_keys_of_its_own(tmp_path):
    old, new = (nn.Sequential(Quantized(2, 2)) for _ in range(2))
    save_checkpoint(tmp_path, model=nn.DataParallel(old), optimizer=AdamW(old.parameters()))
    load_checkpoint(tmp_path, model=new, optimizer=AdamW(new.parameters()))
    assert_same(new.state_dict(), old.state_dict())


def test_what_ranks_have_in_common_is_written_once(tmp_path):
    shapes, count = [(), (1, 1, 200, 500), ()], 100_000
    on("aaa", lambda transport: Job(transport, shapes=shapes).train(5).save(tmp_path))
    sizes = {file.name: file.stat().st_size / count for file in tmp_path.glob("*/*.pt")}
    # Weights, denominators and bits are shared. Variances and residuals are a rank's own.
    assert sizes["rank-1.pt"] == sizes["rank-2.pt"] == pytest.approx(4 + 2, abs=0.2)
    assert sum(sizes.values()) == pytest.approx(4 + 2 + 1 / 8 + 3 * (4 + 2), abs=0.5)


@released_rule()
def test_a_checkpoint_of_each_format_version_opens(tmp_path):
    """Each is ``Job(transport, "local", shapes=shapes).train(IN_WINDOW)``, as first saved."""
    shapes = [(), (2, 3, 2, 2), (7,)]

    def work(transport, path):
        job = Job(transport, "local", shapes=shapes, seed=1)
        assert job.load(path) == {"rank": transport.rank}
        assert job.optimizer.stats()["phase"] == "local"
        assert job.model.seen == IN_WINDOW * (1 + transport.rank)
        expected = Job(transport, "local", shapes=shapes).train(13).weights()
        torch.testing.assert_close(job.train(13).weights(), expected, atol=0.02, rtol=0)

    for version in range(1, FORMAT_VERSION + 1):
        path = shutil.copytree(SAVED / f"checkpoint-{version}", tmp_path / str(version))
        on("aa", lambda transport, path=path: work(transport, path))
