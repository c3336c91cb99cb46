"""Which files of ``--data`` are trained on, which are validated on, and which are left out."""

import re
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from compressed_optim.cli.train import formats
from compressed_optim.cli.train.documents import Reader
from compressed_optim.cli.train.formats import NOT_TEXT, TOKENS, is_compressed, is_table, suffix

RAW_LIMIT = 100 * 2**20  # bytes, beyond which release 0.1.0 refused to begin a run

_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
# What the Hub, datasets and nanoGPT keep beside the data.
_METADATA = re.compile(
    r"(readme|licen[cs]e|citation|changelog)([-_]\w+)?(\.(md|txt|rst|cff))?|requirements\.txt"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|state)\.json|cache-\w+\.arrow|meta\.pkl",
    re.IGNORECASE,
)


class Files:
    """With ``raw``, every file that is text is taken as such, whatever its name."""

    def __init__(self, source: Path | None, column: str | None, *, raw: bool = False) -> None:
        self.name, self.raw = str(source or "the standard library"), raw or source is None
        self._root = source or Path(sysconfig.get_path("stdlib"))
        self.train = sorted(_within(source) if source else self._root.glob("*.py"))
        self.validation: list[Path] = []
        self.left_out: dict[str, list[Path]] = {}  # by reason
        self.are_tokens = False
        if self.raw:
            self._keep(lambda path: not is_compressed(path) and _is_text(path), NOT_TEXT)
            if _size(self.train) > RAW_LIMIT:
                raise ValueError(f"{self.name}: is too large to be read as raw text")
            self._keep_readable(column)
        elif self._root.is_file():
            self.are_tokens = suffix(self._root) == TOKENS
            self._keep(lambda path: self.are_tokens or is_table(path) or _is_text(path), NOT_TEXT)
        else:
            self._choose(column)
        self._require_data(column)

    @property
    def are_plain(self) -> bool:
        return self.raw or not (self.are_tokens or any(map(is_table, self.train)))

    def shown(self, paths: list[Path]) -> str:
        names = [str(p.relative_to(self._root)) if p != self._root else p.name for p in paths[:4]]
        return f"{len(paths):,} file(s) ({', '.join(names)}{', ...' if paths[4:] else ''})"

    def _choose(self, column: str | None) -> None:
        data = [path for path in self.train if not _is_metadata(path)]
        tokens = [path for path in data if suffix(path) == TOKENS]
        if any(map(self._has_train_tokens, tokens)) or (tokens and tokens == data):
            self.are_tokens = True
            self._keep(set(tokens).__contains__, "not token files")
            self._divide()
            return
        self._keep(lambda path: is_table(path) or _is_text(path), NOT_TEXT)
        if self._is_a_dataset([path for path in self.train if not _is_metadata(path)]):
            self._keep(_is_data, "not data files")
            self._divide()
        else:
            self._keep_readable(column)
            if data and all(map(_is_metadata, self.train)):
                self._keep(_is_data, "not data files")

    def _has_train_tokens(self, path: Path) -> bool:
        """transformers writes a training_args.bin."""
        return self._split(path) == "train" and "training" not in path.name

    def _is_a_dataset(self, paths: list[Path]) -> bool:
        """A folder of notes or of code may hold the odd table too."""
        from_the_hub = (self._root / ".gitattributes").exists()
        shallow = (path for path in paths if self._root in path.parents[:2])
        if "train" in map(self._split, filter(_is_data if from_the_hub else is_table, shallow)):
            return True
        if tables := [path for path in paths if is_table(path)]:
            return 2 * _size(tables) >= _size(paths)
        splits = {self._split(path) for path in paths}
        marked = from_the_hub or ("train" in splits and None not in splits)
        return bool(paths) and all(map(_is_data if marked else is_compressed, paths))

    def _divide(self) -> None:
        splits = {path: self._split(path) for path in self.train}
        self.validation = [path for path in self.train if splits[path] == "validation"]
        self.train = [path for path in self.train if splits[path] != "validation"]
        self._keep(lambda path: splits[path] != "test", "the test split")
        if "train" in splits.values():
            self._keep(lambda path: splits[path] == "train", "in no split")
        if not self.train:
            raise ValueError(f"{self.name}: has no train split; name the file to train on")

    def _split(self, path: Path) -> str | None:
        """By the last word of its path that names one."""
        words = re.findall(r"[^\W\d_]+", str(path.relative_to(self._root)).lower())
        named = (split for word in reversed(words) for split in _SPLITS if word in _SPLITS[split])
        return next(named, None)

    def _keep(self, wanted: Callable[[Path], bool], otherwise: str) -> None:
        paths, self.train = self.train, []
        for path in paths:
            (self.train if wanted(path) else self.left_out.setdefault(otherwise, [])).append(path)

    def _keep_readable(self, column: str | None) -> None:
        """Each is read to its end, so that no part of a file that is left out is trained on."""
        paths, self.train = self.train, []
        for path in paths:
            try:
                for text in Reader(column, raw=self.raw).texts([path]):
                    for _ in text:
                        pass
            except (ValueError, ImportError) as error:
                reason = NOT_TEXT if NOT_TEXT in str(error) else str(error)
                self.left_out.setdefault(reason, []).append(path)
            else:
                self.train.append(path)

    def _require_data(self, column: str | None) -> None:
        reason, paths = next(iter(self.left_out.items()), ("", []))
        if not self.train and reason == NOT_TEXT:
            raise ValueError(
                f"{paths[0]}: is {NOT_TEXT}, and its name is not that of a format that the trainer "
                "reads; give text, JSON, JSONL, CSV or TSV in UTF-8, Parquet, or a .bin of tokens"
            )
        if not self.train:
            raise ValueError(reason or f"{self.name}: has no text files; pass some with --data")
        if column is not None and (self.are_plain or self.are_tokens):
            tables = (why for why, paths in self.left_out.items() if why.startswith(str(paths[0])))
            raise ValueError(next(tables, f"--column needs a table, and {self.name} has none"))


def _within(source: Path) -> Iterator[Path]:
    if source.is_dir():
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


def _is_text(path: Path) -> bool:
    """NUL is valid UTF-8, but text has none. A damaged file is named when it is read."""
    with suppress(ValueError, ImportError):
        return b"\0" not in next(formats.blocks(path, 4096), b"")
    return True


def _is_metadata(path: Path) -> bool:
    return bool(_METADATA.fullmatch(path.name))


def _is_data(path: Path) -> bool:
    named = is_table(path) or is_compressed(path) or suffix(path) == ".txt"
    return named and not _is_metadata(path)


def _size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)
