"""levelup, which is ours: clients with clean data train on the noise of those served worst.

It adds only Gaussian noise, and cannot tell noise from another cause of variance. Clipping hides
noise from it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from lipfed_flwr import Batch, Method, Payload, Setup, Turn
from lipfed_flwr.data.examples import sent_to
from lipfed_flwr.methods.group_report import Report, check_report
from lipfed_flwr.methods.wrapper import Strategy
from lipfed_flwr.training.evaluation import outcomes

from .. import declarations
from .imitation import thinned
from .strategy import (
    GROUP_WEIGHTS,
    IMITATED_SHARE,
    NOISE_STDS,
    PREFIX,
    LevelUpStrategy,
)

_MIN_WINDOWS = 2**16
_TRIAL_SIZE = 256


class LevelUp(declarations.LevelUp, Method):
    """Each client minimises the mean of weight[g] * cross-entropy(x + std z), with z ~ N(0, I).

    Each example draws its std from the levels that the server sent.
    """

    replies_under_privacy = True
    needs_only_sums = True
    site_instructions: ClassVar = {NOISE_STDS: (0, math.inf)}

    @classmethod
    def wrap(cls, strategy: Strategy, setup: Setup) -> Strategy:
        return LevelUpStrategy(strategy, setup)

    @classmethod
    def check_reply(cls, reply: Payload, client: int, setup: Setup) -> None:
        check_report(reply, PREFIX, client, setup, "bounded")

    @classmethod
    def _warning_after(cls, rounds: Sequence[Mapping[str, Any]]) -> str | None:
        if len(rounds) < cls.FIRST_ROUND or any(row.get(IMITATED_SHARE) for row in rounds):
            return None
        return (
            "levelup changed nothing in this run: no client has both noisier features and a higher "
            "training risk than another. If the sites differ in other ways, compare other methods."
        )

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        self._report = Report.of(turn, "bounded")
        self._noise = _Noise(turn) if NOISE_STDS in turn.received else None
        weights = turn.received.get(GROUP_WEIGHTS)
        self._weights = None if weights is None else torch.from_numpy(weights).to(turn.device)

    def transform_batch(self, batch: Batch) -> Batch:
        return (
            batch._replace(features=self._noise.added_to(batch.features)) if self._noise else batch
        )

    def example_weights(self, batch: Batch) -> Tensor | None:
        return None if self._weights is None else self._weights[batch.groups]

    def reply(self) -> Payload:
        return self._report.payload(PREFIX)


def _skill_ratio(turn: Turn, std: float) -> float:
    """Return the share of the received model's skill that is left under fresh noise."""
    random = turn.random("levelup trial")
    plain = turn.examples.batch(np.sort(random.permutation(len(turn.examples))[:_TRIAL_SIZE]))
    noise = torch.from_numpy(random.standard_normal(plain.features.shape, dtype=np.float32))
    noisy = plain._replace(
        features=plain.features.to_dense() + std * noise.to(plain.features.device)
    )

    def skill(batch: Batch) -> float:
        right = np.exp(-outcomes(turn.model, [batch]).losses).mean().item()
        return max(right - 1 / len(turn.task.labels), 1e-6)

    return skill(noisy) / skill(plain)


class _Noise:
    """Drawing noise is slow on a CPU, so it is drawn once a turn. A batch takes a random window."""

    def __init__(self, turn: Turn) -> None:
        levels = turn.received[NOISE_STDS]
        self._stds = thinned(levels, _skill_ratio(turn, levels.max())).astype(np.float32)
        self._random = turn.random("levelup")
        # A lone last example joins the batch before it.
        rows = min(turn.settings.batch_size + 1, len(turn.examples))
        size = rows * math.prod(turn.task.input_shape)
        draws = self._random.standard_normal(size + max(size, _MIN_WINDOWS), dtype=np.float32)
        self._pool = torch.from_numpy(draws).to(turn.device)

    def added_to(self, features: Tensor) -> Tensor:
        start = self._random.integers(len(self._pool) - features.numel() + 1)
        window = self._pool[start : start + features.numel()].view(features.shape)
        stds = self._random.choice(self._stds, (len(features), *[1] * (features.ndim - 1)))
        return features.to_dense().addcmul(sent_to(features.device, torch.from_numpy(stds)), window)
