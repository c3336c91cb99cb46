"""Pools the states that all ranks saved into one, from which any ranks can go on."""

from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor

from compressed_optim.optim import saved_format, saved_slices
from compressed_optim.optim.noise import rescale_noise
from compressed_optim.optim.parameters import State
from compressed_optim.optim.published.all_reduce import drop_residuals
from compressed_optim.optim.run import Run
from compressed_optim.optim.saved_format import MASTER, Header, Saved

_AVERAGED = {"exp_avg", "exp_avg_sq", "update", "variance_sum", "travel", "residual"}
_COUNTS = {"step", "local_steps"}  # in local steps, a tensor may have had no gradient on a rank


class Mean:
    """Running means by key. Equal values give exactly that value, and all ranks the same bits."""

    def __init__(self) -> None:
        self.values: dict[Any, Any] = {}
        self.counts: Counter[Any] = Counter()

    def add(self, key: object, value: Any) -> None:
        self.counts[key] += 1
        if isinstance(value, Tensor):
            value = value.to(torch.promote_types(value.dtype, torch.float32))
        mean = self.values.setdefault(key, value)
        if mean is not value:
            self.values[key] = mean + (value - mean) / self.counts[key]


class Pool:
    """Takes one rank's ``state_dict()`` at a time, so that they need not all fit in memory."""

    header: Header
    _first: Saved

    def __init__(self, run: Run) -> None:
        self._run = run
        self._places: defaultdict[int, defaultdict[Tensor, State]] = defaultdict(
            lambda: defaultdict(dict)
        )
        self._means, self.masters = Mean(), Mean()

    def add(self, saved: Saved) -> None:
        saved = saved_format.own_form(saved, host_copy=False)
        header = saved_format.read_header(saved)
        if not self._places:
            self.header, self._first = header, saved | {"state": {}}
        states = self._places[place := header["local_rank"]]
        for tensor, index in saved_format.indexed(saved, self._run):
            for key, value in saved["state"].get(index, {}).items():
                if key == MASTER:
                    self.masters.add(tensor, value)
                elif key in _AVERAGED:
                    self._means.add((place, tensor, key), value)
                elif key in _COUNTS:
                    states[tensor][key] = max(states[tensor].get(key, 0), value)
                else:
                    states[tensor].setdefault(key, value)

    def result(self, notices: list[str]) -> Saved:
        """A state dict of whole tensors that belongs to no rank.

        The mean residual is what the parameters are owed, so each of any number of ranks takes it.
        """
        run, header = self._run, self.header
        peers = header["world_size"] // header["ranks_per_host"]
        for (place, tensor, key), mean in self._means.values.items():
            # A rank with no travel has stood still.
            share = self._means.counts[place, tensor, key] / peers
            self._places[place][tensor][key] = mean * share if key == "travel" else mean
        slices: list[dict[Tensor, State]] = [self._places[p] for p in sorted(self._places)]
        target = run.parameters.unsharded([o and tuple(o) for o in header["dim_orders"]])
        states = slices[0] if len(slices) == 1 else saved_slices.join(slices, target)

        new_peers = run.new_share(sliced=True).peers.world_size
        for state in states.values():
            drop_residuals(state)
            rescale_noise(state, peers, new_peers)
        for tensor, master in self.masters.values.items():
            states.setdefault(tensor, {})[MASTER] = master
        by_index = {i: states[p] for p, i in saved_format.indexed(self._first, run) if p in states}
        whole = {"rank": None, "local_rank": 0, "ranks_per_host": 1, saved_format.NOTICES: notices}
        return saved_format.assemble(by_index, self._first["param_groups"], header | whole)
