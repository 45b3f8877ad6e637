"""Which methods can work from a secure sum, as their classes declare."""

from typing import Any

from flwr.server import strategy as stock

from lipfed_flwr.core.errors import InputError
from lipfed_flwr.methods.composition import load_parts
from lipfed_flwr.methods.fedavg import FedAvg
from lipfed_flwr.methods.method import Method

_OF_A_PART = ("reply", "closing_step", "wrap")
_OF_A_RULE = ("aggregate", "aggregate_fit", "average")
_AVERAGING = (stock.FedAvg, stock.FaultTolerantFedAvg, stock.FedAvgM)
_KNOWN = (*Method.__mro__, FedAvg, *_AVERAGING, stock.FedAdam, stock.FedAdagrad, stock.FedYogi)


def why_not_summed(method: str) -> str | None:
    """Return why the server needs each site's update, or None."""
    for part in load_parts(method):
        if part.shares == "rows":
            return f"{part.__name__} puts all sites' rows in one place"
        rule = getattr(part.server_rule, "func", part.server_rule or FedAvg)  # as of a partial
        rule = rule if isinstance(rule, type) else type(rule)
        is_declared = _declares(part, _OF_A_PART) and _declares(rule, _OF_A_RULE)
        if not (is_declared and hasattr(rule, "aggregate_fit")):
            return f"{part.__name__} needs each site's own update"
    return None


def check_can_be_summed(method: str) -> None:
    if cause := why_not_summed(method):
        raise InputError(
            f"{cause}, which secure aggregation hides. Choose another method, or set "
            "secure-aggregation = false in the run and, in a deployment, in every site's node.toml. "
            "A class of your own that can do with sums says so with needs_only_sums = True."
        )


def site_instructions(method: str) -> dict[str, tuple[float, float]]:
    return {k: v for part in load_parts(method) for k, v in part.site_instructions.items()}


def model_replies(method: str, model: Any) -> dict[str, str]:
    """Return each key that a reply may use for an array like one of the model's, with its name."""
    prefixes = [prefix for part in load_parts(method) for prefix in part.model_replies]
    return {prefix + name: name for prefix in prefixes for name in model}


def _declares(kind: type, hooks: tuple[str, ...]) -> bool:
    """A subclass that overrides a hook does not inherit the declaration."""
    owners = (next((k for k in kind.__mro__ if hook in vars(k)), FedAvg) for hook in hooks)
    return all(owner in _KNOWN or vars(owner).get("needs_only_sums") for owner in owners)
