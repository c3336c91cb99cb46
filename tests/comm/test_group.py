import torch

from compressed_optim.comm.group import Group
from compressed_optim.comm.transports.threads import simulate

CPU = torch.device("cpu")


def test_a_rebuilt_group_goes_on_with_the_new_ranks_and_keeps_its_count():
    def work(transport):
        group = Group(transport, CPU, timeout=60)
        assert group.stack(torch.tensor([transport.rank])).tolist() == [[0], [1], [2], [3]]
        group.rebuild(transport.split([0] if transport.rank == 0 else [1, 2, 3]))
        return group.rank, group.stack(torch.tensor([transport.rank])).tolist(), group.bytes_sent

    alone, *others = simulate(4, work)
    assert alone == (0, [[0]], 3 * 8)
    assert others == [(rank, [[1], [2], [3]], 5 * 8) for rank in range(3)]


def test_tensors_of_any_type_and_layout_take_the_values_of_the_chosen_rank():
    def tensors(rank):
        return [torch.full((3, 2), rank + 0.5).T, torch.tensor(rank), torch.tensor([rank == 2])]

    def work(transport):
        Group(transport, CPU).broadcast_tensors(own := tensors(transport.rank), src=2)
        return own

    torch.testing.assert_close(simulate(3, work), [tensors(2)] * 3, rtol=0, atol=0)


def test_a_large_tensor_is_broadcast_in_pieces_whatever_its_layout(monkeypatch):
    monkeypatch.setattr("compressed_optim.comm.group.FUSED_BYTES", 40)
    monkeypatch.setattr("compressed_optim.comm.fusing.FUSED_BYTES", 40)
    values = torch.arange(90.0).view(3, 30)

    def work(transport):
        own, sizes = torch.zeros(30, 3).T if transport.rank else values, []
        broadcast = transport.broadcast
        transport.broadcast = lambda part, src: sizes.append(part.nbytes) or broadcast(part, src)
        Group(transport, CPU).broadcast_tensors([own])
        assert max(sizes) == 40
        return own

    assert torch.equal(simulate(2, work)[1], values)
