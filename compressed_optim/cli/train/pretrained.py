"""A causal language model of Hugging Face's, and its tokenizer."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compressed_optim.cli.train.corpus import Corpus, targets
from compressed_optim.cli.train.model import checksum
from compressed_optim.integrations._frameworks import needing
from compressed_optim.warnings import warn

with needing("transformers"):
    import transformers

DEFAULT_WINDOW = 256
_ADAPTER = "adapter_config.json"


class CausalLM(nn.Module):
    """It has the methods by which the trainer uses its own GPT."""

    def __init__(self, network: Any, tokenizer: Any) -> None:
        super().__init__()
        self.network, self._tokenizer = network, tokenizer
        self.train()  # it was loaded with dropout off

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.network(input_ids=tokens, use_cache=False, return_dict=True).logits
        return logits

    def loss(self, windows: Tensor) -> Tensor:
        """The mean over the tokens that have one. The others are inverted, as in the corpus."""
        windows = windows[:, : int((windows >= 0).any(dim=0).nonzero().max()) + 1]  # less padding
        logits = self(windows.maximum(~windows)[:, :-1]).flatten(0, 1)
        return F.cross_entropy(logits, windows[:, 1:].flatten().clamp(min=-1), ignore_index=-1)

    @torch.no_grad()
    def evaluate(self, windows: Tensor) -> float:
        """A window at a time, so that its logits need less memory than those of any step."""
        self.eval()
        total = sum(self.loss(window).item() * targets(window) for window in windows.split(1))
        self.train()
        return total / targets(windows)

    def save(self, folder: Path) -> None:
        with _quiet():
            if isinstance(self.network, transformers.PreTrainedModel):
                self.network.save_pretrained(folder)
            else:
                _lora().save(self.network, folder)
            self._tokenizer.save_pretrained(folder)


@dataclass(frozen=True)
class Pretrained:
    """A model that has been checked, and whose files are on this host."""

    name: str
    base: str  # the same, unless ``name`` is an adapter
    checksum: str
    tokenizer_checksum: str
    lora: int | None

    def load(self, seed: int = 0) -> CausalLM:
        network, _ = _network(self.base, local_files_only=True)
        network = _adapted(network, self.name, self.base, self.lora, seed)
        # They may be views of their file, which can change, and may start at any byte of it.
        for parameter in network.parameters():
            parameter.data = parameter.data.clone()
        return CausalLM(network, self.tokenizer())

    def tokenizer(self) -> Any:
        return _tokenizer(_with_tokenizer(self.name, self.base), local_files_only=True)


def examine(
    name: str, read: Callable[[int, Any], Corpus], window: int | None, lora: int | None
) -> tuple[Pretrained, Corpus]:
    """Fetch the model and ``read`` the data. The weights come last, since they take longest."""
    base = _lora().base_of(name, lora) if Path(name, _ADAPTER).is_file() else name
    try:
        config = _config(base).get_text_config()
    except ValueError as error:
        raise error if base == name else ValueError(f"{name}: its base model {error}") from None
    positions = getattr(config, "max_position_embeddings", getattr(config, "max_seq_len", None))
    if positions and positions > 0:
        window = window or min(DEFAULT_WINDOW, positions)
        if window > positions:
            raise ValueError(f"--window is {window}, but {name} has only {positions} positions")
    tokenizer = _tokenizer(_with_tokenizer(name, base))
    corpus = read(window or DEFAULT_WINDOW, tokenizer)

    network, found = _network(base)
    if corpus.highest >= (rows := len(network.get_input_embeddings().weight)):
        raise ValueError(
            f"{name}: the data has token {corpus.highest}, but the model has only {rows} tokens; "
            "save the model with its own tokenizer, and make any token files with that one"
        )
    network = _adapted(network, name, base, lora, seed=0)
    model = CausalLM(network, tokenizer)
    with _explained(f"{name}: cannot be run on text alone"):
        first = corpus.train[:4].long()
        looks_ahead = _looks_ahead(model, first.maximum(~first), rows)
    if looks_ahead:
        raise _not_causal(name, "it sees the tokens that it is to predict")
    if missing := found["missing_keys"]:
        raise _not_causal(name, f"its weights lack {min(missing)}")
    if unused := found["unexpected_keys"]:
        warn(f"Left out {len(unused)} tensor(s) that {name} does not use, such as {min(unused)}.")
    rules = repr([sorted(tokenizer.get_vocab().items()), tokenizer.chat_template]).encode()
    checksums = checksum(model)[:12], hashlib.sha256(rules).hexdigest()[:12]
    return Pretrained(name, base, *checksums, lora), corpus


def _lora() -> Any:
    from compressed_optim.cli.train import lora  # peft is an extra

    return lora


def _adapted(network: Any, name: str, base: str, rank: int | None, seed: int) -> Any:
    if name != base:
        with _explained(f"{name}: its adapter cannot be loaded"):
            return _lora().loaded(network, name, merged=rank is None)
    return _lora().added(network, rank, seed) if rank else network


def _with_tokenizer(name: str, base: str) -> str:
    """An adapter need not have been saved with one."""
    return name if Path(name, "tokenizer_config.json").exists() else base


def _config(name: str) -> Any:
    if not Path(name).is_dir():
        if os.path.lexists(name):
            raise ValueError(f"{name}: is not a folder; give the one that save_pretrained wrote")
        problem = "is neither a folder nor a model that can be had from the Hugging Face Hub"
    elif Path(name, "config.json").exists():
        problem = "its config.json cannot be used"
    else:
        raise ValueError(f"{name}: has no config.json; give the folder that save_pretrained wrote")
    with _explained(f"{name}: {problem}", name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise _not_causal(name, f"its type is {config.model_type}")
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{name}: is quantized, and cannot be trained; give the original model")
    return config


def _tokenizer(name: str, local_files_only: bool = False) -> Any:
    with _explained(f"{name}: has no tokenizer that can be loaded", name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, trust_remote_code=False, local_files_only=local_files_only
        )
    # Where there are no files, transformers makes one up, of special tokens and at most a space.
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        raise ValueError(f"{name}: has no tokenizer; add the model's own with save_pretrained")
    return tokenizer


def _network(name: str, local_files_only: bool = False) -> tuple[Any, dict[str, set[str]]]:
    with _explained(f"{name}: its weights cannot be loaded", name):
        network, found = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            dtype=torch.float32,  # such small steps would be lost in the rounding of 16 bits
            trust_remote_code=False,
            attn_implementation=None,  # a config can name code on the Hub for these, too
            experts_implementation=None,
            output_attentions=False,  # or, after all the training, the config would refuse to save
            local_files_only=local_files_only,
            output_loading_info=True,
        )
    return network, found


@torch.no_grad()
def _looks_ahead(model: CausalLM, tokens: Tensor, vocabulary: int) -> bool:
    """transformers also loads BERT and its kin as causal models, whose loss would fall to zero."""
    other = torch.cat([tokens[:1], (tokens[1:] + 1) % vocabulary])
    first, second = model.eval()(torch.stack([tokens, other]))[:, 0]
    return bool((first - second).abs().max() > 1e-4 * first.abs().max())


def _not_causal(name: str, reason: str) -> ValueError:
    return ValueError(f"{name}: is not a causal language model, as GPT-2 and Llama are: {reason}")


@contextmanager
def _explained(problem: str, name: str = "the model") -> Iterator[None]:
    """transformers raises errors of many types, and its advice is for those who call it."""
    try:
        with _quiet():
            yield
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise ValueError(f"{name}: needs code of its own, which is never run") from None
        cause = str(error).strip().partition("\n")[0].rstrip(".: ") or type(error).__name__
        raise ValueError(f"{problem} ({cause})") from None


@contextmanager
def _quiet() -> Iterator[None]:
    """Every rank would repeat transformers' reports and bars. Those of downloads stay."""
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda bar, given, named: bar(*given, **named | {"disable": True}))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
