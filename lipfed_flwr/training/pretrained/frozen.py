"""`freeze-backbone`: only the last layer trains and travels, and features are computed once.

Methods still get pixels. A batch that comes straight from the data also carries the way to its stored
features. Whatever changes the pixels makes a new tensor without that, which goes through the backbone.
"""

import hashlib
from collections.abc import Hashable
from contextlib import suppress
from functools import cached_property, partial
from importlib import metadata
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.types import Floats, Indices, Weights
from lipfed_flwr.data.examples import Batch, Examples, Features, sent_to
from lipfed_flwr.data.images.decoding import cache_root
from lipfed_flwr.training.device import describe_device
from lipfed_flwr.training.prepared import DenseExamples
from lipfed_flwr.training.pretrained.network import TimmNetwork
from lipfed_flwr.training.weights import update_weights

HEAD = ("head.weight", "head.bias")
_BATCH_SIZE = 32


def backbone_of(model: Weights) -> Weights:
    return {name: array for name, array in model.items() if name not in HEAD}


class Backbone:
    """All of a `TimmNetwork` but its head, always in eval mode. Copies of a model share it."""

    def __init__(
        self, weights: Weights, settings: Settings, shape: tuple[int, ...], device: torch.device
    ) -> None:
        self.weights, self.device = backbone_of(weights), device
        self._settings, self._shape = settings, shape
        self._features: dict[Hashable, Tensor] = {}

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    @cached_property
    def _network(self) -> TimmNetwork:
        with torch.random.fork_rng(devices=[]):  # it may be built in the middle of a turn
            network = TimmNetwork(self._settings.model, self._shape, 1)
        update_weights(network, self.weights)
        return network.requires_grad_(False).eval().to(self.device)

    def __call__(self, pixels: Tensor) -> Tensor:
        version, stored = getattr(pixels, "_stored_features", (None, None))
        if stored and version == pixels._version and not pixels.requires_grad:
            features: Tensor = stored()
            return features
        return self._network.features(pixels)

    def attached(self, examples: Examples, name: Hashable, are_fixed: bool) -> Examples:
        """Return the examples with batches that lead to their features. `name` stands for them."""
        return _WithFeatures(examples, self, name, are_fixed)

    def stored(self, examples: Examples, name: Hashable, rows: Indices) -> Tensor:
        if name not in self._features:
            self._features[name] = self._features_of(examples)
        return sent_to(self.device, self._features[name][rows])

    def _features_of(self, examples: Examples) -> Tensor:
        """They lie beside the decoded images, for other workers, other runs and a node's next message.

        The batches are always the same, so the bits do not depend on who computes them, or when.
        """
        folder = cache_root(self._settings) / "features"
        file = folder / f"{self._digest(examples)}.safetensors"
        with suppress(OSError, SafetensorError):
            return load(file.read_bytes())["features"]
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            batches = (batch.to(self.device) for batch in examples.in_order(_BATCH_SIZE))
            features = torch.cat([self._network.features(b.features).cpu() for b in batches])
        with suppress(OSError):  # a full disk only slows
            folder.mkdir(0o700, parents=True, exist_ok=True)  # the images may be confidential
            write_atomically(file, save({"features": features}), durable=True)
        return features

    def _digest(self, examples: Examples) -> str:
        """A hash of all that decides the features."""
        model, threads = self._settings.model, self._settings.threads
        how = model, self._shape, threads, describe_device(self.device)
        digest = hashlib.sha256(repr((how, torch.__version__, metadata.version("timm"))).encode())
        for array in self.weights.values():
            digest.update(array.tobytes())
        for batch in examples.in_order(_BATCH_SIZE):
            digest.update(np.ascontiguousarray(batch.features.cpu().numpy()).data)
        return digest.hexdigest()[:32]


class HeadOnly(nn.Module):
    """The model as clients and methods see it. Its state dict has the entries in `HEAD` alone."""

    def __init__(self, backbone: Backbone, weight: Any, bias: Any) -> None:
        super().__init__()
        self.backbone, self.head = backbone, nn.Linear(weight.shape[1], len(bias))
        update_weights(self, dict(zip(HEAD, (weight, bias), strict=True)))

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.head(self.backbone(pixels))
        return logits


def stored_features(examples: Examples) -> Examples | None:
    """Return the examples with the backbone's features in place of their pixels, if those are fixed."""
    if not (isinstance(examples, _WithFeatures) and examples._are_fixed):
        return None
    features = examples._stored(np.arange(len(examples)))
    labels, groups = (torch.tensor(each) for each in (examples.labels, examples.groups))
    return DenseExamples.of(Batch(features, labels, groups)).on(features.device)


class _WithFeatures(Examples):
    def __init__(
        self, plain: Examples, backbone: Backbone, name: Hashable, are_fixed: bool
    ) -> None:
        super().__init__(plain.labels, plain.groups, people=plain.people)
        self._plain, self._device, self._are_fixed = plain, backbone.device, are_fixed
        self._stored = partial(backbone.stored, plain, name)

    def group_variances(self, num_groups: int) -> Floats:
        return self._plain.group_variances(num_groups)  # which remembers them

    def features(self, rows: Indices, epoch: int | None) -> Features:
        return self._plain.features(rows, epoch)

    def tensor(self, rows: Indices, epoch: int | None) -> Tensor:
        pixels = sent_to(self._device, self._plain.tensor(rows, epoch))
        if epoch is None or self._are_fixed:
            # A change in place raises the tensor's version.
            stored = pixels._version, partial(self._stored, rows)
            pixels._stored_features = stored  # type: ignore[attr-defined]
        return pixels
