"""One contract for every transport."""

import pytest
import torch

from compressed_optim import CompressedAllReduce
from compressed_optim.comm.connect import connect
from compressed_optim.comm.threads import simulate
from compressed_optim.comm.transport import Solo, gather_json
from tests.helpers import gradient, on_gloo

CPU = torch.device("cpu")


def exercise(transport=None):
    """Starts every collective before it waits for any, and waits in the opposite order."""
    transport = connect(transport, "auto", CPU)
    rank, ranks = transport.rank, transport.world_size
    total, first = torch.tensor([rank + 1.0, 0.5]), torch.tensor([rank + 7], dtype=torch.uint8)
    sent = (10 * rank + torch.arange(ranks, dtype=torch.uint8))[:, None].repeat(1, 4)
    exchanged, gathered = torch.empty_like(sent), torch.empty_like(sent)
    started = [
        transport.all_reduce(total),
        transport.all_to_all(exchanged, sent),
        transport.all_gather(gathered, sent[0]),
        transport.broadcast(first),
    ]
    for pending in reversed(started):
        pending.wait()
    assert total.tolist() == [ranks * (ranks + 1) / 2, ranks / 2]
    assert exchanged.tolist() == [[10 * other + rank] * 4 for other in range(ranks)]
    assert gathered.tolist() == [[10 * other] * 4 for other in range(ranks)]
    assert first.tolist() == [7]
    assert transport.bytes_sent == 2 * (ranks - 1) * 8 // ranks + 2 * (ranks - 1) * 4
    assert gather_json(transport, "é" * rank, CPU) == ["é" * other for other in range(ranks)]
    all_reduce = CompressedAllReduce(5000, process_group=transport.inner)
    return torch.stack([all_reduce(gradient(5000, 0, step, rank)) for step in range(3)])


def test_a_world_of_one_keeps_the_contract():
    assert torch.equal(exercise(Solo()), simulate(1, exercise)[0])


def test_gloo_and_threads_keep_the_contract_and_give_the_same_compressed_means():
    results = on_gloo(3, exercise) + simulate(3, exercise)
    assert all(torch.equal(result, results[0]) for result in results)


def test_simulated_ranks_that_call_different_collectives_fail_rather_than_hang():
    def disagree(transport):
        collective = transport.broadcast if transport.rank else transport.all_reduce
        collective(torch.zeros(1)).wait()

    with pytest.raises(RuntimeError, match="called"):
        simulate(2, disagree)


def test_a_launcher_without_a_process_group_is_an_error(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(RuntimeError, match=r"started 4 ranks.*init_process_group"):
        connect(None, "auto", CPU)


def test_a_wrong_group_or_back_end_is_refused():
    with pytest.raises(TypeError, match="includes this rank"):
        connect(-100, "auto", CPU)  # what new_group gives a rank that is not in it
    with pytest.raises(ValueError, match="choose from auto"):
        connect(None, "carrier pigeon", CPU)
    with pytest.raises(ValueError, match="'nccl', but the process group uses threads"):
        simulate(2, lambda transport: connect(transport, "nccl", CPU))
