"""As under AdamW, only decay moves an element whose gradient has always been zero."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from compressed_optim import OneBitAdam
from compressed_optim.checkpoints.state import own_form
from tests.checkpoints.runs import IN_WINDOW, UNLIKE_DEEPSPEED, Job, assert_same, on
from tests.helpers import assert_identical, flat, gradient

pytestmark = pytest.mark.filterwarnings(f"ignore:{UNLIKE_DEEPSPEED}")
resizes = pytest.mark.filterwarnings("ignore::compressed_optim.warnings.CompressedOptimWarning")
every_kind = pytest.mark.parametrize("kind", ["adam", "overlap", "lamb", "local"])
SHAPES = [(40, 77), (2, 3, 20, 20), (7,)]
SIZES = [3080, 2400, 7]
END, NEVER = 16, 99


def some_never():
    """The step of each element's first gradient. The first tensor's last shards need no mask."""
    first = torch.zeros(sum(SIZES), dtype=torch.int64)
    first[:77], first[3080::3] = NEVER, NEVER
    first[77:154], first[3081:3200:3] = 9, 13
    return first


class Sparse(Job):
    """An element has no gradient until its step in ``first``, when one rank gives it one."""

    def __init__(self, group, kind, first=None, *, absent=(0, 0, 0), **options):
        super().__init__(group, kind, shapes=SHAPES, **{"weight_decay": 0} | options)
        self.optimizer.param_groups[1]["weight_decay"] = options.get("weight_decay", 0)
        self.first, self.absent = some_never() if first is None else first, absent
        self.start, self.ranks = self.weights(), group.world_size

    def train(self, until):
        for step in range(self.step, until):
            self.set_gradients(step)
            self.optimizer.step()
        return self

    def set_gradients(self, step):
        ours = (self.first == step) & (self.rank == step % self.ranks)
        grads = gradient(len(self.first), 0, step, self.rank) * (ours | (self.first < step))
        for p, grad, absent in zip(self.params, grads.split(SIZES), self.absent, strict=True):
            held = step > absent or (step == absent and self.rank == step % self.ranks)
            p.grad = grad.view(p.shape).to(p.dtype) if held or not absent else None

    def moved(self):
        return self.weights() != self.start

    def check(self, until):
        """Nothing moves early, and each element moves in the exchange of its first gradient."""
        overlap = getattr(self.optimizer.options, "overlap", False)
        first = self.first.maximum(torch.tensor(self.absent).repeat_interleave(torch.tensor(SIZES)))
        while self.step < until:
            moved = self.train(self.step + 1).moved()
            assert not moved[first >= self.step].any(), self.step
            if self.optimizer.stats()["phase"] != "local" and self.params[0].itemsize == 4:
                assert moved[first == self.step - 1 - overlap].all(), self.step
        self.optimizer.synchronize()
        assert not self.moved()[first >= until].any()
        assert self.moved()[first < until].float().mean() > 0.9
        return self.weights()


@every_kind
@pytest.mark.parametrize("hosts", ["aaa", "aabb"])
@pytest.mark.parametrize(
    "options",
    [{}, {"freeze_step": 0}, {"absent": (8, 11, 0)}, {"dtype": torch.bfloat16}],
    ids=["plain", "no warm-up", "late tensors", "bfloat16"],
)
def test_an_element_stands_still_until_its_first_gradient(kind, hosts, options):
    def work(transport):
        return Sparse(transport, kind, refresh_interval=100, **options).check(END)

    assert_identical(on(hosts, work))


@settings(max_examples=12)
@given(
    kind=st.sampled_from(["adam", "overlap", "lamb", "local"]),
    hosts=st.sampled_from(["aa", "aaa", "aaaaaa", "aabb", "aaabbb"]),
    run=st.sampled_from([1, 77, 1500]),
    absent=st.tuples(st.just(0), st.integers(0, 9), st.integers(0, 9)),
    seed=st.integers(0, 2**31),
)
def test_any_elements_may_get_their_first_gradient_in_any_step(kind, hosts, run, absent, seed):
    steps = torch.randint(18, (sum(SIZES),), generator=torch.Generator().manual_seed(seed))
    first = steps.repeat_interleave(run)[: sum(SIZES)].clone()
    first[0] = 0

    def work(transport):
        job = Sparse(transport, kind, first, absent=absent).train(12)
        job.optimizer.synchronize()
        starts = torch.tensor(absent).repeat_interleave(torch.tensor(SIZES))
        assert not job.moved()[first >= 12].any()
        assert job.moved()[first.maximum(starts) < 12].float().mean() > 0.999
        return job.weights()

    assert_identical(on(hosts, work))


@pytest.mark.parametrize("kind", ["adam", "overlap", "local"])
def test_decay_moves_them_as_under_adamw(kind):
    def work(transport):
        job = Sparse(transport, kind, weight_decay=0.5).train(END)
        job.optimizer.synchronize()
        return job.start, job.weights()

    start, weights = on("aabb", work)[0]
    twin = nn.Parameter(start.clone())
    adamw, twin.grad = torch.optim.AdamW([twin], 0.01, weight_decay=0.5), torch.zeros_like(twin)
    for _ in range(END):
        adamw.step()
    still = some_never() == NEVER
    torch.testing.assert_close(weights[still], twin.detach()[still], rtol=1e-6, atol=0)


def test_a_padding_row_stays_zero_with_sparse_gradients():
    def work(transport):
        table = nn.Embedding(8, 16, padding_idx=0, sparse=True)
        optimizer = OneBitAdam(table.parameters(), 0.01, freeze_step=2, process_group=transport)
        for _ in range(8):
            table(torch.arange(8)).pow(2 + transport.rank).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return table.weight[0]

    assert not any(row.any() for row in on("aa", work))


@every_kind
def test_a_skipped_step_gives_no_element_its_first_gradient(kind):
    def work(transport):
        job = Sparse(transport, kind).train(3 if kind == "local" else 6)
        for p in job.params:
            p.grad = torch.full_like(p, torch.inf if transport.rank else 1.0)
        job.optimizer.step()
        return job.check(END)

    with pytest.warns(UserWarning, match="skipped step"):
        assert_identical(on("aa", work))


@every_kind
@pytest.mark.parametrize(("hosts", "stop"), [("aa", 4), ("aabb", IN_WINDOW)])
def test_a_run_resumes_bit_for_bit(tmp_path, kind, hosts, stop):
    def work(transport):
        job, resumed = Sparse(transport, kind).train(stop), Sparse(transport, kind)
        job.save(tmp_path)
        resumed.load(tmp_path)
        assert_same(resumed.train(END).snapshot(), job.train(END).snapshot())

    on(hosts, work)


@resizes
@every_kind
@pytest.mark.parametrize(("before", "after"), [("aabb", "aaa"), ("aa", "aaabbb"), ("aabb", "a")])
def test_they_stand_still_after_a_resize(tmp_path, kind, before, after):
    def go_on(transport):
        job = Sparse(transport, kind)
        job.load(tmp_path)
        job.train(END).optimizer.synchronize()
        assert torch.equal(job.moved(), job.first < END)
        return job.weights()

    on(before, lambda transport: Sparse(transport, kind).train(IN_WINDOW).save(tmp_path))
    assert_identical(on(after, go_on))


@resizes
@every_kind
@pytest.mark.parametrize("hosts", ["aa", "aabb"])
def test_exported_moments_are_zero_there(kind, hosts):
    def work(transport):
        return Sparse(transport, kind).train(END).optimizer.to_adamw_state_dict()["state"]

    states = on(hosts, work)[0].values()
    for key in "exp_avg", "exp_avg_sq":
        assert torch.equal(flat(state[key] for state in states) == 0, some_never() == NEVER)


@every_kind
@pytest.mark.parametrize("hosts", ["aa", "aabb"])
def test_state_that_was_saved_without_masks_gets_them(kind, hosts):
    def work(transport):
        job = Sparse(transport, kind).train(IN_WINDOW)
        job.optimizer.synchronize()
        saved = copy.deepcopy(job.optimizer.state_dict())
        saved = own_form(saved, backup=False)
        del saved["param_groups"][0]["compressed_optim"]["has_masks"]
        for state in saved["state"].values():
            state.pop("zero_grad_mask", None)
        job.optimizer.load_state_dict(saved)
        return job.check(END + 4)

    assert_identical(on(hosts, work))


def test_only_a_step_with_a_first_gradient_sends_more_and_an_empty_mask_is_dropped():
    def work(transport, first):
        job, sent = Sparse(transport, "adam", first, refresh_interval=1).train(6), []
        while job.step < END:
            before = job.optimizer.stats()["bytes_sent"]
            sent.append(job.train(job.step + 1).optimizer.stats()["bytes_sent"] - before)
        return torch.tensor(sent), ["zero_grad_mask" in job.optimizer.state[p] for p in job.params]

    first = torch.zeros(sum(SIZES), dtype=torch.int64)
    dense, _ = on("aaa", lambda transport: work(transport, first))[0]
    first[5], first[-1] = 9, NEVER
    sparse, masked = on("aaa", lambda transport: work(transport, first))[0]
    assert (sparse - dense).tolist() == [2 * 132 * (step == 9) for step in range(6, END)]
    assert masked == [False, False, True]
