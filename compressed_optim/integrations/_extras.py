"""Imports of the frameworks, which are optional."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Around imports: if a package is missing, say how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{error}. Run pip install ".[{extra}]" in a clone of compressed-optim.',
            name=error.name,
        ) from error
