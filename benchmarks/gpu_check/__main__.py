"""Installs this checkout offline, tests it on a GPU, and writes one report whatever fails.

It needs only the standard library, and changes nothing in the Python that runs it.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import tomllib
import venv
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

OUT = Path("runs", "gpu-check").absolute()
WHEELS = Path("wheels").absolute()
PYTHON = OUT / "environment" / "bin" / "python"
TOOLS = ["setuptools>=77", "hypothesis", "psutil", "pytest", "pytest-timeout", "pytest-xdist"]
SHOWN_LINES = 150  # of each stage's log, in the report
MACHINE = """
import sys, torch
print(f"Python {sys.version.split()[0]}, torch {torch.__version__}, CUDA {torch.version.cuda}")
for index in range(torch.cuda.device_count()):
    print(torch.cuda.get_device_properties(index))
if sys.argv[1] == "cuda" and not torch.cuda.is_available():
    sys.exit("This torch sees no GPU. To try the check itself: make gpu-check ARGS=--rehearse")
"""


class Stage(NamedTuple):
    name: str
    seconds: int  # it also gets what earlier stages have left over
    commands: list[list[str]]  # each is the arguments of a Python
    vital: bool = False  # later stages cannot run without it


def stages(device: str) -> list[Stage]:
    on_gpu, training = device == "cuda", ["-m", "benchmarks.gpu_check.training", device]
    pip = [f"{wheel}/pip" for wheel in WHEELS.glob("pip-*.whl")][:1] or ["-m", "pip"]
    install = [*pip, "install", "--quiet", "--no-index", f"--find-links={WHEELS}"]
    # Not torch, or pip would insist on any CUDA library that the image has left out.
    needed = tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]
    tools = [*install, *TOOLS, *(name for name in needed if not name.startswith("torch"))]
    ours = [*install, "--no-deps", "--no-build-isolation", "--editable=."]
    marked = [str(p) for p in Path("tests").rglob("test_*.py") if "mark.gpu" in p.read_text()]
    tests = ["-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors"]
    tests += [f"--numprocesses={min(os.cpu_count() or 1, 6)}", "--timeout=120", "tests/gpu"]
    # Without a GPU the first only imports the tests, and the second runs them on the emulator.
    runs = [[*tests, *sorted(marked), "-m", "gpu"], *[[*tests, "-m", "not gpu"]] * (not on_gpu)]
    benchmark = ["-m", "benchmarks.kernels", f"--device={device}", "--rounds=15"]
    return [
        Stage("Machine", 20, [["-c", MACHINE, device]], vital=True),
        Stage("Install", 70, [tools, ours], vital=True),
        Stage("Benchmark", 130, [benchmark + ["--models=toy"] * (not on_gpu)]),
        Stage("Training over Gloo", 80, [[*training, "gloo"]]),
        *[Stage("Training over NCCL", 100, [[*training, "nccl"]])] * on_gpu,
        Stage("Tests", 170, runs),
    ]


def make_environment() -> None:
    """It sees this Python's packages, even if that is itself in a virtual environment."""
    home = PYTHON.parents[1]
    venv.create(home, symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": str(home)})
    Path(packages, "outer.pth").write_text("\n".join(sys.path[1:]))


def run(stage: Stage, log: Path, deadline: float) -> str:
    path = os.pathsep.join([str(PYTHON.parent), os.environ["PATH"]])
    variables = os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    with log.open("w") as output:
        for command in stage.commands:
            process = subprocess.Popen(
                [PYTHON, *command], env=variables, stdout=output, stderr=output, process_group=0
            )
            try:
                if process.wait(deadline - time.monotonic()):
                    return "FAILED"
            except subprocess.TimeoutExpired:
                return "TIMED OUT"
            finally:  # ranks that hang would hold the GPU
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    return "passed"


def check(planned: list[Stage], title: str) -> bool:
    """The report is written again after each stage, in case this process is killed."""
    rows = {stage.name: "not run | " for stage in planned}
    logs, deadline = [], time.monotonic()
    for stage in planned:
        start, deadline = time.monotonic(), deadline + stage.seconds
        log = OUT / f"{stage.name.lower().replace(' ', '-')}.log"
        verdict = run(stage, log, deadline)
        rows[stage.name] = f"{verdict} | {time.monotonic() - start:.0f}"
        lines = log.read_text(errors="replace").splitlines()[-SHOWN_LINES:]
        logs += ["", f"## {stage.name}", "", *(f"    {line}" for line in lines)]
        table = [f"| {name} | {row} |" for name, row in rows.items()]
        head = [f"# {title}", "", "| Stage | Result | Seconds |", "|---|---|---|"]
        (OUT / "report.md").write_text("\n".join([*head, *table, *logs, ""]))
        print(f"{stage.name}: {verdict}", flush=True)
        if verdict != "passed" and stage.vital:
            print(*lines[-5:], sep="\n")
            break
    print(f"Wrote {OUT / 'report.md'}")
    return all(row.startswith("passed") for row in rows.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, and without NCCL")
    rehearsing = parser.parse_args().rehearse
    shutil.rmtree(OUT, ignore_errors=True)
    make_environment()
    title = "A rehearsal of the GPU check, on the CPU" if rehearsing else "GPU check"
    sys.exit(not check(stages("cpu" if rehearsing else "cuda"), title))


if __name__ == "__main__":
    main()
