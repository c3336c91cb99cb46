"""The text of a file, or the cells of one of its columns. Its name says which format it has."""

import bz2
import csv
import gzip
import json
import lzma
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from functools import partial
from io import TextIOWrapper
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from compressed_optim.integrations._frameworks import needing

COLUMNS = "messages", "text"  # in order of preference
TOKENS = ".bin"
NOT_TEXT = "not UTF-8 text"
MAX_ROW = 2**25  # characters
MAX_NESTING = 100
_CHUNK = 2**16
_FIRST_ROWS = 1000  # in which JSON must name the column: some writers leave out a key that is null

Cells = Iterator[tuple[str, Any]]  # each with its place, such as "line 7"


def _zstd(path: Path) -> Any:
    with needing("data"):
        import pyarrow
    return pyarrow.input_stream(path, compression="zstd")


_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _zstd,
}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS


def suffix(path: Path) -> str:
    """The one before that of any compression."""
    return Path(path.stem if is_compressed(path) else path).suffix.lower()


def is_table(path: Path) -> bool:
    return suffix(path) in _TABLES


def blocks(path: Path, size: int) -> Iterator[bytes]:
    with _named(path), _open(path) as file:
        yield from iter(partial(file.read, size), b"")


def text(path: Path) -> Iterator[str]:
    with _named(path), _open_text(path) as file:
        yield from iter(partial(file.read, _CHUNK), "")


def cells(path: Path, column: str | None) -> Cells:
    """Of ``column``, or by default of one of ``COLUMNS``."""
    with _named(path):
        yield from _TABLES[suffix(path)](path, column)


def _open(path: Path) -> Any:
    return _OPENERS[path.suffix.lower()](path) if is_compressed(path) else path.open("rb")


def _open_text(path: Path) -> IO[str]:
    return TextIOWrapper(_open(path), encoding="utf-8-sig")


@contextmanager
def _named(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise ValueError(f"{path}: is {NOT_TEXT}; save it as UTF-8") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"{path}: cannot be read ({cause})") from None
    except RecursionError:
        raise ValueError(f"{path}: is nested more than {MAX_NESTING} deep") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _pick(names: list[str], column: str | None, advice: str = "") -> str:
    for wanted in COLUMNS if column is None else [column]:
        found = [name for name in names if name == wanted]
        found = found or [name for name in names if name.strip().lower() == wanted.lower()]
        if len(found) > 1:
            raise ValueError(f"has {len(found)} columns named {wanted!r}; rename all but one")
        if found:
            return found[0]
    listed = ", ".join(repr(name[:60]) for name in names[:30]) + (", ..." if names[30:] else "")
    raise ValueError(
        f"has no column named {' or '.join(map(repr, [column] if column else COLUMNS[::-1]))}. "
        f"Its columns are {listed or 'unnamed'}; pick one with --column NAME{advice}"
    )


def _cell(name: str, value: Any, place: str) -> tuple[str, Any]:
    """A table that has no lists holds each conversation as JSON."""
    if name.strip().lower() == COLUMNS[0] and isinstance(value, str) and value.strip():
        return place, _decoded(value, place)
    return place, value


def _decoded(source: str, place: str) -> Any:
    try:
        return json.loads(source)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')}, in {source[max(error.pos - 20, 0) :][:40]!r}"
        raise ValueError(f"{place} is not valid JSON by itself ({cause})") from None


def _too_long(place: str) -> ValueError:
    return ValueError(f"{place} is longer than the limit of {MAX_ROW:,} characters")


def _lines(path: Path) -> Iterator[str]:
    with _open_text(path) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW + 1), ""), start=1):
            if len(line) > MAX_ROW:
                raise _too_long(f"line {number}")
            yield line


def _delimited(delimiters: str, path: Path, column: str | None) -> Cells:
    """By the first of ``delimiters`` that the header has. In many locales Excel writes ``;``."""
    header = next(filter(str.strip, _lines(path)), "")
    delimiter = next((each for each in delimiters if each in header), delimiters[0])
    csv.field_size_limit(MAX_ROW)
    # Unless it is strict, a quote that is never closed swallows the rows after it.
    rows, line = csv.reader(_lines(path), delimiter=delimiter, strict=True), 1
    try:
        if (names := next(filter(any, rows), None)) is None:
            return
        index = names.index(_pick(names, column, ", or remove any lines above the header"))
        line = rows.line_num + 1
        for row in rows:
            if (filled := any(map(str.strip, row))) and len(row) != len(names):
                raise csv.Error(f"it has {len(row)} cell(s), and the header has {len(names)}")
            yield _cell(names[index], row[index] if filled else None, f"line {line}")
            line = rows.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {line} cannot be read ({error}); a cell that has {delimiter!r}, a line break or "
            "quotes must be in quotes, with its own doubled"
        ) from None


def _json_lines(path: Path, column: str | None) -> Cells:
    lines = ((f"line {n}", line) for n, line in enumerate(_lines(path), start=1) if line.strip())
    return _of_objects(((place, _decoded(line, place)) for place, line in lines), column)


def _json(path: Path, column: str | None) -> Cells:
    return _of_objects(_json_rows(path), column)


def _json_rows(path: Path) -> Cells:
    """The items of an array, or objects that follow each other, as in many of the Hub's .json."""
    with needing("data"):
        import ijson
    events, row = ijson.sendable_list(), ijson.ObjectBuilder()
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    number, size, depth, in_array = 1, 0, 0, False
    try:
        with _open_text(path) as file:
            while chunk := file.read(_CHUNK):
                if (size := size + len(chunk)) > MAX_ROW + _CHUNK:
                    raise _too_long(f"row {number}")
                parser.send(chunk.encode())
                for event, value in events:
                    if not depth and event == ("end_array" if in_array else "start_array"):
                        in_array = not in_array
                        continue
                    depth += event.startswith("start_") - event.startswith("end_")
                    if depth > MAX_NESTING:
                        raise RecursionError
                    row.event(event, float(value) if isinstance(value, Decimal) else value)
                    if not depth:
                        yield f"row {number}", row.value
                        row, number, size = ijson.ObjectBuilder(), number + 1, 0
                events.clear()
        parser.close()
    except ijson.JSONError as error:
        raise ValueError(f"is not valid JSON ({' '.join(str(error).split())[:150]})") from None


def _of_objects(rows: Iterable[tuple[str, Any]], column: str | None) -> Cells:
    def objects() -> Iterator[tuple[str, dict[str, Any]]]:
        for place, row in rows:
            if not isinstance(row, dict | None):
                raise ValueError(f'{place} is not an object, such as {{"text": "..."}}')
            yield place, row or {}

    rest, size, first = objects(), 0, []
    for place, row in islice(rest, _FIRST_ROWS):
        first.append((place, row))
        if (size := size + len(str(row))) > 16 * _CHUNK:
            break
    if first:
        name = _pick([*dict.fromkeys(key for _, row in first for key in row)], column)
        yield from (_cell(name, row.get(name), place) for place, row in chain(first, rest))


def _columnar(path: Path, column: str | None) -> Cells:
    with needing("data"):
        import pyarrow.parquet
    try:
        with _seekable(path) as file:
            if suffix(path) == ".arrow":
                batches = pyarrow.ipc.open_stream(file)
                name = _pick(batches.schema.names, column)
            else:  # by default it would hold a whole row group, which may be the whole file
                table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                name = _pick(table.schema_arrow.names, column)
                batches = table.iter_batches(64, columns=[name], use_threads=False)
            values = chain.from_iterable(batch[name].to_pylist() for batch in batches)
            yield from (_cell(name, value, f"row {n}") for n, value in enumerate(values, start=1))
    except pyarrow.ArrowException as error:
        raise OSError(error) from None


@contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    with _open(path) as file:
        if not is_compressed(path):
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


_TABLES: dict[str, Callable[[Path, str | None], Cells]] = {
    ".csv": partial(_delimited, ",;\t"),
    ".tsv": partial(_delimited, "\t,;"),
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".parquet": _columnar,
    ".arrow": _columnar,
}
