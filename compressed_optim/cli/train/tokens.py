"""Turns text into tokens, a part at a time."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from compressed_optim.cli.train import formats
from compressed_optim.cli.train.documents import Text

Tokens = NDArray[np.integer]

# Characters in which pieces are counted, since the counts are held in memory. It covers any text
# of 100 MiB, whose vocabulary a saved run relies on.
SAMPLE = 101 * 2**20
_BATCH = 2**18  # characters that a tokenizer shares among its threads

# A word or a run of punctuation, with the space before it; white space; or any other character.
_PIECE = re.compile(r" ?[^\W\d_]{1,24}| ?[^\w\s]{1,4}|\s{1,24}|.", re.DOTALL)
# A tokenizer needs hundreds of bytes for each token of its input. This ends with a line, if it can.
_PASSAGE = re.compile(r".{1,65536}[^\n]{0,65536}\n?", re.DOTALL)


def commonest(texts: Iterable[Text], count: int) -> list[str]:
    """The pieces of more than a byte that the small GPT has tokens for."""
    counts, size = Counter[str](), 0
    for pieces in _pieces(texts):
        counts.update(pieces)
        if (size := size + sum(map(len, pieces))) > SAMPLE:
            break
    return [piece for piece, _ in counts.most_common(count + 128) if piece.encode()[1:]][:count]


def spelt(texts: Iterable[Text], common: list[str]) -> Iterator[Tokens]:
    """In the small GPT's tokens: the 256 bytes, and then the ``common`` pieces."""
    numbers = {piece: (number,) for number, piece in enumerate(common, start=256)}
    for pieces in _pieces(texts):
        spellings = {piece: numbers.get(piece) or piece.encode() for piece in set(pieces)}
        yield np.fromiter(chain.from_iterable(map(spellings.__getitem__, pieces)), np.int16)


def encoded(texts: Iterable[Text], tokenizer: Any) -> Iterator[Tokens]:
    """By a model's tokenizer, whose end-of-text token follows each document."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def encode(batch: list[str | None]) -> Tokens:
        passages = list(filter(None, batch))
        ids = passages and tokenizer(passages, add_special_tokens=False, verbose=False).input_ids
        each = iter(ids)
        return np.fromiter(chain(*(next(each) if part else end for part in batch)), np.int32)

    batch: list[str | None] = []
    size = 0
    for passage in chain.from_iterable(chain(_passages(text), [None]) for text in texts):
        batch.append(passage)
        if (size := size + len(passage or " ")) > _BATCH:
            yield encode(batch)
            batch, size = [], 0
    yield encode(batch)


def stored(paths: list[Path]) -> Iterator[Tokens]:
    """As nanoGPT writes them: 16 bits each, with no header."""
    for path in paths:
        for block in formats.blocks(path, 2**20):
            if len(block) % 2:
                raise ValueError(f"{path}: has an odd number of bytes, so not tokens of 16 bits")
            yield np.frombuffer(block, "<u2")


def _pieces(texts: Iterable[Text]) -> Iterator[list[str]]:
    joined = (chain(["\n"] if number else [], text) for number, text in enumerate(texts))
    return _matches(_PIECE, _passages(chain.from_iterable(joined)))


def _passages(text: Text) -> Iterator[str]:
    return chain.from_iterable(_matches(_PASSAGE, text))


def _matches(pattern: re.Pattern[str], text: Text) -> Iterator[list[str]]:
    """Those that the whole text would give. Only a chunk's last one can go on in the next."""
    rest = ""
    for chunk in text:
        *whole, rest = pattern.findall(rest + chunk) or [""]
        yield whole
    yield [rest] if rest else []
