"""One optimizer's metrics, as a run of Weights & Biases."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from compressed_optim.checkpoints import store
from compressed_optim.integrations._frameworks import needing
from compressed_optim.warnings import warn

with needing("wandb"):
    import wandb


class WandbRun:
    """A resumed run keeps its id, and is sent those ``earlier`` records that it lacks."""

    def __init__(
        self, out: Path, optimizer: str, settings: dict[str, Any], earlier: list[dict[str, Any]]
    ) -> None:
        self._run, self._next, memo = None, 0, out / "wandb" / f"{optimizer}.id"
        try:
            if not (earlier and memo.exists()):
                store.write(memo, secrets.token_hex(8).encode())
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "compressed-optim"),
                name=f"{os.environ.get('WANDB_NAME', out.resolve().name)} {optimizer}",
                id=memo.read_text(),
                resume="allow",
                dir=out,
                config=settings | {"the optimizer": optimizer},
                allow_val_change=True,
                settings=wandb.Settings(console="off"),
            )
        except (wandb.Error, OSError, ValueError) as error:
            warn(
                f"The run goes on without wandb, which cannot start: {error} "
                "Once that is mended, --resume --wandb sends it every step."
            )
            return
        self._next = self._run.step
        for record in earlier:
            self.add(record)

    def add(self, record: dict[str, Any]) -> None:
        if self._run and record["step"] >= self._next:  # wandb cannot take a step back
            numbers = {name: value for name, value in record.items() if type(value) in (int, float)}
            with self._outliving_it():
                self._run.log(numbers, step=numbers.pop("step"), commit=True)

    def close(self) -> None:
        if self._run:
            with self._outliving_it():
                self._run.finish()

    @contextmanager
    def _outliving_it(self) -> Iterator[None]:
        """wandb works in a process of its own, which a scheduler's SIGTERM ends at once."""
        try:
            yield
        except Exception as error:  # not all of its own are a wandb.Error
            self._run = None
            warn(
                f"The run goes on without wandb, which has stopped ({error}). "
                "--resume --wandb sends it the steps that it lacks."
            )
