"""LoRA adapters, through peft."""

import warnings
from pathlib import Path
from typing import Any

import torch

from compressed_optim.integrations._frameworks import needing

with needing("lora"):
    import peft


def base_of(folder: str, rank: int | None) -> str:
    """The model that a saved adapter belongs to."""
    try:
        config = peft.PeftConfig.from_pretrained(folder)
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"{folder}: its adapter_config.json cannot be used ({error})") from None
    if not isinstance(config, peft.LoraConfig) or not config.base_model_name_or_path:
        raise ValueError(f"{folder}: is not a LoRA adapter that names its base model")
    if rank not in (None, config.r):
        raise ValueError(
            f"--lora is {rank}, but {folder} is an adapter of rank {config.r}; give that rank to "
            "train it further, or drop --lora to merge it and train all the weights"
        )
    return str(config.base_model_name_or_path)


def added(network: Any, rank: int, seed: int) -> Any:
    """A new adapter on every linear layer but the head."""
    if rank > (width := network.get_input_embeddings().weight.shape[1]):
        raise ValueError(f"--lora is {rank}, which is more than the model's width of {width}")
    config = peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it itself, for GPT-2
        torch.default_generator.manual_seed(seed)
        return peft.get_peft_model(network, config)


def loaded(network: Any, folder: str, *, merged: bool) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        network = peft.PeftModel.from_pretrained(
            network, folder, is_trainable=True, torch_device="cpu"
        )
    return network.merge_and_unload().requires_grad_() if merged else network


def save(network: Any, folder: Path) -> None:
    config = network.active_peft_config
    if (base := Path(config.base_model_name_or_path)).is_dir():  # to load from any other folder
        config.base_model_name_or_path = str(base.resolve())
    network.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # a blank form, which would replace the user's
