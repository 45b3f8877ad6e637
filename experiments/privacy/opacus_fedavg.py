"""FedAvg by hand over plain Opacus, on a frozen backbone's features: what a researcher would write.

It takes the sites' sizes as public, so all of epsilon goes to the model.
"""

from copy import deepcopy
from functools import cache

import numpy as np
import torch
from opacus import PrivacyEngine
from opacus.accountants.utils import get_noise_multiplier
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.server.first_model import first_model
from lipfed_flwr.training.backbone import Backbone

_noise_multiplier = cache(get_noise_multiplier)


def sites_of(settings: Settings) -> tuple[list[TensorDataset], list[TensorDataset], int]:
    """Return the training and the scored rows that a run with these settings has, and the labels."""
    data = open_data(settings, Console.for_user(quiet=True))
    task = data.task()
    backbone = Backbone(first_model(settings, task), settings, task, torch.device("cpu"))

    def rows(client: int, split: str) -> TensorDataset:
        own = data.examples(task, client, split)
        features = backbone.encoded(own).tensor(np.arange(len(own)), None)
        return TensorDataset(features, torch.tensor(own.labels))

    train, scored = ([rows(k, s) for k in range(len(task.clients))] for s in ("train", "evaluate"))
    return train, scored, len(task.labels)


def accuracy(settings: Settings, epsilon: float) -> float:
    """Train with equal weights, and return the mean of the sites' accuracies."""
    train, scored, labels = sites_of(settings)
    torch.manual_seed(settings.seed)
    shared = nn.Linear(train[0].tensors[0].shape[1], labels)
    for _ in range(settings.rounds):
        states = [_trained(deepcopy(shared), rows, settings, epsilon) for rows in train]
        shared.load_state_dict({n: torch.stack([s[n] for s in states]).mean(0) for n in states[0]})
    hits = (shared(site.tensors[0]).argmax(1) == site.tensors[1] for site in scored)
    return float(np.mean([each.float().mean() for each in hits]))


def _trained(
    model: nn.Module, rows: TensorDataset, settings: Settings, epsilon: float
) -> dict[str, Tensor]:
    loader = DataLoader(rows, settings.batch_size)
    noise = _noise_multiplier(
        target_epsilon=epsilon,
        target_delta=1e-5,
        sample_rate=1 / len(loader),
        epochs=settings.rounds * settings.local_epochs,
        accountant="prv",
    )
    optimizer = torch.optim.SGD(
        model.parameters(),
        settings.learning_rate,
        settings.momentum,
        weight_decay=settings.weight_decay,
    )
    private, optimizer, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=optimizer,
        data_loader=loader,
        noise_multiplier=noise,
        max_grad_norm=settings.max_gradient_norm,
    )
    for _ in range(settings.local_epochs):
        for features, labels in loader:
            optimizer.zero_grad()
            cross_entropy(private(features), labels).backward()
            optimizer.step()
    return model.state_dict()
