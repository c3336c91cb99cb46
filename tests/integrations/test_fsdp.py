"""FSDP2 on a 2x2 mesh of real processes. One launch runs every scenario."""

import contextlib
import copy
import functools
import io
import os
import re
import runpy
import socket
import struct
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from compressed_optim import (
    Adam,
    AdamScale,
    AdamW,
    GradScaler,
    OneBitAdam,
    OneBitLamb,
    ZeroOneAdam,
    from_config,
)
from compressed_optim.comm.hosts import OVERRIDE
from compressed_optim.integrations.fsdp import fully_shard
from compressed_optim.notices import Notice
from tests.helpers import assert_identical, error_from, flat, on_gloo
from tests.integrations.checks import assert_traffic, formula_bits
from tests.integrations.fsdp_runs import STOP, Job, whole

ROOT = Path(__file__).parents[2]
KINDS = Adam, AdamW, AdamScale, OneBitAdam, OneBitLamb, ZeroOneAdam
END, CLIP = 10, 0.3
NAMES = "replicate", "shard"
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


@contextlib.contextmanager
def noticing():
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", Notice)
        yield texts
    texts += [str(warning.message) for warning in caught if warning.category is Notice]


def run_all(folder):
    rank = dist.get_rank()
    warnings.filterwarnings("ignore", "Unlike in DeepSpeed")
    os.environ[OVERRIDE] = f"host {rank // 2}"
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=NAMES)
    world = SimpleNamespace(rank=rank, folder=folder, mesh=mesh, line=init_device_mesh("cpu", (4,)))
    return {name: work(world) for name, work in SCENARIOS.items()}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """By scenario, and then by rank."""
    by_rank = on_gloo(4, functools.partial(run_all, tmp_path_factory.mktemp("fsdp")))
    return {name: [found[name] for found in by_rank] for name in SCENARIOS}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def assert_same_way(start, ours, theirs):
    ours, theirs = ours - start, theirs - start
    assert torch.cosine_similarity(ours, theirs, dim=0) > 0.8
    assert ours.norm().item() == pytest.approx(theirs.norm().item(), rel=0.3)


def unsharded(kind, **options):
    with mock.patch.dict(os.environ, {OVERRIDE: "one host"}):
        return Job(None, kind, **options)


@scenario
def against_torch(world):
    norms = []

    def clip(job):
        norms.append(whole(nn.utils.clip_grad_norm_(job.params, CLIP)).item())

    theirs = Job(world.mesh, torch.optim.AdamW, plain=False, shard=fsdp.fully_shard).train(3, clip)
    found = {"torch": (theirs.weights(), norms[-1])}
    ours = {"replicas": Job(world.mesh, plain=False, max_grad_norm=CLIP)}
    group = world.mesh["replicate"].get_group()
    ours["a group"] = Job(
        world.mesh["shard"],
        plain=False,
        max_grad_norm=CLIP,
        shard=fsdp.fully_shard,
        process_group=group,
    )
    with mock.patch.dict(os.environ, {OVERRIDE: "one host"}):
        ours["one replica"] = Job(world.line, plain=False, max_grad_norm=CLIP, freeze_step=1)
    for name, job in ours.items():
        found[name] = job.train(3).weights(), job.optimizer.stats()["grad_norm"]
    return found, ours["one replica"].optimizer.stats()


@pytest.mark.parametrize("layout", ["replicas", "a group", "one replica"])
def test_exact_steps_are_those_of_torch_under_hsdp_with_clipping(results, layout):
    for found, _ in results["against_torch"]:
        assert found["torch"][1] > CLIP
        assert_close(found[layout], found["torch"])


def test_one_replica_never_compresses(results):
    _, stats = results["against_torch"][0]
    assert (stats["phase"], stats["bytes_sent"]) == ("exact", 0)


@scenario
def family(world):
    found = {}
    for kind in KINDS:
        job, plain = Job(world.mesh, kind, max_grad_norm=CLIP), unsharded(kind, max_grad_norm=CLIP)
        found[kind] = own = {"warm": [j.train(3).weights() for j in (job, plain)]}
        if kind is OneBitLamb:
            own["ratios"] = [j.optimizer.get_lamb_coeffs() for j in (job, plain)]
        own["phase"] = job.train(STOP).optimizer.stats()["phase"]
        if kind in (AdamW, OneBitAdam, OneBitLamb, ZeroOneAdam):
            own["saved"] = job.save(world.folder / kind.__name__).weights()
            resumed = Job(world.mesh, kind, max_grad_norm=CLIP, seed=1)
            resumed.load(world.folder / kind.__name__)
            resumed.train(END).optimizer.synchronize()
            own["resumed"] = resumed.weights()
        for each in (job, plain):
            each.train(END).optimizer.synchronize()
        own["end"] = job.weights(), plain.weights()
        own["sizes"] = [
            job.optimizer.state[p].get("exp_avg_sq", torch.zeros(0)).numel() for p in job.params
        ]
        if kind is OneBitLamb:
            own["late ratios"] = [j.optimizer.get_lamb_coeffs() for j in (job, plain)]
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_every_optimizer_trains_as_it_does_unsharded(results, kind):
    found = [own[kind] for own in results["family"]]
    assert_close(*found[0]["warm"])
    assert_identical([own["end"][0] for own in found])
    assert_same_way(found[0]["warm"][0], *found[0]["end"])
    phases = {OneBitAdam: "compressed", OneBitLamb: "compressed", ZeroOneAdam: "local"}
    assert found[0]["phase"] == phases.get(kind, "exact")


def test_state_is_sharded_with_the_parameters(results):
    # gain, shift, frozen, and then the weight and the bias of each layer
    expected = [[4, 1, 0, 24, 4, 7, 1], [3, 0, 0, 18, 3, 0, 0]] * 2
    assert [own[OneBitAdam]["sizes"] for own in results["family"]] == expected


def test_lamb_ratios_are_those_of_whole_tensors(results):
    found = [own[OneBitLamb] for own in results["family"]]
    for own in found:
        assert own["ratios"][0] == pytest.approx(own["ratios"][1], rel=1e-4)
        assert own["late ratios"][0] == found[0]["late ratios"][0]
    assert found[0]["late ratios"][0] == pytest.approx(found[0]["late ratios"][1], rel=0.3)


@pytest.mark.parametrize("kind", [AdamW, OneBitAdam, OneBitLamb, ZeroOneAdam])
def test_a_run_resumed_on_the_same_mesh_is_bit_identical(results, kind):
    for own in results["family"]:
        assert_identical([own[kind]["resumed"], own[kind]["end"][0]])


def go_on(job, load):
    with noticing() as notices:
        load(job)
        job.step, start = STOP, job.weights()
        job.train(END).optimizer.synchronize()
    return start, job.weights(), job.optimizer.stats(), notices


def other_layouts(world, kind):
    with mock.patch.dict(os.environ, {OVERRIDE: "one host"}):
        line = Job(world.line, kind, max_grad_norm=CLIP, seed=1)
    by_columns = {"shard_placement_fn": lambda p: Shard(1) if p.shape == (7, 6) else None}
    columns = Job(world.mesh, kind, max_grad_norm=CLIP, seed=1, sharding=by_columns)
    return {"four shards": line, "columns": columns}


@scenario
def resharding(world):
    found = {}
    for kind in (AdamW, OneBitLamb, ZeroOneAdam):
        jobs = other_layouts(world, kind)
        jobs["unsharded"] = Job(None, kind, max_grad_norm=CLIP, seed=1)
        for name, job in jobs.items():
            found[kind, name] = go_on(job, lambda j, k=kind: j.load(world.folder / k.__name__))
    sliced = Job(None, max_grad_norm=CLIP, hierarchical=True).train(STOP)
    saved = sliced.save(world.folder / "slices").weights()
    sharded = go_on(Job(world.mesh, max_grad_norm=CLIP), lambda j: j.load(world.folder / "slices"))
    return found, (saved, sliced.train(END).weights(), sharded)


@pytest.mark.parametrize("layout", ["four shards", "columns", "unsharded"])
@pytest.mark.parametrize("kind", [AdamW, OneBitLamb, ZeroOneAdam])
def test_a_run_goes_on_with_other_shards_and_one_notice(results, kind, layout):
    found = [own[kind, layout] for own, _ in results["resharding"]]
    family = [own[kind] for own in results["family"]]
    start, end, stats, notices = found[0]
    assert_identical([own[1] for own in found])
    assert_close(start, (family[0]["saved"] + family[2]["saved"]) / 2)
    assert (stats["step"], len(notices)) == (END, 1)
    if kind is AdamW:
        assert_close(end, family[0]["end"][0])
    assert_same_way(start, end, family[0]["end"][0])


def test_a_run_with_two_levels_goes_on_sharded(results):
    saved, expected, (start, end, stats, notices) = results["resharding"][3][1]
    assert torch.equal(start, saved)
    assert_same_way(start, end, expected)
    assert stats["phase"] == "compressed"
    assert "from an unsharded model on 4 ranks, and the run goes on with 2 replicas" in notices[0]


def state_of(job, **options):
    both = get_state_dict(job.model, job.optimizer, options=StateDictOptions(**options))
    return dict(zip(("model_state_dict", "optim_state_dict"), both, strict=True))


@scenario
def torch_checkpoints(world):
    def from_files(job):
        dcp.load(state := state_of(job), checkpoint_id=path)
        set_state_dict(job.model, job.optimizer, **state)

    def from_memory(job):
        set_state_dict(job.model, job.optimizer, **kept)

    def from_whole(job):
        weights, state = torch.load(path / "whole.pt", weights_only=True).values()
        set_model_state_dict(job.model, weights, options=StateDictOptions(full_state_dict=True))
        job.optimizer.load_state_dict(state)

    found = {}
    for kind in (AdamW, OneBitAdam):
        path = world.folder / f"dcp-{kind.__name__}"
        job = Job(world.mesh, kind, max_grad_norm=CLIP).train(STOP)
        kept, gathered = map(copy.deepcopy, (state_of(job), state_of(job, full_state_dict=True)))
        dcp.save(state_of(job), checkpoint_id=path)
        if world.rank == 0:
            torch.save(gathered, path / "whole.pt")
        dist.barrier()
        fresh = functools.partial(Job, world.mesh, kind, max_grad_norm=CLIP, seed=1)
        found[kind, "memory"] = go_on(fresh(), from_memory)
        found[kind, "files"] = go_on(fresh(), from_files)
        found[kind, "rollback"] = go_on(job.train(END), from_files)
        found[kind, "four shards"] = go_on(other_layouts(world, kind)["four shards"], from_files)
        found[kind, "whole"] = go_on(other_layouts(world, kind)["four shards"], from_whole)
        found[kind, "unsharded"] = go_on(Job(None, kind, max_grad_norm=CLIP, seed=1), from_whole)
    with noticing():
        optimizer = unsharded(OneBitAdam).optimizer
        found["own gathering"] = error_from(
            lambda: optimizer.load_state_dict(gathered["optim_state_dict"])
        )
    return found


def test_state_that_was_gathered_on_a_rank_with_an_empty_shard_is_refused(results):
    errors = [own["own gathering"] for own in results["torch_checkpoints"]]
    assert ["Load the one from rank 0" in error for error in errors] == [False, True] * 2


@pytest.mark.parametrize(
    "way", ["memory", "files", "rollback", "four shards", "whole", "unsharded"]
)
@pytest.mark.parametrize("kind", [AdamW, OneBitAdam])
def test_a_run_goes_on_through_torch_distributed_checkpoint(results, kind, way):
    found, family = [own[kind, way] for own in results["torch_checkpoints"]], results["family"][0]
    start, end, stats, _ = found[0]
    assert_identical([own[1] for own in found])
    assert torch.equal(start, family[kind]["saved"])
    assert stats["step"] == END
    exact = way == "memory" or (kind is AdamW and way in ("files", "rollback"))
    assert [len(own[3]) for own in found] == [0 if exact else 1] * 4
    if exact:
        assert_identical([end, family[kind]["end"][0]])
    elif kind is AdamW:
        assert_close(end, family[kind]["end"][0])
    assert_same_way(start, end, family[kind]["end"][0])


@scenario
def switching(world):
    def hsdp():
        return Job(world.mesh, torch.optim.AdamW, plain=False, shard=fsdp.fully_shard)

    def hand_over(old, new, state):
        for mine, theirs in zip(new.params, old.params, strict=True):
            mine.detach().to_local().copy_(theirs.detach().to_local())
        new.optimizer.load_state_dict(state)
        new.step = old.step
        return new

    theirs, ours = hsdp().train(2), Job(world.mesh, plain=False, seed=1, freeze_step=4)
    hand_over(theirs, ours, theirs.optimizer.state_dict()).train(4)
    exported = ours.optimizer.to_adamw_state_dict()["state"]
    expected = theirs.train(4).optimizer.state_dict()["state"]
    moments = [{n: whole(s["exp_avg"]) for n, s in state.items()} for state in (exported, expected)]
    mixed = Job(world.mesh).train(STOP)
    adamw = torch.optim.AdamW(mixed.params, foreach=False)
    adamw.load_state_dict(mixed.optimizer.to_adamw_state_dict())
    mixed.loss().backward()
    adamw.step()
    return (ours.weights(), theirs.weights()), moments, adamw.state[mixed.params[-1]]["step"].item()


def test_state_comes_from_and_goes_to_torchs_adamw(results):
    for weights, moments, steps in results["switching"]:
        assert_close(*weights)
        assert_close(*moments)
        assert steps == STOP + 1


@scenario
def first_format(world):
    job = Job(world.mesh, seed=1)
    saved = job.load(Path(__file__).parent / "saved" / "fsdp-2")
    return saved, job.weights(), job.train(END).weights()


def test_a_checkpoint_of_the_first_sharded_format_opens_without_a_notice(results):
    assert all(torch.equal(saved, loaded) for saved, loaded, _ in results["first_format"])
    assert_identical([end for *_, end in results["first_format"]])


def connections():
    """This process's TCP connections: both ends of each, and the bytes that it has delivered."""
    found = []
    for link in filter(Path.is_socket, Path("/proc/self/fd").iterdir()):
        with (
            contextlib.suppress(OSError),  # not TCP, or only listening
            socket.fromfd(int(link.name), socket.AF_INET, socket.SOCK_STREAM) as own,
        ):
            info = own.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128)
            found.append((own.getsockname(), own.getpeername(), *struct.unpack("120xQ", info)))
    return found


def bytes_to_the_other_host(rank):
    everyone = [None] * 4
    dist.barrier()
    dist.all_gather_object(everyone, connections())
    far = {(here, there) for r in range(4) if r // 2 != rank // 2 for there, here, _ in everyone[r]}
    return sum(sent for here, there, sent in everyone[rank] if (here, there) in far)


@scenario
def traffic(world):
    def measure(shard):
        torch.manual_seed(0)
        model = shard(nn.Linear(1024, 1024), mesh=world.mesh)
        with noticing() as notices:
            optimizer = OneBitAdam(model.parameters(), freeze_step=1, refresh_interval=8)
            torch.manual_seed(world.rank)
            for step in range(2 + 8):
                if step == 2:
                    before = bytes_to_the_other_host(world.rank), optimizer.stats()["bytes_sent"]
                model(torch.randn(8, 1024)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        sent = bytes_to_the_other_host(world.rank) - before[0]
        return sent, optimizer.stats()["bytes_sent"] - before[1], optimizer.stats(), notices

    return {"ours": measure(fully_shard), "torch's": measure(fsdp.fully_shard)}


def test_between_hosts_each_rank_sends_one_bit_per_parameter_of_its_shard(results):
    for own in results["traffic"]:
        on_sockets, counted, stats, notices = own["ours"]
        for sent in (on_sockets, counted):
            assert_traffic(sent, parameters=1025 * 512, steps=8, refresh_interval=8)
        assert stats["bits_per_parameter"] == pytest.approx(formula_bits(2, 8), rel=0.1)
        assert not notices


def test_a_2d_mesh_sends_full_gradients_and_gets_one_notice_that_names_the_line(results):
    for own in results["traffic"]:
        on_sockets, _, _, (notice,) = own["torch's"]
        assert on_sockets > 4 * 1025 * 512 * 8
        assert "Import fully_shard from compressed_optim.integrations.fsdp" in notice


@scenario
def overflow(world):
    def spoil(job):
        if world.rank == 3:
            job.params[3].grad.to_local()[0, 0] = torch.inf

    job = Job(world.mesh, max_skipped_steps=1).train(4)
    before = job.weights()
    with noticing() as notices:
        job.train(5, spoil)
    found = {"weights": (before, job.weights()), "notices": notices, **job.optimizer.stats()}
    found["error"] = error_from(lambda: job.train(6, spoil))

    scaled, scaler = Job(world.mesh), GradScaler("cpu", init_scale=1024.0)
    for attempt in range(5):
        scaler.scale(scaled.loss()).backward()
        if attempt == 1:
            spoil(scaled)
        scaler.step(scaled.optimizer)
        scaler.update()
        scaled.optimizer.zero_grad()
        scaled.step += attempt != 1
    return found | {"scale": scaler.get_scale(), "scaled": scaled.weights()}


def test_an_overflow_on_one_rank_skips_the_step_on_all(results):
    for own in results["overflow"]:
        assert torch.equal(*own["weights"])
        assert (own["step"], own["skipped_steps"]) == (4, 1)
        assert "All ranks skipped step 5" in own["notices"][0]
        assert "on ranks [3]" in own["error"]


def test_all_ranks_share_one_loss_scale(results):
    for own in results["overflow"]:
        assert own["scale"] == 512
        assert_close(own["scaled"], own["weights"][0])


@scenario
def drift(world):
    job = Job(world.mesh, drift_check_interval=1).train(4)
    if world.rank == 3:
        job.params[3].detach().to_local()[0, 0] += 1
    with noticing() as notices:
        job.train(6)
    return job.weights(), job.optimizer.stats()["repairs"], notices


def test_a_shard_that_drifts_is_repaired(results):
    assert_identical([weights for weights, *_ in results["drift"]])
    for _, repairs, (notice,) in results["drift"]:
        assert repairs == 1
        assert "in 1 tensor(s), the first of which is parameter 3" in notice


@scenario
def variants(world):
    found = {"expected": Job(world.mesh).train(3).weights()}
    for after in (False, True):
        job = Job(world.mesh, sharding={"reshard_after_forward": after})
        found[f"reshard {after}"] = job.train(3).weights()

    job = Job(world.mesh)
    for job.step in range(3):
        for last, part in enumerate((slice(8), slice(8, 16))):
            job.model.set_requires_gradient_sync(bool(last))
            (job.loss(part) / 2).backward()
        job.optimizer.step()
        job.optimizer.zero_grad()
    found["accumulation"] = job.weights()

    def configured(params, **options):
        return from_config(params, {"optimizer": {"type": "OneBitAdam", "params": options}})[0]

    found["config"] = Job(world.mesh, configured).train(3).weights()

    job, source = Job(world.mesh, plain=False), Job(None, torch.optim.SGD, plain=False)
    found["expected meta"] = job.train(3).weights()
    job.model = fully_shard(copy.deepcopy(source.model).to("meta"), mesh=world.mesh)
    found["too early"] = error_from(lambda: OneBitAdam(job.model.parameters()))
    job.params, job.step = list(job.model.to_empty(device="cpu").parameters()), 0
    for p, values in zip(job.params, source.params, strict=True):
        p.detach().copy_(distribute_tensor(values.detach(), p.device_mesh, p.placements))
    job.optimizer = OneBitAdam(job.params, lr=0.02, weight_decay=0.1)
    found["meta"] = job.train(3).weights()
    return found


@pytest.mark.parametrize("variant", ["reshard False", "reshard True", "accumulation", "config"])
def test_ways_to_use_fsdp_take_the_same_steps(results, variant):
    for own in results["variants"]:
        assert_close(own[variant], own["expected"])


def test_a_model_can_start_on_the_meta_device(results):
    for own in results["variants"]:
        assert_close(own["meta"], own["expected meta"])
        assert "Call model.to_empty()" in own["too early"]


@scenario
def narrow(world):
    policy = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    found = {"start": Job(world.mesh).weights()}
    found["policy"] = (
        Job(world.mesh, max_grad_norm=CLIP, sharding={"mp_policy": policy}).train(END).weights()
    )
    job, resumed = (
        Job(world.mesh, max_grad_norm=CLIP, dtype=torch.bfloat16, seed=s) for s in (0, 1)
    )
    job.train(STOP).loss()  # an evaluation, after which FSDP leaves the root's weights whole
    job.save(world.folder / "narrow")
    resumed.load(world.folder / "narrow")
    return found | {"weights": job.train(END).weights(), "resumed": resumed.train(END).weights()}


@pytest.mark.parametrize("what", ["policy", "weights"])
def test_bfloat16_trains_as_float32_does(results, what):
    own = results["narrow"][0]
    assert_identical([each[what] for each in results["narrow"]])
    assert_same_way(own["start"], own[what], results["family"][0][OneBitAdam]["end"][0])


def test_masters_of_shards_resume_bit_for_bit(results):
    assert_identical([own[key] for own in results["narrow"] for key in ("weights", "resumed")])


@scenario
def groups(world):
    def build(params, **options):
        mask = torch.ones(7, 1)
        mask[[1, 5]] = 0
        first = [{"params": params[3:4], "exp_avg_mask": mask}, {"params": params[:1]}]
        optimizer = OneBitAdam(first, lr=0.02, freeze_step=0)
        optimizer.add_param_group({"params": params[1:3] + params[4:], "non_freeze": True})
        return optimizer

    job = Job(world.mesh, build, seed=world.rank // 2)
    start, before = job.weights(), whole(job.params[3]).detach().clone()
    moved = (whole(job.train(3).params[3]) != before).any(dim=1)
    return start, job.weights(), moved.tolist()


def test_all_replicas_start_from_the_first(results):
    assert_identical([results["narrow"][0]["start"], *(own[0] for own in results["groups"])])


def test_masks_and_added_groups_apply_to_shards(results):
    assert_identical([own[1] for own in results["groups"]])
    assert results["groups"][0][2] == [True, False, True, True, True, False, True]


@scenario
def refusals(world):
    mesh, job = world.mesh, Job(world.mesh).train(1)
    columns = other_layouts(world, OneBitAdam)["columns"]
    split = nn.Parameter(distribute_tensor(torch.ones(4, 4), mesh, [Shard(0), Shard(1)]))
    copied = nn.Parameter(distribute_tensor(torch.ones(4), world.line, [Replicate()]))
    other = Job(world.line, torch.optim.SGD).params[3]
    unnamed = SimpleNamespace(ndim=2, mesh_dim_names=None)
    calls = {
        "cannot train sharded": lambda: Job(mesh, rule="deepspeed"),
        "the mesh sets the levels": lambda: Job(mesh, hierarchical=True),
        "has lazy_mode": lambda: Job(mesh, Adam, lazy_mode=True),
        "float64 parameter": lambda: Job(mesh, Adam, dtype=torch.float64),
        "shards of one replica": lambda: Job(mesh, process_group=mesh["shard"].get_group()),
        "Tensor parallelism": lambda: Adam([split]),
        "one Shard": lambda: Adam([copied]),
        "an optimizer of its own": lambda: Adam([job.params[3], other]),
        "a sharded model needs none": lambda: job.optimizer.attach(job.model),
        "must be whole": lambda: OneBitAdam([{"params": [other], "exp_avg_mask": other}]),
        "another shard": lambda: columns.optimizer.load_state_dict(job.optimizer.state_dict()),
        "two named dimensions": lambda: fully_shard(nn.Linear(2, 2), mesh=unnamed),
    }
    with noticing() as notices:
        Job(world.line)
        OneBitAdam([*job.params, *fsdp.fully_shard(nn.Linear(2, 2), mesh=mesh).parameters()])
    return {problem: error_from(call) for problem, call in calls.items()}, notices


def test_what_cannot_work_is_refused_on_every_rank(results):
    for errors, _ in results["refusals"]:
        assert {problem: text for problem, text in errors.items() if problem not in text} == {}


def test_shards_that_span_hosts_and_one_layer_on_a_2d_mesh_get_a_notice_each(results):
    for _, (spanning, forgotten) in results["refusals"]:
        assert "shards span 2 hosts" in spanning
        assert "sharded on a 2-D mesh" in forgotten


@scenario
def example(world):
    with (
        mock.patch.multiple(
            dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT
        ),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        names = runpy.run_path(str(ROOT / "examples" / "fsdp.py"))
    return printed.getvalue(), flat(map(whole, names["model"].parameters()))


def test_the_example_learns(results):
    printed, _ = results["example"][0]
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses[-1] < losses[0] / 2
    assert "'phase': 'compressed'" in printed
    assert_identical([weights for _, weights in results["example"]])
