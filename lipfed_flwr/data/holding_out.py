"""`hold-out-sites`: which sites do not train, and what that means for the task."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from lipfed_flwr.config.sections import SplitSettings
from lipfed_flwr.core.errors import InputError, listing, suggestion
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.randomness import stream
from lipfed_flwr.core.task import Task
from lipfed_flwr.data.names import key_of
from lipfed_flwr.data.survey import Survey


def sites_to_hold_out(settings: SplitSettings, sites: Sequence[str]) -> list[str]:
    """Return those that are named or drawn. Under `each` there are none: the final model has all."""
    by_key, named = {key_of(site): site for site in sites}, settings.named_to_hold_out
    if unknown := next((name for name in named if key_of(name) not in by_key), None):
        raise InputError(
            f"hold-out-sites names '{unknown}', which is no site. It takes sites' names, a share "
            f"such as 0.2, or each. {suggestion(unknown, sites)}"
        )
    held = {by_key[key_of(name)] for name in named}
    if share := settings.share_to_hold_out:
        # Not by the seed, or one run of a sweep or search would train on another's held-out sites.
        seed = 0 if settings.is_private else settings.split_seed or 0
        order = stream(seed, "held-out sites").permutation(len(sites))
        held = {sites[k] for k in order[: max(1, round(share * len(sites)))]}
    if settings.hold_out_sites and max(len(held), 1) == len(sites):
        raise InputError(
            f"hold-out-sites leaves none of {listing(sites)} to train. Hold out fewer."
        )
    return [site for site in sites if site in held]


def training_surveys(settings: SplitSettings, surveys: Sequence[Survey]) -> list[Survey]:
    held = sites_to_hold_out(settings, [survey.site for survey in surveys])
    return [survey for survey in surveys if survey.site not in held]


def with_sites_held_out(
    task: Task, settings: SplitSettings, without: Callable[[str], dict[str, Any]] = lambda _: {}
) -> Task:
    """Give each of the task's clients its role.

    `without` returns the task's preprocessing as it would be without a site, for the turns of `each`.
    They keep the labels and groups, so that their counts can stand side by side.
    """
    if not settings.holds_out_each:
        return task.holding_out(sites_to_hold_out(settings, task.clients))
    sites_to_hold_out(settings, task.clients)  # refuses a single site
    turns = [task.model_copy(update=without(site)).holding_out([site]) for site in task.clients]
    return task.model_copy(update={"turns": turns})


def unseen_labels(labels: Mapping[str, Iterable[str]], known: list[str]) -> Iterator[Problem]:
    """`labels` are by site. A model cannot predict one that only a held-out site has."""
    keys = set(map(key_of, known))
    for site, own in labels.items():
        if unseen := sorted(name for name in own if key_of(name) not in keys):
            yield Problem("unseen-label", site, facts={"labels": listing(unseen)})


def on_both_sides(task: Task, parts: Iterable[Sequence[Iterable[Any]]]) -> set[Any]:
    """Return what trains at one site and is scored at another. `parts` has each site's two sides."""
    pairs = [(set(train), set(held)) for train, held in parts]
    if task.turns:
        return {key for key, n in Counter(k for train, _ in pairs for k in train).items() if n > 1}
    trained = set().union(*(train for train, _ in pairs))
    return set().union(*((held - train) & trained for train, held in pairs))
