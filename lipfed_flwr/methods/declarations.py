"""What the help and a dry run know of a method without PyTorch: its options, traits and checks.

Our methods' own classes inherit the declarations at the end. LipFed's is in `lipfed/options.py`.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel, Field

from lipfed_flwr.config import catalog
from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.options import declared_classes
from lipfed_flwr.config.search import Search
from lipfed_flwr.config.sections import TrainingSettings
from lipfed_flwr.config.settings import FIELDS, Settings, names_in
from lipfed_flwr.core.errors import InputError, RefusalError, listing
from lipfed_flwr.core.payload import CORRECT
from lipfed_flwr.core.task import Task

Sharing = Literal["models", "nothing", "rows"]
OF_AN_EXACT_FIT: dict[str, object] = {
    "model": "logistic",
    "class_weight": "none",
    "quorum": 1,
    "site_weights": "size",
    "fraction_fit": 1,
    "patience": None,
    "start_from": None,
}


class Traits(NamedTuple):
    """What decides whether the parts of a method go together, and suit a run."""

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


class FedAvg:
    has_server_rule = True


class Adapt:
    class Options(BaseModel):
        steps: Annotated[int, Search(20, 1000, log=True)] = Field(
            200, ge=0, description="Training steps in which a site finishes the model. 0 is off."
        )
        thresholds: bool = Field(
            True, description="With two labels, move each site's threshold to match the TPRs."
        )


class Regression:
    has_server_rule = True
    takes_server_momentum: ClassVar[bool] = False
    MAX_COEFFICIENTS = 1500
    """A site sends two matrices with a row and a column for each."""

    @classmethod
    def check_settings(cls, settings: Settings) -> None:
        """Refuse what would make the fit, or its standard errors, other than they claim to be."""
        name = next(part for part in settings.method.split("+") if part in catalog.EXACT)
        if settings.is_private or settings.dp_model_epsilon:
            raise InputError(
                f"{name} sends exact sums, which no noise covers. Leave out the privacy budget, or "
                "choose another method."
            )
        if others := set(settings.method.split("+")) - {name, "adapt"}:
            raise InputError(f"{name} can be joined only with adapt. Leave out {min(others)}.")
        for setting, value in OF_AN_EXACT_FIT.items():
            if getattr(settings, setting) != value:
                instead = " To find more of a rare label, set threshold."
                raise InputError(
                    f"{name} is the exact logistic fit to all training rows, in which each counts "
                    f"once, so it takes no {spelled(setting)}. Leave that out."
                    + (instead if setting == "class_weight" else "")
                )

    @classmethod
    def check_data(cls, settings: Settings, task: Task, warn: Callable[[str], None]) -> None:
        if not task.table:
            raise InputError(f"{settings.method} needs a table. Choose another method.")
        if (size := (1 + task.table.width) * (len(task.labels) - 1)) > cls.MAX_COEFFICIENTS:
            widest = max(task.table.columns.items(), key=lambda column: column[1].width)[0]
            raise InputError(
                f"{task.table.width:,} features and {len(task.labels)} labels make {size:,} "
                f"coefficients, and {settings.method} fits at most {cls.MAX_COEFFICIENTS:,}. List "
                f"columns such as '{widest}' in drop-columns, or choose the method fedavg."
            )
        usual = catalog.DATASETS[settings.dataset].defaults_with({"method": settings.method})
        if unused := [
            spelled(name)
            for name in sorted(names_in(TrainingSettings) & {*settings.given} - {"rounds", "model"})
            if getattr(settings, name) != usual.get(name, FIELDS[name].default)
        ]:
            warn(f"{settings.method} takes no gradient steps, so it ignores {listing(unused)}.")
        if settings.secure_aggregation is False and settings.hide_below > 1:
            warn(
                "Without secure aggregation the server gets each site's own sums. They tell its "
                "exact counts by category and label, which hide-below does not cover."
            )


class Mixed(Regression):
    class Options(BaseModel):
        slopes: bool = Field(
            True, description="Whether a site has slopes of its own, beside its intercept."
        )
