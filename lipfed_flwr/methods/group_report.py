"""The per-group aggregates that a client sends for LipFed, and for levelup."""

from typing import NamedTuple, Self

import numpy as np

from lipfed_flwr.config.fields import split_list
from lipfed_flwr.core.payload import BOUNDED, VARIANCES, check_counts, check_sums
from lipfed_flwr.core.schema import MAX_STANDARD_SCORE
from lipfed_flwr.core.types import Floats, Indices, Payload
from lipfed_flwr.methods.fedavg import Setup
from lipfed_flwr.privacy.budget import MAX_SPREAD
from lipfed_flwr.training.hooks import Turn
from lipfed_flwr.training.statistics import GroupLosses, Risk

MIN_VARIANCE = 1e-6  # the least that a method divides by
_KEYS = ("counts", "risk-sums", "variances")


class Report(NamedTuple):
    """A group that is too small to report has zeros."""

    counts: Indices
    risk_sums: Floats
    variances: Floats

    @classmethod
    def exact(cls, losses: GroupLosses, variances: Floats, risk: Risk) -> Self:
        return cls(losses.told, losses.as_told(losses.risk_sum(risk)), variances * losses.shared)

    @classmethod
    def of(cls, turn: Turn, risk: Risk) -> Self:
        """Report on the received model. A private client tells only what it has released."""
        if turn.released:
            counts, means = turn.released.counts, turn.released.means
            return cls(counts, means[risk] * counts, means[VARIANCES] * (counts > 0))
        variances = turn.examples.group_variances(len(turn.task.groups))
        return cls.exact(turn.received_model_losses(), variances, risk)

    @classmethod
    def read(cls, payload: Payload, prefix: str) -> Self:
        return cls(*(payload[prefix + key] for key in _KEYS))

    def payload(self, prefix: str) -> Payload:
        return {prefix + key: value for key, value in zip(_KEYS, self, strict=True)}

    @property
    def risks(self) -> Floats:
        """R for each group, or NaN where none was reported."""
        return self.risk_sums / np.where(self.counts > 0, self.counts, np.nan)


def check_report(reply: Payload, prefix: str, client: int, setup: Setup, risk: Risk) -> None:
    """Raise `ValueError` if the client could not have sent this report."""
    group_sizes = setup.group_sizes[client]
    counts_key, risks_key, variances_key = (prefix + key for key in _KEYS)
    counts = check_counts(reply, counts_key, len(group_sizes), at_most=group_sizes)
    check_sums(reply, risks_key, len(counts), counts if risk == BOUNDED else np.inf)
    check_sums(reply, variances_key, len(counts), _max_variance(setup))


def _max_variance(setup: Setup) -> float:
    settings = setup.settings
    if settings.is_private:
        return MAX_SPREAD
    if setup.task.checksum or setup.task.text or settings.freeze_backbone:
        return np.inf  # these features have any scale
    contrast, noise = (
        max(map(float, split_list(levels)), default=0)
        for levels in (settings.contrast, settings.noise_std)
    )
    return ((MAX_STANDARD_SCORE if setup.task.table else max(contrast, 1)) + 3 * noise) ** 2
