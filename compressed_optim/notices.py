"""Things that a user should know, and that do not stop a run."""

import inspect
import warnings
from pathlib import Path
from types import FrameType

import torch

_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (__file__, torch.__file__))


class Notice(UserWarning):
    """The category of every warning from this package."""


def notify(message: str) -> None:
    """Warn, pointing at the user's line that led here."""
    level = 1
    frame: FrameType | None = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, Notice, stacklevel=level)


def show_as_lines(*, quiet: bool) -> None:
    """For the command line: print notices bare, or on ranks that would repeat them, not at all."""
    warnings.formatwarning = lambda message, *_, **__: f"notice: {message}\n"
    if quiet:
        warnings.simplefilter("ignore", Notice)
