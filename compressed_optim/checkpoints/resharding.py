"""Going on with other shards than those that were saved, where either model may have none."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from compressed_optim.checkpoints import models, resizing
from compressed_optim.checkpoints.contents import Contents
from compressed_optim.checkpoints.resizing import Places
from compressed_optim.optim import saved_format, saved_shards
from compressed_optim.optim.parameters import State
from compressed_optim.optim.run import Run
from compressed_optim.optim.saved_format import BOXES, Header, Saved
from compressed_optim.optim.shards import Box

Read = Callable[[int], Contents]  # given a rank


def involves_shards(saved: Contents, model: nn.Module, run: Run) -> bool:
    return bool(BOXES in saved or run.mesh or models.boxes_of(model))


def same_shards(saved: Contents, model: nn.Module, run: Run) -> bool:
    """Whether this rank can go on from its own file."""
    header = saved_format.read_header(saved["optimizer"])
    return saved.get(BOXES, {}) == models.boxes_of(model) and saved_format.is_own(header, run)


def reshard(read: Read, places: Places, own: Contents, model: nn.Module, run: Run) -> Contents:
    """This rank's part of the model and of the optimizer, from one saved shard at a time."""
    header = saved_format.read_header(own["optimizer"])
    weights = _Weights(model, own)
    states: defaultdict[Any, State] = defaultdict(dict)
    for part in _shards(read, places, header, model, run):
        weights.add(part)
        _add_moments(states, part["optimizer"], run)
    # Weights that this optimizer does not train may have been cut into more shards than its own.
    for rank in range(len(places)):
        if weights.incomplete():
            weights.add(read(rank))
    if names := weights.incomplete():
        raise ValueError(
            f"some shards of {min(names)} were on ranks outside the optimizer's, so it loads only "
            "on the mesh that saved it"
        )
    for tensor, index in saved_format.indexed(own["optimizer"], run):
        size = int(run.parameters.sizes[run.parameters.numbers[tensor]])
        states[index] = saved_shards.in_use(states[index], size)
    groups, notices = own["optimizer"]["param_groups"], [_notice(header, run)]
    return {
        "model": own["model"] | weights.values,
        "optimizer": saved_shards.fitted(dict(states), groups, header, run, notices),
    }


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
    read: Read, places: Places, header: Header, model: nn.Module, run: Run
) -> Iterator[Contents]:
    """Each saved shard, pooled over its replicas if they differ in anything that is kept."""
    ranks: defaultdict[int, list[int]] = defaultdict(list)
    for rank, (place, _) in enumerate(places):
        ranks[place if BOXES in header else 0].append(rank)
    in_slices = BOXES not in header and header["ranks_per_host"] > 1
    for first, *others in ranks.values():
        part = read(first)
        if in_slices or header["local_steps"]:
            part |= resizing.pool(chain([part], map(read, others)), part, model, run)
        yield part


def _add_moments(states: defaultdict[Any, State], saved: Saved, run: Run) -> None:
    parameters, header = run.parameters, saved_format.read_header(saved)
    hyper = parameters.hyperparameters(saved["param_groups"])
    for tensor, index in saved_format.indexed(saved, run):
        number, state = parameters.numbers[tensor], states[index]
        order = header["dim_orders"][number]
        part = saved_shards.moments(saved["state"].get(index, {}), order, number, hyper)
        state["step"] = max(state.get("step", 0), part.pop("step", 0))
        theirs = Box(*header[BOXES][number]) if BOXES in header else Box.of(tensor.shape)
        for key, values in part.items():
            if key not in state:
                state[key] = values.new_zeros(parameters.local[number].shape)
            parameters.box(tensor).fill(state[key], theirs, values)


def _box(boxes: dict[str, list[Any]], name: str, values: Tensor) -> Box:
    return Box(*boxes[name]) if name in boxes else Box.of(values.shape)


def _notice(header: Header, run: Run) -> str:
    resized = header["world_size"] != run.transport.world_size
    sentences = {
        saved_shards.change_of_mesh(header, run) or "The model was sharded in another way.": True,
        saved_shards.FROM_COMMON: header["compressing"],
        saved_format.LATE_DROPPED: header["late_tensors"],
        "It was saved in local steps, so the weights were averaged.": header["local_steps"],
        "The optimizer's moments are kept.": not header["compressing"],
        "Buffers, the scaler and extra are rank 0's.": resized,
    }
    return " ".join(sentence for sentence, true in sentences.items() if true)
