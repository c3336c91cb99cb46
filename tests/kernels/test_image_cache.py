import shutil

import pytest

from compressed_optim.kernels import image_cache, nvrtc
from tests.kernels.cuda_emulator import compiler


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Asks for the kernels as a new process would. Returns them, and whether it had to compile."""
    sources = shutil.copytree(nvrtc.SOURCE.parents[1], tmp_path / "csrc")
    monkeypatch.setattr(nvrtc, "SOURCE", sources / "cuda" / "kernels.cu")
    monkeypatch.setattr(image_cache, "folder", lambda: tmp_path / "cache")

    def start(architecture=90, major=13):
        fresh, compiled = nvrtc.Compiler(compiler(major)._library._name), []
        fresh.compile = lambda target: compiled.append(1) or nvrtc.Compiled(target.encode(), "")
        return fresh.image_for(architecture), bool(compiled)

    return start


def test_only_the_first_process_compiles(start):
    assert [start(), start()] == [(b"sm_90", True), (b"sm_90", False)]


def test_another_gpu_compiler_option_or_source_compiles_again(start, tmp_path, monkeypatch):
    start()
    assert start(80) == (b"sm_80", True)
    assert start(major=12)[1]
    for name in "cuda/kernels.cu", "cuda/job.h", "common/math.h":
        (tmp_path / "csrc" / name).write_text("// changed")
        assert start()[1]
    monkeypatch.setattr(nvrtc, "OPTIONS", [])
    assert start()[1]


@pytest.mark.parametrize("kept", [0, -1])
def test_a_torn_file_is_replaced(start, tmp_path, kept):
    start()
    (path,) = (tmp_path / "cache" / "kernels").iterdir()
    path.write_bytes(path.read_bytes()[:kept])
    assert [start(), start()] == [(b"sm_90", True), (b"sm_90", False)]


def test_a_cache_that_cannot_be_written_only_costs_time(start, tmp_path):
    (tmp_path / "cache").touch()
    assert [start(), start()] == [(b"sm_90", True)] * 2
