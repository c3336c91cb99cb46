"""A config that says nothing on clipping clips at 1.0, as in DeepSpeed."""

import json

import pytest
import torch

from compressed_optim import from_config
from compressed_optim.cli.train import folder, job
from compressed_optim.comm.transports.threads import simulate
from compressed_optim.config.check import resolved
from compressed_optim.config.loading import load_config
from compressed_optim.config.optimizer_params import CLASSES, COMPRESSED
from compressed_optim.warnings import CompressedOptimWarning
from tests.config.helpers import config
from tests.helpers import assert_identical, flat, parameters, set_gradients
from tests.train.runs import TEXT, on_threads, simulated


def with_a_spike(source, script_clips_to=None, **overrides):
    def rank(transport):
        params = parameters([(33, 31)])
        optimizer, _ = from_config(params, source, process_group=transport, **overrides)
        for step in range(5):
            set_gradients(params, step, transport.rank)
            params[0].grad *= 100 if step == 3 else 1
            if script_clips_to:
                torch.nn.utils.clip_grad_norm_(params, script_clips_to)
            optimizer.step()
        return flat(params)

    return simulate(2, rank)[0]


@pytest.mark.parametrize("kind", CLASSES)
def test_left_out_it_is_one_and_any_zero_turns_it_off(kind):
    own = {"freeze_step": 2} if kind in COMPRESSED else {}
    silent, off = config(own, kind), config(own | {"max_grad_norm": 0}, kind)
    clipped, unclipped = with_a_spike(silent), with_a_spike(off)
    assert not torch.equal(clipped, unclipped)
    assert_identical([clipped, with_a_spike(silent | {"gradient_clipping": 1.0})])
    assert_identical(
        [unclipped, *(with_a_spike(silent | {"gradient_clipping": v}) for v in (0, None))]
    )
    assert_identical([unclipped, *(with_a_spike(silent, max_grad_norm=v) for v in (0, None))])


def test_it_yields_to_a_scripts_own_limit():
    silent = config({"freeze_step": 2})
    own = with_a_spike(silent, 500)
    assert_identical([own, with_a_spike(silent | {"gradient_clipping": 0}, 500)])
    assert not torch.equal(own, with_a_spike(silent))


@pytest.mark.parametrize("top", [{}, {"gradient_clipping": 0}, {"gradient_clipping": 1.0}])
def test_what_check_prints_yields_only_where_the_config_does(top):
    printed = resolved(load_config(config(**top)))
    assert printed.get("gradient_clipping") == top.get("gradient_clipping")
    assert load_config(printed).default_max_norm == (0 if top else 1)


def test_ranks_must_agree_on_it():
    sources = config(), config(gradient_clipping=0)
    with pytest.raises(ValueError, match=r"differ in gradient_clipping: 1\.0 on rank 0"):
        simulate(2, lambda t: from_config(parameters(), sources[t.rank], process_group=t))


def test_the_trainer_and_its_baseline_clip(tmp_path):
    def losses(name, **top):
        (out := tmp_path / name).mkdir()
        (out / "short.json").write_text(json.dumps(config(train_batch_size=1, **top)))
        records = simulated(out, "a", 3, compare=True)
        return [record["loss"] for record in records if record["step"] == 3]

    silent, off = losses("silent"), losses("off", gradient_clipping=0)
    assert silent == losses("given", gradient_clipping=1.0)
    assert silent[0] == silent[1] != off[0] == off[1]


def test_a_run_that_began_without_clipping_is_told_of_the_default(tmp_path):
    def claim(resume, **top):
        (file := tmp_path / "short.json").write_text(json.dumps(config(train_batch_size=1, **top)))
        return folder.claim(job.prepare(file, TEXT, tmp_path, 1, 1, 0, False, resume))

    on_threads(claim(False, gradient_clipping=0), "a")
    with pytest.warns(
        CompressedOptimWarning,
        match=r'max_grad_norm was 0\.0, and is now 1\.0.*"gradient_clipping": 0',
    ):
        claim(True)
