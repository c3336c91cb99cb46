"""Text, as tokens to train on and tokens to validate on."""

import hashlib
import re
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from compressed_optim.warnings import warn

VOCABULARY = 2048
MAX_BYTES = 100 * 2**20  # every rank holds all the text in memory
HOLD_OUT_EVERY = 12  # one segment in this many is kept for validation
SEGMENT = 4096  # tokens, if there is enough text

# A word or a run of punctuation, with the space before it; white space; or any other character.
_PIECE = re.compile(r" ?[^\W\d_]{1,24}| ?[^\w\s]{1,4}|\s{1,24}|.", re.DOTALL)
# A tokenizer needs hundreds of bytes for each token of its input. This ends with a line, if it can.
_PASSAGE = re.compile(r".{1,65536}[^\n]{0,65536}\n?", re.DOTALL)


@dataclass(frozen=True)
class Corpus:
    vocabulary: list[bytes]  # the 256 bytes, then the commonest longer pieces; or none
    train: Tensor
    held_out: Tensor
    context: int

    def batch(self, count: int, random: torch.Generator) -> Tensor:
        starts = torch.randint(len(self.train) - self.context, (count,), generator=random)
        return self._windows(self.train, starts)

    def validation(self, count: int) -> Tensor:
        """Windows spread evenly over the held-out text."""
        last = len(self.held_out) - self.context - 1
        return self._windows(self.held_out, torch.arange(count) * last // max(count - 1, 1))

    def digest(self) -> str:
        parts = [self.train.numpy().tobytes(), self.held_out.numpy().tobytes(), *self.vocabulary]
        return hashlib.sha256(b"".join(parts)).hexdigest()[:12]

    def _windows(self, tokens: Tensor, starts: Tensor) -> Tensor:
        return tokens[starts[:, None] + torch.arange(self.context + 1)].long()


def load_corpus(source: Path | None, context: int) -> Corpus:
    """Read a file, the text files in a folder, or by default Python's standard library."""
    text = "\n".join(_read(source))
    counts = Counter(match[0] for match in _PIECE.finditer(text))
    longer = [piece for piece, _ in counts.most_common() if len(piece.encode()) > 1]
    common = longer[: VOCABULARY - 256]
    spellings = {piece: tuple(piece.encode()) for piece in counts}
    spellings |= {piece: (number,) for number, piece in enumerate(common, start=256)}
    ids = chain.from_iterable(spellings[match[0]] for match in _PIECE.finditer(text))
    vocabulary = [bytes([byte]) for byte in range(256)] + [piece.encode() for piece in common]
    return Corpus(vocabulary, *_divided(np.fromiter(ids, np.int16), source, context), context)


def tokenized(
    source: Path | None, context: int, encode: Callable[[str], list[int]], end: int | None
) -> Corpus:
    """Read the same with a model's tokenizer. The token ``end`` follows each file."""

    def ids() -> Iterator[int]:
        for text in _read(source):
            for passage in _PASSAGE.finditer(text):
                yield from encode(passage[0])
            if end is not None:
                yield end

    return Corpus([], *_divided(np.fromiter(ids(), np.int32), source, context), context)


def _divided(
    tokens: NDArray[np.integer], source: Path | None, context: int
) -> tuple[Tensor, Tensor]:
    """Those to train on, and those held out."""
    if len(tokens) < (least := HOLD_OUT_EVERY * (context + 1)):
        raise ValueError(
            f"{source or 'the standard library'}: has {len(tokens)} tokens, and training needs at "
            f"least {least}; give more text, or a --window below {context}"
        )
    segment = min(SEGMENT, len(tokens) // HOLD_OUT_EVERY)
    held_out = np.resize(np.arange(segment * HOLD_OUT_EVERY) < segment, len(tokens))
    return torch.from_numpy(tokens[~held_out]), torch.from_numpy(tokens[held_out])


def _read(source: Path | None) -> list[str]:
    texts: list[str] = []
    candidates: list[Path] = []
    skipped: list[Path] = []
    size = 0
    for path in _files(source):
        with path.open("rb") as file:
            binary = b"\0" in file.read(4096)
        (skipped if binary else candidates).append(path)
        if (size := size + (0 if binary else path.stat().st_size)) > MAX_BYTES:
            raise ValueError(f"{source}: has more text than the limit of {MAX_BYTES // 2**20} MiB")
    for path in sorted(candidates):
        try:
            texts.append(path.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError:
            skipped.append(path)
    if skipped and not texts:
        raise ValueError(f"{skipped[0]}: is not UTF-8 text; save it as UTF-8")
    if not texts:
        raise ValueError(
            f"{source or 'the standard library'}: has no text files; pass some with --data"
        )
    if skipped:
        warn(f"Left out {len(skipped)} file(s) that are not UTF-8 text, such as {skipped[0]}.")
    return texts


def _files(source: Path | None) -> Iterator[Path]:
    if source is None:
        yield from Path(sysconfig.get_path("stdlib")).glob("*.py")
    elif source.is_dir():
        # The trainer's own metrics and tokenizers, which would change the text before a resume.
        runs = {path.parents[1] for path in source.glob("*/**/checkpoints/trainer.json")}
        for path in source.rglob("*"):
            hidden = any(part.startswith(".") for part in path.relative_to(source).parts)
            if path.is_file() and not hidden and runs.isdisjoint(path.parents):
                yield path
    elif source.is_file():
        yield source
    else:
        problem = "is not a plain file or folder" if source.exists() else "no such file or folder"
        raise ValueError(f"{source}: {problem}")
