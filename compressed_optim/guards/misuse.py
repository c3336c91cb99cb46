"""Warns of a script that works, but gains nothing or saves too little."""

import sys

from compressed_optim.guards.status import GroupStatus
from compressed_optim.params.fsdp import FsdpPlacement
from compressed_optim.rules.base import Rule
from compressed_optim.rules.grad_stats import GradStats

_LIGHTNING = "add integrations.lightning.CompressedOptimCallback() to its callbacks"
# By a module that a script has imported if it uses that framework.
_REMEDIES = {
    "transformers.trainer": "Under the Trainer, call integrations.transformers.setup(trainer).",
    "accelerate": "Under Accelerate, call integrations.accelerate.setup(accelerator).",
    "lightning": f"Under Lightning's Trainer, {_LIGHTNING}.",
    "pytorch_lightning": f"Under Lightning's Trainer, {_LIGHTNING}.",
    "deepspeed": "Under DeepSpeed, make the engine with integrations.deepspeed.initialize(...).",
}


class Misuse:
    def __init__(self) -> None:
        self.has_saved = False  # since all ranks last met
        self.expects_identical_gradients = False  # we have averaged some for the script

    def check_mesh(self, rule: Rule) -> None:
        """At the start, when the cause of identical gradients is best known."""
        if isinstance(placement := rule.placement, FsdpPlacement):
            compressing = rule.options.exact_steps is not None
            if cause := placement.why_nothing_is_saved(compressing=compressing):
                rule.warn_once("identical", cause)

    def check_saving(self, rule: Rule, status: GroupStatus) -> None:
        self.has_saved = False
        if status.saved.only_some and isinstance(rule.placement, FsdpPlacement):
            rule.warn_once(
                "shards",
                "Only some ranks called state_dict(), but each holds just its shard of the "
                "optimizer's state. Use save_checkpoint or torch.distributed.checkpoint.",
            )

    def check_gradients(self, rule: Rule, stats: GradStats) -> None:
        expected = stats.local or self.expects_identical_gradients
        if not expected and stats.look_identical(rule.replicas.world_size):
            remedies = [text for module, text in _REMEDIES.items() if module in sys.modules]
            problem = (
                "All ranks have the same gradients, so something still sends them in full, or the "
                "ranks get the same data. If you wrap the model in DistributedDataParallel, call "
                "optimizer.attach(model)."
            )
            rule.warn_once("identical", " ".join([problem, *dict.fromkeys(remedies)]))
