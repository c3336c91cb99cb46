import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compressed_optim import OneBitAdam, from_config
from compressed_optim.cli.train.job import DEFAULT_CONFIG
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.config.loading import load_config
from compressed_optim.config.reading import ConfigError
from compressed_optim.schedules import WarmupLR
from compressed_optim.warnings import CompressedOptimWarning
from tests.config.helpers import config
from tests.conftest import DATA, ROOT
from tests.helpers import assert_identical, flat, parameters, set_gradients

READY = ROOT / "configs" / "onebit_adam.json"
TEXT = READY.read_text()


def trained(build, steps):
    def train(transport):
        params = parameters()
        optimizer, scheduler = build(params, transport)
        for step in range(steps):
            set_gradients(params, step, transport.rank)
            optimizer.step()
            scheduler.step()
        assert optimizer.stats()["phase"] == "compressed"
        return flat(params)

    return simulate(2, train)[0]


@pytest.mark.parametrize("name", ["clean", "typed_on_windows", "engine_keys"])
def test_sample_configs_train_as_the_constructors_do(name):
    def by_hand(params, group):
        options = {"betas": (0.9, 0.99), "weight_decay": 0.01, "max_grad_norm": 1.0}
        optimizer = OneBitAdam(params, 0.003, freeze_step=200, **options, process_group=group)
        return optimizer, WarmupLR(optimizer, 0, 0.003, 50)

    path, unused = DATA / "configs" / f"{name}.json", "unused: steps_per_print, .*flops_profiler"
    with (
        pytest.warns(CompressedOptimWarning, match=unused)
        if name == "engine_keys"
        else contextlib.nullcontext()
    ):
        loaded = trained(lambda params, group: from_config(params, path, process_group=group), 203)
    assert_identical([loaded, trained(by_hand, 203)])


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("auto", "train_micro_batch_size_per_gpu, gradient_clipping, optimizer.params.lr, "),
        ("zero_stage_2", "ZeRO reduces gradients itself.*FSDP2"),
        ("misspelt", "'frezee_step'; did you mean 'freeze_step'"),
        ("duplicate_key", "'lr' is given twice"),
    ],
)
def test_sample_configs_that_cannot_work_say_why(name, problem):
    with pytest.raises(ValueError, match=f"{name}.json: .*{problem}"):
        from_config(parameters(), DATA / "configs" / f"{name}.json")


def test_the_trainers_default_is_the_example():
    assert json.loads(TEXT) == DEFAULT_CONFIG


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: (
            "// für das Netz\n" + text.replace('"freeze_step": 100', '"freeze-step": 1e2,')
        ),
        lambda text: text.replace("OneBitAdam", "onebitadam").replace("0.002", '"2e-3"'),
    ],
)
def test_a_file_as_people_type_it_means_the_same(tmp_path, retype):
    (path := tmp_path / "typed.json").write_bytes(retype(TEXT).encode())
    typed, clean = load_config(path), load_config(READY)
    assert (typed.optimizer, typed.params) == (clean.optimizer, clean.params)
    assert typed.document.scheduler == clean.document.scheduler


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "optimizer: is missing"),
        (f"```json\n{TEXT}```".encode(), "Markdown code fence"),
        (b"[1, 2]", "should be a JSON object"),
        (TEXT[:-5].encode(), "line 12: this { is never closed"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        (b'{"a": 1 /* never closed', "line 1|ends unexpectedly"),
        (b'{"a": 1e999}', "optimizer|too large"),
        (TEXT.replace(": 8", ": " + "9" * 400).encode(), "per_gpu: is too large"),
        (TEXT.replace(": 8", ": " + "9" * 5000).encode(), "holds a number that is too large"),
        (b" " * 1_000_001, "larger than the limit"),
        (b'{"a":' + b"[" * 40 + b"]" * 40 + b"}", "nested deeper than 32"),
        (b'{"a":' + b"[" * 500_000, "nested deeper than 32"),
        (b'{"cuda-aware": 1, "cuda_aware": 2}', "'cuda_aware' is given twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, content, problem):
    (path := tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(ValueError, match=f"bad.json: .*({problem})"):
        load_config(path)


@pytest.mark.parametrize(
    ("given_config", "problem"),
    [
        (config({"lr": -1}), "optimizer.params.lr: should be greater than or equal to 0, not -1"),
        (config({"lr": True}), "optimizer.params.lr: should be a number"),
        (config({"lr": "nan"}), "optimizer.params.lr: should be a finite number"),
        (config({"betas": [0.9]}), "optimizer.params.betas: is incomplete"),
        (config({"betas": [0.9, 1]}), "optimizer.params.betas: should be less than 1"),
        (config({"freeze_step": 1.5}), "optimizer.params.freeze_step: should be a valid integer"),
        (config({"amsgrad": True}), "optimizer.params.amsgrad: should be False"),
        (config({"comm_backend_name": "tcp"}), "optimizer.params.comm_backend_name: should be"),
        (config({"zzz": 1}), "optimizer.params: unknown key 'zzz'; the keys are lr, betas"),
        (config(gradient_cliping=1), "unknown key 'gradient_cliping'; did you mean"),
        (config({"max_grad_norm": 2}, gradient_clipping=1), "gradient_clipping is 1.0, but"),
        (
            config(scheduler={"type": "StepLR"}),
            "scheduler.type: should be one of .*WarmupLR, not 'StepLR'",
        ),
        (config(scheduler="WarmupLR"), "scheduler: should be a section"),
        (config(train_batch_size=9, gradient_accumulation_steps=2), "train_batch_size is 9"),
        (
            {"optimizer": {"type": "SGD"}},
            "optimizer.type: should be one of OneBitAdam, .*, not 'SGD'",
        ),
        (
            config(scheduler={"type": "WarmupLR", "params": {"warmup_max_lr": [1, 2]}}),
            "scheduler.params: warmup_max_lr has 2 values",
        ),
    ],
)
def test_an_error_gives_the_path_of_the_key_and_what_is_allowed(given_config, problem):
    with pytest.raises(ValueError, match=f"^config: {problem}"):
        from_config(parameters(), given_config)


def test_overrides_replace_and_fill_optimizer_params():
    optimizer, scheduler = from_config(parameters(), config({"lr": "auto", "eps": 1}), lr=2, eps=3)
    assert (optimizer.defaults["lr"], optimizer.defaults["eps"], scheduler) == (2, 3, None)
    assert load_config(config(gradient_clipping=1), {"max_grad_norm": 5}).params.max_grad_norm == 5
    with pytest.raises(ValueError, match="did you mean 'betas'"):
        from_config(parameters(), config(), beta=0.9)


def test_one_warning_lists_all_that_the_caller_must_know():
    everything = config(
        {"lr": 0.1},
        scheduler={"type": "WarmupLR", "params": {"warmup_max_lr": 0.2}},
        train_batch_size=32,
        train_micro_batch_size_per_gpu=8,
        bf16={"enabled": True, "loss_scale": "auto"},
        zero_optimization={"stage": 0, "reduce_bucket_size": "auto"},
        steps_per_print=10,
    )
    with pytest.warns(CompressedOptimWarning) as seen:
        from_config(parameters(), everything, total_steps=10)
    (warning,) = seen
    for part in (
        "autocast",
        "bf16.loss_scale",
        "4 micro-batches of 8",
        "steps_per_print",
        "place of lr",
        "Nothing will",
    ):
        assert part in str(warning.message)


@pytest.mark.parametrize(
    ("total", "micro", "steps", "expected"),
    [(None, None, None, (None, 1)), (64, None, None, (32, 1)), (64, 8, None, (8, 4)),
     (64, None, 2, (16, 2)), (64, 8, 4, (8, 4))],
)  # fmt: skip
def test_any_two_batch_sizes_give_the_third(total, micro, steps, expected):
    sizes = config(
        train_batch_size=total,
        train_micro_batch_size_per_gpu=micro,
        gradient_accumulation_steps=steps,
    )
    assert load_config(sizes).batches(world_size=2) == expected


@settings(max_examples=400)
@given(
    start=st.integers(0, len(TEXT)),
    length=st.integers(0, 12) | st.just(len(TEXT)),
    typed=st.text("{}[]:,\"'/*#\\\n -.e019au", max_size=5),
)
def test_any_slip_of_the_keyboard_loads_or_gets_one_line(tmp_path, start, length, typed):
    (path := tmp_path / "slip.json").write_text(TEXT[:start] + typed + TEXT[start + length :])
    message = f"{path}: loaded"
    try:
        load_config(path)
    except ConfigError as error:
        message = str(error)
    assert message.startswith(f"{path}: ")
    assert "\n" not in message
