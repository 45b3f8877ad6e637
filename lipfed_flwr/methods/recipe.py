"""`local-steps`, `site-weights`, `class-weight` and `server-momentum`, for every method."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from flwr.common import Parameters, ndarrays_to_parameters

from lipfed_flwr.core.errors import InputError, clients_named
from lipfed_flwr.core.types import Floats, Indices, Weights
from lipfed_flwr.methods.declarations import Sharing
from lipfed_flwr.methods.fedavg import Setup
from lipfed_flwr.methods.method import Method
from lipfed_flwr.methods.wrapper import Strategy, StrategyWrapper
from lipfed_flwr.training.schedule import batch_starts

# Entries of a training request that are the round loop's, and that no method sees.
STEPS, TO_SCORE = "recipe.steps", "recipe.to-score."


def planned_steps(setup: Setup, shares: Sharing) -> int:
    """Return every site's steps in a round, or 0 if each makes its own passes.

    With its own passes a large site would count twice: it would move further, and then weigh more.
    """
    settings, sizes = setup.settings, setup.group_sizes.sum(axis=1).tolist()
    if settings.local_steps is not None:
        return settings.local_steps * (len(sizes) if shares == "rows" else 1)
    if shares != "models":  # a reference has no others to share with
        return 0
    batches = sum(len(batch_starts(size, settings.batch_size)) for size in sizes)
    return settings.local_epochs * batches // len(sizes)


def with_site_weights(setup: Setup, parts: Sequence[type[Method]]) -> Setup:
    """Give the clients the sizes that they count as. A method's factors replace `site-weights`."""
    sizes = setup.group_sizes.sum(axis=1)
    if factors := [own for part in parts if (own := part.client_weights(setup)) is not None]:
        weights = sizes * np.prod(np.asarray(factors, float), axis=0)
    elif setup.settings.site_weights == "equal":
        weights = np.ones_like(sizes)
    else:
        return setup
    if not (np.isfinite(weights) & (weights > 0)).all():
        raise InputError("client_weights must return a number above 0 for each client.")
    counted = np.rint(weights * sizes.sum() / weights.sum()).clip(min=1)
    return replace(setup, counted_sizes=counted.astype(np.int64))


def warning_of_tiny_sites(setup: Setup) -> str | None:
    sizes = setup.group_sizes.sum(axis=1)
    is_tiny = (sizes < setup.settings.batch_size) & (setup.sizes > 10 * sizes)
    if setup.settings.site_weights != "equal" or not is_tiny.any():
        return None
    return (
        f"With less than a batch of training rows, {clients_named(compress(setup.task.clients, is_tiny))} "
        "will count as much as any other site, and may be learnt by heart. Compare site-weights = size."
    )


def drawn_equally(sizes: Sequence[int], random: np.random.Generator) -> Indices:
    """Return rows of the sites' joined examples: about as many as they have, and as many of each."""
    each, starts = sum(sizes) // len(sizes), np.cumsum([0, *sizes])
    drawn = (np.resize(random.permutation(size), each) for size in sizes)
    return np.concatenate([np.sort(rows) + starts[site] for site, rows in enumerate(drawn)])


def balanced_weights(group_sizes: Indices | Floats, num_labels: int, least: float = 1) -> Floats:
    """Return w_y = n / (L n_y), from the training examples of all clients, clients by groups.

    L is the number of labels that occur, so the mean weight is 1. No n_y counts as under `least`.
    """
    counts = group_sizes.sum(axis=0).reshape(num_labels, -1).sum(axis=1)
    weights: Floats = counts.sum() / ((counts > 0).sum() * counts.clip(min=least))
    return weights


class ServerMomentum(StrategyWrapper):
    """Nesterov's: clients start from y[t] = w[t] + momentum (w[t] - w[t-1]), with the rule's model w.

    If their training, w[t] - y[t-1], went against that step, the model has overshot, and the step is
    left out (O'Donoghue and Candes 2015). Without that a table's risks would swing to the end.
    The model that is scored and kept is w. Buffers take no momentum: it could make a variance negative.
    """

    def __init__(self, strategy: Strategy, setup: Setup, momentum: float) -> None:
        super().__init__(strategy)
        self.momentum, self.setup = momentum, setup
        self.model = self.start = setup.initial_model

    def sent(self, model: Parameters) -> Parameters:
        self.model = self.start = self.setup.named(model)
        if not (self.momentum and self.state):
            return model
        self.start = self.model | {
            name: np.asarray(self.model[name] + self.momentum * self.state[f"step/{name}"])
            for name in self.setup.trainable
        }
        return ndarrays_to_parameters(list(self.start.values()))

    def aggregated(self, model: Parameters, results: list[Any]) -> Parameters:
        self.state = self.next_state(self.setup.named(model))
        return model

    def next_state(self, new: Weights) -> Weights:
        steps = {name: new[name] - self.model[name] for name in self.setup.trainable}
        # BLAS would split the sum by its thread count, which differs between launchers.
        overlap = sum(((new[n] - self.start[n]) * s).sum(dtype=float) for n, s in steps.items())
        if overlap < 0:
            return {}
        return {f"step/{n}": np.asarray(step, self.model[n].dtype) for n, step in steps.items()}
