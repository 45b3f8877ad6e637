"""Dealing examples out to clients, and holding some out."""

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.config.settings import MAX_CLIENTS, Settings
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.randomness import stream
from lipfed_flwr.core.types import Indices

MIN_DIRICHLET_CLIENT_SIZE = 10
TEST_ONE_IN = 5


def _shuffled_by_label(labels: Indices, generator: np.random.Generator) -> Indices:
    order = generator.permutation(len(labels))
    return order[np.argsort(labels[order], kind="stable")]


def equal_split(labels: Indices, num_clients: int, generator: np.random.Generator) -> list[Indices]:
    """Give every client the same share of every label, to within one example (Table 2)."""
    sizes = np.bincount(labels)
    rarest = sizes[sizes > 0].min()
    if num_clients > rarest or 2 * num_clients > len(labels):
        raise InputError(
            f"The data cannot feed {num_clients} clients: each needs every label, and the rarest "
            f"has {rarest} training examples. Lower num-clients, or take a larger data set."
        )
    return dealt(labels, num_clients, generator)


def dealt(labels: Indices, num_clients: int, generator: np.random.Generator) -> list[Indices]:
    """Deal examples like cards, one label after the other."""
    if num_clients > len(labels):
        raise InputError(
            f"{len(labels)} examples cannot be divided among {num_clients} clients. Lower num-clients."
        )
    order = _shuffled_by_label(labels, generator)
    return [np.sort(order[client::num_clients]) for client in range(num_clients)]


def dirichlet_split(
    labels: Indices, num_clients: int, alpha: float, generator: np.random.Generator
) -> list[Indices]:
    """Split each label in shares drawn from Dirichlet(alpha), after Hsu et al. (2019).

    A client left with fewer than ten examples is topped up from the largest one.
    """
    if len(labels) < MIN_DIRICHLET_CLIENT_SIZE * num_clients:
        raise InputError(
            f"The data cannot feed {num_clients} clients: each needs {MIN_DIRICHLET_CLIENT_SIZE} "
            f"of the {len(labels)} training examples. Lower num-clients, or take a larger data set."
        )
    owner = np.empty(len(labels), dtype=np.int64)
    for label in np.unique(labels):
        rows = generator.permutation(np.flatnonzero(labels == label))
        shares = generator.dirichlet(np.full(num_clients, alpha))
        owner[rows] = np.repeat(np.arange(num_clients), generator.multinomial(len(rows), shares))

    sizes = np.bincount(owner, minlength=num_clients)
    while sizes.min() < MIN_DIRICHLET_CLIENT_SIZE:
        poorest, richest = sizes.argmin(), sizes.argmax()
        moved = min(abs(sizes[[poorest, richest]] - MIN_DIRICHLET_CLIENT_SIZE))
        owner[generator.choice(np.flatnonzero(owner == richest), moved, replace=False)] = poorest
        sizes[[poorest, richest]] += [moved, -moved]
    return [np.flatnonzero(owner == client) for client in range(num_clients)]


def hold_out(
    strata: Indices, one_in: int, generator: np.random.Generator, identity: Indices | None = None
) -> tuple[Indices, Indices]:
    """Return (kept, held out), holding out one example in `one_in` of every stratum.

    Of three or more examples at least one is held out, and at least two are kept. Examples with the
    same `identity` are copies, which count as one and stay together.
    """
    identity = np.arange(len(strata)) if identity is None else identity
    originals = np.sort(np.unique(identity, return_index=True)[1])
    order = originals[_shuffled_by_label(strata[originals], generator)]
    held = np.isin(identity, identity[order[min(one_in // 2, 2) :: one_in]])
    return np.flatnonzero(~held), np.flatnonzero(held)


def split_site(
    strata: Indices, settings: Settings, site: str, identity: Indices | None = None
) -> tuple[Indices, Indices]:
    """Return a real site's examples to train on and to score on.

    A fifth is the test set. For validation it is set aside unused, and a fifth of the rest is scored.
    """
    train, held = hold_out(strata, TEST_ONE_IN, stream(settings.seed, "test", site), identity)
    if settings.evaluate_on == "test":
        return train, held
    generator = stream(settings.seed, "validation", site)
    copies = None if identity is None else identity[train]
    kept, held = hold_out(strata[train], TEST_ONE_IN, generator, copies)
    return train[kept], train[held]


def split_by_content(hashes: NDArray[np.uint64], settings: Settings) -> tuple[Indices, Indices]:
    """Split like `split_site`, but by a hash of each record alone, as privacy needs.

    Under a stratified split one more record would move many others, and the exact test counts
    would give the training counts away. It takes no seed, so that no run scores on another's
    training records.
    """
    is_test = hashes % TEST_ONE_IN == 0
    if settings.evaluate_on == "test":
        return np.flatnonzero(~is_test), np.flatnonzero(is_test)
    is_held = hashes // TEST_ONE_IN % TEST_ONE_IN == 0
    return np.flatnonzero(~is_test & ~is_held), np.flatnonzero(~is_test & is_held)


def min_site_size(settings: Settings) -> int:
    return 3 if settings.evaluate_on == "test" else 4


def check_sites(sites: int) -> None:
    if sites > MAX_CLIENTS:
        raise InputError(
            f"The data has {sites:,} sites, and the limit is {MAX_CLIENTS:,}. "
            "Check client-column, or merge sites."
        )
