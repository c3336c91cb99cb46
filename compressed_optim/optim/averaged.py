"""What to tell a user whose framework goes on averaging full gradients."""

import sys

_LIGHTNING = "add integrations.lightning.CompressedOptimCallback() to its callbacks"
# By a module that a script has imported if it uses that framework.
_REMEDIES = {
    "transformers.trainer": "Under the Trainer, call integrations.transformers.setup(trainer).",
    "accelerate": "Under Accelerate, call integrations.accelerate.setup(accelerator).",
    "lightning": f"Under Lightning's Trainer, {_LIGHTNING}.",
    "pytorch_lightning": f"Under Lightning's Trainer, {_LIGHTNING}.",
    "deepspeed": "Under DeepSpeed, make the engine with integrations.deepspeed.initialize(...).",
}


def notice() -> str:
    remedies = dict.fromkeys(text for module, text in _REMEDIES.items() if module in sys.modules)
    return " ".join(
        [
            "All ranks have the same gradients, so something still sends them in full, or the "
            "ranks get the same data. If you wrap the model in DistributedDataParallel, call "
            "optimizer.attach(model).",
            *remedies,
        ]
    )
