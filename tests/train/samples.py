"""Documents in each format, and a tiny chat model."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet
import tokenizers
import torch
import transformers

DOCUMENTS = [f'Zeile {n}: "größer", als\n{n % 7}.' for n in range(60)]
CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
_PACKERS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def rows(documents=DOCUMENTS, column="text"):
    return [{"id": number, column: each} for number, each in enumerate(documents)]


def write(path, rows, *, windows=False):
    """In the format that the name says, and perhaps with a byte-order mark and CRLF."""
    kind, *compression = path.suffixes
    text, sink = io.StringIO(), io.BytesIO()
    if kind == ".parquet":
        pa.parquet.write_table(pa.Table.from_pylist(rows), sink, row_group_size=7)
    elif kind == ".arrow":
        with pa.ipc.new_stream(sink, (table := pa.Table.from_pylist(rows)).schema) as stream:
            stream.write(table)
    elif kind == ".json":
        json.dump(rows, text, indent=1, ensure_ascii=not windows)
    elif kind == ".jsonl":
        text.writelines(json.dumps(row, ensure_ascii=not windows) + "\n" for row in rows)
    else:
        table = csv.writer(text, delimiter="," if kind == ".csv" else "\t", lineterminator="\n")
        table.writerow(rows[0])
        table.writerows([json.dumps(v) if type(v) is list else v for v in r.values()] for r in rows)
    text = "\ufeff" + text.getvalue().replace("\n", "\r\n") if windows else text.getvalue()
    data = sink.getvalue() or text.encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_PACKERS[compression[0]](data) if compression else data)
    return path


def conversation(*turns):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)]


def chat_tokenizer(template=CHATML):
    """It has a token for each byte."""
    names = ["</s>", "<s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({s: n for n, s in enumerate(names)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="</s>", bos_token="<s>", chat_template=template
    )


def save_chat_model(folder):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 64}
    shape |= {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
    config = transformers.LlamaConfig(vocab_size=258, bos_token_id=1, eos_token_id=0, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    return str(folder)
