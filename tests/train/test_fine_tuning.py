"""--model, with a tiny GPT-2 that has dropout and tied weights. Two processes make most runs."""

import contextlib
import functools
import io
import json
import os
import pickle
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

from compressed_optim.checkpoints.ranks import Ranks
from compressed_optim.cli.launch.task import World
from compressed_optim.cli.train import folder, job
from compressed_optim.cli.train.board import Board
from compressed_optim.cli.train.command import Training
from compressed_optim.cli.train.learner import Learner
from compressed_optim.comm.connect import connect
from compressed_optim.warnings import CompressedOptimWarning
from tests.conftest import ROOT
from tests.helpers import on_gloo
from tests.train.runs import TEXT, call_main, events, metrics, on_threads, write_config

WORDS = sorted(set(TEXT.read_text().split()))
FIRST_WORD = 2**15  # so that no word's token fits in 16 bits
POSITIONS, STEPS = 8, 10
SMALL = {"vocab_size": FIRST_WORD + len(WORDS), "bos_token_id": 0, "eos_token_id": 0}


def tokenizer():
    names = ["<end>", "<unknown>", *(f"<{number}>" for number in range(2, FIRST_WORD)), *WORDS]
    vocabulary = {name: number for number, name in enumerate(names)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")


def gpt2(seed=0, **changes):
    torch.manual_seed(seed)
    shape = {"n_positions": POSITIONS, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL | shape | changes))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home, words = tmp_path_factory.mktemp("fine-tuning"), tokenizer()
    shape = SMALL | {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": POSITIONS}
    shape |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    for name, model in {
        "tiny": gpt2().bfloat16(),
        "other": gpt2(seed=1),
        "narrow": gpt2(vocab_size=100),
        "bert": transformers.BertForMaskedLM(transformers.BertConfig(**shape)),
        "headless": transformers.LlamaModel(transformers.LlamaConfig(**shape)),
        "llama": transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape)),
    }.items():
        model.save_pretrained(home / name)
        words.save_pretrained(home / name)

    # As in distilgpt2's file, no tensor starts on a whole float.
    stored = (file := home / "llama" / "model.safetensors").read_bytes()
    size = int.from_bytes(stored[:8], "little")
    header, tensors = stored[8 : 8 + size] + b" ", stored[8 + size :]
    file.write_bytes(len(header).to_bytes(8, "little") + header + tensors)

    def copy(name, without="none", **changes):
        shutil.copytree(home / "tiny", home / name, ignore=shutil.ignore_patterns(without))
        config = home / name / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))

    copy("moved")
    copy("attentive", output_attentions=True)
    copy("mute", without="tokenizer*")
    copy("hollow", without="*.safetensors")
    copy("steady", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    copy("quantized", quantization_config={"quant_method": "gptq", "bits": 4})
    own_code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    copy("custom", model_type="custom", auto_map=own_code)
    copy("optional", auto_map=own_code)
    for name in ("custom", "optional"):
        (home / name / "own.py").write_text("raise SystemExit('the code of the model was run')")
    transformers.BartConfig().save_pretrained(home / "bart")
    transformers.ViTConfig().save_pretrained(home / "vit")
    (home / "few.txt").write_text("the License")
    for name, top in {"fp32": {}, "bf16": {"bf16": {"enabled": True}}}.items():
        write_config(
            home, f"{name}.json", {"lr": 0.03, "freeze_step": 3}, train_batch_size=4, **top
        )
    fp16 = {"enabled": True, "initial_scale_power": 8}
    write_config(home, "fp16.json", {"lr": 0.03, "freeze_step": 3}, train_batch_size=4, fp16=fp16)
    (home / "text").write_text(" ".join(TEXT.read_text().split()[:40] * 8))
    return home


def prepare(out="unused", steps=STEPS, config="fp32.json", model="tiny", compare=False, **flags):
    paths = (Path(name) for name in (config, "text", out))
    return job.prepare(*paths, steps, 2, 0, compare, model=model, **flags)


def make_runs(home):
    os.chdir(home)
    cpu = torch.device("cpu")
    world = World("test", connect(None, "gloo", cpu), cpu)

    def run(out, terminated_in=None, **flags):
        def step(self, number, real=Learner.step):
            if number == terminated_in and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
            return real(self, number)

        resumes = flags.get("resume")
        with pytest.warns(CompressedOptimWarning) if resumes else contextlib.nullcontext():
            prepared = folder.claim(prepare(out, **flags), Ranks(world.group()))
        task = pickle.loads(pickle.dumps(Training(replace(prepared, plot=False), "cpu", None)))
        torch.seed()  # as in a new process
        with mock.patch.object(Learner, "step", step):
            return task.run(world)

    both = {"compare": True, "tensorboard": True}
    with contextlib.redirect_stdout(io.StringIO()) as said:
        statuses = [
            run("whole", **both),
            run("parts", steps=6, terminated_in=5, **both),
            run("parts", steps=7, resume=True, **both),
        ]
        if dist.get_rank() == 0:
            (home / "parts/model/README.md").write_text("the user's")
        statuses += [
            run("parts", resume=True, model="moved", **both),
            run("undropped", steps=1, model="steady"),
            run("of-llama", model="llama"),
            *(run(name, steps=4, config=f"{name}.json") for name in ("bf16", "fp16")),
        ]
    return statuses, said.getvalue()


@pytest.fixture(scope="module")
def runs(home):
    return on_gloo(2, functools.partial(make_runs, home))


@pytest.fixture(autouse=True)
def offline_at_home(home, monkeypatch):
    monkeypatch.chdir(home)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def losses(out):
    return [record["loss"] for record in metrics(out)]


@pytest.fixture(scope="module")
def short(home):
    """One rank needs no process of its own, since no other draws from its dropout's generator."""
    with contextlib.chdir(home):
        paths = map(Path, ("fp32.json", "text", "short"))
        on_threads(folder.claim(job.prepare(*paths, 4, 1, 0, False, model="tiny")), "a")
    return home / "short"


def test_a_short_run_learns_and_saves_a_model_that_loads(short):
    assert metrics(short)[-1]["validation_loss"] < losses(short)[0] - 0.3
    model = transformers.AutoModelForCausalLM.from_pretrained(short / "model")
    assert model.num_parameters() == gpt2().num_parameters()


@pytest.mark.slow
def test_it_compresses_and_learns_and_names_the_model(home, runs):
    for out in ("whole", "of-llama"):
        records = metrics(home / out)[:STEPS]
        assert [r["phase"] for r in records] == ["warmup"] * 3 + ["compressed"] * 7
        assert records[-1]["validation_loss"] < records[0]["loss"] - 1
    assert f"\ntiny, a model of {gpt2().num_parameters():,} parameters, 10 steps" in runs[0][1]


@pytest.mark.slow
def test_a_comparison_has_the_same_batches_and_dropout(home, runs):
    both = losses(home / "whole")
    assert both[:4] == both[STEPS : STEPS + 4]
    assert both[0] != losses(home / "undropped")[0]


@pytest.mark.slow
def test_a_run_that_is_terminated_finished_and_extended_is_the_run_that_never_stopped(home, runs):
    assert [statuses for statuses, _ in runs] == [[0, 143, 0, 0, 0, 0, 0, 0]] * 2
    assert losses(home / "parts") == losses(home / "whole")
    for name in ("model", "model-adamw"):
        whole, parts = (load_file(f"{out}/{name}/model.safetensors") for out in ("whole", "parts"))
        torch.testing.assert_close(parts, whole, rtol=0, atol=0)
    assert not list((home / "parts").glob(".*"))
    assert (home / "parts/model/README.md").read_text() == "the user's"


@pytest.mark.slow
def test_tensorboard_has_each_step_of_each_optimizer_once(home, runs):
    for name in ("OneBitAdam", "AdamW"):
        steps, values = zip(*events(home / "parts", name, "loss"), strict=True)
        assert list(steps) == list(range(1, STEPS + 1))
        own = [r["loss"] for r in metrics(home / "parts") if r["optimizer"] == name]
        assert list(values) == pytest.approx(own)


def test_events_that_another_program_wrote_are_kept(tmp_path):
    (theirs := tmp_path / "events.out.tfevents.1.host.2.0").touch()
    for _ in range(2):
        Board(tmp_path, []).close()
    assert theirs.exists()
    assert len(list(tmp_path.iterdir())) == 2


def test_a_run_within_the_folder_of_the_text_is_no_part_of_the_text(home, short, tmp_path):
    shutil.copy(home / "text", tmp_path)
    shutil.copytree(short, tmp_path / "runs" / "earlier")
    corpus = job.prepare(None, tmp_path, None, 1, 2, 0, False, model="tiny").corpus
    assert corpus.checksum == prepare().corpus.checksum


@pytest.mark.slow
def test_the_result_loads_and_has_the_reported_loss_without_dropout(home, runs):
    model = transformers.AutoModelForCausalLM.from_pretrained("whole/model")
    assert model.dtype == torch.float32
    assert model.lm_head.weight is model.transformer.wte.weight
    words = transformers.AutoTokenizer.from_pretrained("whole/model")
    assert words.encode("the License") == tokenizer().encode("the License")
    corpus = prepare().corpus
    windows = corpus.validation(len(corpus.held_out) // POSITIONS)
    logits = model(windows[:, :-1]).logits
    loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), windows[:, 1:])
    assert loss.item() == pytest.approx(metrics(home / "whole")[STEPS - 1]["validation_loss"], 1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.slow
def test_mixed_precision_follows_float32(home, runs, precision):
    mixed, plain = losses(home / precision), losses(home / "whole")[:4]
    assert mixed != plain
    assert mixed == pytest.approx(plain, rel=0.01)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"model": "other"}, '--model was "tiny", and is now "other". Give the --model'),
        ({"model": None, "window": 8}, '--model was "tiny", and is now not set'),
        ({"window": 4}, "--window was 8, and is now 4"),
        ({"resume": False}, "holds a trained model already; add --resume"),
    ],
)
def test_what_would_spoil_a_run_is_named(short, change, problem):
    with pytest.raises(ValueError, match=problem):
        folder.claim(prepare("short", **{"resume": True} | change))


def test_large_tokens_survive_and_each_file_has_an_end(home, tmp_path):
    long = " ".join(WORDS[-3:]) + "\n"  # enough of them for several passages
    (tmp_path / "a").write_text(long * 9000)
    (tmp_path / "b").write_text(long)
    corpus = job.prepare(None, tmp_path, None, 1, 2, 0, False, model="tiny").corpus
    tokens, counts = torch.cat([corpus.train, corpus.held_out]).unique(return_counts=True)
    assert tokens.tolist() == [0, *range(SMALL["vocab_size"] - 3, SMALL["vocab_size"])]
    assert counts.tolist() == [2, 9001, 9001, 9001]


def test_the_defaults_are_those_of_the_example_and_fit_the_model():
    assert json.loads((ROOT / "configs" / "fine_tuning.json").read_text()) == job.FINE_TUNING_CONFIG
    prepared = job.prepare(None, TEXT, None, 1, 2, 0, False, model="tiny")
    assert (prepared.config.params.lr, prepared.corpus.context) == (5e-5, POSITIONS)


def test_a_model_whose_config_asks_for_attentions_can_be_saved(tmp_path):
    prepare(model="attentive").pretrained.load().save(tmp_path)
    assert (tmp_path / "model.safetensors").exists()


def test_a_model_that_can_do_without_its_own_code_does():
    assert prepare(model="optional").pretrained.checksum == prepare().pretrained.checksum


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["nobody/nothing"], "nobody/nothing: is neither a folder nor a model"),
        (["./absent"], "./absent: is neither a folder nor a model"),
        ([""], "--model is empty"),
        (["few.txt"], "few.txt: is not a folder"),
        (["."], "has no config.json"),
        (["mute"], "mute: has no tokenizer"),
        (["hollow"], "hollow: its weights cannot be loaded"),
        (["narrow"], "the model has only 100 tokens"),
        (["bert"], "sees the tokens that it is to predict"),
        (["bart"], "its type is bart"),
        (["vit"], "its type is vit"),
        (["headless"], "its weights lack lm_head.weight"),
        (["quantized"], "quantized: is quantized"),
        (["custom"], "custom: needs code of its own, which is never run"),
        (["tiny", "--window", "9"], "--window is 9, but tiny has only 8 positions"),
        (["tiny", "--window", "0"], "--window must be at least 1"),
        (["tiny", "--data", "few.txt"], "few.txt: has 3 tokens, and training needs at least 108"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(home, arguments, problem):
    result = call_main(home, "train", "--data", "text", "--model", *arguments)
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert problem in line
    assert not (home / "runs").exists()


@pytest.mark.parametrize(
    ("extra", "module", "importer", "arguments"),
    [
        ("transformers", "transformers", "pretrained", ["--model", "tiny"]),
        ("tensorboard", "torch.utils.tensorboard", "board", ["--tensorboard"]),
        ("wandb", "wandb", "wandb_run", ["--wandb"]),
        ("lora", "peft", "lora", ["--model", "tiny", "--lora", "2"]),
    ],
)
def test_a_missing_extra_is_named(home, monkeypatch, extra, module, importer, arguments):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"compressed_optim.cli.train.{importer}", raising=False)
    result = call_main(home, "train", "--data", "text", *arguments)
    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert f'pip install ".[{extra}]"' in line
