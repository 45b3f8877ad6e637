"""The settings of an audit: some of a run's, and those that name a model's outputs."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from lipfed_flwr.config.fields import spelled, split_list
from lipfed_flwr.config.resolve import by_setting_name, checked, is_unset
from lipfed_flwr.config.settings import NameList, Settings
from lipfed_flwr.core.errors import InputError, suggestion

USUAL_THRESHOLD = 0.5


class AuditSettings(Settings):
    score: NameList = Field(
        None,
        description="The column with the model's probability of the positive label. With more "
        "labels, a column for each, whose name ends in that label, as in p_cat,p_dog,p_fox.",
    )
    prediction: str | None = Field(
        None, description="The column with the predicted label. Unset: it follows from the scores."
    )
    threshold: float | None = Field(
        None,
        description=f"Scores from this up count as positive. Unset: {USUAL_THRESHOLD}.",
        ge=0,
        le=1,
    )
    id_column: str | None = Field(
        None, description="The person or device that a row belongs to, if one has several rows."
    )


OWN = ("score", "prediction", "threshold", "id_column")
READING = ("columns", "missing_values", "decimal", "date_order", "sheet")
LOCAL = ("label", "client_column", *OWN, "positive", "group_by", "label_threshold", "out")
LOCAL += ("min_gap", "min_subgroup_size", "hide_below", *READING)
DEPLOYED = (*LOCAL, "dataset", "num_clients", "node_wait", "retries")


def audit_settings(given: Mapping[str, Any], known: tuple[str, ...] = LOCAL) -> AuditSettings:
    """Check an audit's settings. That imports no method, and so no PyTorch."""
    values = {name: v for name, v in by_setting_name(given).items() if not is_unset(v)}
    if unknown := next((spelled(name) for name in values if name not in known), None):
        advice = suggestion(unknown, map(spelled, known))
        raise InputError(f"An audit has no setting '{unknown}'. {advice}")
    if isinstance(values.get("positive"), bool):
        values["positive"] = str(values["positive"])
    return checked(AuditSettings, values | {"dataset": "table"})


def check_columns(settings: AuditSettings) -> None:
    """Ask for what an audit of a table of outputs needs."""
    if not settings.label:
        raise InputError("Set label to the column with the true outcome.")
    if not (settings.score or settings.prediction):
        raise InputError(
            "Set score to the column with the model's probabilities, or prediction to the one with "
            "its predicted labels."
        )
    if settings.threshold is not None and settings.prediction:
        raise InputError("threshold and prediction would both make the decisions. Leave out one.")
    if settings.threshold is not None and len(split_list(settings.score)) > 2:
        raise InputError("threshold goes with two labels. Leave it out.")
