"""Data is tokenized once, and only a whole entry for these very bytes is used."""

import os
import pickle
import resource
import tracemalloc
from functools import partial

import pytest
import torch
import torch.distributed as dist

from benchmarks import data_memory
from benchmarks.memory import resident
from compressed_optim.cli.train import tokens
from compressed_optim.cli.train.data import load_corpus
from tests.helpers import on_gloo
from tests.train.samples import chat_tokenizer, rows, write


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return write(tmp_path / "d.jsonl", rows())


def test_a_second_load_tokenizes_nothing_whatever_its_window(source, monkeypatch):
    first = load_corpus(source, 8)
    monkeypatch.delattr(tokens, "spelt")
    assert torch.equal(load_corpus(source, 9).train, first.train)


def test_other_bytes_of_the_same_size_and_time_or_another_tokenizer_are_read_anew(source):
    before, status = load_corpus(source, 8), source.stat()
    source.write_bytes(source.read_bytes().replace(b"Zeile", b"Zeilx"))
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert b"Zeilx" in load_corpus(source, 8).vocabulary
    assert b"Zeilx" not in before.vocabulary
    plain = load_corpus(source, 8, tokenizer := chat_tokenizer())
    tokenizer.add_tokens(["Zeilx"])
    assert len(load_corpus(source, 8, tokenizer).train) < len(plain.train)


@pytest.mark.parametrize("name", ["train", "manifest.json"])
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 10)])
def test_an_entry_that_is_unfinished_or_cut_short_is_built_again(source, name, damage):
    corpus = load_corpus(source, 8)
    expected = corpus.train.clone()
    damage(corpus.entry.folder / name)
    assert torch.equal(load_corpus(source, 8).train, expected)


def test_a_file_that_changes_while_it_is_read_leaves_no_entry(source, tmp_path, monkeypatch):
    def commonest(*arguments, real=tokens.commonest):
        found = real(*arguments)
        write(source, rows()[1:])
        return found

    monkeypatch.setattr(tokens, "commonest", commonest)
    with pytest.raises(ValueError, match="changed while it was being read"):
        load_corpus(source, 8)
    assert not list(tmp_path.glob("cache/*/tokens/*/"))


def test_a_disk_with_no_room_is_named_and_left_as_it_was(source, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        with pytest.raises(ValueError, match=r"cannot hold the tokens .* set XDG_CACHE_HOME"):
            load_corpus(source, 8)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.glob("cache/*/tokens/*/"))
    assert len(load_corpus(source, 8).train) > 250


def load_and_count(source):
    builds, real = [], tokens.spelt
    tokens.spelt = lambda *arguments: builds.append(1) or real(*arguments)
    dist.barrier()
    return load_corpus(source, 8).train.tolist(), len(builds)


def test_ranks_that_start_together_build_it_once(source):
    data_memory.write(source, 10**5)
    results, builds = zip(*on_gloo(3, partial(load_and_count, source)), strict=True)
    assert sum(builds) == 1
    assert results == (load_corpus(source, 8).train.tolist(),) * 3


def test_local_ranks_are_not_sent_the_tokens(source):
    corpus = load_corpus(source, 8, chat_tokenizer())
    assert len(packed := pickle.dumps(corpus)) < corpus.train.nbytes / 4
    assert torch.equal(pickle.loads(packed).train, corpus.train)


def test_memory_does_not_grow_with_the_data(source):
    def peak(copies):
        write(source, rows(["abcdefghijklmnopqrstuvwx" * 1000] * copies))
        tracemalloc.start()
        try:
            assert len(load_corpus(source, 8).train) > 800 * copies
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(160) < 1.1 * peak(60)


def test_the_tokens_that_were_drawn_do_not_stay_in_memory(tmp_path):
    (path := tmp_path / "tokens.bin").write_bytes(bytes(2**25))
    corpus = load_corpus(path, 8)
    corpus.batch(1, random := torch.Generator())
    before = resident("RssFile")
    corpus.batch(2000, random)
    assert resident("RssFile") - before < 2**21
