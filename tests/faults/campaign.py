"""Plans faults from a seed, restarts a job until it is done, and checks what its ranks logged."""

import json
import math
import signal
from collections import Counter
from dataclasses import dataclass, field

from tests.faults import processes
from tests.faults.training import LOCAL_FROM, SAVE_EVERY, STEPS, WARMUP, Kill, Leg

# Each phase gets faults. The last kills leave time for a save, and for their timers.
PHASES = (1, WARMUP - SAVE_EVERY), (WARMUP, LOCAL_FROM), (LOCAL_FROM + 20, STEPS - 3 * SAVE_EVERY)
NOT_FINITE = math.nan, math.inf, -math.inf, 1e30  # the last one's square


@dataclass
class Plan:
    sizes: list = field(default_factory=lambda: [2])  # of each leg
    kills: list = field(default_factory=list)
    overflows: dict = field(default_factory=dict)


def plan(random, kills, overflows, sizes):
    def moments(count):
        return sorted(random.randint(*PHASES[n % len(PHASES)]) for n in range(count))

    result = Plan()
    for number, step in enumerate(moments(kills)):
        during = ("step", "save")[number % 2]
        result.kills.append(Kill(step, during, random.randrange(12), random.random()))
    resized = random.sample(range(kills), kills - kills // 3)
    for number in range(kills):
        others = [size for size in sizes if size != result.sizes[-1]]
        result.sizes.append(random.choice(others) if number in resized else result.sizes[-1])
    for batch in moments(overflows):
        fault = random.randrange(12), random.randrange(4), random.choice(NOT_FINITE)
        result.overflows[batch] = fault
    return result


def run(kind, transport, plan, folder, lose_steps=False):
    """Returns the final loss, and a count of the faults that really struck."""
    folder.mkdir()
    audit = _Audit(plan)
    for number, (size, kill) in enumerate(zip(plan.sizes, [*plan.kills, None], strict=True)):
        leg = Leg(kind, transport, folder, number, plan.overflows, kill, lose_steps)
        with processes.ranks(transport, size, leg) as ranks:
            # mpiexec ends a job that loses a rank. Under Gloo the others must notice by themselves.
            processes.wait_for(ranks, any if transport == "mpi" and kill else all)
            statuses = [rank.exitcode for rank in ranks]
        logs = [_read(leg.log(rank)) for rank in range(size)]
        audit.endings(kill, statuses, logs)
        audit.steps(logs)
    finals = [log[-1] for log in logs]
    assert all(final == finals[0] and final["finite"] for final in finals), finals
    return finals[0]["loss"], audit.counts


def _read(path):
    lines = path.read_text().splitlines(keepends=True)
    return [json.loads(line) for line in lines if line.endswith("\n")]


class _Audit:
    def __init__(self, plan):
        self.plan, self.counts = plan, Counter()
        self.size, self.saved, self.digests, self.struck = plan.sizes[0], 0, {}, set()

    def endings(self, kill, statuses, logs):
        errors = [event["error"] for log in logs for event in log if "error" in event]
        if kill is None:
            assert statuses == [0] * len(logs), errors
            return
        victim = kill.rank % len(logs)
        assert statuses[victim] == -signal.SIGKILL, errors
        for error in errors:
            assert "lost touch with the others" in error or "gloo" in error, error
        phases = [event["phase"] for event in logs[victim] if "phase" in event]
        self.counts[f"kills {_WHERE[logs[victim][-1].get('doing')]}"] += 1
        self.counts[f"(kills in phase {phases[-1] if phases else 'just resumed'})"] += 1

    def steps(self, logs):
        resumed = {log[0].get("resumed", 0) for log in logs if log and "error" not in log[0]}
        assert len(resumed) == 1, "ranks resumed from different checkpoints"
        assert min(resumed) >= self.saved, "a checkpoint that was reported saved is lost"
        self.saved = max([*resumed, *(event.get("saved", 0) for log in logs for event in log)])
        self.counts["(resumes)"] += min(resumed) > 0
        if len(logs) != self.size:
            self.size, self.digests = len(logs), {}
            self.counts["resizes"] += min(resumed) > 0
        steps = [[event for event in log if "batch" in event] for log in logs]
        for rank, events in enumerate(steps):
            for before, event in zip([None, *events], events, strict=False):
                self.step(rank, before, event)
        for events in zip(*steps, strict=False):
            digests = {event["digest"] for event in events}
            assert len(digests) == 1 or events[0]["phase"] == "local", f"replicas differ: {events}"

    def step(self, rank, before, event):
        batch, digest = event["batch"], event["digest"]
        assert event["finite"], f"a parameter is not finite: {event}"
        self.counts["(steps repeated bit for bit)"] += rank == 0 and (0, batch) in self.digests
        assert self.digests.setdefault((rank, batch), digest) == digest, f"no repeat: {event}"
        if before is None:
            return
        overflow = self.plan.overflows.get(batch)
        skipped = event["skipped_steps"] - before["skipped_steps"]
        assert overflow or not skipped, f"a good step was skipped: {event}"
        if overflow and overflow[0] % self.size == rank:
            assert skipped == 1, f"an overflow was not counted: {event}"
            if batch not in self.struck:
                self.struck.add(batch)
                self.counts["overflows"] += 1
                self.counts[f"(overflows in phase {event['phase']})"] += 1
        if overflow and "local" not in (before["phase"], event["phase"]):
            assert digest == before["digest"], f"an overflow changed the parameters: {event}"


_WHERE = {"step": "in a step", "save": "in a save", None: "in between"}
