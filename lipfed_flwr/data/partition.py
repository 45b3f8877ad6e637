"""Dealing examples out to clients, and holding some out."""

from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lipfed_flwr.config.sections import MAX_CLIENTS, SplitSettings
from lipfed_flwr.config.split import USUAL_CLIENTS
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.types import Indices

_LEAST_UNDER_DIRICHLET = 10


def _shuffled_by_label(labels: Indices, generator: np.random.Generator) -> Indices:
    order = generator.permutation(len(labels))
    return order[np.argsort(labels[order], kind="stable")]


def check_can_feed(clients: int, least: int, count: int, what: str) -> None:
    if count < least * clients:
        raise InputError(
            f"The data cannot feed {clients} clients: each needs {least} of the {count:,} {what}. "
            "Lower num-clients."
        )


def training_shares(
    labels: Indices, settings: SplitSettings, least: int, what: str, generator: np.random.Generator
) -> list[Indices]:
    """Divide examples as `partition` says, with at least `least` for each client."""
    clients, is_equal = settings.num_clients or USUAL_CLIENTS, settings.partition == "equal"
    least = least if is_equal else max(least, _LEAST_UNDER_DIRICHLET)
    check_can_feed(clients, least, len(labels), f"{what} that can be trained on")
    if is_equal:
        return dealt(labels, clients, generator)
    return dirichlet_split(labels, clients, settings.dirichlet_alpha, generator, least)


def dealt(labels: Indices, num_clients: int, generator: np.random.Generator) -> list[Indices]:
    """Deal examples like cards, one label after the other, so that all get the same shares (Table 2)."""
    order = _shuffled_by_label(labels, generator)
    return [np.sort(order[client::num_clients]) for client in range(num_clients)]


def dirichlet_split(
    labels: Indices, num_clients: int, alpha: float, generator: np.random.Generator, least: int
) -> list[Indices]:
    """Split each label in shares drawn from Dirichlet(alpha), after Hsu et al. (2019).

    A client left with fewer than `least` examples is topped up from the largest one.
    """
    owner = np.empty(len(labels), dtype=np.int64)
    for label in np.unique(labels):
        rows = generator.permutation(np.flatnonzero(labels == label))
        shares = generator.dirichlet(np.full(num_clients, alpha))
        owner[rows] = np.repeat(np.arange(num_clients), generator.multinomial(len(rows), shares))

    sizes = np.bincount(owner, minlength=num_clients)
    while sizes.min() < least:
        poorest, richest = sizes.argmin(), sizes.argmax()
        moved = min(abs(sizes[[poorest, richest]] - least))
        owner[generator.choice(np.flatnonzero(owner == richest), moved, replace=False)] = poorest
        sizes[[poorest, richest]] += [moved, -moved]
    return [np.flatnonzero(owner == client) for client in range(num_clients)]


def split_by_mix(
    labels: Indices, trained: list[Indices], generator: np.random.Generator
) -> list[Indices]:
    """Divide test examples as the training examples are. `trained` has each client's labels.

    A client with the share s of a label's training examples gets s * n of its n test examples, rounded
    up or down at random. One left with none takes one, of its commonest label that can be spared.
    """
    check_can_feed(len(trained), 1, len(labels), "examples to score")
    size = 1 + max(each.max() for each in (labels, *trained))
    mix = np.array([np.bincount(each, minlength=size) for each in trained])
    owner = np.empty(len(labels), dtype=np.int64)
    for label in np.unique(labels):
        rows = generator.permutation(np.flatnonzero(labels == label))
        ends = np.cumsum(mix[:, label] if mix[:, label].any() else mix.sum(axis=1))
        points = (np.arange(len(rows)) + generator.random()) * ends[-1] / len(rows)
        owner[rows] = np.searchsorted(ends[:-1], points, side="right")
    for client in np.setdiff1d(np.arange(len(trained)), owner):
        sizes = np.bincount(owner)[owner]
        owner[np.lexsort((sizes, mix[client, labels], sizes > 1))[-1]] = client
    return [np.flatnonzero(owner == client) for client in range(len(trained))]


def turns(
    strata: Indices, generator: np.random.Generator, identity: NDArray[Any] | None = None
) -> Indices:
    """Number the examples from 0, one stratum after the other, and at random within each.

    Examples with the same `identity` are copies, which get the number of the first of them.
    """
    original = np.arange(len(strata)) if identity is None else pd.factorize(identity)[0]
    firsts = np.unique(original, return_index=True)[1]
    return np.argsort(_shuffled_by_label(strata[firsts], generator))[original]


def hold_out(
    strata: Indices,
    share: float,
    generator: np.random.Generator,
    identity: NDArray[Any] | None = None,
) -> tuple[Indices, Indices]:
    """Return (kept, held out), holding out this share of every stratum. Copies stay together.

    Turn t is held out if share * t + start passes a whole number on its way to t + 1. The start
    rounds the total to the nearest example, or up so that one of three is always held out.
    """
    exact = Fraction(share).limit_denominator(10**6)
    step, whole = 2 * exact.numerator, 2 * exact.denominator
    start = max(whole // 2, whole - 3 * step)
    held = (step * turns(strata, generator, identity) + start) % whole + step >= whole
    return np.flatnonzero(~held), np.flatnonzero(held)


def check_sites(sites: int) -> None:
    if sites > MAX_CLIENTS:
        raise InputError(
            f"The data has {sites:,} sites, and the limit is {MAX_CLIENTS:,}. "
            "Check client-column, or merge sites."
        )
