"""Loading a method by name, and joining its parts: `afl+lipfed` needs no class of its own."""

from dataclasses import replace
from typing import Any

import numpy as np

from lipfed_flwr.config.options import method_classes
from lipfed_flwr.core.errors import InputError, RefusalError
from lipfed_flwr.methods.fedavg import FedAvg, Setup
from lipfed_flwr.methods.method import Method, Strategy
from lipfed_flwr.methods.traits import Sharing, Traits, check_can_be_joined, check_suits_run


def load_parts(method: str) -> list[type[Method]]:
    """Return the parts of a method in a fixed order, so that `a+b` and `b+a` are the same."""
    parts = {name: _as_method(name, found) for name, found in method_classes(method).items()}
    check_can_be_joined({name: traits_of(part) for name, part in parts.items()})
    return [parts[name] for name in sorted(parts)]


def traits_of(part: type[Method]) -> Traits:
    replies = part.reply is not Method.reply or part.closing_step is not Method.closing_step
    return Traits.of(part)._replace(
        needs_sgd=part.needs_sgd or getattr(part.server_rule, "needs_sgd", False),
        has_server_rule=part.server_rule is not None,
        has_exact_reply=replies and not part.replies_under_privacy,
        gives_logits=part.training_logits is not Method.training_logits,
    )


def sharing_of(method: str) -> Sharing:
    return load_parts(method)[0].shares


def has_site_models(method: str) -> bool:
    return any(part.has_site_models for part in load_parts(method))


def check_can_be_deployed(method: str) -> None:
    if sharing_of(method) == "rows":
        raise RefusalError(
            f"{method} trains on all sites' rows in one place, so it works only in a simulation. "
            "Use `lipfed run`, or choose another method."
        )


def with_client_weights(setup: Setup) -> Setup:
    """Give the clients the sizes that the parts want them to count as. The total stays."""
    parts = load_parts(setup.settings.method)
    factors = [f for part in parts if (f := part.client_weights(setup)) is not None]
    is_unweighted = setup.settings.profile == "authors"
    if not (factors or is_unweighted):
        return setup
    sizes = setup.group_sizes.sum(axis=1)
    weights = np.ones_like(sizes) if is_unweighted else sizes
    weights = weights * np.prod(np.asarray(factors, dtype=np.float64), axis=0)
    if not (np.isfinite(weights) & (weights > 0)).all():
        raise InputError("client_weights must return a number above 0 for each client.")
    counted = np.rint(weights * sizes.sum() / weights.sum()).clip(min=1)
    return replace(setup, counted_sizes=counted.astype(np.int64))


def check_can_be_private(method: str) -> None:
    check_suits_run(map(traits_of, load_parts(method)), is_private=True)


def build_strategy(setup: Setup) -> Strategy:
    parts = load_parts(setup.settings.method)
    rule = next((part.server_rule for part in parts if part.server_rule is not None), FedAvg)
    # Flower's own Strategy classes take no `Setup`.
    strategy = rule(setup) if issubclass(rule, FedAvg) else rule()
    for part in parts:
        strategy = part.wrap(strategy, setup)
    return strategy


def _as_method(name: str, found: Any) -> type[Method]:
    if isinstance(found, type) and issubclass(found, Method):
        return found
    if isinstance(found, type) and issubclass(found, Strategy):
        return type(found.__name__, (Method,), {"server_rule": found})  # a server rule alone
    raise InputError(
        f"{name} is not a method. It must be a subclass of lipfed_flwr.Method, "
        "of lipfed_flwr.FedAvg or of flwr.server.strategy.Strategy."
    )
