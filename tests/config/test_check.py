import json
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compressed_optim.cli import main
from compressed_optim.config.check import resolved
from compressed_optim.config.constructors import options, trial_scheduler
from compressed_optim.config.loading import load_config
from compressed_optim.config.optimizer_params import OPTIMIZERS
from tests.config.helpers import EXAMPLES, config, scheduled
from tests.config.test_family import SCHEDULERS


@pytest.fixture
def check(tmp_path, capsys):
    def run(source, *flags):
        (path := tmp_path / "ds.json").write_text(json.dumps(source))
        return main(["check", str(path), *flags]), *capsys.readouterr()

    return run


def test_the_command_needs_no_other_ranks_even_under_a_launcher(tmp_path, monkeypatch):
    source = config({"comm_backend_name": "mpi", "hierarchical": True}, steps_per_print=1)
    (path := tmp_path / "ds.json").write_text(json.dumps(source))
    for name, value in {"RANK": "1", "WORLD_SIZE": "4", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, "-m", "compressed_optim", "check", path, "--steps", "800"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["optimizer"]["params"]["drift_check_interval"] == 128
    assert done.stderr.splitlines() == [
        f"warning: {path}: These keys are for DeepSpeed's engine, and unused: steps_per_print.",
        "gradient_clipping is left out, so it is 1.0 unless your script clips.",
        "OneBitAdam: the first 16 of the 800 steps send 8 bits per parameter (2.0%).",
    ]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_the_examples_get_no_warning_and_their_output_is_a_fixed_point(check, path):
    first = status, output, said = check(json.loads(path.read_text()))
    assert (status, "warning" in said) == (0, False)
    assert check(json.loads(output)) == first


@settings(max_examples=120)
@given(data=st.data(), kind=st.sampled_from(list(OPTIMIZERS)), ranks=st.sampled_from([None, 4]))
def test_the_resolved_config_means_the_same(data, kind, ranks):
    def some_of(values, allowed):
        choices = {key: st.sampled_from(each) for key, each in values.items() if key in allowed}
        return data.draw(st.fixed_dictionaries({}, optional=choices))

    params = {
        "lr": [0.5], "weight_decay": [0.25], "rule": ["live", "deepspeed"], "freeze_step": [7],
        "adam_w_mode": [False], "torch_adam": [True], "factor_max": [3], "var_freeze_step": [900],
        "refresh_interval": [4], "eps_inside_sqrt": [False], "max_grad_norm": [2],
        "max_skipped_steps": [None, 3], "on_drift": ["raise"], "timeout": [5],
    }  # fmt: skip
    top = {
        "train_batch_size": [64], "train_micro_batch_size_per_gpu": [8], "gradient_clipping": [2],
        "gradient_accumulation_steps": [2], "communication_data_type": ["bf16"],
        "bfloat16": [{"enabled": True}],
        "fp16": [{"enabled": True, "loss_scale": 8}, {"enabled": True, "loss_scale_window": 5}],
        "scheduler": [{"type": name, "params": each} for name, each in SCHEDULERS.items()],
    }  # fmt: skip
    source = config(some_of(params, OPTIMIZERS[kind].model_fields), kind, **some_of(top, top))

    def meaning(loaded):
        values, exact_steps, _ = options(loaded)
        scheduler = trial_scheduler(loaded)
        return (
            loaded.default_max_norm,
            (loaded.optimizer, {**values, "betas": tuple(values["betas"])}, exact_steps),
            (scheduler and scheduler.state_dict(), loaded.batches(4), loaded.precisions()),
            (loaded.document.communication_data_type, loaded.document.fp16.scaler_arguments()),
        )

    first = load_config(source)
    again = load_config(json.loads(json.dumps(resolved(first, ranks))))
    assert meaning(again) == meaning(first)
    assert set(options(again).remarks) <= set(options(first).remarks)


LONG = {"total_num_steps": 5000, "warmup_max_lr": 0.001}
SIZES = {"train_batch_size": 64, "train_micro_batch_size_per_gpu": 8}


@pytest.mark.parametrize(
    ("source", "flags", "expected"),
    [
        (config(), [], "the first 16 steps send 8 bits per parameter. Pass --steps"),
        (config(kind="Adam"), [], "AdamW: all steps are exact"),
        (config(), ["--world-size", "1"], "all steps are exact, because one rank"),
        (config({"freeze_step": 100_000}), [], "100,000, which is probably a mistake"),
        (config({"freeze_step": 800}), ["--steps", "800"], "Nothing will be compressed"),
        (scheduled("WarmupDecayLR", LONG), [], "16 of the scheduler's 5,000 steps send 8 b"),
        (scheduled("WarmupDecayLR", LONG, rule="deepspeed"), [], "Nothing will be compressed"),
        (config({"var_freeze_step": 900}, "ZeroOneAdam"), ["--steps", "800"],
         "No step is local until after step 900, so none will be"),
        (config(**SIZES), ["--world-size", "2"], "over 4 micro-batches of 8"),
        (config(**SIZES), [], "over 8 / ranks micro-batches of 8"),
    ],
)  # fmt: skip
def test_it_says_how_the_run_will_go(check, source, flags, expected):
    status, _, said = check(source, *flags)
    assert status == 0
    assert expected in said
    assert said.count("warning:") <= 1


def test_a_long_warm_up_in_a_longer_run_is_no_mistake(check):
    _, _, said = check(config({"freeze_step": 100_000}, gradient_clipping=1), "--steps", "1000000")
    assert said == "OneBitAdam: the first 100,000 of the 1,000,000 steps are exact (10.0%).\n"


@pytest.mark.parametrize(
    ("source", "flags", "problem"),
    [
        (config(**SIZES), ["--world-size", "3"], "ds.json: train_batch_size is 64.* 3 rank"),
        (config(**SIZES, gradient_accumulation_steps=3), [], "any number of ranks"),
        (scheduled("WarmupCosineLR", {"total_num_steps": 9}), [], "ds.json: scheduler.params: "),
        (config({"lr": "auto"}), [], "ds.json: .*optimizer.params.lr"),
        (config(), ["--steps", "0"], "--steps must be at least 1"),
        (config(), ["--world-size", "-1"], "--world-size must be at least 1"),
    ],
)
def test_bad_input_gets_one_line_and_no_json(check, source, flags, problem):
    status, output, said = check(source, *flags)
    assert (status, output, said.count("\n")) == (2, "", 1)
    assert re.match(f"error: .*{problem}", said)
