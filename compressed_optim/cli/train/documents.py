"""The documents in files: a text file is one, and so is each row of a table."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from compressed_optim.cli.train import formats

_LINE_END = re.compile(r"\r\n?")
_SURROGATE = re.compile("[\ud800-\udfff]")

Text = Iterable[str]  # in chunks, since a file may not fit in memory
Message = dict[str, Any]


class Conversation(NamedTuple):
    place: str
    messages: list[Message]


class Reader:
    """It counts what it reads, and the rows that it leaves out. ``raw`` takes tables for text."""

    def __init__(self, column: str | None, *, raw: bool = False) -> None:
        self._column, self._raw = column, raw
        self.count, self.left_out = 0, Counter[str]()

    def has_conversations(self, paths: list[Path]) -> bool:
        tables = (path for path in paths if formats.is_table(path))
        first = next((row for path in tables for row in self._documents(path)), None)
        return isinstance(first, Conversation)

    def texts(self, paths: list[Path]) -> Iterator[Text]:
        for path in paths:
            for document in self._documents(path):
                if isinstance(document, Conversation):
                    raise _mixed(document.place, "a conversation, among texts")
                yield document

    def conversations(self, paths: list[Path]) -> Iterator[Conversation]:
        for path in paths:
            for document in self._documents(path):
                if not isinstance(document, Conversation):
                    raise _mixed(f"{path}:", "text, among conversations")
                yield document

    def _documents(self, path: Path) -> Iterator[Text | Conversation]:
        if self._raw or not formats.is_table(path):
            self.count += 1
            yield formats.text(path)
            return
        for row, cell in formats.cells(path, self._column):
            place = f"{path}: {row}"
            if _is_empty(cell):
                self.left_out["empty"] += 1
                continue
            self.count += 1
            if isinstance(cell, str):
                yield [_clean(cell, place)]
            elif isinstance(cell, list):
                yield Conversation(place, [_message(each, place) for each in cell])
            else:
                raise ValueError(
                    f"{place} has {cell!r:.40}, which is neither text nor a list of messages; "
                    "pick another column with --column NAME"
                )


def _is_empty(cell: Any) -> bool:
    if isinstance(cell, float):
        return math.isnan(cell)  # as pandas spells null
    return not cell.strip() if isinstance(cell, str) else cell in (None, [])


def _clean(text: str, place: str) -> str:
    """With the line ends that a text file would have."""
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise ValueError(f"{place} has {half[0]!a}, which is half of a character; remove it")
    return _LINE_END.sub("\n", text)


def _message(given: Any, place: str) -> Message:
    # Parquet gives each message the keys of all the others, as nulls.
    message = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
    role, content = message.get("role"), message.get("content", "")
    if not (isinstance(role, str) and isinstance(content, str)):
        raise ValueError(
            f"{place} has {given!r:.60}, which is not a message such as "
            '{"role": "user", "content": "..."}; convert it, or pick another with --column NAME'
        )
    if "content" not in given and "tool_calls" not in message:
        raise ValueError(f'{place} has a message with no "content", only {", ".join(given)}')
    return message | {"role": role.strip().lower(), "content": _clean(content, place)}


def _mixed(place: str, what: str) -> ValueError:
    return ValueError(f"{place} has {what}; give --data one kind or the other")
