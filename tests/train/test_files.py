"""What is read from a folder, and what the trainer says of it."""

import gzip

import numpy as np
import pytest
import torch

from compressed_optim.cli.train import folder, job
from compressed_optim.cli.train.data import load_corpus
from compressed_optim.cli.train.files import Files
from tests.train.runs import metrics, on_threads
from tests.train.samples import DOCUMENTS, rows, write

TEXT = "\n".join(DOCUMENTS).encode()


def fill(root, names):
    for name in names.split():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith((".jsonl", ".csv", ".parquet", ".arrow")):
            write(path, rows())
        elif name.endswith(".json"):
            path.write_text('{"name": "no text"}')
        elif name.endswith((".bin", ".pkl", ".zip")):
            path.write_bytes(bytes(100))
        else:
            path.write_bytes(gzip.compress(TEXT) if name.endswith(".gz") else TEXT)


# The files to train on, those to validate on, and the others.
FOLDERS = """
a.jsonl b.csv | | README.md LICENSE load.py dataset_infos.json
data/train_sft.parquet | data/val.parquet | data/test_sft.parquet stats.json
train/data-0.arrow | | train/state.json test/data-0.arrow dataset_dict.json
train.csv | | README_de.md a.md b.md c.md
latest.jsonl | | test.jsonl
wiki-train.txt | wiki-valid.txt | README.md wiki-test.txt
corpus.txt | | README.md .gitattributes
train.txt | valid.txt | README.md .gitattributes load.py test.txt
corpus.txt.gz | | README.md
train.bin | val.bin | input.txt meta.pkl prepare.py readme.md
README.md notes.txt test-results.txt train-times.txt | |
README.md test_a.py train.py | | package.json training_args.bin
a.md b.md c.md d.md tweets.csv | |
"""


@pytest.mark.parametrize("names", FOLDERS.strip().splitlines())
def test_the_files_that_a_folder_gives(tmp_path, names):
    train, validation, others = names.split("|")
    fill(tmp_path, f"{train} {validation} {others}")
    files = Files(tmp_path, None)
    assert files.train == [tmp_path / name for name in train.split()]
    assert files.validation == [tmp_path / name for name in validation.split()]
    left_out = {path for paths in files.left_out.values() for path in paths}
    assert left_out == {tmp_path / name for name in others.split() if name[0] != "."}


@pytest.mark.parametrize(
    ("names", "problem"),
    [
        ("README.md data.zip", r"data\.zip: is not UTF-8 text, and its name is not"),
        ("README.md data.json", r"data\.json: has no column named 'text' or 'messages'"),
        ("README.md test.jsonl", "has no train split"),
    ],
)
def test_a_readme_never_stands_in_for_data_that_cannot_be_used(tmp_path, names, problem):
    fill(tmp_path, names)
    with pytest.raises(ValueError, match=problem):
        load_corpus(tmp_path, 8)


def test_splits_stay_apart_and_the_summary_counts_everything(tmp_path):
    fill(tmp_path, "README.md test.csv")
    write(tmp_path / "train.parquet", rows(["1" * 20, "", None, "1" * 9]))
    write(tmp_path / "validation.jsonl", rows(["2" * 10]))
    corpus = load_corpus(tmp_path, 8)
    assert bytes(corpus.train.tolist()) == b"1" * 20 + b"\n" + b"1" * 9
    assert bytes(corpus.held_out.tolist()) == b"2" * 10
    assert corpus.summary.splitlines() == [
        f"Read 2 file(s) (train.parquet, validation.jsonl) from {tmp_path}: 3 document(s), "
        "40 tokens.",
        "Held out 10 tokens for validation, from 1 file(s) (validation.jsonl).",
        "Left out 1 file(s) (README.md): not data files.",
        "Left out 1 file(s) (test.csv): the test split.",
        "Left out 2 row(s): empty.",
    ]
    with pytest.raises(ValueError, match="its validation split has 10 tokens"):
        load_corpus(tmp_path, 10)


def test_the_small_gpt_learns_token_files_with_an_embedding_for_each_token(tmp_path, monkeypatch):
    monkeypatch.setattr("compressed_optim.cli.train.loop.WIDTH", 4)
    for name in ("train.bin", "val.bin"):
        np.array([7, 40000] * 9, np.uint16).tofile(tmp_path / name)
    out = tmp_path / "out"
    on_threads(folder.claim(job.prepare(None, tmp_path, out, 4, 1, 0, False, window=2)), "a")
    assert metrics(out)[-1]["validation_loss"] < metrics(out)[0]["loss"]
    assert torch.load(out / "model.pt")["shape"]["vocabulary"] == 40001
