"""What decides whether a method's parts go together and suit a run. It needs no PyTorch."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, Self

from lipfed_flwr.config import catalog
from lipfed_flwr.config.options import declared_classes
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.errors import InputError, RefusalError
from lipfed_flwr.core.payload import CORRECT

Sharing = Literal["models", "nothing", "rows"]


class Traits(NamedTuple):
    name: str
    shares: Sharing = "models"
    trains_locally: bool = True
    needs_sgd: bool = False
    has_server_rule: bool = False
    has_exact_reply: bool = False
    gives_logits: bool = False
    takes_server_momentum: bool = True
    takes_site_weights: bool = True

    @classmethod
    def of(cls, part: Any) -> Self:
        """Return those that a class has as attributes."""
        return cls(
            part.__name__, **{n: getattr(part, n) for n in cls._fields[1:] if hasattr(part, n)}
        )


def check_can_be_joined(parts: Mapping[str, Traits]) -> None:
    if len(parts) == 1:
        return
    rules = [name for name, part in parts.items() if part.has_server_rule]
    if len(rules) > 1:
        raise InputError(
            f"'{rules[0]}' and '{rules[1]}' cannot be combined: each is a server rule, which decides "
            "how much every client counts in the next model, and a round can follow only one. "
            f"Join one of them with a part that works on the clients, as in {rules[0]}+lipfed."
        )
    for name, part in parts.items():
        if part.shares != "models" or not part.trains_locally:
            is_reference = part.shares != "models"
            cause = (
                "is a reference that does not federate" if is_reference else "has no local training"
            )
            raise InputError(
                f"'{name}' {cause}, so it cannot be joined with another method. Put the two side by "
                "side with `lipfed compare --methods`."
            )
    if len(passes := [name for name, part in parts.items() if part.gives_logits]) > 1:
        raise InputError(
            f"'{passes[0]}' and '{passes[1]}' would both give the logits to train on. Choose one."
        )


def check_suits_run(parts: Iterable[Traits], is_private: bool, optimizer: str = "sgd") -> None:
    for part in parts:
        if is_private and part.shares == "rows":
            raise RefusalError(
                f"{part.name.lower()} puts all sites' rows in one place. Leave out the privacy budget."
            )
        if is_private and part.has_exact_reply:
            raise RefusalError(
                f"{part.name} sends a reply of its own, which no noise covers. Leave out the "
                "privacy budget or, if it holds no exact statistic, set replies_under_privacy = True."
            )
        if part.needs_sgd and optimizer != "sgd":
            raise InputError(
                f"The mathematics of {part.name} holds for SGD alone, and optimizer is "
                f"{optimizer}. Set optimizer to sgd, or choose another method."
            )


def warn_of_unused(part: Traits, settings: Settings, warn: Callable[[str], None]) -> None:
    """Name what a part or a server rule leaves out, though the user or LipFed asks for it."""
    parts = settings.method.split("+")
    usual = catalog.DATASETS[settings.dataset].defaults["server_momentum"]
    is_asked = settings.server_momentum != usual or any(":" in name for name in parts)
    if settings.server_momentum and is_asked and not part.takes_server_momentum:
        warn(
            f"{part.name} runs without server-momentum, which does not suit it or could add to its "
            "own. A class that should get it sets takes_server_momentum = True."
        )
    if "lipfed" in parts and settings.lipfed_barrier == "round" and not part.takes_site_weights:
        warn(f"{part.name} ignores the sites' weights, so only LipFed's margins on the groups act.")


def declared_risks(settings: Settings, num_labels: int) -> set[str]:
    """Return the sums that a built-in method asks private clients for in each round."""
    parts = declared_classes(settings.method)
    asked = {name for part in parts.values() for name in getattr(part, "asks_for", ())}
    if "lipfed" in parts:
        asked.add(settings.lipfed_risk)
    if "adapt" in parts and settings.adapt_thresholds and num_labels == 2:
        asked.add(CORRECT)
    return asked


def remedy_for_noisy_variances(settings: Settings) -> str | None:
    """Return what helps, apart from a larger budget. None if the method uses no variances."""
    parts = settings.method.split("+")
    if "levelup" in parts:
        return "use fewer groups"
    is_used = "lipfed" in parts and settings.lipfed_weighting != "uniform"
    return 'set lipfed-weighting to "uniform"' if is_used else None
