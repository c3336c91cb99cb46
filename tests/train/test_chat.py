"""Conversations go through the model's chat template, and only the answers have a loss."""

import itertools

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from compressed_optim.cli.train import chat, folder, job
from compressed_optim.cli.train.data import load_corpus
from compressed_optim.cli.train.documents import Conversation
from tests.train.runs import metrics, on_threads, write_config
from tests.train.samples import CHATML, chat_tokenizer, conversation, rows, save_chat_model, write

TOKENIZER = chat_tokenizer()
REASONING = chat_tokenizer(
    CHATML.replace(
        "{{ m.content }}", "{{ '<think/>' if loop.last and m.role != 'user' }}{{ m.content }}"
    )
)
TALKS = [conversation(f"{n}?", "größer " * (n % 3) + "ja") for n in range(30)]
TURN = st.text("aö \n", max_size=6).map("x{}".format)


def answers(tokens):
    runs = itertools.groupby(tokens.tolist(), lambda token: token >= 0)
    return [TOKENIZER.decode(list(run)) for has_loss, run in runs if has_loss]


def talks(path, conversations=TALKS):
    return write(path, rows(conversations, "messages"))


@given(st.lists(TURN, min_size=2, max_size=5), st.sampled_from([TOKENIZER, REASONING]))
def test_the_tokens_are_the_templates_and_the_loss_is_on_each_answer_and_its_end(turns, tokenizer):
    messages = [{"role": "system", "content": "x"}, *conversation(*turns)]
    tokens = chat.encoded(Conversation("here", messages), tokenizer)
    assert [max(n, ~n) for n in tokens] == tokenizer.apply_chat_template(messages)["input_ids"]
    found = [answer.removeprefix("<think/>") for answer in answers(tokens)]
    assert found == [f"{turn}</s>\n" for turn in turns[1::2]]


def test_the_tokens_do_not_depend_on_the_day():
    dated = chat_tokenizer("{{ strftime_now('%d %b %Y') }}" + CHATML)
    tokens = chat.encoded(Conversation("here", TALKS[0]), dated)
    assert dated.decode([max(n, ~n) for n in tokens]).startswith("01 Jan 2025<s>")


def test_every_format_gives_the_same_conversations(tmp_path):
    paths = [talks(tmp_path / f"d.{kind}") for kind in ("jsonl", "json", "csv", "parquet")]
    typed = paths[0].read_text().replace('"assistant"', '"Assistant "')
    paths[0].write_text(typed)
    assert len({load_corpus(path, 60, TOKENIZER).checksum for path in paths}) == 1


def test_each_window_is_one_conversation_and_those_without_a_loss_are_counted(tmp_path):
    odd = [
        conversation("no answer"),
        conversation("?" * 50, "late"),
        [],
        conversation("", "a" * 50),
    ]
    corpus = load_corpus(talks(tmp_path / "d.jsonl", TALKS + odd), 48, TOKENIZER)
    drawn = {tuple(w.tolist()) for w in corpus.batch(999, torch.Generator())}
    held_out = {tuple(w.tolist()) for w in corpus.validation(9)}
    assert (len(drawn), len(held_out), drawn & held_out) == (28, 3, set())
    assert {window[0] for window in drawn} == {~TOKENIZER.bos_token_id}
    assert corpus.summary.splitlines()[2:] == [
        'Left out 1 row(s): with no "assistant" message.',
        "Left out 1 row(s): whose first answer lies beyond the --window of 48.",
        "Left out 1 row(s): empty.",
        "Cut 1 conversation(s) short; a longer --window would keep more.",
    ]
    assert "31 conversation(s)" in corpus.summary


@pytest.mark.parametrize(
    ("tokenizer", "window", "problem"),
    [
        (None, 60, "need a --model that has a chat template"),
        (chat_tokenizer(None), 60, "need a --model that has a chat template"),
        (chat_tokenizer("{{ raise_exception('no users') }}"), 60, r"line 1 .*\(no users\)"),
        (TOKENIZER, 5, r"has 0 conversation\(s\) .* 30 row\(s\) whose first answer lies beyond"),
    ],
)
def test_conversations_that_cannot_be_trained_on_are_named(tmp_path, tokenizer, window, problem):
    with pytest.raises(ValueError, match=problem):
        load_corpus(talks(tmp_path / "d.jsonl"), window, tokenizer)


@pytest.mark.parametrize("name", ["a.csv", "z.csv"])
def test_text_and_conversations_are_not_mixed(tmp_path, name):
    talks(tmp_path / "d.jsonl")
    write(tmp_path / name, rows())
    with pytest.raises(ValueError, match="one kind or the other"):
        load_corpus(tmp_path, 60, TOKENIZER)


def test_the_loss_is_that_of_transformers_on_the_answers_however_the_batch_is_split(tmp_path):
    model, data, out = save_chat_model(tmp_path / "m"), talks(tmp_path / "d.csv"), tmp_path / "out"
    write_config(tmp_path, train_batch_size=6, gradient_accumulation_steps=3)
    prepared = job.prepare(tmp_path / "short.json", data, out, 1, 1, 0, False, model=model)
    on_threads(folder.claim(prepared), "a")
    batch = prepared.corpus.batch(6, torch.Generator().manual_seed(0))
    for key, name, windows in (
        ("loss", model, batch),
        ("validation_loss", out / "model", prepared.corpus.validation(3)),
    ):
        network = transformers.AutoModelForCausalLM.from_pretrained(name)
        loss = network(windows.maximum(~windows), labels=windows.where(windows >= 0, -100)).loss
        assert metrics(out)[0][key] == pytest.approx(loss.item(), rel=1e-5)
