"""In a config, the params of OneBitDiLoCo also describe its inner optimizer."""

from typing import Annotated, Any, Literal

import torch
from torch.optim.optimizer import ParamsT

from compressed_optim.optimizers.diloco import OneBitDiLoCo
from compressed_optim.optimizers.keywords import TorchKeywords
from compressed_optim.optimizers.muon import LocalMuon
from compressed_optim.rules.muon import MuonGroup
from compressed_optim.rules.options import any_case, option


class InnerKeys(MuonGroup):
    inner: Annotated[Literal["AdamW", "Muon"], any_case("AdamW", "Muon")] = option(
        "AdamW", "The optimizer that each replica runs between exchanges"
    )

    def remarks(self) -> list[str]:
        unused = self.inner != "Muon" and "momentum" in self.model_fields_set
        return ["momentum is Muon's, and is unused with an inner AdamW."] if unused else []


def build_diloco(params: ParamsT, **options: Any) -> OneBitDiLoCo:
    keys = InnerKeys.of({key: options.pop(key) for key in options.keys() & InnerKeys.model_fields})
    defaults = keys.model_dump(include={"lr", "betas", "eps", "weight_decay", "maximize"})
    for name in TorchKeywords.taken_from(options):
        raise ValueError(f"OneBitDiLoCo's inner optimizer cannot be built with that {name}")
    if keys.decoupled_weight_decay is False:
        raise ValueError("OneBitDiLoCo's inner optimizer decays weights only as AdamW does")
    defaults["maximize"] = bool(keys.maximize)
    if keys.inner == "Muon":
        return OneBitDiLoCo(LocalMuon(params, momentum=keys.momentum, **defaults), **options)
    return OneBitDiLoCo(torch.optim.AdamW(params, fused=True, **defaults), **options)
