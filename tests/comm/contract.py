"""What every transport must do, and runs whose bits must not depend on the transport."""

import torch

from compressed_optim import CompressedAllReduce, OneBitAdam, OneBitDiLoCo
from compressed_optim.comm.connect import connect
from compressed_optim.comm.group import Group
from compressed_optim.comm.transports.base import gather_json
from tests.helpers import flat, gradient, parameters, take_steps

CPU = torch.device("cpu")


def collectives(transport, device=CPU):
    """Starts every collective before it waits for any, and waits in the opposite order."""
    transport = Group(connect(transport, "auto", device), device)
    rank, ranks = transport.rank, transport.world_size
    total = torch.tensor([rank + 1.0, 0.5], device=device)
    first = torch.tensor([rank + 7] * 5, dtype=torch.uint8, device=device)
    last = first.clone()
    sent = (10 * rank + torch.arange(ranks, dtype=torch.uint8, device=device))[:, None].repeat(1, 4)
    exchanged, gathered = torch.empty_like(sent), torch.empty_like(sent)
    floats, part = sent.float(), torch.empty(4, device=device)
    started = [
        transport.all_reduce(total),
        transport.all_to_all(exchanged, sent),
        transport.all_gather(gathered, sent[0]),
        transport.reduce_scatter(part, floats),
        transport.broadcast(first),
        transport.broadcast(last, src=ranks - 1),
    ]
    for pending in reversed(started):
        pending.wait()
    assert total.tolist() == [ranks * (ranks + 1) / 2, ranks / 2]
    assert exchanged.tolist() == [[10 * other + rank] * 4 for other in range(ranks)]
    assert gathered.tolist() == [[10 * other] * 4 for other in range(ranks)]
    assert part.tolist() == [sum(10 * other + rank for other in range(ranks))] * 4
    assert (first.tolist(), last.tolist()) == ([7] * 5, [ranks + 6] * 5)
    passed_on = 5 * (rank != ranks - 1) + 5 * (rank != (ranks - 2) % ranks)
    shared_out = 2 * (ranks - 1) * 8 // ranks + (ranks - 1) * (4 + 4 + 16)
    assert transport.bytes_sent == shared_out + passed_on
    for shape in [(0,), (1,), (5, 3), (2**16,), (2**16 + 1,)]:  # Gloo has two ways to add
        ramp = torch.ones(shape, device=device).cumsum(0)
        transport.all_reduce(total := ramp * (rank + 1)).wait()
        assert torch.equal(total, ramp * (ranks * (ranks + 1) // 2))
    if ranks > 1:
        message = torch.full([2**20 + 1], rank, dtype=torch.uint8, device=device)  # in two pieces
        transport.send(
            message := message.cpu() if transport.name == "gloo" else message, ranks - 1, 0
        ).wait()
        assert rank or (message == ranks - 1).all()
    assert gather_json(transport, "é" * rank, device) == ["é" * other for other in range(ranks)]


def exercise(transport=None, device=CPU):
    """The contract, also on parts of the ranks. Returns some compressed means."""
    transport = connect(transport, "auto", device)
    collectives(transport, device)
    if transport.name != "none":
        members = list(range(transport.rank % 2, transport.world_size, 2))
        part = transport.split(members)
        collectives(part, device)
        assert gather_json(part, transport.rank, device) == members
    all_reduce = CompressedAllReduce(5000, process_group=transport, device=device)
    inputs = (gradient(5000, 0, step, transport.rank).to(device) for step in range(3))
    return torch.stack([all_reduce(values) for values in inputs]).cpu()


def train(group, rank, **options):
    params = parameters(seed=rank)
    optimizer = OneBitAdam(params, freeze_step=3, max_grad_norm=9, process_group=group, **options)
    return take_steps(optimizer, params, 20, rank)


def train_in_windows(group):
    """One optimizer waits for its exchanges, and the other overlaps them."""
    rank, weights = connect(group, "auto", CPU).rank, []
    for overlap in (False, True):
        params = parameters([(3, 7), (200, 90), (50_000,)])
        optimizer = OneBitDiLoCo(torch.optim.AdamW(params), overlap=overlap, process_group=group)
        take_steps(optimizer, params, 10, rank)
        optimizer.synchronize()
        weights.append(flat(params))
    return torch.stack(weights)


def train_overlapped(group):
    """Two optimizers exchange in the background, while the ranks talk, and one of them saves."""
    link = connect(group, "auto", CPU)
    models, history = [parameters([(3, 7), (50_000 * n,)]) for n in (1, 2)], []
    optimizers = [OneBitAdam(p, freeze_step=2, overlap=True, process_group=group) for p in models]
    for step in range(10):
        for optimizer, params in zip(optimizers, models, strict=True):
            history += take_steps(optimizer, params, [step], link.rank)
        assert gather_json(link, step, CPU) == [step] * link.world_size
        if link.rank == 0 and not optimizer.stats()["hierarchical"]:
            optimizer.load_state_dict(optimizer.state_dict())
    for optimizer in optimizers:
        optimizer.synchronize()
    return flat(history + models[0] + models[1])
