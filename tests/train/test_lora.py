"""--lora, on two sites that each have their own data; and the example of LoRA under TRL."""

import json
import shutil
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from compressed_optim.cli.train import folder, job
from tests.helpers import assert_identical, on_gloo
from tests.train.lora_runs import on_each_rank
from tests.train.runs import call_main, metrics, on_threads, write_config
from tests.train.samples import conversation, save_chat_model, write

ADAPTER = 7 * 2 * (16 + 16)  # linear layers, the rank, and each one's inputs and outputs
WEIGHTS = "model/adapter_model.safetensors"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    save_chat_model((home := tmp_path_factory.mktemp("lora")) / "base")
    write_config(home, params={"lr": 0.02, "freeze_step": 3}, train_batch_size=4)
    for site, count in zip("abc", (20, 30, 40), strict=True):
        talks = (conversation(f"{n}?", f"site {site}") for n in range(count))
        write(home / f"{site}.jsonl", [{"messages": t, "about": str(t)} for t in talks])
    return home


@pytest.fixture(scope="module")
def ranks(home):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
            patch.setenv(name, "1")
        return on_gloo(2, partial(on_each_rank, home))


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def adapter(home, ranks):
    return home / "disk-0/whole/model"


def prepare(home, model, out=None, **flags):
    files = home / "short.json", home / "a.jsonl", out
    return job.prepare(*files, 1, 1, 0, False, model=str(model), window=40, **flags)


def test_it_learns_and_sends_and_saves_only_the_adapter(home, ranks):
    records = metrics(out := home / "disk-0/whole")
    assert records[-1]["validation_loss"] < records[0]["loss"] - 0.5
    assert f"({ADAPTER} in its adapter)" in ranks[0]["whole"]
    last = records[-2]["bytes_sent"] - records[-3]["bytes_sent"]
    assert 8 * last / records[-2]["bits_per_parameter"] == pytest.approx(ADAPTER)
    assert sum(tensor.numel() for tensor in load_file(out / WEIGHTS).values()) == ADAPTER
    (shared,) = out.glob("checkpoints/*/*/shared.pt")
    assert b"lora_A" in shared.read_bytes()
    assert b"embed_tokens" not in shared.read_bytes()


def test_each_site_trains_on_its_own_data_and_rank_0_says_what_each_read(home, ranks):
    assert metrics(home / "disk-0/whole")[0]["loss"] != metrics(home / "disk-0/same")[0]["loss"]
    assert "a.jsonl: 20 conversation(s)" in ranks[0]["whole"]
    assert "b.jsonl: 30 conversation(s)" in ranks[0]["whole"]
    assert (ranks[0]["same data"].count("Read "), ranks[1]["whole"].count("Read ")) == (1, 0)
    assert "ranks differ in their text" in ranks[0]["small GPT"]


def test_sites_resume_bit_for_bit_and_may_be_joined_but_not_all_replaced(home, ranks):
    whole, parts = (load_file(home / out / WEIGHTS) for out in ("disk-0/whole", "disk-1/parts"))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)
    assert "new to the run" not in ranks[0]["resumed"]
    assert "The data of rank(s) [1] is new to the run." in ranks[0]["new site"]
    assert all("the text's checksum was" in rank["all new"] for rank in ranks)


@pytest.mark.parametrize("rank", [None, 2], ids=["merged", "trained further"])
def test_peft_and_the_trainer_load_the_same_model_from_its_folder(home, adapter, tmp_path, rank):
    tokens = torch.arange(9)[None]
    expected = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)(tokens).logits
    prepared = prepare(home, adapter, tmp_path, lora=rank)
    torch.testing.assert_close(prepared.pretrained.load()(tokens), expected, atol=1e-4, rtol=0)
    assert not torch.allclose(prepare(home, home / "base").pretrained.load()(tokens), expected)
    on_threads(folder.claim(prepared), "a")
    assert (tmp_path / WEIGHTS).exists() == bool(rank)
    assert not torch.equal(prepare(home, tmp_path / "model").pretrained.load()(tokens), expected)


def test_a_resume_needs_the_same_rank(home, adapter):
    with pytest.raises(ValueError, match="--lora was 2, and is now not set"):
        folder.claim(prepare(home, home / "base", adapter.parent, resume=True))


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("--lora 2", "--lora needs a --model"),
        ("--model base --lora 0", "--lora must be at least 1"),
        ("--model base --lora 17", "more than the model's width of 16"),
        ("--model disk-0/whole/model --lora 4", "is an adapter of rank 2"),
        ("--model orphan", "orphan: its base model /absent: is neither a folder"),
        ("--model partial", "partial: its adapter cannot be loaded"),
    ],
)
def test_bad_input_gets_one_line(home, adapter, arguments, problem):
    for name in ("orphan", "partial"):
        shutil.copytree(adapter, home / name, dirs_exist_ok=True)
    config = json.loads((file := home / "orphan/adapter_config.json").read_text())
    file.write_text(json.dumps(config | {"base_model_name_or_path": "/absent"}))
    some = dict(list(load_file(adapter.parent / WEIGHTS).items())[1:])
    save_file(some, home / "partial/adapter_model.safetensors")
    result = call_main(home, "train", "--data", "a.jsonl", *arguments.split())
    (line,) = result.stderr.splitlines()
    assert (result.returncode, problem in line) == (2, True), line


def test_the_trl_example_learns_with_compressed_steps_and_saves_its_adapter(home, ranks):
    assert_identical([rank["TRL"]["adapter"] for rank in ranks])
    run = ranks[0]["TRL"]
    assert run["losses"][-1] < run["losses"][0] - 0.3
    assert run["stats"]["phase"] == "compressed"
    saved = load_file(home / "runs/trl/adapter_model.safetensors")
    assert sum(tensor.numel() for tensor in saved.values()) == len(run["adapter"])
