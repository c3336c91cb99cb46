"""Things that a user should know, and that do not stop a run."""

import inspect
import warnings
from pathlib import Path
from types import FrameType

import torch

_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (__file__, torch.__file__))


class CompressedOptimWarning(UserWarning):
    """The category of every warning from this package."""


def warn(message: str) -> None:
    """Warn, pointing at the user's line that led here."""
    level = 1
    frame: FrameType | None = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CompressedOptimWarning, stacklevel=level)


class WarnOnce:
    """Gives only the first warning on each topic."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warn(message)


def show_as_lines(*, quiet: bool) -> None:
    """For the command line: print warnings bare, or on ranks that would repeat them, not at all."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if quiet:
        warnings.simplefilter("ignore", CompressedOptimWarning)
