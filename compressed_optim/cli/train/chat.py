"""A conversation as the model's chat template writes it, and which of its tokens are answers."""

import re
from collections.abc import Callable
from datetime import date
from functools import partial
from typing import Any

import numpy as np

from compressed_optim.cli.train.documents import Conversation, Message
from compressed_optim.cli.train.tokens import Tokens

_MARK = "\ue000answer\ue000"  # between characters for private use
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def encoded(conversation: Conversation, tokenizer: Any) -> Tokens:
    """Each token outside the assistant's turns is inverted, as ``Conversations`` keeps it."""
    place, messages = conversation
    try:
        template = _on_a_fixed_day(tokenizer.get_chat_template())
        render = partial(tokenizer.apply_chat_template, chat_template=template, tokenize=False)
        whole = render(messages)
        turns = [turn for turn, message in enumerate(messages) if _answers(message)]
        spans = [_span(render, messages, turn, whole) for turn in turns]
        found = tokenizer(
            whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ends = np.array([end for _, end in found["offset_mapping"]])
    except Exception as error:  # a template can raise anything
        raise ValueError(f"{place} does not fit the model's chat template ({error})") from None
    tokens = ~np.array(found["input_ids"], np.int32)
    for start, end in spans:
        answer = (start < ends) & (ends <= end) & (tokens < 0)
        tokens[answer] = ~tokens[answer]
    return tokens


def _on_a_fixed_day(template: str) -> str:
    """Llama 3.2's writes today's date, and a run does not resume if its tokens have changed."""
    return _NOW.sub(lambda call: repr(date(2025, 1, 1).strftime(call[2])), template)


def _answers(message: Message) -> bool:
    said = message["content"].strip() or message.get("tool_calls")
    return message["role"] == "assistant" and bool(said)


def _span(
    render: Callable[..., str], messages: list[Message], turn: int, whole: str
) -> tuple[int, int]:
    """The characters of one answer, with those that end its turn: the model must learn to stop."""
    if turn:
        prompt = render(messages[:turn], add_generation_prompt=True)
        answered = render(messages[: turn + 1])
        if answered.startswith(prompt) and whole.startswith(answered):
            return len(prompt), len(answered)
    # Some templates write the last turn unlike the others, as those of reasoning models do.
    marked = [*messages[:turn], messages[turn] | {"content": _MARK}]
    before, found, after = render(marked + messages[turn + 1 :]).partition(_MARK)
    if not (found and whole.endswith(after)):
        raise ValueError(f"message {turn + 1} cannot be found in what it writes")
    ending = _shared(after, render(marked).partition(_MARK)[2])
    return _shared(before, whole), len(whole) - len(after) + ending


def _shared(first: str, second: str) -> int:
    """The length of their common prefix."""
    differences = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
