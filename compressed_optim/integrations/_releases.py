"""The releases of each framework that its adapter supports, and the private names that it needs."""

import re
from importlib import metadata

# The first that is supported, and the first that no longer is. The extras have the same bounds.
SUPPORTED = {
    "accelerate": ("1.12", "2"),
    "deepspeed": ("0.19.7", "0.21"),
    "lightning": ("2.6", "3"),
    "pytorch_lightning": ("2.6", "3"),
    "transformers": ("5.3", "6"),
}


def require_release(package: str) -> None:
    """Before importing it, which for another release may fail with no hint of the reason."""
    first, end = SUPPORTED[package]
    if (version := _installed(package)) and (
        predates(package, first) or not predates(package, end)
    ):
        raise ImportError(
            f"{package} {version} is installed, which compressed-optim does not support. Run "
            f'pip install "{package}>={first},<{end}".'
        )


def predates(package: str, release: str) -> bool:
    version = _installed(package)
    return version is not None and _numbers(version) < _numbers(release)


def require_names(instance: object, *names: str) -> None:
    """Before overriding or setting them, which would go unnoticed once they have been renamed.

    A script's subclass may go on defining the old name, so only the framework's classes count.
    """
    kinds = [kind for kind in type(instance).__mro__ if _package(kind) in SUPPORTED]
    known = {name for holder in (instance, *kinds) for name in vars(holder)}
    if missing := [name for name in names if name not in known]:
        package = _package(kinds[0])
        raise RuntimeError(
            f"the {kinds[0].__name__} of {package} {_installed(package)} has no "
            f"{' or '.join(missing)}, which compressed-optim needs. Install an earlier {package}, "
            "or a later compressed-optim."
        )


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _installed(package: str) -> str | None:
    """None also for a source tree on the path."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
