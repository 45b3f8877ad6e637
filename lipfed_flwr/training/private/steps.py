"""A turn's private steps (Abadi et al. 2016). Each takes a Poisson sample B, and follows

    g = (sum over i in B of w[i] g[i] min(1, C / |g[i]|) + N(0, (noise_multiplier C max w)^2)) / b

C is `max-gradient-norm`, and b the expected size of B. Clipping would cancel a weight w[i] on the
loss, so it comes afterwards. The optimiser and `correct_gradients` see g alone.
"""

import math
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lipfed_flwr.core.errors import RefusalError, RunError
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.examples import Batch
from lipfed_flwr.training.hooks import Turn
from lipfed_flwr.training.loop import Loop
from lipfed_flwr.training.private.gradients import (
    Gradient,
    by_layers,
    by_vmap,
    clipped_sum,
    one_by_one,
)
from lipfed_flwr.training.stack import can_be_stacked

_MADE_OF_KNOWN_LAYERS = ("logistic", "mlp", "lenet", "vgg", "authors-mnist", "authors-acs")
_VALUES_AT_ONCE = 2**24


@dataclass(frozen=True)
class Mechanism:
    """All that the accountant needs. None of it follows from a site's exact size."""

    noise_multiplier: float
    sample_rate: float
    batch_size: int
    steps: int
    """In each round."""
    rounds: int


def check_model(model: nn.Module, name: str, input_shape: tuple[int, ...]) -> None:
    """Refuse a model that learns from the data in another way than by its gradients."""
    model = deepcopy(model).train()
    before = [each.clone() for each in (*model.parameters(), *model.buffers())]
    is_refused = any(
        (isinstance(layer, _BatchNorm) and layer.training) or getattr(layer, "max_norm", None)
        for layer in model.modules()  # an embedding with max_norm rescales the rows that it reads
    )
    if not is_refused:
        with torch.no_grad():  # as a whole number this is 1, a token of any vocabulary
            model(1 + torch.rand(1, *input_shape).to(before[0].device) / 2)
        is_refused = not all(map(torch.equal, before, (*model.parameters(), *model.buffers())))
    if is_refused:
        raise RefusalError(
            f"The model '{name}' has BatchNorm or max_norm, or else changes as it reads examples, which "
            "dp-model-epsilon cannot cover. Take a model with GroupNorm, such as vgg, or a timm "
            "model with freeze-backbone."
        )


class PrivateSteps(Loop):
    """Its loss is always 0, since the real one is no part of what the noise covers."""

    def __init__(self, mechanism: Mechanism, turn: Turn, hooks: Sequence[Any], key: bytes) -> None:
        super().__init__(turn, hooks)
        settings = turn.settings
        self._mechanism, self._secret = mechanism, SecretStream(key)
        self._sizes = [parameter.numel() for parameter in self.parameters]
        is_last_layer = settings.freeze_backbone and can_be_stacked(turn.model)
        is_ours = is_last_layer or settings.model in _MADE_OF_KNOWN_LAYERS
        if not is_ours:
            check_model(turn.model, settings.model, turn.task.input_shape)
        acting = {name for hook in hooks for name in hook._acts_on_steps(settings)}
        has_plain_loss = not acting & {"loss_term", "training_logits"}
        self._is_by_layers = has_plain_loss and is_ours
        self._is_by_vmap = has_plain_loss and not is_ours and self._vmap_works()
        weights = self._group_weights()
        self._largest = float(weights.max())
        self._weights = weights / self._largest

    def batches(self) -> Iterator[Batch]:
        mechanism, turn = self._mechanism, self.turn
        for step in range(mechanism.steps):
            rows = self._secret.sample(len(turn.examples), mechanism.sample_rate)
            self._is_empty = not len(rows)  # the step is taken all the same, on noise alone
            if not self._is_by_layers:  # or dropout's masks would shift with the earlier batches
                torch.manual_seed(self._secret.seed())
            rows = np.zeros(1, np.int64) if self._is_empty else rows
            epoch = (turn.round - 1) * mechanism.steps + step
            batch = turn.examples.batch(rows, epoch).to(turn.device)
            yield batch._replace(features=batch.features.to_dense())  # for each example's gradient

    def factors(self, batch: Batch) -> list[Tensor]:
        return []  # the weights come after the clip

    def set_gradients(self, batch: Batch) -> Tensor:
        mechanism, turn = self._mechanism, self.turn
        total = self._secret.normal(sum(self._sizes), mechanism.noise_multiplier).to(turn.device)
        if not self._is_empty:
            total += self.bounded_sum(batch)
        total = total.float()
        total *= turn.settings.max_gradient_norm * self._largest / mechanism.batch_size
        for parameter, own in zip(self.parameters, total.split(self._sizes), strict=True):
            parameter.grad.copy_(own.view(parameter.shape))
        return torch.zeros((), device=turn.device)

    def bounded_sum(self, batch: Batch) -> Tensor:
        """Return the sum in units of C max w, so that one record moves it by 1 at most."""
        parts, clip = [batch], self.turn.settings.max_gradient_norm
        if not self._is_by_layers:
            parts = _split(batch, max(1, _VALUES_AT_ONCE // sum(self._sizes)))
        sums = (clipped_sum(self.gradients(p), self._weights[p.groups], clip) for p in parts)
        return sum(sums, next(sums))

    def gradients(self, batch: Batch) -> list[Gradient]:
        margins = None if self.margins is None else self.margins[batch.groups]
        if self._is_by_layers:
            return by_layers(self.turn.model.children(), batch, margins)
        if self._is_by_vmap:
            return by_vmap(self.turn.model, batch, margins)
        return one_by_one(self.parameters, map(self.loss, _split(batch, 1)))

    def _one_of_each_group(self, value: float) -> Batch:
        task, device = self.turn.task, self.turn.device
        groups = torch.arange(len(task.groups), device=device)
        features = torch.full((), value, device=device).expand(len(groups), *task.input_shape)
        return Batch(features, groups // (len(task.groups) // len(task.labels)), groups)

    def _group_weights(self) -> Tensor:
        """The hooks are asked about no real example, so the largest weight is known in advance."""
        batch = self._one_of_each_group(torch.nan)
        ones = torch.ones_like(batch.groups)
        weights = reduce(torch.mul, super().factors(batch), ones).detach().float()
        if not (weights.isfinite().all() and weights.min() >= 0 and weights.max() > 0):
            raise RunError(
                "with dp-model-epsilon, example_weights must give numbers of 0 or more that follow "
                "from an example's label and group alone."
            )
        return weights

    def _vmap_works(self) -> bool:
        """It does not for a recurrent layer, or a model that branches on its input."""
        model = deepcopy(self.turn.model).train()
        two = Batch(*(tensor[:2].clone() for tensor in self._one_of_each_group(1.0)))
        try:
            by_vmap(model, two, None)
        except Exception:  # a user's model can raise anything
            return False
        # A layer that has two names does not get its parameters back.
        return all(isinstance(each, nn.Parameter) for each in model.parameters())


def _split(batch: Batch, size: int) -> list[Batch]:
    return list(map(Batch, *(tensor.split(size) for tensor in batch)))


class SecretStream:
    """The draws on which the guarantee rests: AES in counter mode, with a key of 32 bytes."""

    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()

    def seed(self) -> int:
        return int.from_bytes(self._cipher.update(bytes(8)))

    def sample(self, rows: int, rate: float) -> Indices:
        """Take each row by itself, with a chance of `rate`, which is rounded down to 32 bits."""
        return np.flatnonzero(self._integers(rows, "<u4") < int(rate * 2**32))

    def normal(self, size: int, std: float) -> Tensor:
        """By Box and Muller, in float64. Rounding a sum with it to float32 hides its low bits."""
        draws = self._integers(size + size % 2, "<i8").astype(np.float64)
        radii, angles = (values := torch.from_numpy(draws)).view(2, -1)
        radii.abs_().add_(0.5).mul_(2.0**-63).log_().mul_(-2 * std**2).sqrt_()
        cosines = angles.mul_(math.pi * 2.0**-63).cos()
        angles.sin_().mul_(radii)
        radii.mul_(cosines)
        return values[:size]

    def _integers(self, size: int, kind: str) -> Indices:
        return np.frombuffer(self._cipher.update(bytes(size * np.dtype(kind).itemsize)), kind)
