"""``attach`` on a model that DDP does not wrap, and the parameters on DDP's ignore list."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from compressed_optim import OneBitAdam
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.warnings import CompressedOptimWarning
from tests.helpers import assert_identical, error_from, flat, gradient
from tests.kinds import KINDS, every_kind

pytestmark = pytest.mark.filterwarnings("ignore:Unlike in DeepSpeed")


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
    model[0].requires_grad_(False)
    model.register_buffer("constant", torch.randn(10_000), persistent=False)
    return model


def train(model, optimizers, steps, rank):
    for step in steps:
        x = gradient((16, 8), 0, step, rank)
        (model(x) - x).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def everything(model):
    return flat(t.float().to_dense() for t in (*model.parameters(), *model.buffers()))


@every_kind
@pytest.mark.parametrize("hosts", ["ab", "aabb"])
def test_frozen_layers_and_buffers_are_rank_0s(kind, hosts):
    def work(transport):
        model = network(transport.rank)
        optimizer = kind(
            [p for p in model.parameters() if p.requires_grad], process_group=transport
        )
        optimizer.attach(model)
        assert torch.equal(everything(model), everything(network(0)))
        train(model, [optimizer], range(11), transport.rank)
        optimizer.synchronize()
        assert model[2].running_mean.abs().sum() > 0
        return everything(model)

    assert_identical(simulate(len(hosts), work, hosts=hosts))


def test_constant_buffers_are_sent_once_and_local_steps_send_none():
    def work(transport):
        model, sent = network(transport.rank), []
        optimizer = KINDS["ZeroOneAdam"](model.parameters(), process_group=transport)
        optimizer.attach(model)
        broadcast = transport.broadcast
        transport.broadcast = lambda own, src=0: sent.append(own.nbytes) or broadcast(own, src)
        train(model, [optimizer], range(8), transport.rank)
        before = transport.collectives
        train(model, [optimizer], range(8, 11), transport.rank)
        assert transport.collectives == before
        assert 0 < max(sent) < 1000

    simulate(2, work)


def test_a_buffer_that_is_replaced_or_written_through_data_is_kept_in_step():
    def work(transport):
        model = network(0).eval()
        model[1].register_buffer("replaced", torch.zeros(3))
        model[1].register_buffer("sparse", torch.eye(3).to_sparse())
        optimizer = OneBitAdam(model.parameters(), process_group=transport)
        optimizer.attach(model)
        for step in range(11):
            model[1].replaced = model[1].replaced + (step > 8) * (transport.rank + 1)
            model.constant.data += transport.rank + 1
            train(model, [optimizer], [step], transport.rank)
        assert model[1].replaced.tolist() == [2] * 3
        return everything(model)

    assert_identical(simulate(2, work))


def test_a_whole_model_that_rank_0_loads_reaches_all():
    def work(transport):
        model = network(transport.rank)
        optimizer = OneBitAdam(model[1:].parameters(), lr=0, process_group=transport)
        optimizer.attach(model)
        train(model, [optimizer], range(3), transport.rank)
        if transport.rank == 0:
            model.load_state_dict(network(9).state_dict())
        train(model, [optimizer], [3], transport.rank)
        return flat(model.parameters())

    with pytest.warns(CompressedOptimWarning, match="rank 0's values"):
        assert_identical([*simulate(3, work), flat(network(9).parameters())])


@pytest.mark.parametrize("frozen_at_first", [False, True])
def test_gradients_for_another_packages_optimizer_are_averaged(frozen_at_first):
    def work(transport):
        model = network(transport.rank)
        model[0].requires_grad_(not frozen_at_first)
        ours = OneBitAdam(model[1:].parameters(), freeze_step=2, process_group=transport)
        ours.attach(model)
        model[0].requires_grad_()
        theirs = torch.optim.SGD(model[0].parameters(), 0.1)
        train(model, [theirs, ours], range(5), transport.rank)
        assert not torch.equal(model[0].weight, network(0)[0].weight)
        return everything(model)

    assert_identical(simulate(2, work))


def test_models_that_differ_are_an_error_on_all_ranks():
    def work(transport):
        model = network(0)
        model.constant = torch.zeros(transport.rank)
        return error_from(
            lambda: OneBitAdam(model.parameters(), process_group=transport).attach(model)
        )

    assert all("ranks differ in constant" in error for error in simulate(2, work))


class Experts(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.shared, self.expert = nn.Linear(8, 8), nn.Linear(8, 8)

    def ignore(self):
        names = ["expert.weight", "expert.bias"]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self, names)
        return self

    def learn(self, optimizer, steps, rank):
        for step in steps:
            x = gradient((16, 8), 0, step, rank)
            ((self.expert(x) - rank * x).square() + self.shared(x).square()).mean().backward()
            optimizer.step()
            optimizer.zero_grad()


@every_kind
@pytest.mark.parametrize(("hosts", "seeds"), [("ab", 1), ("aabb", 0)])
def test_ignored_parameters_train_as_on_one_rank_alone_and_resume(kind, hosts, seeds):
    def work(transport):
        def build():
            model = Experts(seeds * transport.rank).ignore()
            optimizer = kind(model.parameters(), 0.01, process_group=transport)
            optimizer.attach(model)
            return model, optimizer

        model, optimizer = build()
        model.learn(optimizer, range(6), transport.rank)
        weights, state = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        model, optimizer = build()
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        model.learn(optimizer, range(6, 12), transport.rank)
        optimizer.synchronize()
        return model

    models = simulate(len(hosts), work, hosts=hosts)
    assert_identical([flat(model.shared.parameters()) for model in models])
    for rank, model in enumerate(models):
        alone = Experts(seeds * rank)
        alone.learn(kind(alone.expert.parameters(), 0.01), range(12), rank)
        assert torch.equal(flat(model.expert.parameters()), flat(alone.expert.parameters()))


def test_an_ignore_list_that_comes_after_the_weights_were_handed_out_is_an_error():
    def work(transport):
        model = Experts(transport.rank)
        optimizer = OneBitAdam(model.parameters(), process_group=transport)
        return error_from(lambda: optimizer.attach(model.ignore()))

    assert all("Set that list before" in error for error in simulate(2, work))
