"""A save replaces only what the trainer wrote."""

import itertools
import json
import os

import pytest

from compressed_optim.cli.train import folder, job
from compressed_optim.cli.train.model_folder import saving_into
from compressed_optim.warnings import CompressedOptimWarning
from tests.train.runs import TEXT

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
THEIRS = {"README.md": "mine", ".git/HEAD": "ref", "model-q4.safetensors": "mine too"}


class Killed(BaseException):
    pass


def model(shards, weights):
    names = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    index = {INDEX: json.dumps({"weight_map": dict(enumerate(names))})}
    files = {WHOLE: weights} if shards == 1 else dict.fromkeys(names, weights) | index
    return files | {"config.json": "{}", "templates/chat.jinja": ""}


def write(path, files):
    for name, text in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(text)


def read(path):
    return {str(f.relative_to(path)): f.read_text() for f in path.rglob("*") if f.is_file()}


def save(path, files):
    with saving_into(path) as partial:
        write(partial, files)


def loaded(files):
    """The weights that transformers would find."""
    if WHOLE in files or INDEX not in files:
        return {files.get(WHOLE)}
    return {files.get(name) for name in json.loads(files[INDEX])["weight_map"].values()}


def save_until(monkeypatch, changes, path, files):
    """Returns whether it finished within so many changes to the file system."""
    count = itertools.count()

    def mortal(call):
        def counted(*args, **kwargs):
            if next(count) >= changes:
                raise Killed
            return call(*args, **kwargs)

        return counted

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, mortal(getattr(os, name)))
        try:
            save(path, files)
        except Killed:
            return False
    return True


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(("before", "after"), [(1, 1), (2, 2), (3, 2), (2, 1), (1, 2)])
def test_a_kill_at_any_moment_loses_and_mixes_nothing(
    tmp_path, monkeypatch, recorded, before, after
):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for changes in itertools.count():
        (path := tmp_path / str(changes) / "model").parent.mkdir()
        (save if recorded else write)(path, model(before, "old"))
        write(path, THEIRS)
        finished = save_until(monkeypatch, changes, path, model(after, "new"))
        left = read(path)
        assert THEIRS.items() <= left.items()
        assert loaded(left) in [{"old"}, {"new"}, *[{None}] * (before + after > 2)]
        if not finished:
            save(path, model(after, "new"))
        assert read(path) == THEIRS | model(after, "new")
        if finished:
            assert changes > 3
            break


@pytest.mark.parametrize("swapped", [False, True])
def test_files_come_back_from_a_folder_that_a_killed_save_had_renamed(tmp_path, swapped):
    write(tmp_path / ".model.old", model(3, "old") | THEIRS)
    write(tmp_path / ("model" if swapped else ".model.partial"), model(2, "cut"))
    save(tmp_path / "model", model(2, "new"))
    assert read(tmp_path / "model") == THEIRS | model(2, "new")
    assert not list(tmp_path.glob(".*"))


def test_of_two_files_of_the_users_with_one_name_both_are_kept(tmp_path):
    write(tmp_path / ".model.old", {"README.md": "first"})
    write(tmp_path / "model", {"README.md": "second"})
    with pytest.warns(CompressedOptimWarning, match="stay there"):
        save(tmp_path / "model", model(1, "new"))
    assert read(tmp_path / ".model.old") == {"README.md": "first"}
    assert read(tmp_path / "model")["README.md"] == "second"


@pytest.mark.parametrize("first", [save, write])
def test_a_link_stays_a_link_and_shards_that_the_user_made_stay_too(tmp_path, first):
    (tmp_path / "elsewhere").mkdir()
    (path := tmp_path / "model").symlink_to("elsewhere")
    first(path, model(1, "old"))
    write(path, model(2, "theirs"))
    save(path, model(1, "new"))
    assert path.is_symlink()
    assert read(tmp_path / "elsewhere") == model(2, "theirs") | model(1, "new")


@pytest.mark.parametrize("name", ["metrics.jsonl", "plot.png", "model-adamw.pt"])
def test_a_file_of_the_users_that_has_one_of_our_names_stops_the_run(tmp_path, name):
    write(tmp_path, {name: '{"loss": 1}'})
    prepared = job.prepare(None, TEXT, tmp_path, 1, 1, 0, compare=True)
    with pytest.raises(ValueError, match=f"holds a {name} that the trainer did not write"):
        folder.claim(prepared)
    assert read(tmp_path) == {name: '{"loss": 1}'}
