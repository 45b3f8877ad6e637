"""The work that every peer in the speed benchmark does: FedAvg on noisy MNIST.

It imports nothing from lipfed_flwr, so that no peer pays for our imports or gains from our code.
If `$BENCHMARK_TABLE` names a CSV file, the work is a logistic regression on its sites instead.
"""

import argparse
import functools
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

CLIENTS = 10
NOISE_STDS = (0.4, 0.5, 0.7, 1.0, 1.5)
ROUNDS = 15
LOCAL_EPOCHS = 2
BATCH_SIZE = 256
LEARNING_RATE = 0.03
MOMENTUM = 0.9
WEIGHT_DECAY = 1e-4
MAX_GRADIENT_NORM = 2.0
SEED = 0

if TABLE := os.environ.get("BENCHMARK_TABLE"):  # numbers, then the label, then the site from 0
    ROWS = np.loadtxt(TABLE, np.float32, delimiter=",", skiprows=1)
    CLIENTS, LOCAL_EPOCHS, BATCH_SIZE = int(ROWS[:, -1].max()) + 1, 1, 128
    LEARNING_RATE = 1.0  # without the server's momentum it takes this to converge in as many rounds

TRAIN, TEST = "train", "t10k"  # as MNIST's files are named

Examples = tuple[Tensor, Tensor]  # images and labels


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--share", type=float, default=1.0, help="fraction of the data to use")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--processes",
        type=int,
        choices=range(1, CLIENTS + 1),
        default=min(cores, CLIENTS),
        help="clients that work at once, on one thread each (default: one per core)",
    )
    return parser


def report(accuracies: list[float]) -> None:
    print(f"accuracy {sum(accuracies) / len(accuracies):.4f}")


@functools.cache
def read_mnist(split: str, share: float) -> Examples:
    """The first `share` of a split, with the pixels still as bytes."""
    folder = Path(os.environ["LIPFED_DATA_DIR"], "MNIST", "raw")
    labels = np.fromfile(folder / f"{split}-labels-idx1-ubyte", np.uint8, offset=8)
    count = round(share * len(labels))
    file = folder / f"{split}-images-idx3-ubyte"
    side = int(np.fromfile(file, ">u4", 4)[3])
    pixels = torch.from_numpy(np.fromfile(file, np.uint8, count * side**2, offset=16))
    return pixels.view(count, 1, side, side), torch.from_numpy(labels[:count]).long()


def raw_examples(client: int, split: str, share: float) -> Examples:
    """An equal share of each label for training, and all the images for testing."""
    pixels, labels = read_mnist(split, share)
    if split == TEST:
        return pixels, labels
    dealt = labels.argsort(stable=True)[client::CLIENTS]
    return pixels[dealt], labels[dealt]


def draw_noise(client: int, split: str, shape: torch.Size) -> Tensor:
    std = NOISE_STDS[client % len(NOISE_STDS)]
    return torch.empty(shape).normal_(std=std, generator=generator("noise", client, split))


@functools.cache
def examples(client: int, split: str, share: float, device: str) -> Examples:
    """A client's noisy examples, made once in each process that asks for them."""
    if TABLE:
        features, labels = table_examples(client, split)
        return features.to(device), labels.to(device)
    pixels, labels = raw_examples(client, split, share)
    images = draw_noise(client, split, pixels.shape)
    # In pieces, since adding bytes to floats makes a temporary copy of them as floats.
    for noise, clean in zip(images.split(BATCH_SIZE), pixels.split(BATCH_SIZE), strict=True):
        noise.add_(clean, alpha=1 / 255)
    return images.to(device), labels.to(device)


@functools.cache
def standard_table() -> Examples:
    values = torch.from_numpy(ROWS[:, :-2])
    return (values - values.mean(0)) / values.std(0), torch.from_numpy(ROWS[:, -2]).long()


def table_examples(client: int, split: str) -> Examples:
    """The sites take turns in the file, and a fifth of each one's rows is for testing."""
    features, labels = (column[client::CLIENTS] for column in standard_table())
    rows = slice(len(labels) // 5) if split == TEST else slice(len(labels) // 5, None)
    return features[rows].contiguous(), labels[rows].contiguous()


@functools.cache
def untransformed_examples(client: int, split: str, share: float) -> tuple[Tensor, Tensor, Tensor]:
    """The pixels, noise and labels of `examples`, for a loader that joins them one by one."""
    pixels, labels = raw_examples(client, split, share)
    return pixels, draw_noise(client, split, pixels.shape), labels


def generator(*purpose: object) -> torch.Generator:
    """Random numbers that depend on their purpose alone, so that all peers draw the same."""
    return torch.Generator().manual_seed(zlib.crc32(repr((SEED, *purpose)).encode()))


def epochs_of(round_index: int, epochs: int = LOCAL_EPOCHS) -> range:
    return range(round_index * epochs, (round_index + 1) * epochs)


def training_order(size: int, client: int, epoch: int) -> Tensor:
    return torch.randperm(size, generator=generator("order", client, epoch))


def training_batches(
    data: Examples, client: int, epochs: Iterable[int], size: int = BATCH_SIZE
) -> Iterator[Examples]:
    images, labels = data
    for epoch in epochs:
        for rows in training_order(len(labels), client, epoch).to(labels.device).split(size):
            yield images.index_select(0, rows), labels.index_select(0, rows)


def scoring_batch_size(device: str) -> int:
    """Small enough for a processor's cache, or large enough to keep a GPU busy."""
    return 256 if device == "cpu" else 10_000


def scoring_batches(data: Examples) -> Iterator[Examples]:
    images, labels = data
    size = scoring_batch_size(images.device.type)
    return zip(images.split(size), labels.split(size), strict=True)


def lenet(device: str) -> nn.Sequential:
    """The initial model. Pooling before ReLU and channels_last change its speed, not its values."""
    torch.default_generator.manual_seed(SEED)
    return nn.Sequential(
        nn.Conv2d(1, 6, 5), nn.MaxPool2d(2), nn.ReLU(),
        nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU(),
        nn.Flatten(),
        nn.Linear(256, 120), nn.ReLU(),
        nn.Linear(120, 84), nn.ReLU(),
        nn.Linear(84, 10),
    ).to(device, memory_format=torch.channels_last)  # fmt: skip


def vgg(device: str) -> nn.Sequential:
    torch.default_generator.manual_seed(SEED)
    layers: list[nn.Module] = []
    for inputs, outputs in ((1, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)]
        layers += [nn.MaxPool2d(2, ceil_mode=True), nn.GroupNorm(4, outputs), nn.ReLU()]
    layers += [nn.Flatten(), nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*layers).to(device, memory_format=torch.channels_last)


def resnet18(device: str) -> nn.Module:
    """It stays channels-first, which is the faster layout for it on a CPU."""
    from torchvision import models

    torch.default_generator.manual_seed(SEED)
    model: nn.Module = models.resnet18(num_classes=10)
    model.conv1 = nn.Conv2d(1, 64, 7, stride=2, padding=3, bias=False)
    nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
    return model.to(device)


def small_model(device: str) -> nn.Sequential:
    """The model of the work that every peer knows."""
    if not TABLE:
        return lenet(device)
    nn.init.zeros_((linear := nn.Linear(ROWS.shape[1] - 2, 2)).weight)
    nn.init.zeros_(linear.bias)
    return nn.Sequential(linear).to(device)


MODELS = {"lenet": lenet, "vgg": vgg, "resnet18": resnet18}


class SGD:
    """PyTorch's fused SGD. Building a torch.optim.SGD would spend seconds importing the compiler."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float = LEARNING_RATE,
        momentum: float = MOMENTUM,
        weight_decay: float = WEIGHT_DECAY,
    ) -> None:
        self.parameters = list(parameters)
        self.velocities: list[Tensor | None] = [None] * len(self.parameters)
        self.param_groups = [{"lr": lr, "momentum": momentum, "weight_decay": weight_decay}]

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        gradients = [parameter.grad for parameter in self.parameters]
        sgd(
            self.parameters, gradients, self.velocities, **self.param_groups[0],
            fused=True, dampening=0.0, nesterov=False, maximize=False,
        )  # fmt: skip


def train(model: nn.Module, batches: Iterable[Examples]) -> None:
    """One client's round. The optimizer is new, so momentum starts from zero."""
    optimizer = SGD(model.train().parameters())
    for images, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        nn.utils.clip_grad_norm_(optimizer.parameters, MAX_GRADIENT_NORM, foreach=True)
        optimizer.step()


@torch.inference_mode()
def score(model: nn.Module, batches: Iterable[Examples]) -> float:
    """The accuracy, read from the device once."""
    model.eval()
    hits = torch.cat([model(images).argmax(1) == labels for images, labels in batches])
    return int(hits.sum()) / len(hits)
