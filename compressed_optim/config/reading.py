"""Turns a config file into a dict."""

from pathlib import Path
from typing import Any

import hjson

from compressed_optim.config import syntax

MAX_BYTES = 1_000_000
MAX_DEPTH = 32


class ConfigError(ValueError):
    """A config cannot be used. The message is one line."""


def read_file(path: Path) -> Any:
    """Parse as DeepSpeed does, so comments and trailing commas are allowed."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ConfigError(f"is larger than the limit of {MAX_BYTES:,} bytes")
        text = content.decode("utf-8-sig")
        if text.lstrip().startswith("```"):
            raise ConfigError("starts with a Markdown code fence; remove the lines of ```")
        return hjson.loads(text, object_pairs_hook=_unique)
    except OSError as error:
        raise ConfigError(error.strerror) from None
    except UnicodeDecodeError:
        raise ConfigError("is not UTF-8 text; save it as UTF-8") from None
    except hjson.HjsonDecodeError as error:
        noticed = f"line {error.lineno}, column {error.colno}: {error.msg}"
        raise ConfigError(syntax.cause(text) or noticed) from None
    except RecursionError:
        raise ConfigError(f"is nested deeper than {MAX_DEPTH} levels") from None
    except IndexError:  # from hjson, inside a comment or string that never ends
        raise ConfigError("ends unexpectedly") from None
    except ConfigError:
        raise
    except (OverflowError, ValueError):  # from float() and int()
        raise ConfigError("holds a number that is too large") from None


def normalised(value: Any, depth: int = 1) -> Any:
    """A copy in which keys are spelt with underscores, as in ``cuda-aware``."""
    if not isinstance(value, dict | list | tuple):
        return value
    if depth > MAX_DEPTH:
        raise ConfigError(f"is nested deeper than {MAX_DEPTH} levels")
    if not isinstance(value, dict):
        return [normalised(item, depth + 1) for item in value]
    return _unique([(str(k).replace("-", "_"), normalised(v, depth + 1)) for k, v in value.items()])


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ConfigError(f"{key!r} is given twice in one section; keep one")
        result[key] = value
    return result
