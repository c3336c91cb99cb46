"""Notices changes to parameters that the optimizer has not finished with."""

from torch import Tensor

from compressed_optim.optim.run import Run


class Edits:
    """It goes by version counters, so it misses what is written through ``.data``."""

    def __init__(self, run: Run, problem: str) -> None:
        self._run, self._problem = run, problem
        self._versions: list[tuple[Tensor, int]] = []

    def watch(self, numbers: list[int]) -> None:
        """Until the next ``check``."""
        tensors = self._run.parameters.tensors
        self._versions = [(tensors[n], tensors[n]._version) for n in numbers]

    def check(self) -> None:
        versions, self._versions = self._versions, []
        if any(tensor._version != version for tensor, version in versions):
            self._run.notify_once(
                "edited", f"{self._problem} Call synchronize() before you load or replace weights."
            )
