"""Scenarios of saving and loading. Some load what those of training have saved."""

import copy
import functools
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    set_model_state_dict,
    set_state_dict,
)

from compressed_optim import (
    AdamW,
    OneBitAdam,
    OneBitLamb,
    ZeroOneAdam,
    load_checkpoint,
    save_checkpoint,
)
from compressed_optim.integrations.fsdp import fully_shard
from tests.helpers import error_from, flat
from tests.integrations.checks import recording_warnings
from tests.integrations.fsdp_runs import OPTIONS, STOP, Job, whole
from tests.integrations.fsdp_world import (
    CLIP,
    END,
    chosen,
    other_layouts,
    state_of,
    unsharded,
)


def go_on(job, load):
    with recording_warnings() as warned:
        load(job)
        job.step, start = STOP, job.weights()
        job.train(END).optimizer.synchronize()
    return start, job.weights(), job.optimizer.stats(), warned


def resharding(world):
    found = {}
    for kind in chosen(world, [AdamW, OneBitLamb, ZeroOneAdam]):
        jobs = other_layouts(world, kind)
        jobs["unsharded"] = Job(None, kind, max_grad_norm=CLIP, seed=1)
        for name, job in jobs.items():
            found[kind, name] = go_on(job, lambda j, k=kind: j.load(world.folder / k.__name__))
    hierarchical = Job(None, max_grad_norm=CLIP, hierarchical=True).train(STOP)
    saved = hierarchical.save(world.folder / "hierarchical").weights()
    sharded = go_on(
        Job(world.mesh, max_grad_norm=CLIP), lambda j: j.load(world.folder / "hierarchical")
    )
    return found, (saved, hierarchical.train(END).weights(), sharded)


def own_disks(world):
    """Each host has a replica and a disk. The first then loses its disk."""

    def build():
        return Job(world.mesh, max_grad_norm=CLIP, seed=1)

    disk = world.folder / f"disk {world.rank // 2}"
    job = Job(world.mesh, max_grad_norm=CLIP).train(STOP).save(disk)
    swapped, empty = world.folder / f"disk {1 - world.rank // 2}", world.folder / "empty disk"
    return {
        "straight": go_on(job, lambda _: None),
        "same": go_on(build(), lambda j: j.load(disk)),
        "one lost": go_on(build(), lambda j: j.load(disk if world.rank > 1 else empty)),
        "swapped": go_on(build(), lambda j: j.load(swapped)),
    }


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
    for kind in chosen(world, [AdamW, OneBitAdam]):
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
    with recording_warnings():
        optimizer = unsharded(OneBitAdam).optimizer
        found["own gathering"] = error_from(
            lambda: optimizer.load_state_dict(gathered["optim_state_dict"])
        )
    return found


def overlap(world):
    def build(mesh=world.mesh, **options):
        return Job(mesh, OneBitLamb, overlap=True, max_grad_norm=CLIP, **options)

    def from_files(job):
        dcp.load(state := state_of(job), checkpoint_id=path / "dcp")
        set_state_dict(job.model, job.optimizer, **state)

    path = world.folder / "overlap"
    job = build().train(STOP).save(path)
    dcp.save(state_of(job), checkpoint_id=path / "dcp")
    with recording_warnings():
        one_replica = build(world.line, seed=1)
    return {
        "straight": go_on(job, lambda _: None),
        "same mesh": go_on(build(seed=1), lambda j: j.load(path)),
        "one replica": go_on(one_replica, lambda j: j.load(path)),
        "files": go_on(build(seed=1), from_files),
    }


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
    mixed = Job(world.mesh["shard"]).train(STOP)
    adamw = torch.optim.AdamW(mixed.params, foreach=False)
    adamw.load_state_dict(mixed.optimizer.to_adamw_state_dict())
    mixed.loss().backward()
    adamw.step()
    return (ours.weights(), theirs.weights()), moments, adamw.state[mixed.params[-1]]["step"].item()


def first_format(world):
    job = Job(world.mesh, seed=1)
    saved = job.load(Path(__file__).parent / "saved" / "fsdp-2")
    return saved, job.weights(), job.train(END).weights()


def untrained_shards(world):
    def build(seed, mesh, *, sharded, **options):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 2))
        fully_shard(model[0], mesh=mesh)
        if sharded:
            fully_shard(model[1], mesh=world.mesh)
        return {"model": model, "optimizer": AdamW(model[1].parameters(), **options)}

    def weights(parts):
        return flat(map(whole, parts["model"].parameters()))

    found = {}
    for sharded in (False, True):
        path = world.folder / f"untrained-{sharded}"
        old, new = build(0, world.line, sharded=sharded), build(1, world.mesh, sharded=sharded)
        save_checkpoint(path, **old)
        with recording_warnings():
            load_checkpoint(path, **new)
        found[sharded] = weights(old), weights(new)

    path, group = world.folder / f"half-{world.rank % 2}", world.mesh["replicate"].get_group()
    save_checkpoint(path, **build(0, world.mesh, sharded=False, process_group=group))
    new = build(1, world.line, sharded=False, process_group=group)
    return found | {"half": error_from(lambda: load_checkpoint(path, **new))}


class App:
    """What torch.distributed.checkpoint calls Stateful."""

    def __init__(self, mesh, seed, kind=OneBitAdam, **options):
        torch.manual_seed(seed)
        first, block, last = nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9, bias=False)
        last.weight = first.weight
        self.model = nn.Sequential(first, checkpoint_wrapper(block), last)
        offload = fsdp.CPUOffloadPolicy(pin_memory=False)
        for module in (self.model[1], self.model):
            fully_shard(module, mesh=mesh, offload_policy=offload)
        self.optimizer = kind(self.model.parameters(), lr=0.02, **OPTIONS.get(kind, {}))
        self.options = options

    def loss(self, step):
        random = torch.Generator().manual_seed(100 * step + dist.get_rank())
        tokens = torch.randint(9, (32,), generator=random)
        return nn.functional.cross_entropy(self.model(tokens), (tokens + 1) % 9)

    def train(self, until):
        for step in range(self.optimizer.stats()["step"], until):
            self.loss(step).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.optimizer.synchronize()
        return flat(map(whole, self.model.parameters()))

    def state_dict(self):
        return state_of(self, **self.options)

    def load_state_dict(self, state):
        options = StateDictOptions(**self.options)
        set_state_dict(self.model, self.optimizer, **state, options=options)


def tied_and_recomputed(world):
    found = {}
    for kind in (AdamW, ZeroOneAdam):
        path = world.folder / f"app-{kind.__name__}"
        old, new = App(world.mesh, 0, kind), App(world.mesh, 1, kind)
        start = old.train(STOP)
        with torch.no_grad():
            old.loss(0)
        saving = dcp.async_save({"app": old}, checkpoint_id=path)
        end = old.train(END)
        saving.result()
        with recording_warnings():
            dcp.load({"app": new}, checkpoint_id=path)
        found[kind] = start, end, new.train(END)

    flattened = App(world.mesh, 0, flatten_optimizer_state_dict=True)
    found["flattened"] = error_from(lambda: flattened.load_state_dict(flattened.state_dict()))
    late = App(world.mesh, 0)
    with torch.no_grad():
        late.loss(0)
    late.optimizer = OneBitAdam(late.model.parameters())
    return found | {"late": error_from(lambda: late.train(1))}


SCENARIOS = [own_disks, resharding, torch_checkpoints, switching, first_format]
SLOW = [overlap, untrained_shards, tied_and_recomputed]
