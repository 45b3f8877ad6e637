"""Loading a method by name, and joining its parts: `afl+lipfed` needs no class of its own."""

from typing import Any

from lipfed_flwr.config.options import method_classes
from lipfed_flwr.core.errors import InputError, RefusalError
from lipfed_flwr.methods.fedavg import FedAvg, Setup
from lipfed_flwr.methods.method import Method, Strategy
from lipfed_flwr.training.hooks import TrainingHooks


def load_parts(method: str) -> list[type[Method]]:
    """Return the parts of a method in a fixed order, so that `a+b` and `b+a` are the same."""
    parts = {name: _as_method(name, c) for name, c in sorted(method_classes(method).items())}
    rules = [name for name in method.split("+") if parts[name].server_rule is not None]
    if len(rules) > 1:
        raise InputError(
            f"'{rules[0]}' and '{rules[1]}' cannot be combined: each is a server rule, which decides "
            "how much every client counts in the next model, and a round can follow only one. "
            f"Join one of them with a part that works on the clients, as in {rules[0]}+lipfed."
        )
    return list(parts.values())


def check_can_be_private(method: str) -> None:
    for part in load_parts(method):
        if part.reply is not TrainingHooks.reply and not part.replies_under_privacy:
            raise RefusalError(
                f"{part.__name__} sends a reply of its own, which no noise covers. Leave out the "
                "privacy budget or, if it holds no exact statistic, set replies_under_privacy = True."
            )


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
