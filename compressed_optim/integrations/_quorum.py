"""What hosts report to each other through the lighthouse, and what all conclude from it."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple


class Report(NamedTuple):
    name: str
    nonce: str  # new in every report
    store_port: int
    link: str | None  # the label of the link that it has, unless that has failed
    patience: float  # the seconds of silence that it thinks a link should be allowed
    run: str
    settings: str  # a digest of what must be the same on all hosts
    facts: dict[str, str]  # the same in full, but only between steps
    joined: bool  # it has been in a quorum of this run since it started
    step: int
    in_window: bool
    anchors: str  # the same on hosts whose windows began at the same weights
    exchanging: bool  # or else it is between two steps
    finished: str | None  # the label of the quorum whose exchange it has ready to apply


class Quorum:
    """It depends on the reports alone, so every host comes to the same conclusions.

    Attributes:
        label: Different for every quorum.
        kin: The hosts that belong to the run. A live run is never displaced by a newcomer's.
        current: Those of them that are furthest, and can exchange with each other.
    """

    def __init__(self, reports: Iterable[Report]) -> None:
        self.reports = sorted(reports, key=lambda each: each.name)
        nonces = " ".join(each.nonce for each in self.reports)
        self.label = hashlib.sha256(nonces.encode()).hexdigest()[:16]
        alike = Counter(each.anchors for each in self.reports)

        def place(each: Report) -> tuple[int, bool, bool, int, str]:
            return each.step, not each.in_window, each.exchanging, alike[each.anchors], each.anchors

        model = max(self.reports, key=lambda each: (each.joined, place(each)))
        self.kin = [
            each
            for each in self.reports
            if each.settings == model.settings and (each.run == model.run or not each.step)
        ]
        furthest = max(map(place, self.kin))
        self.current = [each for each in self.kin if place(each) == furthest]

    @property
    def first(self) -> Report:
        return self.current[0]

    @property
    def applies(self) -> str | None:
        """The exchange that all who are left have finished."""
        finished = {each.finished for each in self.current}
        return self.first.finished if len(finished) == 1 else None

    def objection(self, own: Report) -> str:
        """Why a host that is not kin cannot join."""
        first = self.first
        for key in first.facts | own.facts:
            if first.facts.get(key) != own.facts.get(key):
                return (
                    f"hosts differ in {key}: {first.facts.get(key)} on {first.name}, "
                    f"{own.facts.get(key)} here. Every host must use the same shapes and options."
                )
        return (
            f"the hosts have two different runs: {first.name} has run {first.run} at step "
            f"{first.step}, and this host has run {own.run} at step {own.step}. Move away the "
            "checkpoint that you do not mean."
        )
