"""OneBitDiLoCo on hosts that come and go, through torchft's lighthouse."""

import gc
import hashlib
import io
import ipaddress
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NoReturn

from torch import nn

from compressed_optim.checkpoints import handover
from compressed_optim.checkpoints.contents import Stateful, companions
from compressed_optim.comm.group import LostRankError
from compressed_optim.comm.transfer import transfer
from compressed_optim.comm.transports.base import Transport
from compressed_optim.comm.transports.connection import Unpickled
from compressed_optim.integrations._lighthouse import BEAT_SECONDS, Lighthouse, parsed
from compressed_optim.integrations._quorum import Quorum, Report
from compressed_optim.optimizers.diloco import OneBitDiLoCo
from compressed_optim.warnings import warn

__all__ = ["Membership"]

DEFAULT_TIMEOUT = 1800.0
FIRST_PATIENCE = 10.0  # seconds of silence on a link, after all its hosts have said they are there
ATTEMPTS = 6
RESUMING_SECONDS = 60.0  # for which a host that has a checkpoint waits for ``min_hosts``
_ALONE = (
    " This one goes on alone. If it was cut off, and the others have finished meanwhile, their "
    "weights are the result of the run."
)


class Membership:
    """Lets a run go on when a host dies, and lets hosts join it, with no restart.

    Each process is one replica, and needs neither a launcher nor a process group. It saves and
    loads its checkpoints alone. Hosts that are behind take the state of one that is furthest, which
    is 16 to 20 bytes per parameter with AdamW. Make it before you load a checkpoint, and give it
    any scheduler and scaler, so that a newcomer gets them. It exchanges over Gloo, from GPUs too.

    A host that is cut off loses its steps since the last exchange, and comes back as a newcomer. If
    the others have finished by then, it finishes alone, with a warning. One with other options,
    another model or another run's checkpoint is told so, and the run goes on without it. A
    lighthouse serves one run. Parameter groups cannot be added later.

    Example::

        optimizer = OneBitDiLoCo(torch.optim.AdamW(model.parameters(), lr=1e-3))
        hosts = Membership("10.0.0.1", model=model, optimizer=optimizer)
        for step in hosts.steps(10_000):
            model(batch(step, hosts.rank, hosts.world_size)).backward()
            optimizer.step(); optimizer.zero_grad()

    Args:
        lighthouse: Where ``torchft_lighthouse`` runs, as ``HOST`` or ``HOST:PORT``.
        min_hosts: How many must meet before a run starts. After that one goes on alone, and one
            that has loaded a checkpoint waits only for a minute.
        settings: Anything else that must be the same on all hosts, by name.
    """

    def __init__(
        self,
        lighthouse: str,
        *,
        model: nn.Module,
        optimizer: OneBitDiLoCo,
        scheduler: Stateful | None = None,
        scaler: Stateful | None = None,
        min_hosts: int = 2,
        settings: Mapping[str, object] | None = None,
    ) -> None:
        if not isinstance(optimizer, OneBitDiLoCo):
            raise TypeError(f"Membership needs a OneBitDiLoCo, not {type(optimizer).__name__}")
        self._place, self._min_hosts = parsed(lighthouse), min_hosts
        self._model, self._optimizer = model, optimizer
        self._parts = companions(scheduler, scaler)
        facts = handover.facts(model, optimizer, self._parts) | dict(settings or {})
        self._facts = {name: str(value) for name, value in facts.items()}
        self._timeout = optimizer.options.timeout or DEFAULT_TIMEOUT
        self._patience = min(FIRST_PATIENCE, self._timeout / 2)
        self._lighthouse: Lighthouse | None = None
        self._names: list[str] = []  # of the hosts that it trains with
        self._link: str | None = None
        self._anchors, self._failures = "", 0
        self._joined = self._resuming = self._behind = self._awaited = False
        optimizer.defer_to(self, model)

    @property
    def rank(self) -> int:
        """Among the hosts that train now. It changes as they come and go."""
        return self._optimizer.placement.world.rank

    @property
    def world_size(self) -> int:
        return self._optimizer.placement.world.world_size

    def steps(self, total: int) -> Iterator[int]:
        """Before each step, the number that the run has taken. It jumps when this host catches up.

        It first waits for the other hosts. At the end, all have the same weights.
        """
        optimizer = self._optimizer
        if not self._lighthouse:
            self._lighthouse = Lighthouse(*self._place, self._timeout)
            loopback = ipaddress.ip_address(self._lighthouse.address).is_loopback
            self._facts["whether they name the lighthouse by a loopback address"] = str(loopback)
            self._anchors, self._joined = handover.anchors(self._model, optimizer), False
        while True:
            if self._behind or self._awaited or not self._joined:
                self._admit()
            if (step := optimizer.rule.progress.step) < total:
                yield step
                continue
            optimizer.synchronize()
            if not (self._behind or self._awaited):
                break
        self._lighthouse.leave()
        self._lighthouse = None
        self.disconnect()

    def agree(self, attempt: Callable[[], None], undo: Callable[[], None]) -> bool:
        """For the optimizer: repeat an exchange until all hosts that are left have finished it.

        Returns whether to apply it. If not, the others have gone on without this host, which takes
        their state before its next step.
        """
        attempted, finished = False, None
        while not self._behind:
            quorum, own = self._meet(exchanging=True, finished=finished)
            self._behind = own not in quorum.current
            if quorum.applies and not self._behind:
                self._anchors, self._failures = quorum.applies, 0
                self._awaited = quorum.reports != quorum.current
                return True
            if attempted:
                undo()
            if not self._behind:
                attempted = True
                finished = quorum.label if self._together(quorum, quorum.current, attempt) else None
        return False

    def _admit(self) -> None:
        """Between two steps: give the hosts that are behind the state of the first that is not."""
        start, told = time.monotonic(), False
        while True:
            quorum, own = self._meet(exchanging=False)
            if quorum.first.exchanging:  # the others will come back once they have applied it
                continue
            if own not in quorum.kin:
                self._give_up(ValueError(quorum.objection(own)))
            if len(quorum.kin) < self._min_hosts and not any(each.joined for each in quorum.kin):
                few = f"{len(quorum.kin)} of the {self._min_hosts} hosts that it takes to start"
                waited = time.monotonic() - start
                # From its next report on, all who wait with it take the run to have started.
                self._resuming = bool(own.step) and waited > RESUMING_SECONDS
                if waited > self._timeout and not self._resuming:
                    self._give_up(TimeoutError(f"only {few} came in {self._timeout:g} s"))
                if not told:
                    warn(f"Waiting at the lighthouse, with {few}.")
                told = True
                time.sleep(BEAT_SECONDS)
            elif self._hand_over(quorum, own):
                break
        if not self._joined:
            self._optimizer.guards.trust_weights(self._optimizer.rule)
        self._optimizer.run_id, self._anchors = quorum.first.run, quorum.first.anchors
        self._joined, self._behind, self._awaited, self._failures = True, False, False, 0

    def _hand_over(self, quorum: Quorum, own: Report) -> bool:
        """Returns whether this host now has the run's state."""
        optimizer, source = self._optimizer, quorum.kin.index(quorum.first)
        lacking = [rank for rank, each in enumerate(quorum.kin) if each not in quorum.current]
        giving = lacking and own == quorum.first
        stream = io.BytesIO(handover.packed(self._model, optimizer, self._parts) if giving else b"")
        arrived = own in quorum.current

        def send() -> None:
            nonlocal arrived
            for rank in lacking:
                label = f"Fetching step {quorum.first.step} from {quorum.first.name}"
                transfer(optimizer.placement.world, stream, source, rank, label)
                arrived |= rank == self.rank

        self._together(quorum, quorum.kin, send)
        if arrived and own not in quorum.current:
            handover.unpack(stream.getvalue(), self._model, optimizer, self._parts)
            self._joined = False
        return arrived

    def _meet(self, *, exchanging: bool, finished: str | None = None) -> tuple[Quorum, Report]:
        if not (lighthouse := self._lighthouse):
            raise RuntimeError("take this optimizer's steps in a loop over Membership.steps()")
        progress, settings = self._optimizer.rule.progress, repr(sorted(self._facts.items()))
        own = Report(
            name=lighthouse.name,
            nonce=secrets.token_hex(8),
            store_port=lighthouse.store_port,
            link=self._link,
            patience=self._patience,
            run=self._optimizer.run_id,
            settings=hashlib.sha256(settings.encode()).hexdigest()[:16],
            facts={} if exchanging else self._facts,
            joined=self._joined or self._resuming,
            step=progress.step,
            in_window=progress.local_steps > 0,
            anchors=self._anchors,
            exchanging=exchanging,
            finished=finished,
        )
        reports = lighthouse.quorum(own._asdict())
        if any(not each or each.keys() != set(Report._fields) for each in reports):
            self._give_up(ValueError("another program uses this lighthouse; give each its own"))
        return Quorum(Report(**each) for each in reports), own

    def _together(self, quorum: Quorum, hosts: list[Report], work: Callable[[], None]) -> bool:
        """Do it on a link among these hosts. Returns whether that held."""
        assert self._lighthouse
        names, step = [each.name for each in hosts], quorum.first.step
        try:
            if names != self._names or any(not e.link or e.link != self._link for e in hosts):
                if names != self._names:
                    alone = _ALONE * (len(names) == 1 < len(self._names))
                    warn(f"After step {step}, the hosts are {', '.join(names)}.{alone}")
                self._patience = max(each.patience for each in hosts)
                if self._failures and names == self._names:  # nobody has died, so somebody is slow
                    self._patience = min(2 * self._patience, self._timeout / 2)
                self._names = names
                self.disconnect()
                link = self._lighthouse.link(
                    quorum.label, names, hosts[0].store_port, self._patience
                )
                self._optimizer.regroup(link)
                self._link = quorum.label
            work()
        except (LostRankError, OSError) as error:
            self._failures += 1
            if self._failures == ATTEMPTS:
                error.add_note(f"That was the last of {ATTEMPTS} attempts. Are all ports open?")
                self._give_up(error)
        else:
            return True
        self.disconnect()
        return False

    def disconnect(self) -> None:
        """Drop the link. This host keeps its place, which decides when an exchange is due."""
        name = self._lighthouse and self._lighthouse.name
        rank = self._names.index(name) if name in self._names else self.rank
        self._optimizer.regroup(Unpickled(_no_link, "gloo", rank, len(self._names), False))
        self._link = None
        gc.collect()  # which closes its sockets, so that no other host waits on them

    def _give_up(self, error: Exception) -> NoReturn:
        assert self._lighthouse
        self._lighthouse.leave()
        self._lighthouse = None
        raise error


def _no_link() -> Transport:
    raise RuntimeError("under a Membership, hosts talk only when they exchange")
