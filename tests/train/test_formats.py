"""The same documents give the same tokens in every format, and a bad file is named."""

import gzip
import json
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from compressed_optim.cli.train import formats
from compressed_optim.cli.train.data import load_corpus
from compressed_optim.cli.train.documents import Reader
from tests.train.samples import DOCUMENTS, chat_tokenizer, rows, write

KINDS = ["jsonl", "json", "csv", "tsv", "parquet", "arrow"]
AWKWARD = st.sampled_from(["NA", "007", "null", "1e5", "2024-01-01", '"', "a,b;\t", "\u2028x\x85"])
CELLS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r"), max_size=20)


def read(path, column=None):
    return ["".join(text) for text in Reader(column).texts([path])]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=15)
@given(st.lists(AWKWARD | CELLS | st.none(), min_size=1, max_size=9), st.booleans())
def test_every_cell_comes_back_as_it_was_and_empty_ones_are_counted(tmp_path, kind, cells, windows):
    reader, path = Reader(None), write(tmp_path / f"d.{kind}", rows(cells), windows=windows)
    filled = [cell for cell in cells if cell and cell.strip()]
    assert ["".join(text) for text in reader.texts([path])] == filled
    assert (reader.count, reader.left_out.total()) == (len(filled), len(cells) - len(filled))


@pytest.mark.parametrize("tokenizer", [None, chat_tokenizer()], ids=["small GPT", "model"])
def test_every_format_gives_the_corpus_of_the_same_text_files(tmp_path, tokenizer):
    for number, document in enumerate(DOCUMENTS):
        (tmp_path / f"{number:02}.md").write_text(document, encoding="utf-8")
    expected = load_corpus(tmp_path, 8, tokenizer).checksum
    for name in [*KINDS, "jsonl.gz", "json.bz2", "csv.xz", "tsv.zst", "parquet.gz"]:
        path = write(tmp_path / f"d.{name}", rows())
        assert load_corpus(path, 8, tokenizer).checksum == expected, name


def test_compressed_text_is_the_text(tmp_path):
    (tmp_path / "a.txt").write_bytes(text := "\n".join(DOCUMENTS).encode())
    (tmp_path / "a.TXT.GZ").write_bytes(gzip.compress(text))
    assert len({load_corpus(path, 8).checksum for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lines.json", '{"text": "a"}\n{"text": "b"}\n'),
        ("gaps.jsonl", '{"id": 1}\n\n{"text": "a", "id": "x"}\nnull\n{"text": NaN}\n{"text": "b"}'),
        ("semicolons.csv", "score;text\n1,5;a\n2,5;b\n"),
        ("tabs.csv", "id\ttext\n1\ta\n2\tb\n"),
        ("typed.csv", ",\nid, Text \n1,a\n\n,\n2,b"),
    ],
)
def test_files_as_other_programs_write_them(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read(tmp_path / name) == ["a", "b"]


@pytest.mark.parametrize("kind", KINDS)
def test_another_layout_lists_its_columns_and_the_option_picks_one(tmp_path, kind):
    path = write(tmp_path / f"d.{kind}", rows(column="body"))
    with pytest.raises(ValueError, match=f"d.{kind}: .* are 'id', 'body'; pick one with --column"):
        load_corpus(path, 8)
    with pytest.raises(ValueError, match="has no column named 'bdy'"):
        load_corpus(path, 8, column="bdy")
    assert read(path, "body") == DOCUMENTS


BAD = {
    "title.csv": (b"Report\nid,text\n1,a\n", "remove any lines above the header"),
    "cp1252.csv": ("text\ngröße\n".encode("cp1252"), "is not UTF-8 text; save it as UTF-8"),
    "utf16.tsv": ("text\na\n".encode("utf-16"), "is not UTF-8 text; save it as UTF-8"),
    "open.csv": (b'id,text\n1,a\n2,"b\n3,c\n', "line 3 cannot be read"),
    "ragged.csv": (b"id,text\n1,a, b\n", r"line 2 .* has 3 cell\(s\), and the header has 2"),
    "twice.csv": (b"text,text\na,b\n", "has 2 columns named 'text'"),
    "cut.jsonl": (b'{"text": "a"}\n{"text": "b', "line 2 is not valid JSON"),
    "cut.json": (b'[{"text": "a"}, {"te', "is not valid JSON"),
    "strings.json": (b'["a", "b"]', "row 1 is not an object"),
    "number.jsonl": (b'{"text": 7}', "line 1 has 7, which is neither text nor"),
    "half.jsonl": (b'{"text": "\\ud83d"}', "line 1 has .* half of a character"),
    "sharegpt.jsonl": (b'{"messages": [{"from": "human", "value": "a"}]}', "is not a message"),
    "deep.json": (b"[" * 10**6, "nested more than 100 deep"),
    "deep.jsonl": (b"[" * 10**5, "nested more than 100 deep"),
    "long.json": (b'[{"text": "' + b"a" * 10**6, "row 1 is longer than the limit"),
    "long.jsonl": (b"a" * 10**6, "line 1 is longer than the limit"),
    "cut.jsonl.gz": (gzip.compress(b'{"text": "a"}\n' * 99)[:-9], "cannot be read"),
    "pointer.parquet": (b"version 1\nsize 12345\n", "cannot be read .*not a parquet file"),
    "sheet.xlsx": (b"PK\3\4\0\0", "its name is not that of a format that the trainer reads"),
    "odd.bin": (b"abc", "has an odd number of bytes"),
    "empty.csv": (b"", "has 0 tokens"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_with_the_cause(tmp_path, monkeypatch, name):
    monkeypatch.setattr(formats, "MAX_ROW", 2 * 10**5)
    (tmp_path / name).write_bytes(BAD[name][0])
    with pytest.raises(ValueError, match=f"{name}: .*{BAD[name][1]}"):
        load_corpus(tmp_path / name, 8)


def test_a_column_is_not_ignored_where_there_is_no_table(tmp_path):
    (tmp_path / "a.txt").write_text(json.dumps(rows()))
    with pytest.raises(ValueError, match="--column needs a table"):
        load_corpus(tmp_path / "a.txt", 8, column="text")


def test_a_token_file_gives_the_batches_of_the_text_that_it_was_made_from(tmp_path):
    tokenizer = chat_tokenizer()
    ids = [n for text in DOCUMENTS for n in [*tokenizer.encode(text), tokenizer.eos_token_id]]
    np.array(ids, np.uint16).tofile(tmp_path / "tokens.bin")
    sources = tmp_path / "tokens.bin", write(tmp_path / "d.jsonl", rows())
    batches = [load_corpus(path, 8, tokenizer).batch(99, torch.Generator()) for path in sources]
    assert torch.equal(*batches)


def test_only_the_formats_that_need_the_extra_ask_for_it(tmp_path, monkeypatch):
    paths = {kind: write(tmp_path / f"d.{kind}", rows()) for kind in [*KINDS, "csv.zst"]}
    for module in ("pyarrow", "pyarrow.parquet", "ijson"):
        monkeypatch.setitem(sys.modules, module, None)
    for kind, path in paths.items():
        if kind in ("jsonl", "csv", "tsv"):
            assert read(path) == DOCUMENTS
        else:
            with pytest.raises(ImportError, match=r'pip install ".\[data\]"'):
                load_corpus(path, 8)
