"""`local-steps` and `site-weights`: how much each site trains, and how much it counts."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from numpy.typing import ArrayLike

from lipfed_flwr.core.errors import InputError, clients_named
from lipfed_flwr.core.types import Indices
from lipfed_flwr.methods.fedavg import Setup
from lipfed_flwr.methods.traits import Sharing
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


def with_site_weights(setup: Setup, factors: Sequence[ArrayLike]) -> Setup:
    """Give the clients the sizes that they count as. A method's factors replace `site-weights`."""
    if not factors and setup.settings.site_weights == "size":
        return setup
    sizes = setup.group_sizes.sum(axis=1)
    weights = (
        sizes * np.prod(np.asarray(factors, float), axis=0) if factors else np.ones_like(sizes)
    )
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
