"""The package as users install it, outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile

import pytest

from tests.conftest import ROOT
from tests.kernels.cuda_emulator import compiler

COMPILE_FOR_A_GPU = """
from compressed_optim.kernels import nvrtc
assert b".entry pack_update" in next(nvrtc.compilers()).compile("compute_80").image
print(nvrtc.SOURCE)
"""


def run(*command, cwd, env=None):
    result = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    built = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "dist", "runs")
    source = shutil.copytree(ROOT, folder / "source", ignore=built)
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "-o", folder, cwd=source)
    (archive,) = folder.glob("*.tar.gz")
    return archive


def test_the_source_archive_has_every_file_that_a_build_needs(sdist):
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    needed = [*ROOT.glob("csrc/*/*"), *ROOT.glob("compressed_optim/**/*.py")]
    assert {str(path.relative_to(ROOT)) for path in needed} <= packed


def train_from(sdist, folder, env):
    """Builds a wheel from the sdist, installs it in a new environment, and trains there."""
    offline = ["--no-deps", "--no-index", "--no-cache-dir"]
    pip = [sys.executable, "-m", "pip"]
    run(*pip, "wheel", *offline, "--no-build-isolation", sdist, cwd=folder, env=env)
    (wheel,) = folder.glob("*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    run(*pip, "--python", folder / "venv/bin/python", "install", *offline, wheel, cwd=folder)
    # Lends it the dependencies. The checkout's own editable install is not activated this way.
    (site,) = folder.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert {path.name for path in site.iterdir() if "." not in path.name} == {"compressed_optim"}
    options = ["--data", ROOT / "LICENSE", "--steps", "3", "--compare"]
    return wheel, run(folder / "venv/bin/compressed-optim", "train", *options, cwd=folder)


@pytest.mark.slow
def test_an_installed_wheel_trains_on_native_kernels_and_has_the_cuda_source(sdist, tmp_path):
    wheel, result = train_from(sdist, tmp_path, {})
    assert "-cp311-abi3-" in wheel.name
    assert " kernels" in result.stdout
    assert "reference" not in result.stdout + result.stderr
    compiler()
    found = run(tmp_path / "venv/bin/python", "-c", COMPILE_FOR_A_GPU, cwd=tmp_path)
    assert found.stdout.startswith(str(tmp_path.resolve() / "venv"))


@pytest.mark.slow
def test_without_a_compiler_it_trains_on_the_reference_and_says_so_once(sdist, tmp_path):
    _, result = train_from(sdist, tmp_path, {"CC": "/absent/cc", "CXX": "/absent/c++"})
    assert "reference kernels" in result.stdout
    assert result.stderr.count("native kernels are missing") == 1
