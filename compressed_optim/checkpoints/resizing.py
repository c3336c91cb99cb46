"""Going on from a checkpoint with other ranks, or another mesh, than those that saved it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from compressed_optim.checkpoints import fsdp_state, models, state
from compressed_optim.checkpoints.contents import Contents
from compressed_optim.checkpoints.reshard import Mean, Pool
from compressed_optim.checkpoints.state import BOXES, MASTER
from compressed_optim.params.fsdp import FsdpPlacement
from compressed_optim.params.shards import Box
from compressed_optim.rules.base import Rule, of_tensor
from compressed_optim.rules.moments import PENDING_DROPPED, PENDING_TENSORS
from compressed_optim.rules.spec import Header, Snapshot, TensorState

Places = list[list[int]]  # by rank: which shard of the state it keeps, and of how many
Held = dict[int, list[int]]  # the same, of the ranks whose files this host has
Read = Callable[[int], Contents]  # given a rank


def same_ranks(saved: Places, now: Places, rule: Rule) -> bool:
    """Whether each rank of an unsharded model can go on from its own file."""
    was_flat = saved == [[0, 1]] * len(now)
    return saved == now or (was_flat and rule.options.wanted_hierarchy == "auto")


def involves_shards(saved: Contents, model: nn.Module, rule: Rule) -> bool:
    return bool(
        BOXES in saved or isinstance(rule.placement, FsdpPlacement) or models.boxes_of(model)
    )


def same_shards(saved: Contents, model: nn.Module, rule: Rule) -> bool:
    """Whether this rank of a sharded model can go on from its own file."""
    header = state.read_header(saved["optimizer"])
    return saved.get(BOXES, {}) == models.boxes_of(model) and state.is_own(header, rule)


def pool(read: Read, held: Held, own: Contents, model: nn.Module, rule: Rule) -> Contents:
    """The model's and the optimizer's state, as a mean over the ranks that are held."""
    numbers, header = rule.placement.parameters.numbers, state.read_header(own["optimizer"])
    trained = {name: numbers[p] for name, p in models.weights_of(model).items() if p in numbers}
    states, weights = Pool(rule), Mean()
    for saved in map(read, held):
        states.add(state.parse(saved["optimizer"], rule))
        for name in trained if header["local_steps"] else ():
            if (weight := saved["model"][name]).is_floating_point() or weight.is_complex():
                weights.add(name, weight)
    pooled, means = states.result(warning(header, rule, held)), dict(weights.values)
    # A master counts only where it rounds to its parameter. Under FSDP it may be of a part of it.
    for name, mean in means.items():
        if (master := pooled.masters.get(trained[name], mean)).shape == mean.shape:
            means[name] = master
    return {"model": own["model"] | means, "optimizer": state.as_state_dict(pooled, rule)}


def warning(header: Header, rule: Rule, held: Collection[int]) -> str:
    """Of what pooling has done."""
    world_size = rule.placement.world.world_size
    before = _ranks(header["world_size"], header["ranks_per_host"])
    now = _ranks(world_size, rule.placement.fresh().shards.world_size)
    in_window = header["local_steps"]
    differing = {entry.on_resize for entry in rule.state_spec.values() if header["compressing"]}
    return _sentences(
        {
            f"The checkpoint is from {before}, and the run goes on with {now}.": before != now,
            "The checkpoint's ranks were placed otherwise on their hosts.": (
                before == now and len(held) == header["world_size"]
            ),
            "The shards of the optimizer's state were put together.": header["ranks_per_host"] > 1,
            "The state that differed by rank was averaged.": differing & {"mean", "residual"},
            "It was saved in local steps, so weights and momenta were averaged.": in_window,
            "Residuals restart from zero.": "zero" in differing,
            "None of the optimizer's state is lost.": not header["compressing"],
            **_on_others(header, rule, held),
        }
    )


def reshard(read: Read, held: Held, own: Contents, model: nn.Module, rule: Rule) -> Contents:
    """This rank's part of the model and of the optimizer, from one saved shard at a time."""
    saved, weights = state.parse(own["optimizer"], rule), _Weights(model, own)
    header = saved.header
    states: defaultdict[int, TensorState] = defaultdict(dict)
    for part in _shards(read, held, saved, model, rule):
        weights.add(part)
        _add_common_state(states, state.parse(part["optimizer"], rule), rule)
    # Weights that this optimizer does not train may have been cut into more shards than its own.
    for rank in held:
        if weights.incomplete():
            weights.add(read(rank))
    if names := weights.incomplete():
        raise ValueError(
            f"some shards of {min(names)} were on ranks outside the optimizer's, so it loads only "
            "on the mesh that saved it"
        )
    masters = {number: entry.pop(MASTER) for number, entry in states.items() if MASTER in entry}
    change = fsdp_state.change_of_mesh(header, rule)
    told = _sentences(
        {
            change or "The model was sharded in another way.": True,
            fsdp_state.FROM_COMMON: header["compressing"],
            PENDING_DROPPED: PENDING_TENSORS in header,
            "It was saved in local steps, so the weights were averaged.": header["local_steps"],
            "The optimizer's moments are kept.": not header["compressing"],
            **_on_others(header, rule, held),
        }
    )
    common = fsdp_state.fitted(Snapshot(states, saved.groups, header, masters, [told]), rule)
    return {"model": own["model"] | weights.values, "optimizer": state.as_state_dict(common, rule)}


class _Weights:
    """This rank's part of each weight. The first copy of a saved shard counts."""

    def __init__(self, model: nn.Module, own: Contents) -> None:
        current, self._boxes = models.state_of(model), models.boxes_of(model)
        names = current.keys() & {*models.weights_of(model), *self._boxes, *own.get(BOXES, ())}
        self.values = {name: torch.empty_like(current[name], device="cpu") for name in names}
        self._seen: set[tuple[str, int]] = set()
        self._rows_left: dict[str, int] = {}

    def add(self, part: Contents) -> None:
        for name, weight in self.values.items():
            theirs = _box(part.get(BOXES, {}), name, saved := part["model"][name])
            if (name, theirs.start) not in self._seen:
                self._seen.add((name, theirs.start))
                left = self._rows_left.get(name, theirs.shape[theirs.dim])
                self._rows_left[name] = left - theirs.length
                _box(self._boxes, name, weight).fill(weight, theirs, saved)

    def incomplete(self) -> list[str]:
        return [name for name, left in self._rows_left.items() if left]


def _shards(
    read: Read, held: Held, saved: Snapshot, model: nn.Module, rule: Rule
) -> Iterator[Contents]:
    """Each saved shard, pooled over its replicas if they differ in anything that is kept."""
    shards: defaultdict[int, Held] = defaultdict(dict)
    for rank, place in held.items():
        shards[place[0] if BOXES in saved.header else 0][rank] = place
    for replicas in shards.values():
        part = read(min(replicas))
        if saved.hierarchical or saved.header["local_steps"]:
            part |= pool(read, replicas, part, model, rule)
        yield part


def _add_common_state(states: defaultdict[int, TensorState], saved: Snapshot, rule: Rule) -> None:
    parameters, hyper = rule.placement.parameters, rule.hyperparameters(saved.groups)
    for number, entry in state.entries(saved, rule).items():
        own, tensor, boxes = states[number], parameters.tensors[number], saved.header.get(BOXES)
        theirs = Box(*boxes[number]) if boxes else Box.of(tensor.shape)
        common = state.common_state(entry, saved.order(number), of_tensor(hyper, number), rule)
        for key, value in common.items():
            if not isinstance(value, Tensor):
                own[key] = max(own[key], value) if key in own else value
                continue
            if key not in own:
                own[key] = value.new_zeros(parameters.local[number].shape)
            parameters.box(tensor).fill(own[key], theirs, value)


def _box(boxes: dict[str, list[Any]], name: str, values: Tensor) -> Box:
    return Box(*boxes[name]) if name in boxes else Box.of(values.shape)


def _on_others(header: Header, rule: Rule, held: Collection[int]) -> dict[str, object]:
    lacking = sorted({*range(header["world_size"])}.difference(held))
    others = "Buffers, the scaler and extra are rank 0's."
    if lacking:
        others = "The scaler and extra are those of the first rank whose files are left."
    return {
        f"This host has no files of ranks {lacking}, so it goes on without what was their own, "
        "such as their residuals.": lacking,
        others: header["world_size"] != rule.placement.world.world_size,
    }


def _ranks(count: int, per_host: int) -> str:
    ranks = f"{count} rank{'s' * (count > 1)}"
    return f"{ranks} in a hierarchy, {per_host} to a host" if per_host > 1 else ranks


def _sentences(conditions: dict[str, object]) -> str:
    return " ".join(sentence for sentence, holds in conditions.items() if holds)
