"""Reads ``--data`` into the cache, unless it is there already, and gives its corpus."""

import hashlib
import json
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from compressed_optim.cli.train import cache, chat, formats, tokens
from compressed_optim.cli.train.cache import Facts, Writer
from compressed_optim.cli.train.corpus import PARTS, Conversations, Corpus, bounds, tensors
from compressed_optim.cli.train.documents import Reader
from compressed_optim.cli.train.files import Files
from compressed_optim.cli.train.tokens import Tokens

VOCABULARY = 2048
HOLD_OUT_EVERY = 12  # without a validation split, one segment or conversation in this many
SEGMENT = 4096  # tokens, if there is enough text
_VERSION = 2  # of the cache: raise it when the same files would give other tokens


def load_corpus(
    source: Path | None,
    context: int,
    tokenizer: Any = None,
    column: str | None = None,
) -> Corpus:
    """Read a file, a folder, or by default Python's standard library."""
    return corpus_of(Files(source, column), context, tokenizer, column)


def corpus_of(
    files: Files,
    context: int,
    tokenizer: Any,
    column: str | None = None,
    vocabulary: list[bytes] | None = None,
) -> Corpus:
    """Without a ``tokenizer`` it has the small GPT's tokens, by default for these very files."""
    reader = partial(Reader, column, raw=files.raw)
    common = [piece.decode() for piece in vocabulary[256:]] if vocabulary else None
    talks = not files.are_plain and reader().has_conversations(files.train)
    if talks and not (tokenizer and tokenizer.chat_template):
        raise ValueError(
            f"{files.name}: holds conversations, which need a --model that has a chat template, "
            "such as an instruct model; or pick a column of text with --column NAME"
        )
    contents = _contents(files)

    def build(writer: Writer) -> Facts:
        if talks:
            facts = _write_conversations(writer, files, reader(), tokenizer, context)
        else:
            facts = _write_text(writer, files, reader, tokenizer, common)
        if _contents(files) != contents:
            raise ValueError(f"{files.name}: changed while it was being read; try again")
        digest = writer.digest([*PARTS, *map(bounds, PARTS)])
        digest.update(b"".join(_vocabulary(facts["common"])))
        return facts | {"checksum": digest.hexdigest()[:12]}

    reading = _identity(tokenizer) if tokenizer else common or VOCABULARY
    key = [_VERSION, contents, column, talks and context, reading, unicodedata.unidata_version]
    entry = cache.cached(json.dumps(key), build)
    facts = entry.facts
    corpus = (Conversations if talks else Corpus)(
        **tensors(entry),
        entry=entry,
        context=context,
        vocabulary=_vocabulary(facts["common"]),
        highest=facts["highest"],
        checksum=facts["checksum"],
        summary=_summary(files, facts, "conversation" if talks else "document"),
    )
    if not talks:
        _require_enough(corpus, files)
    return corpus


def _contents(files: Files) -> list[Any]:
    """By their bytes, since a file can change and keep its size and time."""

    def described(path: Path) -> list[Any]:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        table = not files.raw and formats.is_table(path) and formats.suffix(path)
        return [digest, table, formats.is_compressed(path), files.are_tokens]

    return [[*map(described, paths)] for paths in (files.train, files.validation)]


def _identity(tokenizer: Any) -> list[Any]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else repr([tokenizer, tokenizer.get_vocab()])
    special = tokenizer.special_tokens_map, tokenizer.split_special_tokens
    return [type(tokenizer).__name__, rules, repr(special), tokenizer.chat_template]


def _vocabulary(common: list[str] | None) -> list[bytes]:
    if common is None:
        return []
    return [bytes([byte]) for byte in range(256)] + [piece.encode() for piece in common]


def _write_text(
    writer: Writer,
    files: Files,
    reader: Callable[[], Reader],
    tokenizer: Any,
    common: list[str] | None,
) -> Facts:
    if common is None and not (tokenizer or files.are_tokens):
        common = tokens.commonest(reader().texts(files.train), VOCABULARY - 256)
    counted, highest = reader(), 0

    def read(paths: list[Path]) -> Iterator[Tokens]:
        if files.are_tokens:
            return _with_a_bar(tokens.stored(paths))
        if common is None:
            return _with_a_bar(tokens.encoded(counted.texts(paths), tokenizer))
        return _with_a_bar(tokens.spelt(counted.texts(paths), common))

    parts = _divided(read(files.train))
    if files.validation:
        splits = zip(PARTS, (files.train, files.validation), strict=True)
        parts = ((name, part) for name, paths in splits for part in read(paths))
    for name in PARTS:
        writer.append(name, np.empty(0, np.int16))
    for name, part in parts:
        writer.append(name, part)
        highest = max(highest, int(part.max(initial=0)))
    return _facts(writer, counted, highest) | {"common": common}


def _divided(parts: Iterable[Tokens]) -> Iterator[tuple[str, Tokens]]:
    """The first of every so many segments is held out."""
    rest, size, segment = None, SEGMENT * HOLD_OUT_EVERY, 0
    for part in parts:
        rest = part if rest is None else np.concatenate([rest, part])
        while len(rest) >= size:
            yield from (("held_out", rest[:SEGMENT]), ("train", rest[SEGMENT:size]))
            rest, segment = rest[size:], SEGMENT
    if rest is not None:
        segment = segment or len(rest) // HOLD_OUT_EVERY
        held_out = np.resize(np.arange(segment * HOLD_OUT_EVERY) < segment, len(rest))
        yield from (("held_out", rest[held_out]), ("train", rest[~held_out]))


def _write_conversations(
    writer: Writer, files: Files, reader: Reader, tokenizer: Any, context: int
) -> Facts:
    highest = cut = answers = 0
    for name in PARTS:
        writer.append(bounds(name), np.zeros(1, np.int64))

    def read(paths: list[Path]) -> Iterator[Tokens]:
        nonlocal cut
        for conversation in reader.conversations(paths):
            whole = chat.encoded(conversation, tokenizer)
            if (whole[1 : context + 1] >= 0).any():
                cut += bool((whole[context + 1 :] >= 0).any())
                yield whole[: context + 1]
                continue
            late = f"whose first answer lies beyond the --window of {context}"
            reader.left_out[late if (whole >= 0).any() else 'with no "assistant" message'] += 1
            reader.count -= 1

    for name, paths in zip(PARTS, (files.train, files.validation), strict=True):
        for number, part in enumerate(_with_a_bar(read(paths))):
            to = name if files.validation or number % HOLD_OUT_EVERY else "held_out"
            writer.append(to, part)
            writer.append(bounds(to), np.array([writer.length(to)], np.int64))
            highest = max(highest, int(part.max()), int(~part.min()))
            answers += int((part[1:] >= 0).sum())
    if not all(map(writer.length, PARTS)):
        left_out = "".join(f"; {n:,} row(s) {why}" for why, n in reader.left_out.items())
        raise ValueError(
            f"{files.name}: has {reader.count} conversation(s) that can be used, and needs one to "
            f"train on and one to validate on{left_out}"
        )
    return _facts(writer, reader, highest) | {"common": None, "cut": cut, "answers": answers}


def _with_a_bar(parts: Iterator[Tokens]) -> Iterator[Tokens]:
    with tqdm(desc="Tokenizing", unit=" tokens", unit_scale=True, delay=2, mininterval=2) as bar:
        for part in parts:
            bar.update(len(part))
            yield part


def _facts(writer: Writer, reader: Reader, highest: int) -> Facts:
    lengths = {name: writer.length(name) for name in PARTS}
    return lengths | {"documents": reader.count, "left_out": reader.left_out, "highest": highest}


def _summary(files: Files, facts: Facts, kind: str) -> str:
    documents = "" if files.are_tokens else f"{facts['documents']:,} {kind}(s), "
    answers = f", of which {facts['answers']:,} are in answers" if "answers" in facts else ""
    split = f", from {files.shown(files.validation)}" if files.validation else ""
    lines = [
        f"Read {files.shown(files.train + files.validation)} from {files.name}: {documents}"
        f"{facts['train'] + facts['held_out']:,} tokens{answers}.",
        f"Held out {facts['held_out']:,} tokens for validation{split}.",
        *(f"Left out {files.shown(paths)}: {why}." for why, paths in files.left_out.items()),
        *(f"Left out {count:,} row(s): {why}." for why, count in facts["left_out"].items()),
    ]
    if cut := facts.get("cut"):
        lines.append(f"Cut {cut:,} conversation(s) short; a longer --window would keep more.")
    return "\n".join(lines)


def _require_enough(corpus: Corpus, files: Files) -> None:
    sizes, least = {"": len(corpus.train) + len(corpus.held_out)}, corpus.context + 1
    if files.validation:
        sizes = {"its train split ": len(corpus.train)}
        sizes["its validation split "] = len(corpus.held_out)
    else:
        least *= HOLD_OUT_EVERY
    for part, size in sizes.items():
        if size < least:
            raise ValueError(
                f"{files.name}: {part}has {size} tokens, and training needs at least {least}; "
                f"give more text, or a --window below {corpus.context}"
            )
