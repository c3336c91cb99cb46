"""Copies and pickles of optimizers, on each of four real ranks that are two hosts."""

import copy
import io
import pickle
import warnings

import torch

from compressed_optim import AdamW
from tests.helpers import error_from, flat, parameters, take_steps
from tests.kinds import KINDS

CASES = {
    "exact": (AdamW, {}),
    "local steps": (KINDS["ZeroOneAdam"], {"timeout": 60}),
    "overlap": (KINDS["overlap"], {}),
    "overlap in pairs": (KINDS["overlap"], {"timeout": 60}),
}


def go_on(optimizer):
    params = optimizer.param_groups[0]["params"]
    take_steps(optimizer, params, range(6, 10), optimizer.group.rank)
    optimizer.synchronize()
    return flat(params)


def of_every_kind(pair, rank, folder, start_anew):
    """``start_anew`` leaves the process with none of the connections that were pickled."""
    warnings.filterwarnings("ignore", "Unlike in DeepSpeed")
    runs, pickles = {}, {}
    for case, (kind, options) in CASES.items():
        params, stream = parameters([(7,), (50, 50)]), io.BytesIO()
        optimizer = kind(params, process_group=pair if "pairs" in case else None, **options)
        take_steps(optimizer, params, 6, optimizer.group.rank)
        torch.save(optimizer, stream)
        pickles[case] = stream.getvalue()
        twin, third = copy.deepcopy(optimizer), copy.deepcopy(optimizer)
        if rank == 1:  # alone, and twice over
            third = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(third))))
        runs[case] = [go_on(each) for each in (optimizer, twin, third)]
        if rank == 0 and case == "exact":
            (folder / "rank-0.pickle").write_bytes(pickles[case])
    start_anew()
    for case, saved in pickles.items():
        runs[case].append(go_on(torch.load(io.BytesIO(saved), weights_only=False)))
    stranger = torch.load(folder / "rank-0.pickle", weights_only=False)
    refusal = error_from(stranger.step) if rank else None
    return {"runs": runs, "stranger": refusal, "pickle": pickles["overlap"]}
