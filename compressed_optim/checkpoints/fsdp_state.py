"""The state dict of a sharded model's optimizer. See docs/reference/formats.md.

torch.distributed.checkpoint loads into the keys of a fresh optimizer, and keeps one rank's copy of
whatever is not a DTensor. So the state is saved in two forms. The *common* one is the rule's
``common_state`` as DTensors: its keys are the same in every phase, its values on every replica, and
it fits any mesh. A rank's *own* form is what an unsharded optimizer would save, but of shards. It
rides in the common one's header, and counts only if every rank gets its own back.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor

from compressed_optim.checkpoints import convert, fp16_wrappers, state
from compressed_optim.checkpoints.state import BOXES, MASTER, Saved
from compressed_optim.params import shards
from compressed_optim.params.fsdp import FsdpPlacement
from compressed_optim.rules import inner
from compressed_optim.rules.base import Rule, of_tensor
from compressed_optim.rules.moments import PENDING_DROPPED, PENDING_TENSORS
from compressed_optim.rules.spec import Header, Snapshot, TensorState

OWN = "own"
FROM_COMMON = (
    "It was saved during compressed steps, so the run goes on from the momentum and the variance "
    "that replicas had in common, and residuals restart from zero."
)
_NOT_OWN = "The state is not each rank's own."
_NOT_EXACT = "On the same mesh, save_checkpoint and load_checkpoint resume bit for bit."
_IN_WINDOW = "Replicas differed then: call synchronize() before you save the weights."


def common_form(own: Snapshot, rule: Rule) -> Saved:
    header, hyper, entries = own.header, rule.hyperparameters(), state.entries(own, rule)
    states, rest = {}, {}
    for number, tensor in enumerate(rule.placement.parameters.tensors):
        entry = entries.get(number, {})
        common = complete(entry, number, rule, hyper) if tensor.requires_grad else {}
        rest[number] = {key: _beside(value, common.get(key)) for key, value in entry.items()}
        if common:
            states[number] = spread(common, number, rule)
    warnings = [_NOT_OWN, FROM_COMMON, _NOT_EXACT] * header["compressing"]
    warnings += [_IN_WINDOW] * bool(header["local_steps"])
    warnings += [PENDING_DROPPED] * (PENDING_TENSORS in header)
    # In a tuple, which torch.distributed.checkpoint does not take apart.
    outer = _common_header(own, rule) | {state.WARNINGS: warnings, OWN: (header, rest)}
    return state.assemble(states, own.groups, outer, rule)


def own_form(common: Saved, rule: Rule) -> Saved:
    """Any other state dict is returned as it is."""
    if OWN not in state.header_in(common):
        return common
    (header, rest), states = state.header_in(common)[OWN], {}
    for number, entry in state.by_number(common, rule).items():
        stored = _cut(entry, number, rule)
        values = {key: stored.get(key) if own is None else own for key, own in rest[number].items()}
        states[number] = state.without_none(values)
    return state.assemble(states, common["param_groups"], header, rule)


def opened(saved: Saved, rule: Rule) -> Snapshot:
    """Any state dict, in a form that can be restored. If sharded, every rank must call it."""
    saved = fp16_wrappers.unwrapped(saved, rule.groups)
    header, sharded = state.header_in(saved), isinstance(rule.placement, FsdpPlacement)
    if BOXES in header or not (sharded or OWN in header):
        return state.parse(saved, rule) if header else convert.imported(saved, rule)
    theirs = header[OWN][0] if OWN in header else None
    if sharded and all(rule.placement.world.gather(bool(theirs and state.is_own(theirs, rule)))):
        return state.parse(own_form(saved, rule), rule)
    if not header:
        _require_not_flattened(saved)
        return fitted(convert.imported(saved, rule, lambda entry, n: _cut(entry, n, rule)), rule)
    whole = state.parse(saved, rule)
    if whole.hierarchical:
        raise ValueError(
            "the state is one rank's shard of a hierarchical run, which a sharded model cannot "
            "use. Save that run with save_checkpoint, or call to_adamw_state_dict() there."
        )
    whole.warnings += [FROM_COMMON] * whole.header["compressing"]
    whole.warnings += [PENDING_DROPPED] * (PENDING_TENSORS in whole.header)
    if theirs and (change := change_of_mesh(theirs, rule)):
        lasting = FROM_COMMON, _IN_WINDOW, PENDING_DROPPED
        whole.warnings = [change, *(each for each in whole.warnings if each in lasting)]
    return fitted(_own_part(whole, rule), rule)


def fitted(saved: Snapshot, rule: Rule) -> Snapshot:
    """Given the common state of this rank's shards, or of whole tensors if the model has none."""
    header, sizes = _common_header(saved, rule), rule.placement.parameters.sizes
    if isinstance(rule.placement, FsdpPlacement):
        header |= state.own_shard(rule)
    states, of_inner = state.split(saved.states, rule)
    used = {n: own for n, own in states.items() if sizes[n] and own.get("step", header["step"])}
    return replace(saved, states=used, header=header, inner=of_inner)


def change_of_mesh(header: Header, rule: Rule) -> str | None:
    before, after = _mesh(header), _mesh(state.fresh_header(rule) | state.own_shard(rule))
    if before == after:
        return None
    return f"The state is from {before}, and the run goes on with {after}."


def complete(entry: TensorState, number: int, rule: Rule, hyper: Any) -> TensorState:
    """The common state and master of this rank's shard, with zeros for what it lacks so far."""
    parameters, hyper = rule.placement.parameters, of_tensor(hyper, number)
    common = state.common_state(entry, None, hyper, rule)
    for key in rule.fresh_keys(hyper, 1):
        if key not in common and (declared := rule.state_spec[key]).kind == "elements":
            common[key] = parameters.zeros(number, declared.dtype)
        # An empty shard counts no steps, and its zero must not be the one that is kept for all.
        elif key not in common and declared.kind == "number" and parameters.sizes[number]:
            common[key] = 0
    return common


def spread(common: TensorState, number: int, rule: Rule) -> TensorState:
    placement = rule.placement
    assert isinstance(placement, FsdpPlacement)
    return {
        k: placement.spread(number, v) if isinstance(v, Tensor) else v for k, v in common.items()
    }


def _common_header(saved: Snapshot, rule: Rule) -> Header:
    """The common state belongs to no rank, and to no phase."""
    kept = {"rule", "l2_decay", "step", "skipped_steps", "skip_streak", "bytes_sent", "repairs"}
    kept |= {"rebuilt_at", inner.KIND, inner.REST}
    lasting = {key: value for key, value in saved.header.items() if key in kept}
    return state.fresh_header(rule) | lasting | {"rank": None}


def _beside(value: Any, common: Any) -> Any:
    """torch.distributed.checkpoint unpickles one rank's on all, and each would fill that GPU."""
    if not isinstance(value, Tensor):
        return value
    return None if value is common else value.cpu()


def _require_not_flattened(saved: Saved) -> None:
    """torch puts an empty dict for each key of a running optimizer that it finds no value for."""
    states = saved.get("state", {}).values()
    if any(isinstance(value, dict) for entry in states for value in entry.values()):
        raise ValueError(
            "the state lacks its header, which flatten_optimizer_state_dict drops. Save and load "
            "without that option."
        )


def _own_part(whole: Snapshot, rule: Rule) -> Snapshot:
    parameters, hyper, states = rule.placement.parameters, rule.hyperparameters(whole.groups), {}
    for number in sorted({*whole.states, *whole.inner}):
        entry = whole.states.get(number, {}) | whole.inner.get(number, {})
        common = state.common_state(entry, whole.order(number), of_tensor(hyper, number), rule)
        states[number] = _cut(common, number, rule)
        if parameters.sizes[number] and "step" in rule.state_spec.keys() - common.keys():
            raise ValueError(
                f"the state lacks the step count of {parameters.labels[number]}, because it "
                "was gathered on a rank whose shard of it is empty. Load the one from rank 0."
            )
    masters = {n: _cut({MASTER: master}, n, rule)[MASTER] for n, master in whole.masters.items()}
    return replace(whole, states=states, masters=masters)


def _cut(entry: TensorState, number: int, rule: Rule) -> TensorState:
    parameters, parts = rule.placement.parameters, {}
    box = parameters.box(tensor := parameters.tensors[number])
    shaped = {MASTER, *(key for key, each in rule.family_spec.items() if each.kind == "elements")}
    shaped |= {k for k, v in entry.items() if isinstance(v, Tensor) and state.is_inners(k, rule)}
    for key in entry.keys() & shaped:
        name, theirs = f"{key} of {parameters.labels[number]}", shards.box_of(value := entry[key])
        if theirs.shape != box.shape:
            state.require_shape(value, tensor, name)
        if shards.is_sharded(value) and theirs != box:
            raise ValueError(
                f"the saved {name} is another shard than this rank needs. To change the mesh, use "
                "save_checkpoint or torch.distributed.checkpoint."
            )
        part = shards.local(value) if shards.is_sharded(value) else box.cut(value)
        parts[key] = part.reshape(parameters.local[number].shape)
    return entry | parts


def _mesh(header: Header) -> str:
    ranks, count = header["world_size"], header["ranks_per_host"]
    if BOXES not in header:
        return f"an unsharded model on {ranks} rank{'s' * (ranks > 1)}"
    return f"{ranks // count} replica{'s' * (ranks > count)} of {count} shard{'s' * (count > 1)}"
