import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compressed_optim.cli.train import data, tokens
from compressed_optim.cli.train.corpus import _drawn
from compressed_optim.cli.train.data import load_corpus
from tests.train.samples import chat_tokenizer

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
    (tmp_path / "d.md").write_bytes(TEXT.encode() * 20 + b"\xe9")
    corpus = load_corpus(tmp_path, 8)
    assert "Left out 2 file(s) (c.png, d.md): not UTF-8 text." in corpus.summary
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


@given(st.lists(st.text("ab1 \n.,é", max_size=40), max_size=6))
def test_text_in_chunks_has_the_pieces_of_the_whole(chunks):
    pieces = [piece for some in tokens._matches(tokens._PIECE, chunks) for piece in some]
    assert pieces == tokens._PIECE.findall("".join(chunks))


def test_text_of_several_segments_has_the_checksums_that_the_release_gave_it(tmp_path):
    (tmp_path / "a").write_text(TEXT * 30, encoding="utf-8")
    (tmp_path / "b").touch()
    (tmp_path / "c").write_text("  one line" * 15000)
    assert load_corpus(tmp_path, 8).checksum == "427be6ee6e6d"
    assert load_corpus(tmp_path, 8, chat_tokenizer()).checksum == "a984d2ce6e1b"


@given(st.integers(1, 2**40) | st.sampled_from([2**28 - 1, 2**28, 2**32]))
def test_a_batch_moves_the_generator_alike_whatever_the_size_of_the_data(size):
    small, other = torch.Generator(), torch.Generator()
    _drawn(5, 64, small)
    assert size // 2 <= _drawn(size, 64, other).max() < size
    assert torch.equal(small.get_state(), other.get_state())
