import json
import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import compressed_optim
from compressed_optim.comm.pipeline import drive
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.rules.deepspeed.all_reduce import one_bit_means
from tests.conftest import DATA
from tests.helpers import assert_identical, flat, gradient, parameters, take_steps
from tests.rules.deepspeed import oracle
from tests.rules.deepspeed.runs import OPTIONS, STEPS, build, each_optimizer

REFERENCE = json.loads((DATA / "deepspeed.json").read_text())
PHASES = {"exact": "warmup", "compressed": "compressed", "sync": "compressed", "local": "local"}


def cases(*, all_reduce):
    chosen = [case for case in REFERENCE["cases"] if (case["kind"] == "allreduce") == all_reduce]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["name"])


def inputs(formula, case, **names):
    names |= REFERENCE["constants"] | {"seed": case["seed"], "sin": np.sin, "__builtins__": {}}
    tensors = []
    for j, shape in enumerate(case["shapes"]):
        values = eval(
            REFERENCE["formulas"][formula], names | {"i": np.arange(math.prod(shape)), "j": j}
        )
        tensors.append(torch.from_numpy(values).float().view(shape))
    return tensors


def assert_near(actual, expected):
    torch.testing.assert_close(actual, torch.tensor(expected).float(), rtol=0, atol=1e-5)


@cases(all_reduce=True)
def test_the_all_reduce_gives_deepspeeds_output_and_residuals(case):
    def work(transport):
        state, rank = {}, transport.rank
        for k in range(1, case["steps"] + 1):
            vectors = inputs("gradient", case, r=rank, k=k)
            (mean,) = drive(one_bit_means(transport, vectors, [state]))
            expected = case["expected"][str(k)]
            assert_near(mean, expected["output"])
            assert_near(state["worker_error"], expected["worker_error"][rank])
            assert_near(state["server_error"], expected["server_error"][rank])
        return mean

    assert_identical(simulate(case["world_size"], work))


@cases(all_reduce=False)
def test_optimizers_give_deepspeeds_parameters_and_phases(case):
    def work(transport):
        params = [nn.Parameter(values) for values in inputs("initial", case)]
        groups = [{"params": [p]} for p in params]
        for group, p, mask in zip(groups, params, case["masks"] or [], strict=False):
            if mask is not None:
                group["exp_avg_mask"] = torch.tensor(mask).view(p.shape)
        kind = getattr(compressed_optim, case["kind"])
        optimizer = kind(groups, rule="deepspeed", process_group=transport, **case["options"])
        history = []
        for k, phase in enumerate(case["phases"], start=1):
            for group in optimizer.param_groups if case["lr_by_step"] else []:
                group["lr"] = case["lr_by_step"][k - 1]
            for p, g in zip(params, inputs("gradient", case, r=transport.rank, k=k), strict=True):
                p.grad = g
            optimizer.step()
            assert optimizer.stats()["phase"] == PHASES[phase]
            history.append(flat(params))
        return torch.stack(history)

    histories = simulate(case["world_size"], work)
    for k, tensors in case["expected"].items():
        assert_near(histories[0][int(k) - 1], np.concatenate(tensors))
    shared = [phase != "local" for phase in case["phases"]]
    assert_identical([history[shared] for history in histories])


@each_optimizer
@settings(max_examples=8)
@given(ranks=st.integers(1, 6), sizes=st.lists(st.integers(1, 80), min_size=1, max_size=3))
def test_any_sizes_on_any_ranks_follow_the_dense_oracle(name, ranks, sizes):
    def rows(size, number, step):
        return np.stack([gradient(size, number, step, r).double() for r in range(ranks)])

    grads = [[rows(size, j, step) for j, size in enumerate(sizes)] for step in range(STEPS + 1)]
    start = [p.detach().double().numpy() for p in parameters(sizes)]
    compressor = oracle.Compressor()
    expected = np.stack(list(oracle.RULES[name](compressor, start, grads, **OPTIONS[name])))
    assume(compressor.margin > 1e-5)

    def work(transport):
        return take_steps(*build(name, transport, parameters(sizes)), STEPS + 1, transport.rank)

    histories = simulate(ranks, work)
    torch.testing.assert_close(histories[0], torch.tensor(expected).float(), rtol=1e-5, atol=2e-5)
    assert_identical([history[-1] for history in histories])


@each_optimizer
def test_signs_travel_as_bits_in_a_number_of_collectives_that_tensors_do_not_raise(name):
    def work(transport, shapes):
        optimizer, params = build(name, transport, parameters(shapes))
        take_steps(optimizer, params, 6, transport.rank)
        before = transport.collectives
        take_steps(optimizer, params, [6], transport.rank)
        return transport.collectives - before, optimizer.stats()["bits_per_parameter"]

    few, bits = simulate(2, lambda transport: work(transport, [(20_000,)]))[0]
    many, _ = simulate(2, lambda transport: work(transport, [(5,)] * 12))[0]
    assert few == many
    assert 1 < bits < 1.3
