import pytest

from compressed_optim import from_config
from compressed_optim.warnings import CompressedOptimWarning
from tests.conftest import ROOT
from tests.helpers import parameters

EXAMPLES = sorted((ROOT / "configs").glob("*.json"))


def config(params=None, kind="OneBitAdam", **top):
    return {"optimizer": {"type": kind, "params": params or {}}, **top}


def scheduled(name, arguments, kind="OneBitAdam", **params):
    return config(params, kind, scheduler={"type": name, "params": arguments})


def the_warning(source, params=None, **options):
    """The one warning that building gives."""
    with pytest.warns(CompressedOptimWarning) as seen:
        from_config(params or parameters(), source, **options)
    (only,) = (warning for warning in seen if warning.category is CompressedOptimWarning)
    return str(only.message)
