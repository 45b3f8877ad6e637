"""Loading a method by name, and joining its parts: `afl+lipfed` needs no class of its own."""

from functools import cache
from typing import Any, cast

from lipfed_flwr.config import catalog
from lipfed_flwr.config.options import is_built_in, method_classes
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.errors import InputError, RefusalError
from lipfed_flwr.methods import flower_rules
from lipfed_flwr.methods.declarations import Sharing, Traits, check_can_be_joined, check_suits_run
from lipfed_flwr.methods.fedavg import FedAvg, Setup
from lipfed_flwr.methods.method import Method, Strategy
from lipfed_flwr.methods.recipe import ServerMomentum, with_site_weights

_OF_A_PART = ("reply", "closing_step", "wrap")
_OF_A_RULE = ("aggregate", "aggregate_fit", "average")
_WORK_FROM_SUMS = (*Method.__mro__, FedAvg, *flower_rules.AVERAGING)


def load_parts(method: str) -> list[type[Method]]:
    """Return the parts of a method in a fixed order, so that `a+b` and `b+a` are the same."""
    return _load_built_in(method) if is_built_in(method) else _load(method)


def _load(method: str) -> list[type[Method]]:
    classes = method_classes(method)
    parts = {name: flower_rules.as_method(name, found) for name, found in classes.items()}
    check_can_be_joined({name: traits_of(part) for name, part in parts.items()})
    # An exact method comes first, since adapt works on the site models that it makes.
    return [parts[name] for name in sorted(parts, key=lambda n: (n not in catalog.EXACT, n))]


_load_built_in = cache(_load)  # a user's file may be edited between two runs


def traits_of(part: type[Method]) -> Traits:
    replies = part.reply is not Method.reply or part.closing_step is not Method.closing_step
    return Traits.of(part)._replace(
        needs_sgd=part.needs_sgd or getattr(part.server_rule, "needs_sgd", False),
        has_server_rule=part.server_rule is not None,
        takes_site_weights=getattr(part.server_rule, "takes_site_weights", True)
        and getattr(part, "takes_site_weights", True),
        has_exact_reply=replies and not part.replies_under_privacy,
        gives_logits=part.training_logits is not Method.training_logits,
    )


def sharing_of(method: str) -> Sharing:
    return load_parts(method)[0].shares


def trains_on_features(settings: Settings) -> bool:
    """Tell whether a frozen backbone's features take the inputs' place, as nothing changes pixels."""
    if not settings.freeze_backbone or settings.text_column:
        return settings.freeze_backbone
    if is_built_in(settings.method):
        changes_pixels = "levelup" in settings.method.split("+")
    else:
        changes_pixels = any(p._overrides("transform_batch") for p in load_parts(settings.method))
    return not (changes_pixels or settings.augment or settings.noise_fresh)


def has_site_models(method: str) -> bool:
    return any(part.has_site_models for part in load_parts(method))


def only_weights(settings: Settings) -> bool:
    """Tell whether the method does no more in a step than weight examples, so that it can be stacked."""
    return all(
        part.shares == "models" and part.trains_locally and not part._acts_on_steps(settings)
        for part in load_parts(settings.method)
    )


def check_can_be_deployed(method: str) -> None:
    if sharing_of(method) == "rows":
        raise RefusalError(
            f"{method} trains on all sites' rows in one place, so it works only in a simulation. "
            "Use `lipfed run`, or choose another method."
        )


def with_client_weights(setup: Setup) -> Setup:
    return with_site_weights(setup, load_parts(setup.settings.method))


def check_can_be_private(method: str) -> None:
    check_suits_run(map(traits_of, load_parts(method)), is_private=True)


def build_rule(setup: Setup) -> Strategy:
    """Return a fresh server rule, without the parts that wrap it."""
    parts = load_parts(setup.settings.method)
    rule = next((part.server_rule for part in parts if part.server_rule is not None), FedAvg)
    is_ours = isinstance(rule, type) and issubclass(rule, FedAvg)
    return cast(type[FedAvg], rule)(setup) if is_ours else flower_rules.build(rule, setup)


def build_strategy(setup: Setup) -> Strategy:
    parts, rule = load_parts(setup.settings.method), build_rule(setup)
    strategy = flower_rules.sparing_buffers(rule, setup)
    for part in parts:
        strategy = part.wrap(strategy, setup)
    suits = flower_rules.takes_momentum(rule) and all(p.takes_server_momentum for p in parts)
    if setup.settings.server_momentum and suits:
        strategy = ServerMomentum(strategy, setup, setup.settings.server_momentum)
    return strategy


def why_not_summed(method: str) -> str | None:
    """Return why the server needs each site's update, so that a secure sum will not do, or None."""
    for part in load_parts(method):
        if part.shares == "rows":
            return f"{part.__name__} puts all sites' rows in one place"
        rule = flower_rules.class_of(part.server_rule or FedAvg)
        is_declared = _needs_only_sums(part, _OF_A_PART) and _needs_only_sums(rule, _OF_A_RULE)
        if not (is_declared and hasattr(rule, "aggregate_fit")):
            return f"{part.__name__} needs each site's own update"
    return None


def _needs_only_sums(kind: type, hooks: tuple[str, ...]) -> bool:
    """A subclass that overrides a hook does not inherit the declaration."""
    owners = (next((k for k in kind.__mro__ if hook in vars(k)), FedAvg) for hook in hooks)
    return all(owner in _WORK_FROM_SUMS or vars(owner).get("needs_only_sums") for owner in owners)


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
