"""A host's line to torchft's lighthouse, and its Gloo links to the hosts that it meets there."""

import math
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from datetime import timedelta
from typing import Any, TypeVar
from urllib.parse import urlsplit

from torch._C._distributed_c10d import PrefixStore, TCPStore

from compressed_optim.comm import reach
from compressed_optim.comm.group import LostRankError
from compressed_optim.comm.transports.base import Solo, Transport
from compressed_optim.comm.transports.torch_distributed import over_gloo
from compressed_optim.integrations._frameworks import needing
from compressed_optim.warnings import warn

os.environ.setdefault("RUST_LOG", "warn")  # or torchft prints a line for each connection
with needing("ft"):
    from torchft.coordination import LighthouseClient

PORT = 29510
BEAT_SECONDS = 0.5
_ANSWER = timedelta(seconds=5)  # as long as the lighthouse waits for a heartbeat by default
_RECONNECT_SECONDS = 3  # more than a client waits between two attempts to connect

T = TypeVar("T")


def parsed(address: str) -> tuple[str, int]:
    """The host and the port."""
    try:
        parts = urlsplit(address.strip() if "//" in address else f"//{address.strip()}")
        if parts.hostname:
            return parts.hostname, parts.port or PORT
    except ValueError:
        pass
    raise ValueError(f"the lighthouse's address must be HOST or HOST:PORT, but is {address!r}")


class Lighthouse:
    """From now until ``leave``, the other hosts wait for this one."""

    def __init__(self, host: str, port: int, timeout: float) -> None:
        self._place, self._timeout = (host, port), timeout
        self._url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        self.address = reach.own_address(host)
        # A process that is started again must not be taken for the one that died.
        self.name = f"{self.address}/{secrets.token_hex(3)}"
        server = reach.listener(self.address)
        self.store_port = server.getsockname()[1]
        self._store = TCPStore(
            self.address,
            self.store_port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=server.detach(),
        )
        self._client: Any = None
        self._heart = _Heart(self._url, self.name)
        self.leave = weakref.finalize(self, self._heart.stop)

    def quorum(self, report: dict[str, Any]) -> list[dict[str, Any]]:
        """Every living host's report, once all have one. All get the same, in the same order."""
        deadline, heart, told = time.monotonic() + self._timeout, self._heart, False
        requests: set[Future[Any]] = set()
        asked = -math.inf
        while (now := time.monotonic()) < deadline:
            # A lighthouse that is back must hear from all hosts first, or one would go on alone.
            returning = heart.is_failing or now - heart.failed_at < _RECONNECT_SECONDS
            if returning or now - asked < 4 * BEAT_SECONDS:
                if heart.is_failing and not told and (cause := reach.obstacle(*self._place)):
                    told = True
                    warn(f"Waiting up to {self._timeout:g} s for {self._url}: {cause}.")
            elif not requests or asked < heart.failed_at:  # an old connection may never answer
                self._client = self._client if asked == -math.inf else None
                requests.add(_on_a_thread(lambda: self._ask(report)))
                asked = now
            done, requests = wait(requests, BEAT_SECONDS, FIRST_COMPLETED)
            for answer in (request.result() for request in done if not request.exception()):
                # A request that an outage has held up can arrive late, in place of this one.
                if report in (reports := [member.data for member in answer.participants]):
                    return reports
            time.sleep(0 if requests else BEAT_SECONDS)
        cause = (
            reach.obstacle(*self._place) or "a host that is alive has not come; its page names it"
        )
        raise TimeoutError(
            f"the lighthouse at {self._url} gave no quorum in {self._timeout:g} s: {cause}"
        )

    def link(self, label: str, names: list[str], store_port: int, seconds: float) -> Transport:
        """Among these hosts, which meet under ``label`` in the store of the first."""

        def connect() -> Transport:
            limit, rank = timedelta(seconds=seconds), names.index(self.name)
            store = TCPStore(names[0].partition("/")[0], store_port, timeout=limit)
            return over_gloo(PrefixStore(label, store), rank, names, self.address, limit)

        try:  # neither torch's store nor Gloo keeps to its limit when a host is frozen
            return _on_a_thread(connect).result(seconds) if names[1:] else Solo()
        except (RuntimeError, TimeoutError) as error:
            others = [name for name in names if name != self.name]
            cause = f"could not connect to {', '.join(others)}. {error}"
            raise LostRankError(self.name, None if others[1:] else others[0], cause) from None

    def _ask(self, report: dict[str, Any]) -> Any:
        client = self._client = self._client or LighthouseClient(self._url, _ANSWER)
        return client.quorum(self.name, timedelta(seconds=self._timeout), data=report)


class _Heart:
    def __init__(self, url: str, name: str) -> None:
        self.is_failing, self.failed_at = False, -math.inf
        self._stopped = threading.Event()
        self._beating = _on_a_thread(lambda: self._beat(url, name))

    def stop(self) -> None:
        self._stopped.set()
        wait([self._beating], 2 * _ANSWER.total_seconds())  # Python must not exit under it

    def _beat(self, url: str, name: str) -> None:
        client = None
        while not self._stopped.is_set():
            try:
                client = client or LighthouseClient(url, _ANSWER)
                client.heartbeat(name, _ANSWER)
                if self.is_failing:  # until just now: the client has been trying all along
                    self.failed_at, self.is_failing = time.monotonic(), False
            except (RuntimeError, TimeoutError):
                client, self.is_failing, self.failed_at = None, True, time.monotonic()
            self._stopped.wait(BEAT_SECONDS)


def _on_a_thread(work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's, it can be given up, and does not keep the process alive."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="compressed-optim", daemon=True).start()
    return future
