"""The trainer's peak memory by the size of its data. Linux only.

Each size is trained on twice, on one rank: first with an empty cache, and then with the tokens in
it. A peak is the largest resident set of any of the command's processes, mapped tokens included.
"""

import argparse
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from itertools import cycle
from pathlib import Path

from benchmarks.harness import save


def write(path: Path, size: int) -> None:
    """So many bytes of JSONL, whose documents are parts of Python's standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(file.read_text(encoding="utf-8") for file in files)
    with path.open("w") as file:
        for number, start in enumerate(cycle(range(0, len(text), 4000))):
            row = json.dumps({"id": number, "text": text[start : start + 4000]})
            if (size := size - file.write(row + "\n")) <= 0:
                return


def peak(folder: Path, *options: str) -> int:
    """In bytes."""
    command = [sys.executable, "-m", "compressed_optim", "train", "--nproc=1", *options]
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{' '.join(command)} failed")
    return 1024 * usage.ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--model", help="for its tokenizer (default: the small GPT)")
    args = parser.parse_args()
    options = [f"--steps={args.steps}", *([f"--model={args.model}"] if args.model else [])]
    rows = []
    print("MB of JSONL  cache  peak MB  seconds")
    for megabytes in args.megabytes:
        with tempfile.TemporaryDirectory() as name:
            write(data := Path(name, "data.jsonl"), int(megabytes * 1e6))
            for cache in ("empty", "full"):
                start = time.perf_counter()
                most = peak(Path(name), f"--data={data}", f"--out={name}/{cache}", *options) / 1e6
                seconds = time.perf_counter() - start
                print(f"{megabytes:11g}  {cache:5}  {most:7.0f}  {seconds:7.0f}", flush=True)
                rows.append({"MB": megabytes, "cache": cache, "peak MB": most, "seconds": seconds})
    save("data_memory", {"options": options, "runs": rows})


if __name__ == "__main__":
    main()
