"""Federated fair averaging (Wang, Fan, Qi, Wen, Wang and Yu 2021).

Unlike in the paper, only earlier rounds count for absent clients.
"""

import math

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr import FedAvg, Update, Weights

from . import declarations

Vector = NDArray[np.float64]


class FedFV(declarations.FedFV, FedAvg):
    """Removes from each update what conflicts with the others, and then averages without weights.

    The share alpha with the highest losses keep their updates. The mean is then freed of conflicts
    with clients last seen in the past tau rounds, and scaled to the length of the plain mean.
    """

    needs_losses = True

    def aggregate(self, updates: list[Update]) -> Weights:
        by_loss = sorted(updates, key=lambda update: (update.loss, update.client))
        deltas = [self.delta(update) for update in by_loss]
        alpha = self.options.alpha
        first_kept = math.ceil(round((len(deltas) - 1) * (1 - alpha), 9)) if alpha else len(deltas)

        direction = np.zeros_like(deltas[0])
        for position, delta in enumerate(deltas):
            if position < first_kept:
                for other in deltas[:position] + deltas[position + 1 :]:
                    delta = without_conflict(delta, other)
            direction += delta / len(deltas)
        if self.options.tau and self.settings.fraction_fit < 1:
            direction = self._spare_absent_clients(direction, by_loss, deltas)

        if length := _norm(direction):
            direction *= _norm(np.mean(deltas, axis=0)) / length
        return self.descend(direction, updates)

    def _spare_absent_clients(
        self, direction: Vector, updates: list[Update], deltas: list[Vector]
    ) -> Vector:
        last_seen = self.state.setdefault("last-seen", np.zeros(len(self.shares), dtype=np.int64))
        for update, delta in zip(updates, deltas, strict=True):
            last_seen[update.client], self.state[f"delta.{update.client}"] = self.round, delta
        tau = self.options.tau
        for past in range(self.round - tau, self.round) if self.round > tau else ():
            stored = [self.state[f"delta.{client}"] for client in np.flatnonzero(last_seen == past)]
            if conflicting := [delta for delta in stored if _dot(delta, direction) < 0]:
                direction = without_conflict(direction, np.sum(conflicting, axis=0))
        return direction


def without_conflict(vector: Vector, other: Vector) -> Vector:
    """Return u - (u.d / |d|^2) d if u.d < 0, else u."""
    overlap = _dot(vector, other)
    return vector - overlap / _dot(other, other) * other if overlap < 0 else vector


def _dot(a: Vector, b: Vector) -> float:
    # BLAS would split the sum by its thread count, which differs between launchers.
    return float((a * b).sum())


def _norm(vector: Vector) -> float:
    return math.sqrt(_dot(vector, vector))
