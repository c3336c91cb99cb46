"""The state dicts of the wrappers in which DeepSpeed's engine puts an optimizer under fp16.

They hand it float32 copies of the trainable parameters: for the two Adams, one flat copy per group.
"""

from typing import Any

from torch import Tensor

from compressed_optim.checkpoints.state import MASTER, Saved
from compressed_optim.rules.spec import TensorState

_SHAPED = {"exp_avg", "exp_avg_sq", "exp_avg_sq_fresh", MASTER}


def unwrapped(saved: Saved, groups: list[dict[str, Any]]) -> Saved:
    """The inner state by parameter of ``groups``, with its masters. Any other dict as it is."""
    flat = "fp32_groups_flat" in saved
    if "optimizer_state_dict" not in saved or not (flat or "fp32_groups" in saved):
        return saved
    inner, copies = saved["optimizer_state_dict"], saved[f"fp32_groups{'_flat' * flat}"]
    if len(copies) != len(groups):
        raise ValueError(f"the state is of {len(copies)} groups, but there are {len(groups)}")
    result: Saved = {"state": {}, "param_groups": []}
    for number, (own, theirs) in enumerate(zip(groups, inner["param_groups"], strict=True)):
        masters = [copies[number]] if flat else copies[number]
        states = [
            inner["state"].get(index, {}) | {MASTER: master.detach()}
            for index, master in zip(theirs["params"], masters, strict=True)
        ]
        held = [p for p in own["params"] if p.requires_grad]
        if not flat and len(states) == len(own["params"]):
            held = own["params"]
        before, now = (sum(tensor.numel() for tensor in some) for some in (masters, held))
        if before != now or not (flat or len(states) == len(held)):
            raise ValueError(
                f"group {number} was saved with {before} trainable elements, which do not fit the "
                f"{now} in its {len(held)} tensors here"
            )
        by_tensor = dict(zip(held, _split(states[0], held) if flat else states, strict=True))
        keys = [f"{number}.{place}" for place in range(len(own["params"]))]
        result["state"] |= {
            k: by_tensor.get(p, {}) for k, p in zip(keys, own["params"], strict=True)
        }
        result["param_groups"].append(theirs | {"params": keys})
    return result


def _split(state: TensorState, tensors: list[Tensor]) -> list[TensorState]:
    sizes = [tensor.numel() for tensor in tensors]
    parts = {key: state[key].split(sizes) for key in state.keys() & _SHAPED}
    return [
        state | {key: pieces[place].view(tensor.shape) for key, pieces in parts.items()}
        for place, tensor in enumerate(tensors)
    ]
