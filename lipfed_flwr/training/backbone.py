"""`freeze-backbone`: the examples become the backbone's features, and the model its last layer."""

from collections import OrderedDict
from functools import cached_property
from importlib import metadata
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Weights
from lipfed_flwr.data.examples import Batch, Examples
from lipfed_flwr.data.features import encoded_once
from lipfed_flwr.data.text.tokens import PADDING
from lipfed_flwr.training.device import describe_device
from lipfed_flwr.training.models import build_model
from lipfed_flwr.training.prepared import DenseExamples
from lipfed_flwr.training.weights import set_weights, update_weights

HEAD = ("head.weight", "head.bias")
_BATCH_SIZE = 32


def head_with(weight: np.ndarray, bias: np.ndarray) -> nn.Module:
    """Return the last layer alone, under the names that it has in the whole network."""
    with torch.random.fork_rng(devices=[]):
        head = nn.Sequential(OrderedDict(head=nn.Linear(weight.shape[1], len(bias))))
    set_weights(head, (weight, bias))
    return head


def task_of_head(task: Task, head: nn.Module) -> Task:
    return task.model_copy(update={"input_shape": tuple(head.get_parameter(HEAD[0]).shape[1:])})


class Backbone:
    """Turns examples into features. Its network is built only if the cache lacks some."""

    def __init__(
        self, weights: Weights, settings: Settings, task: Task, device: torch.device
    ) -> None:
        self._weights = {name: array for name, array in weights.items() if name not in HEAD}
        self._settings, self._task, self._device = settings, task, device

    def encoded(self, examples: Examples) -> Examples:
        settings, library = self._settings, "transformers" if self._task.text else "timm"
        how = settings.model, self._task.text, self._task.input_shape, settings.threads
        machine = describe_device(self._device), torch.__version__, metadata.version(library)
        inputs = (np.ascontiguousarray(b.features.cpu()) for b in examples.in_order(_BATCH_SIZE))
        parts = chain(map(np.ascontiguousarray, self._weights.values()), inputs)
        stored = encoded_once(settings, (how, machine), parts, lambda: self._features_of(examples))
        whole = Batch(*map(torch.tensor, (stored["features"], examples.labels, examples.groups)))
        return DenseExamples.of(whole, examples.people).on(self._device)

    @torch.no_grad()
    def _features_of(self, examples: Examples) -> Weights:
        """The batches are always the same, so the bits do not depend on who computes them, or when."""
        order = np.arange(len(examples))
        if self._task.text:  # a batch takes as long as its longest text
            order = (examples.features(order, None) > PADDING).sum(axis=1).argsort(kind="stable")
        features = np.empty((len(order), self._network.head.in_features), np.float32)
        for start in range(0, len(order), _BATCH_SIZE):
            inputs = examples.tensor(rows := order[start : start + _BATCH_SIZE], None)
            features[rows] = self._network.features(inputs.to(self._device)).cpu().numpy()
        return {"features": features}

    @cached_property
    def _network(self) -> Any:
        network = build_model(self._settings, self._task)
        update_weights(network, self._weights)
        return network.to(self._device)
