"""The benchmark's work on stock Flower and Ray: FedAvg, a NumPyClient and one CPU per client."""

import argparse
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Flower and Ray read these as they are imported.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # keeps Ray on loopback, on Linux too
    RAY_worker_niceness="0",  # by default the workers give way to any other load
)

import torch
from flwr.client import ClientApp, NumPyClient
from flwr.common import Metrics, NDArrays, Scalar, ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.simulation import run_simulation
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from experiments.benchmarks.peers import work

Config = dict[str, Scalar]


def arrays_of(model: nn.Module) -> NDArrays:
    return [parameter.numpy(force=True) for parameter in model.parameters()]


class CachedClient(NumPyClient):
    """Takes batches from whole tensors. Their cache is in `work`, where an actor keeps it."""

    def __init__(self, client: int, options: argparse.Namespace) -> None:
        self.client, self.share, self.device = client, options.share, options.device

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Config]:
        model = self.model_with(parameters)
        size, batches = self.training_batches(work.epochs_of(int(config["round"]) - 1))
        work.train(model, batches)
        return arrays_of(model), size, {}

    def evaluate(self, parameters: NDArrays, config: Config) -> tuple[float, int, Config]:
        size, batches = self.scoring_batches()
        accuracy = work.score(self.model_with(parameters), batches)
        # Flower asks for a loss. The error rate costs nothing, and no other peer computes a loss.
        return 1 - accuracy, size, {"accuracy": accuracy}

    @torch.no_grad()
    def model_with(self, arrays: NDArrays) -> nn.Module:
        torch.set_num_threads(1)
        model = work.small_model(self.device)
        for parameter, array in zip(model.parameters(), arrays, strict=True):
            parameter.copy_(torch.from_numpy(array))
        return model

    def training_batches(self, epochs: range) -> tuple[int, Iterator[work.Examples]]:
        data = work.examples(self.client, work.TRAIN, self.share, self.device)
        return len(data[1]), work.training_batches(data, self.client, epochs)

    def scoring_batches(self) -> tuple[int, Iterator[work.Examples]]:
        data = work.examples(self.client, work.TEST, self.share, self.device)
        return len(data[1]), work.scoring_batches(data)


class TransformedImages(Dataset):
    """Scales an image and adds its fixed noise each time that it is read."""

    def __init__(self, client: int, split: str, share: float) -> None:
        self.pixels, self.noise, labels = work.untransformed_examples(client, split, share)
        self.labels = labels.tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return self.noise[row].add(self.pixels[row], alpha=1 / 255), self.labels[row]


class TutorialClient(CachedClient):
    """Takes batches from a DataLoader over a per-example transform, as Flower's tutorial does."""

    def training_batches(self, epochs: range) -> tuple[int, Iterator[work.Examples]]:
        data = TransformedImages(self.client, work.TRAIN, self.share)
        orders = (work.training_order(len(data), self.client, epoch).tolist() for epoch in epochs)
        loaders = (DataLoader(data, work.BATCH_SIZE, sampler=order) for order in orders)
        return len(data), (batch for loader in loaders for batch in self.on_device(loader))

    def scoring_batches(self) -> tuple[int, Iterator[work.Examples]]:
        data = TransformedImages(self.client, work.TEST, self.share)
        return len(data), self.on_device(DataLoader(data, work.scoring_batch_size(self.device)))

    def on_device(self, loader: DataLoader) -> Iterator[work.Examples]:
        return ((images.to(self.device), labels.to(self.device)) for images, labels in loader)


CLIENT_CLASSES = {"cached": CachedClient, "tutorial": TutorialClient}


def simulate(options: argparse.Namespace) -> list[float]:
    """Return each client's accuracy after the last round."""
    fits: list[int] = []
    scores: list[list[float]] = []

    def note_fit(replies: list[tuple[int, Metrics]]) -> Metrics:
        fits.append(len(replies))
        return {}

    def note_scores(replies: list[tuple[int, Metrics]]) -> Metrics:
        scores.append([float(metrics["accuracy"]) for _, metrics in replies])
        return {}

    strategy = FedAvg(
        min_fit_clients=work.CLIENTS,
        min_evaluate_clients=work.CLIENTS,
        min_available_clients=work.CLIENTS,
        accept_failures=False,
        initial_parameters=ndarrays_to_parameters(arrays_of(work.small_model("cpu"))),
        on_fit_config_fn=lambda server_round: {"round": server_round},
        fit_metrics_aggregation_fn=note_fit,
        evaluate_metrics_aggregation_fn=note_scores,
    )
    components = ServerAppComponents(strategy=strategy, config=ServerConfig(options.rounds))
    client_class = CLIENT_CLASSES[options.loader]
    # Ray rounds shares of a GPU, so that an exact 1/n may leave no room for the last actor.
    gpu_share = (100 // options.processes) / 100 if options.device == "cuda" else 0.0
    run_simulation(
        ServerApp(server_fn=lambda context: components),
        ClientApp(
            lambda context: client_class(context.node_config["partition-id"], options).to_client()
        ),
        num_supernodes=work.CLIENTS,
        backend_config={
            "client_resources": {"num_cpus": 1, "num_gpus": gpu_share},
            "init_args": {"num_cpus": options.processes, "log_to_driver": False},
        },
    )
    # Flower ends normally when clients fail, and work left out would pass for speed.
    if not len(fits) == len(scores) == options.rounds:
        raise SystemExit("Some clients failed, so not every round was completed.")
    return scores[-1]


def main() -> None:
    parser = work.argument_parser(__doc__)
    parser.add_argument("--loader", choices=list(CLIENT_CLASSES), default="cached")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        # Ray asks cloud metadata services where it runs, unless it finds this file at home.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["HOME"] = home
        accuracies = simulate(options)
    work.report(accuracies)


if __name__ == "__main__":
    main()
