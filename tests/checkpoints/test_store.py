import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

from compressed_optim.checkpoints.store import Store, write
from tests.checkpoints.crashes import crashes, restored
from tests.checkpoints.runs import Job, on

CONTENTS = {"a.pt": {"weights": torch.arange(4.0), "step": 3}, "a.json": {"step": 3}}
RELEASED = Path(__file__).parent / "saved/release/ranks-aa/compressed_optim_rank0.pt"


def test_nothing_is_replaced_before_the_commit(tmp_path):
    store = Store(folder := tmp_path / "new" / "folder")
    write(folder / "a.pt", {"step": 1})
    for finish, step in ((store.discard, 1), (store.commit, 2)):
        store.put("a.pt", {"step": 2})
        assert store.get("a.pt") == {"step": 1}
        finish()
        assert store.get("a.pt") == {"step": step}
        assert list(folder.iterdir()) == [folder / "a.pt"]


def test_the_usual_tools_read_the_files(tmp_path):
    for name, contents in CONTENTS.items():
        write(tmp_path / name, contents)
    for mmap in (False, True):
        torch.testing.assert_close(torch.load(tmp_path / "a.pt", mmap=mmap), CONTENTS["a.pt"])
    with zipfile.ZipFile(tmp_path / "a.pt") as archive:
        assert archive.testzip() is None
    assert json.loads((tmp_path / "a.json").read_text())["step"] == 3


def test_a_cut_or_a_flipped_bit_anywhere_is_found_and_names_the_file(tmp_path):
    write(file := tmp_path / "a.pt", CONTENTS["a.pt"])
    whole = file.read_bytes()
    for n in [*range(0, len(whole), 17), *range(len(whole) - 100, len(whole))]:
        for damaged in (whole[:n], whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :]):
            file.write_bytes(damaged)
            with pytest.raises(ValueError, match=f"{re.escape(str(file))} is truncated or corr"):
                Store(tmp_path).get("a.pt")


def test_another_whole_file_does_not_pass_for_the_one_in_a_manifest(tmp_path):
    entry = Store(tmp_path).put("a.pt", {"step": 1})
    write(tmp_path / "a.pt", {"step": 2})
    with pytest.raises(ValueError, match="checksum is wrong"):
        Store(tmp_path).get("a.pt", entry)


@pytest.mark.parametrize("lost", [slice(0, 200), slice(-200, None)])
def test_a_damaged_file_of_the_release_is_named_too(tmp_path, lost):
    data = bytearray((file := Path(shutil.copy(RELEASED, tmp_path))).read_bytes())
    del data[lost]
    file.write_bytes(data)
    with pytest.raises(ValueError, match=re.escape(str(file))):
        Store(tmp_path).get(file.name)


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    write(tmp_path / "a.pt", {"step": 1})
    with pytest.raises(TypeError, match="cannot pickle"):
        write(tmp_path / "a.pt", {"step": (n for n in ())})
    assert [Store(tmp_path).get(file.name) for file in tmp_path.iterdir()] == [{"step": 1}]


def test_a_crash_in_save_checkpoint_leaves_the_old_checkpoint_or_the_new_one(tmp_path):
    def step_of(path):
        def load(transport):
            (job := Job(transport)).load(path)
            return job.step

        return on("aa", load)[0]

    on("aa", lambda transport: Job(transport).train(4).save(tmp_path / "run"))
    with crashes(tmp_path / "run") as moments:
        on("aa", lambda transport: Job(transport).train(5).save(tmp_path / "run"))
    steps = [step_of(restored(files, tmp_path / str(n))) for n, files in enumerate(moments)]
    assert steps == sorted(steps)
    assert set(steps) == {4, 5}
