"""One launch for all the scenarios of a library that is built on Accelerate."""

import contextlib
import gc
import importlib
import io
import os
import runpy
import warnings
from functools import partial

import torch.distributed as dist

from compressed_optim.warnings import CompressedOptimWarning
from tests.conftest import ROOT
from tests.helpers import on_gloo


def launch(module, example, folder, with_slow=False):
    """Each rank's results by name, from the scenarios that a module lists.

    ``TOGETHER`` and perhaps ``SLOW`` run on two ranks, then the example, then ``ALONE[rank]`` with
    no process group, and then ``TOGETHER_AGAIN``. Only these processes import the library, whose
    state is global.
    """
    return on_gloo(2, partial(_rank, module, example, folder, with_slow))


def forget_accelerators():
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def _rank(module, example, folder, with_slow):
    rank = dist.get_rank()
    launched = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    launched = {key: str(value) for key, value in launched.items()}
    os.environ.update(launched, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    scenarios = importlib.import_module(module)
    gc.freeze()  # each train() collects garbage, and would walk all that was imported
    warnings.filterwarnings(
        "ignore", ".*Unlike in DeepSpeed, var_freeze_step", CompressedOptimWarning
    )
    os.chdir(folder)
    results = _run(scenarios.TOGETHER + (scenarios.SLOW if with_slow else []))

    forget_accelerators()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        names = runpy.run_path(ROOT / "examples" / example)  # it ends the process group
    results["example"] = scenarios.of_example(names, printed.getvalue())

    for key in launched:
        del os.environ[key]
    results |= _run(scenarios.ALONE[rank])

    os.environ.update(launched)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    return results | _run(scenarios.TOGETHER_AGAIN)


def _run(scenarios):
    return {scenario.__name__: scenario() for scenario in scenarios}
