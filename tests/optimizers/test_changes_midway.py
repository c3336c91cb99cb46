import pytest
import torch

from compressed_optim.comm.transports.threads import simulate
from tests.helpers import assert_identical, flat, gradient, parameters, set_gradients, take_steps
from tests.kinds import KINDS, every_kind

WHEN = pytest.mark.parametrize("when", [2, 5, 10], ids=["warm-up", "compressed", "local"])


@every_kind
@WHEN
@pytest.mark.parametrize("how", ["add_param_group", "unfreeze"])
@pytest.mark.filterwarnings("ignore:.* had no gradient in any exact step")
def test_a_layer_that_joins_takes_steps_of_adams_size(kind, when, how):
    def work(transport):
        old, new = parameters([(50,), (2000,)], seed=transport.rank)
        new.requires_grad_(how != "unfreeze")
        optimizer = kind([old, new][: 1 + (how == "unfreeze")], 0.01, process_group=transport)
        take_steps(optimizer, [old], when, transport.rank)
        new.requires_grad_()
        if how == "add_param_group":
            optimizer.add_param_group({"params": [new]})
        begin = new.detach().clone()
        take_steps(optimizer, [old, new], range(when, when + 20), transport.rank)
        optimizer.synchronize()
        return flat([old, new]), (new - begin).square().mean().sqrt() / 0.01 / 20

    finals, speeds = zip(*simulate(3, work), strict=True)
    assert_identical(finals)
    options = getattr(kind, "keywords", {})
    if options.get("rule") != "deepspeed":
        assert 0.3 < speeds[0] < (5 if kind is KINDS["AdamScale"] else 1.2)
    elif when > 2:  # the published rules have no variance for it
        assert speeds[0] == 0


@every_kind
@WHEN
def test_a_learning_rate_of_zero_moves_nothing_and_training_goes_on_after_it(kind, when):
    def work(transport):
        params = parameters([(50,), (2000,)])
        optimizer = kind(params, 0.01, weight_decay=0.1, process_group=transport)
        take_steps(optimizer, params, when, transport.rank)
        optimizer.synchronize()
        before, optimizer.param_groups[0]["lr"] = flat(params), 0.0
        assert (take_steps(optimizer, params, range(when, 20), transport.rank) == before).all()
        optimizer.param_groups[0]["lr"] = 0.01
        take_steps(optimizer, params, range(20, 28), transport.rank)
        optimizer.synchronize()
        set_gradients(params, 0, 0)
        assert torch.cosine_similarity(before - flat(params), flat(p.grad for p in params), 0) > 0.1
        return flat(params)

    assert_identical(simulate(2, work))


@every_kind
def test_a_16_bit_layer_that_is_reloaded_and_then_frozen_keeps_its_values(kind):
    def work(transport):
        params = [torch.nn.Parameter(p.detach().bfloat16()) for p in parameters([(50,), (9,)])]
        optimizer = kind(params, process_group=transport)
        for step in range(18):
            if step == 10:
                optimizer.synchronize()
                params[1].data.fill_(5)
            for n, p in enumerate(params):
                frozen = n == 1 and step >= 10
                p.grad = None if frozen else gradient(p.shape, n, step, transport.rank).bfloat16()
            optimizer.step()
        optimizer.synchronize()
        return params[1].tolist()

    assert simulate(2, work) == [[5] * 9] * 2
