"""The benchmark's work on pfl 0.6.0, in its multi-process mode with one worker per core."""

import argparse
import dataclasses
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# pfl looks for a GPU as it is imported. Looking this way leaves CUDA usable after a fork.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset, get_user_sampler
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.internal.ops import pytorch_ops
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, multiprocessing, nn

from experiments.benchmarks.peers import work


class Classifier(nn.Sequential):
    """A model with the two methods that pfl asks for."""

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self(images), labels)

    @torch.inference_mode()
    def metrics(self, images: Tensor, labels: Tensor) -> dict[str, Weighted]:
        return {"accuracy": Weighted(int((self(images).argmax(1) == labels).sum()), len(labels))}


class ShuffledDataset(Dataset):
    """pfl's own tensor data sets give the same batches in every epoch."""

    def __init__(self, data: work.Examples, client: int) -> None:
        super().__init__(data)
        self.client = client
        self.epochs = itertools.count()

    def iter(self, batch_size: int | None) -> Iterator[work.Examples]:
        return work.training_batches(self.raw_data, self.client, [next(self.epochs)])


class TrainOnlyAveraging(FederatedAveraging):
    """At any evaluation frequency, pfl would score round one's training data twice."""

    def simulate_one_user(self, model: PyTorchModel, user_dataset: Dataset, context: Any) -> Any:
        context = dataclasses.replace(context, do_evaluation=False)
        return super().simulate_one_user(model, user_dataset, context)


@dataclasses.dataclass
class ScoreClients(TrainingProcessCallback):
    """Scores after each round. A validation cohort would see the model from before the round."""

    tests: dict[int, Dataset]
    settings: NNEvalHyperParams
    accuracies: Tensor

    def after_central_iteration(
        self, aggregate_metrics: Metrics, model: PyTorchModel, *, central_iteration: int
    ) -> tuple[bool, Metrics]:
        for client, test in self.tests.items():
            metrics = model.evaluate(test, eval_params=self.settings)
            self.accuracies[client] = metrics["accuracy"].overall_value
        return False, Metrics()


class ForkedWorkers(pytorch_ops.PyTorchDistributedContext):
    """pfl's all-reduce among workers that meet through a file and talk on loopback.

    Under torchrun each worker would repeat the imports, and a port would open on every interface.
    """

    def __init__(self, rank: int, size: int, meeting_file: Path) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group(
            "gloo", meeting_file.as_uri(), rank=rank, world_size=size
        )
        self._global_rank, self._world_size = rank, size


def run_worker(rank: int, options: argparse.Namespace, accuracies: Tensor, folder: str) -> None:
    pytorch_ops.distributed = ForkedWorkers(rank, options.processes, Path(folder, "workers"))
    clients = range(rank, work.CLIENTS, options.processes)
    trains, tests = {}, {}
    for client in clients:
        data = work.examples(client, work.TRAIN, options.share, options.device)
        trains[client] = ShuffledDataset(data, client)
        tests[client] = Dataset(work.examples(client, work.TEST, options.share, options.device))
    # A worker draws a user for every worker and keeps one. The repeats tie each client to one
    # worker, so that its data is held once.
    turns = [client for client in clients for _ in range(options.processes)]
    users = FederatedDataset(trains.__getitem__, get_user_sampler("minimize_reuse", turns))
    network = Classifier(*work.small_model(options.device))
    add_mean_update = work.SGD(network.parameters(), lr=1.0, momentum=0.0, weight_decay=0.0)
    scoring = NNEvalHyperParams(work.scoring_batch_size(options.device))
    TrainOnlyAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=options.rounds,
            evaluation_frequency=1,
            train_cohort_size=work.CLIENTS,
            val_cohort_size=None,
        ),
        SimulatedBackend(users, None, postprocessors=[WeightByDatapoints()]),
        PyTorchModel(network, local_optimizer_create=work.SGD, central_optimizer=add_mean_update),
        NNTrainHyperParams(
            local_batch_size=work.BATCH_SIZE,
            local_num_epochs=work.LOCAL_EPOCHS,
            local_learning_rate=work.LEARNING_RATE,
            local_max_grad_norm=work.MAX_GRADIENT_NORM,
        ),
        callbacks=[ScoreClients(tests, scoring, accuracies)],
        send_metrics_to_platform=False,
    )
    torch.distributed.destroy_process_group()


def main() -> None:
    options = work.argument_parser(__doc__).parse_args()
    os.environ["PFL_PYTORCH_DEVICE"] = options.device
    torch.set_num_threads(1)
    # Forked workers inherit the imports and the raw images.
    for split in () if work.TABLE else (work.TRAIN, work.TEST):
        work.read_mnist(split, options.share)
    accuracies = torch.zeros(work.CLIENTS, dtype=torch.float64).share_memory_()
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.start_processes(
            run_worker, (options, accuracies, folder), options.processes, start_method="fork"
        )
    work.report(accuracies.tolist())


if __name__ == "__main__":
    main()
