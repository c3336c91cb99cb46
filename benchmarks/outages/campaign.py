"""One run on the test bed, and the faults that strike it. It runs on the switch."""

import json
import pickle
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.outages.hosts import OUT, PACE, Host, address

STEADY, SPARE = 3, 1  # hosts. The first holds the lighthouse or the rendezvous.
KINDS = "kill", "freeze", "partition", "wiped disk", "full disk", "kill in a transfer", "join"
PACE_SECONDS, SAVE_EVERY, WINDOW = 0.05, 100, 32
HANG_SECONDS = 180
_BIN = Path(sys.executable).parent
_TRAINER = "-m", "benchmarks.outages.trainers"


@dataclass(frozen=True)
class Plan:
    engine: str  # "lighthouse", "torchrun" or "torchft"
    faults: list[str]
    steps: int
    seed: int = 0
    calm: tuple[int, int] = 700, 1000  # the steps that are timed, before the first fault
    silence: float = 5.0  # seconds, after which a host counts as dead
    data: str | None = None


class Campaign:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan, self._random, self._folder = plan, random.Random(plan.seed), folder
        (folder / "config.json").write_text(json.dumps(self._config()))
        self._hosts = [Host(n, self._command(n), folder) for n in range(STEADY + SPARE)]
        self._furthest = self._exits = 0

    def run(self) -> dict[str, Any]:
        plan, hosts = self._plan, self._hosts[:STEADY]
        if plan.engine != "torchrun":
            self._start_lighthouse()
        for host in hosts:
            host.start()
        lost = self._strike()
        result: dict[str, Any] = {"lost": lost, "steps in faults": self._furthest}
        if plan.engine == "torchft":
            return result | {"exits": self._exits}
        self._until(lambda: all(h.process and h.process.poll() == 0 for h in hosts), ending=True)
        weights = [torch.load(host.disk / OUT / "model.pt")["model"] for host in hosts]
        records = hosts[0].records()
        return result | {
            "exits": self._exits,
            "identical": all(torch.equal(w[name], weights[0][name]) for w in weights for name in w),
            "repairs": max(host.last_record()["repairs"] for host in hosts),
            "each step once": [r["step"] for r in records] == [*range(1, plan.steps + 1)],
            "loss": max(host.last_record().get("validation_loss", 0) for host in hosts),
        }

    def _strike(self) -> list[tuple[str, float]]:
        """The seconds that each fault has cost, against the pace of the calm steps."""
        first, last = self._plan.calm
        self._until(lambda: min(h.last_record()["step"] for h in self._hosts[:STEADY]) >= first)
        PACE.write_text(str(PACE_SECONDS))
        start, step = time.monotonic(), self._furthest
        self._advance(last - first)
        calm, lost = (time.monotonic() - start) / (self._furthest - step), []
        for kind in self._plan.faults:
            self._advance(self._random.randrange(WINDOW))
            start, step = time.monotonic(), self._furthest
            self._inflict(kind, self._hosts[self._random.randrange(1, STEADY)])
            lost.append((kind, time.monotonic() - start - calm * (self._furthest - step)))
            print(f"{kind} at step {step}: {lost[-1][1]:.1f} s lost", flush=True)
        PACE.unlink()
        return lost

    def _inflict(self, kind: str, host: Host) -> None:
        """It lasts until the others have gone on, and ends when the host trains with them again."""
        if kind == "full disk":
            host.fill(True)
            self._advance(SAVE_EVERY + 1)
            host.fill(False)
        elif kind == "freeze":
            host.send(signal.SIGSTOP)
            self._advance(WINDOW + 1)
            host.send(signal.SIGCONT)
        elif kind == "partition":
            host.plug(False)
            self._advance(WINDOW + 1)
            host.plug(True)
        elif kind == "join":  # and then it leaves, so that there is room for the next
            (spare := self._hosts[STEADY]).wipe()
            spare.start()
            self._caught_up(spare)
            spare.kill()
            self._advance(WINDOW + 1)
        else:
            host.kill()
            self._advance(WINDOW + 1)
            if kind != "kill":
                host.wipe()
            self._interrupt_transfer(host) if kind == "kill in a transfer" else host.start()
        self._caught_up(*self._hosts[:STEADY])

    def _interrupt_transfer(self, host: Host) -> None:
        """Kill the receiver, or the sender if it does not hold the rendezvous."""
        before = _received(host)
        host.start()
        self._until(lambda: _received(host) - before > 3 * 10**6)  # more than any exchange brings
        sender = self._plan.engine == "lighthouse" and self._random.random() < 0.5
        (victim := self._hosts[0] if sender else host).kill()
        victim.start()

    def _advance(self, steps: int) -> None:
        goal = self._furthest + steps
        self._until(lambda: self._furthest >= goal)

    def _caught_up(self, *hosts: Host) -> None:
        goal = self._furthest + 2
        self._until(lambda: all(host.last_record()["step"] >= goal for host in hosts))

    def _until(self, condition: Callable[[], object], *, ending: bool = False) -> None:
        """Meanwhile a command that fails is counted and started again, as by a service manager."""
        deadline = time.monotonic() + HANG_SECONDS
        while not condition():
            before = self._furthest
            self._furthest = max(before, *(host.last_record()["step"] for host in self._hosts))
            if before < self._furthest and (ending or before < self._plan.calm[0]):
                deadline = time.monotonic() + HANG_SECONDS
            if time.monotonic() > deadline:
                raise TimeoutError(f"it hangs at step {before}; see {self._folder}")
            if self._furthest >= self._plan.steps and not ending:
                raise ValueError("the run has ended before its faults; give it more steps")
            for host in self._hosts:
                if host.process and host.process.poll():
                    self._exits += 1
                    host.start()
            time.sleep(0.02)

    def _config(self) -> dict[str, Any]:
        kind = "OneBitAdam" if self._plan.engine == "torchrun" else "OneBitDiLoCo"
        params = {"lr": 0.002, "betas": [0.9, 0.99], "weight_decay": 0.1}
        schedule = {"warmup_num_steps": 50, "total_num_steps": self._plan.steps}
        return {
            "train_batch_size": 12,
            "optimizer": {"type": kind, "params": params | {"drift_check_interval": WINDOW}},
            "scheduler": {"type": "WarmupCosineLR", "params": schedule},
        }

    def _command(self, number: int) -> list[str]:
        plan = self._plan
        if plan.engine == "torchft":
            lighthouse = f"http://{address(0)}:29510"
            command = [sys.executable, *_TRAINER, "torchft", lighthouse]
            return ["env", "GLOO_SOCKET_IFNAME=eth0", *command, *filter(None, [plan.data])]
        train = ["train", f"--config={self._folder}/config.json", f"--steps={plan.steps}"]
        train += [f"--out={OUT}", "--resume", *[f"--data={plan.data}"] * bool(plan.data)]
        if plan.engine == "lighthouse":
            return [sys.executable, *_TRAINER, *train, f"--lighthouse={address(0)}"]
        meeting = f"is_host={number == 0},last_call_timeout={plan.silence:.0f}"
        return [
            *("env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", str(_BIN / "torchrun")),
            *(f"--nnodes=2:{STEADY + SPARE}", "--max-restarts=1000", "--rdzv-backend=c10d"),
            *(f"--rdzv-endpoint={address(0)}", f"--rdzv-conf={meeting}"),
            *(
                f"--local-addr={address(number)}",
                *_TRAINER,
                *train,
                f"--timeout={2 * plan.silence}",
            ),
        ]

    def _start_lighthouse(self) -> None:
        command = ["ip", "netns", "exec", "host0", str(_BIN / "torchft_lighthouse")]
        command += ["--min_replicas=1", "--join_timeout_ms=1800000"]
        command.append(f"--heartbeat_timeout_ms={1000 * self._plan.silence:.0f}")
        with (self._folder / "lighthouse.log").open("wb") as log:
            subprocess.Popen(command, stdout=log, stderr=log)


def _received(host: Host) -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    return next(int(line.split()[9]) for line in lines if f"port{host.number}:" in line)


if __name__ == "__main__":
    place = Path(sys.argv[1])
    outcome = Campaign(pickle.loads((place / "plan").read_bytes()), place).run()
    (place / "outcome.json").write_text(json.dumps(outcome))
