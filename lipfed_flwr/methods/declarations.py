"""Our methods' options, and what is checked before they run. Their own classes inherit them.

They lie apart so that the help and a dry run can read them without PyTorch. LipFed's are in
`lipfed/options.py`.
"""

from collections.abc import Callable
from typing import Annotated, ClassVar

from pydantic import BaseModel, Field

from lipfed_flwr.config import catalog
from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.search import Search
from lipfed_flwr.config.sections import TRAINING
from lipfed_flwr.config.settings import FIELDS, Settings, names_in
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.task import Task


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
        fixed: dict[str, object] = {
            "model": "logistic",
            "site_weights": "size",
            "class_weight": "none",
        }
        fixed |= {"fraction_fit": 1, "quorum": 1, "patience": None, "start_from": None}
        for setting, value in fixed.items():
            if getattr(settings, setting) != value:
                instead = " To find more of a rare label, set threshold." * (
                    setting == "class_weight"
                )
                raise InputError(
                    f"{name} is the exact logistic fit to all training rows, in which each counts "
                    f"once, so it takes no {spelled(setting)}. Leave that out.{instead}"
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
            for name in sorted(names_in(TRAINING) & {*settings.given} - {"rounds"})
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
