"""What a client shares when privacy is on: noisy totals, and estimates made from them alone."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import nn

from lipfed_flwr.config.sections import PrivacySettings
from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.payload import BOUNDED, CORRECT, CROSS_ENTROPY, VARIANCES
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Floats, Indices
from lipfed_flwr.data.examples import Examples
from lipfed_flwr.data.fewest import rounded
from lipfed_flwr.privacy.budget import MAX_SPREAD, Budget, bounds
from lipfed_flwr.privacy.laplace import LEVELS, Noise, Query, clipped_sums, counts
from lipfed_flwr.privacy.ledger import Ledger
from lipfed_flwr.training.evaluation import EVALUATION_BATCH_SIZE, outcomes
from lipfed_flwr.training.statistics import Released, bounded_risks

_FLOOR = 0.01  # methods divide by variances and by losses, which noise can take to zero


@dataclass
class PrivateStatistics:
    """The only way by which a statistic of the training data leaves a private client."""

    settings: PrivacySettings
    task: Task
    examples: Examples
    budget: Budget
    ledger: Ledger
    noise: Noise

    @cached_property
    def sizes(self) -> Indices:
        """The noisy number of records per group. A client counts as at least one record."""
        sizes = self._counts.clip(min=0)
        sizes[0] += not sizes.any()
        return sizes

    def of_round(self, round: int, received_model: nn.Module, asked: Collection[str]) -> Released:
        """Release what the server asked for. Its sums share the round's epsilon equally."""
        limits = {name: bound for name, bound in bounds(self.settings).items() if name in asked}
        sums = self._sums(round, received_model, limits) if limits else {}
        divisors, total = self._counts.clip(min=1), max(self._counts.sum(), 1)
        means = {name: (sums[name] / divisors).clip(0, limits[name]) for name in sums}
        if VARIANCES in asked:
            # No variance counts as smaller than its own noise, or luck would decide the weights.
            least = np.maximum(_FLOOR, MAX_SPREAD / (self.budget.once * divisors))
            variances = np.maximum(self._spread_sums() / divisors, least)
            means[VARIANCES] = variances.clip(max=MAX_SPREAD)
        is_usable = self.sizes >= self.budget.min_count
        shown = rounded(self.sizes, self.settings.hide_below) * is_usable
        of_client = {n: float(np.clip(sums[n].sum() / total, _FLOOR, limits[n])) for n in sums}
        return Released(counts=shown, means=means, client_means=of_client)

    @cached_property
    def _counts(self) -> Indices:
        def exact() -> dict[str, Query]:
            return {"counts": counts(self.examples.groups, len(self.task.groups))}

        return self._release("counts", self.budget.once, exact)["counts"]

    def _spread_sums(self) -> NDArray[np.floating]:
        def exact() -> dict[str, Query]:
            centre = 0.0 if len(self.task.input_shape) == 1 else 0.5
            batches = self.examples.in_order(EVALUATION_BATCH_SIZE)
            each = [_spreads(b.features.cpu().to_dense().numpy(), centre) for b in batches]
            return {VARIANCES: self._clipped_sums(np.concatenate(each), MAX_SPREAD)}

        return self._release(VARIANCES, self.budget.once, exact)[VARIANCES] * (MAX_SPREAD / LEVELS)

    def _sums(
        self, round: int, model: nn.Module, limits: dict[str, float]
    ) -> dict[str, NDArray[np.floating]]:
        def exact() -> dict[str, Query]:
            # Every record, in eval mode: under a sample or batch statistics, one moves the others.
            each = outcomes(model, self.examples.in_order(EVALUATION_BATCH_SIZE), checked=False)
            values = {
                BOUNDED: bounded_risks(each.losses),
                CORRECT: each.correct,
                CROSS_ENTROPY: each.losses,
            }
            return {n: self._clipped_sums(values[n], limits[n]) for n in limits}

        due = round - (round - 1) % self.settings.dp_every
        noisy = self._release(f"round {due}: {', '.join(limits)}", self.budget.per_round, exact)
        return {name: noisy[name] * (bound / LEVELS) for name, bound in limits.items()}

    def _clipped_sums(self, values: Floats, bound: float) -> Query:
        return clipped_sums(values, bound, self.examples.groups, len(self.task.groups))

    def _release(
        self, name: str, epsilon: float, exact: Callable[[], dict[str, Query]]
    ) -> dict[str, Indices]:
        def noised() -> dict[str, list[int]]:
            asked = exact()
            share = epsilon / len(asked)
            return {n: self.noise.add(query, share, f"{name}/{n}") for n, query in asked.items()}

        if not epsilon:
            raise RefusalError("the run's budget is for its counts and its model alone.")
        stored = self.ledger.release(name, epsilon, noised)
        return {key: np.array(values, dtype=np.int64) for key, values in stored.items()}


def _spreads(features: NDArray[np.float32], centre: float) -> Floats:
    """Return each record's mean over features of (x - centre)^2.

    It stands in for the variance, which is taken about a mean that depends on the other records.
    """
    rows = features.reshape(len(features), -1).astype(np.float64)
    return np.asarray(np.square(rows - centre).mean(axis=1))
