import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compressed_optim.cli.train import data
from compressed_optim.cli.train.data import load_corpus
from compressed_optim.warnings import CompressedOptimWarning

TEXT = "".join(f"Zeile {number}: größer als {number % 7}.\n" for number in range(200))


def spelt(corpus, tokens):
    return b"".join(corpus.vocabulary[token] for token in tokens.tolist())


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r"), max_size=200))
def test_every_byte_is_in_the_training_or_the_held_out_tokens(tmp_path, monkeypatch, tail):
    monkeypatch.setattr(data, "VOCABULARY", 260)  # so that most pieces are spelt in bytes
    (path := tmp_path / "text").write_text(TEXT + tail, encoding="utf-8")
    corpus = load_corpus(path, context=8)
    train, held_out = spelt(corpus, corpus.train), spelt(corpus, corpus.held_out)
    assert sorted(train + held_out) == sorted(path.read_bytes())
    assert train in path.read_bytes()
    assert 10 < len(corpus.train) / len(corpus.held_out) <= 11
    assert corpus.validation(5).shape == corpus.batch(5, torch.Generator()).shape == (5, 9)


def test_a_file_from_windows_gives_the_same_tokens(tmp_path):
    (tmp_path / "unix").write_text(TEXT, encoding="utf-8")
    (tmp_path / "windows").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    unix, windows = (load_corpus(tmp_path / name, 8) for name in ("unix", "windows"))
    assert unix.vocabulary == windows.vocabulary
    assert torch.equal(unix.train, windows.train)


def test_a_folder_gives_its_text_files_and_says_what_it_left_out(tmp_path):
    for name, content in {
        "a/b.md": TEXT.encode(),
        ".git/log": b"secret",
        "c.png": b"\x89\0",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    os.truncate(tmp_path / "c.png", data.MAX_BYTES + 1)  # which does not count
    with pytest.warns(CompressedOptimWarning, match=r"Left out 1 file.*c\.png"):
        corpus = load_corpus(tmp_path, 8)
    assert torch.equal(corpus.train, load_corpus(tmp_path / "a" / "b.md", 8).train)


@pytest.mark.parametrize(
    ("content", "problem"),
    [(b"", "has 0 tokens"), (b"too short", "needs at least 108"), (TEXT.encode("utf-16"), "UTF-8")],
    ids=["empty", "short", "utf-16"],
)
def test_text_that_cannot_be_used_is_named(tmp_path, content, problem):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=f"text: .*{problem}"):
        load_corpus(tmp_path / "text", 8)


def test_too_much_text_is_refused_unread(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.write(TEXT.encode())
        file.truncate(data.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="limit of 100 MiB"):
        load_corpus(tmp_path, 8)
