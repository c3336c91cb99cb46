import contextlib
import copy
import itertools
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch

from benchmarks.steps import mirrored as benchmark
from compressed_optim import AdamW, CompressedAllReduce, OneBitDiLoCo, kernels
from compressed_optim.comm.transports.base import Solo, Transport
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.kernels.cpu import CpuKernels
from tests.gpu.training import KINDS, WARMUP, assert_follows, train
from tests.helpers import assert_identical, gradient
from tests.kernels.contract import BF16, CPU


@pytest.fixture
def on_cuda(cuda, monkeypatch):
    """Returns the device, and gives the calling thread the CUDA kernels, even emulated ones.

    From then on the test fails if that thread runs a CPU kernel. COMPRESSED_OPTIM_KERNELS cannot
    make this choice, because it holds for all threads.
    """
    chosen, offered, execute = threading.local(), kernels._native_kernels, CpuKernels.execute

    def enter():
        chosen.cuda = True
        return cuda.device

    def offer(device, wanted):
        emulating = vars(chosen) and cuda.device == CPU
        return {cuda.name: cuda} if emulating else offered(device, wanted)

    def checked(self, job):
        assert not vars(chosen), f"{job.operation.name} ran on the CPU kernels"
        execute(self, job)

    # select() looks this up at each call, however its caller has imported it.
    monkeypatch.setattr(kernels, "_native_kernels", offer)
    monkeypatch.setattr(CpuKernels, "execute", checked)
    return enter


class ViaHost(Transport):
    """Lets simulated ranks on different devices talk."""

    def __init__(self, inner):
        self.inner, self.name = inner, inner.name
        self.rank, self.world_size = inner.rank, inner.world_size

    def all_reduce(self, values):
        return self.start(self.inner.all_reduce, values)

    def all_to_all(self, received, sent):
        return self.start(self.inner.all_to_all, received, sent)

    def all_gather(self, received, sent):
        return self.start(self.inner.all_gather, received, sent)

    def broadcast(self, values, src=0):
        return self.start(lambda staged: self.inner.broadcast(staged, src), values)

    def duplicate(self):
        return ViaHost(self.inner.duplicate())

    def start(self, collective, *tensors):
        staged = [tensor.to(CPU, copy=True) for tensor in tensors]
        pending = collective(*staged)
        return SimpleNamespace(wait=lambda: (pending.wait(), tensors[0].copy_(staged[0])))


@pytest.mark.parametrize("hosts", [[0, 0, 0], [0, 0, 1, 1]], ids=["flat", "hierarchical"])
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.filterwarnings("ignore:Unlike in DeepSpeed")
def test_ranks_as_threads_follow_the_run_on_the_cpu(cuda, on_cuda, hosts, kind):
    expected, _ = simulate(len(hosts), lambda t: train(t, t.rank, CPU, kind=kind), hosts=hosts)[0]
    results = simulate(len(hosts), lambda t: train(t, t.rank, on_cuda(), kind=kind), hosts=hosts)
    histories, names = zip(*results, strict=True)
    assert set(names) == {"cuda"}
    assert_identical([h[-1] if kind is KINDS["local steps"] else h for h in histories])
    assert_follows(histories[0], expected, cuda.device)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.filterwarnings("ignore:Unlike in DeepSpeed")
def test_16_bit_parameters_train_on_the_cuda_kernels_alone(on_cuda, kind):
    histories = simulate(2, lambda t: train(t, t.rank, on_cuda(), kind=kind, dtype=BF16)[0])
    assert_identical([history[-1] for history in histories])
    assert not torch.equal(histories[0][-1], histories[0][WARMUP])


@pytest.mark.parametrize("options", [{}, {"overlap": True, "offload": True}], ids=str)
def test_windows_end_alike_on_cuda_kernels_and_on_the_cpus(on_cuda, options):
    def diloco(params, freeze_step, weight_decay, **more):
        return OneBitDiLoCo(torch.optim.AdamW(params, weight_decay=weight_decay), **options, **more)

    def rank(t):
        link = t if options else ViaHost(t)
        return train(link, t.rank, on_cuda() if options or t.rank % 2 else CPU, kind=diloco)

    histories, names = zip(*simulate(3, rank), strict=True)
    assert names[1] == "cuda"
    assert_identical([history[-1] for history in histories])
    assert (histories[0][-1] - histories[0][0]).abs().mean() > 0.005


def test_ranks_that_mix_cpu_and_cuda_kernels_stay_identical(on_cuda):
    def rank(t):
        return train(ViaHost(t), t.rank, on_cuda() if t.rank % 2 else CPU, max_grad_norm=1)

    histories, names = zip(*simulate(3, rank), strict=True)
    assert [name == "cuda" for name in names] == [False, True, False]
    assert_identical(histories)


def test_the_compressed_all_reduce_gives_the_bits_that_it_gives_on_the_cpu(on_cuda):
    def means(transport, device):
        all_reduce = CompressedAllReduce(9000, process_group=transport, device=device)
        inputs = [gradient(9000, 0, step, transport.rank) for step in range(3)]
        inputs[1] = inputs[1].to(BF16)
        return torch.stack([all_reduce(x.to(device)).float() for x in inputs]).cpu()

    on_cpu = simulate(3, lambda t: means(t, CPU))
    assert_identical(on_cpu + simulate(3, lambda t: means(t, on_cuda())))


@pytest.mark.gpu
def test_cupy_arrays_are_read_in_place_on_their_own_stream_and_come_back_as_such(monkeypatch):
    cupy = pytest.importorskip("cupy")
    values, reduce, read = gradient(9000, 0, 0, 0), CompressedAllReduce(9000, device="cuda"), []
    pack = reduce._kernels.pack
    monkeypatch.setattr(reduce._kernels, "pack", lambda *a: (read.append(a[1][0]), pack(*a)))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        array, given = cupy.zeros(9000, cupy.float32), cupy.asarray(values.numpy())
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(200_000_000)  # a kernel on torch's stream would now read zeros
        array[...] = given
        mean = reduce(array)
        assert isinstance(mean, cupy.ndarray)
        assert mean.get().tolist() == CompressedAllReduce(9000)(values).tolist()
    assert {each.data_ptr() for each in read} == {array.data.ptr}


@pytest.mark.parametrize("overlap", [False, True])
def test_steps_on_changing_side_streams_give_the_same_bits(cuda, on_cuda, overlap):
    module = torch.get_device_module(cuda.device)

    def on_streams(transport):
        streams = itertools.cycle([module.Stream(), module.Stream(), module.current_stream()])

        @contextlib.contextmanager
        def around_step():
            stream = next(streams)
            stream.wait_stream(module.current_stream())
            with module.stream(stream):
                if cuda.device != CPU:  # a kernel on another stream would now run too soon
                    torch.cuda._sleep(20_000_000)
                yield
            module.current_stream().wait_stream(stream)

        return train(transport, 0, on_cuda(), around_step=around_step, overlap=overlap)[0]

    def plainly(transport):
        return train(transport, 0, on_cuda(), overlap=overlap)[0]

    # Simulated collectives know nothing of streams, so the other rank talks through the host.
    def pair(first):
        def rank(t):
            link = ViaHost(t)
            return train(link, 1, CPU, overlap=overlap)[0] if t.rank else first(link)

        return simulate(2, rank)

    assert_identical([on_streams(Solo()), plainly(Solo())])
    assert_identical(pair(on_streams) + pair(plainly))


@contextlib.contextmanager
def counting_waits(device, monkeypatch):
    """Without a GPU, it counts the calls of ``cpu()``, which is how our code would wait for one."""
    if device == CPU:
        waits, original = [], torch.Tensor.cpu
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "cpu", lambda t: waits.append(t) or original(t))
            yield waits
        return
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", ".*called a synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("compressed", [False, True])
def test_a_step_waits_for_the_gpu_once(on_cuda, monkeypatch, compressed):
    device = on_cuda()
    params = benchmark.with_gradients(benchmark.MODELS["toy"], device)
    mirror = benchmark.Mirror("nccl")
    optimizer = benchmark.warm_optimizer(params, mirror) if compressed else AdamW(params)
    optimizer.step()
    with counting_waits(device, monkeypatch) as waits:
        for _ in range(5):
            optimizer.step()
    assert len(waits) == 5


def test_a_copy_of_an_optimizer_steps_its_own_parameters(device):
    params = benchmark.with_gradients(benchmark.MODELS["toy"], device)
    optimizer = AdamW(params)
    optimizer.step()
    twin = copy.deepcopy(optimizer)
    twins = twin.param_groups[0]["params"]
    for p, q in zip(params, twins, strict=True):
        q.grad = p.grad
    optimizer.step(), twin.step()
    assert all(p is not q and torch.equal(p, q) for p, q in zip(params, twins, strict=True))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="there is only one GPU")
def test_a_device_that_is_not_current_trains_to_the_same_bits():
    runs = [train(Solo(), 0, torch.device("cuda", index))[0] for index in (0, 1)]
    assert torch.cuda.current_device() == 0
    assert_identical(runs)
