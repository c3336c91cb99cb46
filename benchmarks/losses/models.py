"""The models and their data. Called with a batch, a model returns its logits."""

import functools
import gzip
import sysconfig
import tempfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from compressed_optim.cli.train import job
from compressed_optim.cli.train.data import VOCABULARY, load_corpus
from compressed_optim.cli.train.model import GPT

CONTEXT, CLASSES = 32, 10
PRETRAINED = "timm/resnet18.a1_in1k"
IMAGES = Path("/usr/share/datasets/fashion-mnist")
IMAGE_FILES = [
    f"{part}-{kind}-ubyte.gz"
    for part in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]

Batch = tuple[Tensor, Tensor]  # inputs and labels


class Data(NamedTuple):
    train: Batch
    held_out: Batch


class Task(NamedTuple):
    title: str
    network: Callable[[int], nn.Module]  # from a seed
    images: bool
    steps: int
    batch: int  # over all ranks
    held_out: int
    lr: float  # AdamW's best, by factors of two
    lamb_lr: float
    texts: int = 1  # kinds, each of which has its own part of every batch


@functools.cache
def text(held_out: int) -> Data:
    corpus = load_corpus(None, CONTEXT)
    return _windows(corpus.train, corpus.validation(held_out))


@functools.cache
def four_texts(held_out: int) -> Data:
    """Python, English, C++ and YAML, one after the other. Each is about a quarter of the tokens."""
    packages, stdlib = Path(torch.__file__).parents[1], Path(sysconfig.get_path("stdlib"))
    files = [
        sorted(stdlib.glob("*.py")),
        sorted(packages.glob("torch/include/c10/core/*.h")),
        [packages / "torchgen/packaged/ATen/native/native_functions.yaml"],
    ]
    kinds = ["".join(path.read_text(encoding="utf-8") for path in paths) for paths in files]
    kinds.insert(1, "".join(topics.values()))
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write("".join(kind[: min(map(len, kinds))] for kind in kinds))
        file.flush()
        corpus = load_corpus(Path(file.name), CONTEXT)
    return _windows(corpus.train, corpus.validation(held_out))


def _windows(tokens: Tensor, validation: Tensor) -> Data:
    train = tokens.long().unfold(0, CONTEXT + 1, 1)
    return Data((train[:, :-1], train[:, 1:]), (validation[:, :-1], validation[:, 1:]))


def data_of(task: Task, images: Path) -> Data:
    if task.images:
        return fashion_mnist(images, task.held_out)
    return (text if task.texts == 1 else four_texts)(task.held_out)


@functools.cache
def fashion_mnist(folder: Path, held_out: int) -> Data:
    def read(name: str, header: int) -> Tensor:
        contents = gzip.decompress((folder / name).read_bytes())
        return torch.tensor(np.frombuffer(contents, np.uint8, offset=header))

    def part(images: str, labels: str, count: int | None = None) -> Batch:
        pixels = read(images, 16).view(-1, 1, 28, 28)[:count].float()
        return pixels.sub_(73).div_(90), read(labels, 8)[:count].long()  # mean 0, variance 1

    train_images, train_labels, test_images, test_labels = IMAGE_FILES
    return Data(part(train_images, train_labels), part(test_images, test_labels, held_out))


def loss(network: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    """In float32, because processors without bfloat16 take three times as long under autocast."""
    return F.cross_entropy(network(inputs).flatten(0, -2), labels.flatten())


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


def _head(width: int) -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))


def convnet(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    layers: list[nn.Module] = []
    for inputs, width, stride in (1, 16, 2), (16, 32, 1), (32, 64, 2), (64, 128, 2), (128, 128, 2):
        layers += [_convolution(inputs, width, 3, stride), nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers, _head(128))


class Residual(nn.Module):
    """Its parts have the names that the pretrained weights have."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = (
            _convolution(inputs, width, 3, width // inputs),
            nn.BatchNorm2d(width),
        )
        self.conv2, self.bn2 = _convolution(width, width, 3, 1), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential()
        if width != inputs:
            self.downsample.extend([_convolution(inputs, width, 1, 2), nn.BatchNorm2d(width)])

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.downsample(x) + self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))))


def pretrained_resnet(seed: int) -> nn.Module:
    """ResNet-18 with a new head, and without its last stage, which would see one pixel."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    torch.manual_seed(seed)
    parts = OrderedDict(
        conv1=_convolution(1, 64, 7, 2),
        bn1=nn.BatchNorm2d(64),
        pool=nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
    )
    for stage, (inputs, width) in enumerate([(64, 64), (64, 128), (128, 256)], start=1):
        parts[f"layer{stage}"] = nn.Sequential(Residual(inputs, width), Residual(width, width))
    body = nn.Sequential(parts)
    weights = load_file(hf_hub_download(PRETRAINED, "model.safetensors"))
    weights["conv1.weight"] = weights["conv1.weight"].sum(1, keepdim=True)  # grey has one channel
    body.load_state_dict({name: weights[name] for name in body.state_dict()})
    return nn.Sequential(body, _head(256))


def gpt(seed: int) -> nn.Module:
    return GPT(VOCABULARY, CONTEXT, width=240, layers=3, seed=seed)


def trainers_gpt(seed: int) -> nn.Module:
    return GPT(VOCABULARY, CONTEXT, job.WIDTH, job.LAYERS, seed)


TASKS = {
    "gpt": Task("GPT from scratch", gpt, False, 1000, 16, 512, 1e-3, 8e-3),
    "gpt-four-texts": Task("GPT on four kinds of text", gpt, False, 1000, 16, 2048, 1e-3, 8e-3, 4),
    "gpt-large-batch": Task("GPT, 2,048 tokens a step", gpt, False, 1000, 64, 512, 2e-3, 8e-3),
    "trainer-gpt": Task("The trainer's GPT", trainers_gpt, False, 1000, 16, 2048, 2e-3, 8e-3),
    "resnet": Task("ResNet, fine-tuned", pretrained_resnet, True, 400, 32, 10_000, 2e-3, 2e-3),
    "convnet": Task("ConvNet from scratch", convnet, True, 1000, 64, 10_000, 1.6e-2, 1.6e-2),
}
