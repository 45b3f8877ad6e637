"""Stock Flower, for timing a deployed round: FedAvg with fit and evaluate on three nodes.

The server appends time.time() to the file `out` before round one and after each round.
A Flower app runs from a bundle of its own folder, so this one cannot import ../peers/work.py.
"""

import os
import time
from pathlib import Path

import numpy as np
import torch
from flwr.app import Context
from flwr.client import Client, ClientApp, NumPyClient
from flwr.common import Metrics, NDArrays, Scalar, ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from torch import Tensor, nn
from torch.optim.sgd import sgd

NODES = 3
TRAIN_SIZE = 2000
TEST_SIZE = 1000
BATCH_SIZE = 64

Config = dict[str, Scalar]


def lenet() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 6, 5), nn.MaxPool2d(2), nn.ReLU(),
        nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU(),
        nn.Flatten(),
        nn.Linear(256, 120), nn.ReLU(),
        nn.Linear(120, 84), nn.ReLU(),
        nn.Linear(84, 10),
    ).to(memory_format=torch.channels_last)  # fmt: skip


@torch.no_grad()
def model_with(arrays: NDArrays) -> nn.Module:
    model = lenet()
    for parameter, array in zip(model.parameters(), arrays, strict=True):
        parameter.copy_(torch.from_numpy(array))
    return model


def arrays_of(model: nn.Module) -> NDArrays:
    return [parameter.numpy(force=True) for parameter in model.parameters()]


def read_mnist(split: str, node: int, size: int) -> tuple[Tensor, Tensor]:
    """Read only this node's rows: each message starts a new process, so nothing can be cached."""
    stem = Path(os.environ["LIPFED_DATA_DIR"], "MNIST", "raw", split)
    first = node * size
    pixels = np.fromfile(f"{stem}-images-idx3-ubyte", np.uint8, size * 784, offset=16 + first * 784)
    labels = np.fromfile(f"{stem}-labels-idx1-ubyte", np.uint8, size, offset=8 + first)
    return torch.from_numpy(pixels).view(size, 1, 28, 28) / 255, torch.from_numpy(labels).long()


class MnistClient(NumPyClient):
    def __init__(self, node: int) -> None:
        self.node = node

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Config]:
        images, labels = read_mnist("train", self.node, TRAIN_SIZE)
        model = model_with(parameters)
        weights = list(model.parameters())
        velocities: list[Tensor | None] = [None] * len(weights)
        for rows in torch.randperm(TRAIN_SIZE).split(BATCH_SIZE):
            model.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            nn.utils.clip_grad_norm_(weights, 2.0, foreach=True)
            # Building a torch.optim.SGD would import the compiler, for seconds in every round.
            with torch.no_grad():
                sgd(
                    weights, [weight.grad for weight in weights], velocities,
                    lr=0.03, momentum=0.9, weight_decay=1e-4,
                    fused=True, dampening=0.0, nesterov=False, maximize=False,
                )  # fmt: skip
        return arrays_of(model), TRAIN_SIZE, {}

    def evaluate(self, parameters: NDArrays, config: Config) -> tuple[float, int, Config]:
        images, labels = read_mnist("t10k", self.node, TEST_SIZE)
        with torch.no_grad():
            logits = model_with(parameters)(images)
        accuracy = int((logits.argmax(1) == labels).sum()) / TEST_SIZE
        return float(nn.functional.cross_entropy(logits, labels)), TEST_SIZE, {"accuracy": accuracy}


def client_fn(context: Context) -> Client:
    torch.set_num_threads(1)
    return MnistClient(int(context.node_config["partition-id"])).to_client()


def server_fn(context: Context) -> ServerAppComponents:
    fits: list[int] = []

    def note_time() -> None:
        with open(str(context.run_config["out"]), "a") as file:
            print(time.time(), file=file)

    def note_start(server_round: int, parameters: NDArrays, config: Config) -> None:
        if server_round == 0:
            note_time()

    def note_fit(replies: list[tuple[int, Metrics]]) -> Metrics:
        fits[:] = [len(replies)]
        return {}

    def note_end(replies: list[tuple[int, Metrics]]) -> Metrics:
        # Flower carries on when nodes fail, and work left out would pass for speed.
        if fits != [NODES] or len(replies) != NODES:
            raise RuntimeError("A node failed, so this round's time means nothing.")
        fits.clear()
        note_time()
        return {"accuracy": sum(float(metrics["accuracy"]) for _, metrics in replies) / NODES}

    torch.manual_seed(0)
    strategy = FedAvg(
        min_fit_clients=NODES,
        min_evaluate_clients=NODES,
        min_available_clients=NODES,
        initial_parameters=ndarrays_to_parameters(arrays_of(lenet())),
        evaluate_fn=note_start,
        fit_metrics_aggregation_fn=note_fit,
        evaluate_metrics_aggregation_fn=note_end,
    )
    rounds = int(context.run_config["rounds"])
    return ServerAppComponents(strategy=strategy, config=ServerConfig(rounds))


client_app = ClientApp(client_fn)
server_app = ServerApp(server_fn=server_fn)
