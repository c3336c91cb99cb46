"""Resumes a run of release 0.1.0, which read every file as raw text and stored no vocabulary."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from compressed_optim.cli.train.corpus import Corpus
from compressed_optim.cli.train.data import corpus_of, load_corpus
from compressed_optim.cli.train.files import Files

PARSED = (
    "The run began on these files as raw text, keys and all. The data is now parsed, so its "
    "batches and its loss differ from here on."
)


def parsed_or_raw(source: Path | None, context: int, tokenizer: Any) -> Corpus:
    """If the files cannot be parsed, that is no error until the run is known not to be such."""
    try:
        return load_corpus(source, context, tokenizer)
    except (ValueError, ImportError) as error:
        with suppress(ValueError):
            raw = corpus_of(Files(source, None, raw=True), context, tokenizer)
            return replace(raw, problem=str(error))
        raise


def continuation(
    corpus: Corpus, source: Path | None, column: str | None, tokenizer: Any, recorded: str
) -> tuple[Corpus, bool]:
    """The corpus that the run with this checksum goes on with, and whether it is new to it."""
    try:
        raw = corpus_of(Files(source, None, raw=True), corpus.context, tokenizer)
    except ValueError:
        return corpus, False
    files = Files(source, column)
    if files.are_plain or (files.are_tokens and not tokenizer):
        return raw if raw.checksum == recorded else corpus, False
    # The small GPT's weights mean nothing under another vocabulary.
    parsed = corpus_of(files, corpus.context, tokenizer, column, raw.vocabulary)
    if recorded not in (raw.checksum, parsed.checksum):
        return corpus, False
    return parsed, recorded != parsed.checksum
