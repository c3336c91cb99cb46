"""Records saved/deepspeed-0.19.6.pt from the real optimizers, on two Gloo ranks.

Run it as a module, with deepspeed 0.19.6 and ../shared/peers on PYTHONPATH.
"""

import copy
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.helpers import flat, on_gloo, parameters, take_steps

FILE = Path(__file__).parent / "saved" / "deepspeed-0.19.6.pt"
SHAPES = [(6, 8), (16,)]
LOCAL = {"var_update_scaler": 4, "local_step_scaler": 3, "local_step_clipper": 4}
OPTIONS = {
    "OneBitAdam": {"freeze_step": 20},
    "OneBitLamb": {"freeze_step": 20},
    "ZeroOneAdam": {"var_freeze_step": 20, **LOCAL},
}
CASES = [(name, stop) for name in OPTIONS for stop in (12, 27)] + [("ZeroOneAdam", 29)]
FURTHER = 12


def record():
    import deepspeed_cpu

    records = {}
    for name, stop in CASES:
        params = parameters(SHAPES)
        peer = deepspeed_cpu.make(name, params, lr=0.01, weight_decay=0.1, **OPTIONS[name])
        take_steps(peer, params, stop, dist.get_rank())
        saved = copy.deepcopy(
            {"params": [p.detach() for p in params], "optimizer": peer.optimizer.state_dict()}
        )
        # As DeepSpeed's own load_state_dict does, which also forgets ZeroOneAdam's intervals.
        residuals = [v for s in peer.optimizer.state.values() for k, v in s.items() if "error" in k]
        for key in ("worker_errors", "server_errors"):
            residuals += getattr(peer.optimizer, key, [])
        for residual in residuals:
            residual.zero_()
        start = flat(params)
        later = take_steps(peer, params, range(stop, stop + FURTHER), dist.get_rank())
        records[name, stop] = saved | {"moves": later - start}
    return records | {(name, "fp16"): record_wrapped(name) for name in ("OneBitAdam", "OneBitLamb")}


def record_wrapped(name):
    """In the wrapper that the engine picks under fp16, which steps float32 copies."""
    import deepspeed_cpu
    from deepspeed.runtime.fp16 import fused_optimizer, unfused_optimizer

    unfused_optimizer.dist = dist  # as deepspeed_cpu does for the optimizers
    wrap = fused_optimizer.FP16_Optimizer
    wrap = unfused_optimizer.FP16_UnfusedOptimizer if name == "OneBitLamb" else wrap
    params = [torch.nn.Parameter(p.detach().half()) for p in parameters(SHAPES)]
    engine = SimpleNamespace(mpu=None, local_rank=0, enable_backward_allreduce=True)
    inner = deepspeed_cpu._CLASSES[name](params, engine, comm_backend_name="compressed", lr=0.01)
    wrapper = wrap(inner, engine)
    peer = deepspeed_cpu.Peer(inner, engine)
    take_steps(peer, peer.params, 5, dist.get_rank())
    torch._foreach_copy_(
        [p.data.view(-1) for p in params], flat(peer.params).split([p.numel() for p in params])
    )
    return copy.deepcopy({"params": params, "optimizer": wrapper.state_dict()})


if __name__ == "__main__":
    torch.save(on_gloo(2, record), FILE)
