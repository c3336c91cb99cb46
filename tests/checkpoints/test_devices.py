"""Saving and loading a model that is not on the CPU. Each load must equal that of one that is."""

import functools

import pytest
import torch

import compressed_optim
from compressed_optim import Muon, OneBitDiLoCo
from compressed_optim.checkpoints import contents, handover, rank_files
from compressed_optim.rules.window_exchange import ANCHOR, MOMENTUM, RESIDUAL
from tests import devices
from tests.checkpoints import record_deepspeed as recorded
from tests.checkpoints.runs import IN_WINDOW, Job, assert_same, on
from tests.devices import CPU, checking, loading, moved, using
from tests.helpers import parameters, take_steps

pytestmark = pytest.mark.filterwarnings("ignore::compressed_optim.warnings.CompressedOptimWarning")

SHAPES = [(), (8, 3, 20, 20), (3000,)]


def diloco(groups, lr, **options):
    return OneBitDiLoCo(torch.optim.AdamW(groups, lr), **options)


# By name: the arguments of a Job, and the step at which it is saved.
RUNS = {
    "compressed": ({"kind": "adam"}, 5),
    "overlap in bfloat16": ({"kind": "overlap", "dtype": torch.bfloat16}, 5),
    "lamb": ({"kind": "lamb"}, 5),
    "local steps": ({"kind": "local"}, IN_WINDOW),
    "published lamb": ({"kind": "published lamb"}, 6),
    "diloco": ({"kind": (diloco, {}), "dtype": torch.bfloat16}, 6),
    "offload": ({"kind": (diloco, {"offload": True})}, 6),
    "muon": ({"kind": (Muon, {})}, 2),
}
# The run, the hosts that save it, and those that go on.
CHANGES = [
    *((name, "aa", "aa") for name in RUNS),
    ("compressed", "aa", "aabb"),
    ("compressed", "aabb", "aaabbb"),
    ("overlap in bfloat16", "aabb", "aa"),
    ("lamb", "aabb", "a"),
    ("local steps", "aa", "aabb"),
    ("published lamb", "aa", "aaa"),
    ("diloco", "aa", "aabb"),
    ("offload", "aabb", "aa"),
]


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    devices.adapt_kernels(monkeypatch)
    return devices.GPU if request.param == "gpu" else devices.DEVICE


def job_of(name, transport, device, seed=0):
    return Job(transport, shapes=SHAPES, device=device, seed=seed, **RUNS[name][0])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives the folder in which a run on a device has saved itself, and each rank's state dict."""

    @functools.cache
    def save(name, hosts, device):
        folder = tmp_path_factory.mktemp("saved")

        def work(transport):
            with using(device):
                job = job_of(name, transport, device).train(RUNS[name][1])
                with checking():
                    job.save(folder)
                    rank_files.save(job.optimizer, folder / "ranks")
                    return moved(job.optimizer.state_dict(), CPU)

        return folder, on(hosts, work)

    return save


def assert_loads_as_on_the_cpu(hosts, device, build, load, source=lambda transport: None):
    """``source`` gives the saved tensors, which are loaded from the CPU and from the device."""

    def work(transport, device, location):
        with using(device):
            job, state = build(transport, device), moved(source(transport), location)
            offloads = getattr(job.optimizer.options, "offload", False)
            with loading(job.optimizer, device, (ANCHOR, MOMENTUM, RESIDUAL) * offloads):
                load(job, state)
            with checking():
                found = moved([job.optimizer.rank_state(), job.model.state_dict()], CPU)
            if location == CPU != device:  # the kernels must take it as it now lies
                assert job.train(job.step + 1).weights().isfinite().all()
            return found, state is not None

    expected = on(hosts, functools.partial(work, device=CPU, location=CPU))
    for location in (CPU, device) if expected[0][1] else (CPU,):
        assert_same(on(hosts, functools.partial(work, device=device, location=location)), expected)


def load_state(job, state):
    job.optimizer.load_state_dict(state)


@pytest.mark.parametrize(("name", "before", "after"), CHANGES)
def test_a_checkpoint_loads_and_only_a_ranks_own_state_goes_to_the_device(
    saved, device, name, before, after
):
    folder, _ = saved(name, before, device)
    build = functools.partial(job_of, name, seed=1)
    assert_loads_as_on_the_cpu(after, device, build, lambda job, _: job.load(folder))


@pytest.mark.parametrize(
    ("name", "before", "after"), [("local steps", "aa", "aa"), ("compressed", "aabb", "aaabbb")]
)
def test_the_ranks_files_in_a_frameworks_checkpoint_load(saved, device, name, before, after):
    folder, states = saved(name, before, device)

    def load(job, _):
        load_state(job, rank_files.restore(job.optimizer, folder / "ranks", states[0]))

    assert_loads_as_on_the_cpu(after, device, functools.partial(job_of, name), load)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("overlap in bfloat16", "aa", "aa"),
        ("compressed", "aabb", "aabb"),
        ("compressed", "aa", "aabb"),
        ("lamb", "aabb", "aa"),  # from the host's copy
        ("compressed", "aa", "a"),
        ("published lamb", "aa", "aa"),
        ("diloco", "aa", "aa"),
        ("offload", "aa", "aa"),
    ],
)
def test_a_state_dict_loads_from_either_device(saved, device, name, before, after):
    _, states = saved(name, before, device)

    def source(transport):
        return states[transport.rank if before == after else 0]

    assert_loads_as_on_the_cpu(after, device, functools.partial(job_of, name), load_state, source)


def plain_job(transport, device, make, shapes, dtype=torch.float32, **options):
    """Of one group, as the other optimizer had."""

    def one_group(groups, lr, **options):
        return make([p for group in groups for p in group["params"]], lr, **options)

    return Job(transport, (one_group, options), shapes=shapes, device=device, dtype=dtype)


@pytest.mark.parametrize(("name", "hosts"), [("OneBitAdam", "aa"), ("OneBitLamb", "aabb")])
def test_torchs_state_loads_from_either_device(device, name, hosts):
    adamw = torch.optim.AdamW(params := parameters(SHAPES))
    take_steps(adamw, params, 4, 0)
    make = getattr(compressed_optim, name)
    build = functools.partial(plain_job, make=make, shapes=SHAPES, freeze_step=3)
    assert_loads_as_on_the_cpu(hosts, device, build, load_state, lambda _: adamw.state_dict())


@pytest.mark.parametrize(
    ("case", "rule"),
    [
        (("OneBitLamb", 27), "deepspeed"),
        (("ZeroOneAdam", 29), "live"),
        (("OneBitAdam", "fp16"), "live"),
    ],
)
def test_deepspeeds_state_loads_from_either_device(device, case, rule):
    records = torch.load(recorded.FILE, weights_only=True)
    build = functools.partial(
        plain_job,
        make=getattr(compressed_optim, case[0]),
        shapes=recorded.SHAPES,
        dtype=records[0][case]["params"][0].dtype,
        rule=rule,
    )

    def source(transport):
        return records[transport.rank][case]["optimizer"]

    assert_loads_as_on_the_cpu("aa", device, build, load_state, source)


@pytest.mark.parametrize("hosts", ["aa", "aabb"])
def test_adamw_gets_the_moments_that_it_gets_on_the_cpu(saved, device, hosts):
    folder, _ = saved("compressed", hosts, device)

    def work(transport, device):
        with using(device):
            (job := job_of("compressed", transport, device)).load(folder)
            with checking():
                return moved(job.optimizer.to_adamw_state_dict()["state"], CPU)

    found, expected = (on(hosts, functools.partial(work, device=d)) for d in (device, CPU))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", ["diloco", "offload"])
def test_a_newcomer_takes_over_a_replicas_state(device, name):
    def parts(job):
        return job.model, job.optimizer, contents.companions(job.scheduler, job.scaler)

    def give(transport):
        with using(device):
            job = job_of(name, transport, device).train(4)
            with checking():
                return handover.packed(*parts(job))

    def take(job, _):
        handover.unpack(data, *parts(job))

    data = on("aa", give)[0]
    assert_loads_as_on_the_cpu("aa", device, functools.partial(job_of, name, seed=1), take)


def test_a_scripts_own_tensor_in_the_state_follows_its_parameter(device):
    job = Job().train(1)
    job.optimizer.state[job.params[1]]["average"] = job.params[1].detach().clone()

    def build(transport, device):
        return Job(transport, device=device)

    assert_loads_as_on_the_cpu("a", device, build, load_state, lambda _: job.optimizer.state_dict())


def test_the_stand_in_refuses_what_a_gpu_would_and_counts_its_memory():
    with devices.Accelerator() as accelerator, accelerator.checking():
        there = torch.ones(10).to(devices.DEVICE) * 2
        assert (there.device, there.cpu().device) == (devices.DEVICE, CPU)
        assert (accelerator.allocated, accelerator.peak) == (40, 80)
        with pytest.raises(RuntimeError, match="on both"):
            there + torch.ones(10)
        with pytest.raises(TypeError, match="NumPy"):
            there.numpy()
