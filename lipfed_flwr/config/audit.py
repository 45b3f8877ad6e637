"""Which settings an audit takes."""

from collections.abc import Mapping
from typing import Any

from lipfed_flwr.config.fields import spelled, split_list
from lipfed_flwr.config.resolve import by_setting_name, checked, is_unset
from lipfed_flwr.config.settings import AuditSettings
from lipfed_flwr.core.errors import InputError, suggestion

READING = ("columns", "missing_values", "decimal", "date_order", "sheet", "encoding")
_COLUMNS = ("label", "client_column", "score", "prediction", "group_by", "id_column")
REPORT = ("positive", "threshold", "min_gap", "min_subgroup_size", "hide_below", "out")
LOCAL = (*_COLUMNS, *REPORT, "score_scale", "label_threshold", "accept", *READING)
DEPLOYED = (*LOCAL, "dataset", "num_clients", "node_wait", "retries")
TOPS = {"probability": 1, "percent": 100}
"""The highest score, on the scales that have one."""


def audit_settings(given: Mapping[str, Any], known: tuple[str, ...] = LOCAL) -> AuditSettings:
    """Check an audit's settings."""
    values = {name: v for name, v in by_setting_name(given).items() if not is_unset(v)}
    if unknown := next((spelled(name) for name in values if name not in known), None):
        advice = suggestion(unknown, map(spelled, known))
        raise InputError(f"An audit has no setting '{unknown}'. {advice}")
    settings = checked(AuditSettings, values | {"dataset": "table"})
    top = TOPS.get(scale := settings.score_scale or "probability")
    if top and not 0 <= (settings.threshold or 0) <= top:
        raise InputError(
            f"Bad value for threshold: {settings.threshold:g}. It should be from 0 to {top}, since "
            f"score-scale is {scale}."
        )
    return settings


def check_columns(settings: AuditSettings) -> None:
    """Ask for what an audit of a table of outputs needs."""
    if not settings.label:
        raise InputError("Set label to the column with the true outcome.")
    if not (settings.score or settings.prediction):
        raise InputError(
            "Set score to the column with the model's probabilities, or prediction to the one with "
            "its predicted labels."
        )
    if settings.score_scale and not settings.score:
        raise InputError("score-scale goes with score. Leave it out.")
    is_undecided = settings.threshold is None and not settings.prediction
    if settings.score_scale == "points" and is_undecided and len(split_list(settings.score)) <= 2:
        raise InputError("Set threshold to the points from which a case counts as positive.")
    if settings.threshold is not None and settings.prediction:
        raise InputError("threshold and prediction would both make the decisions. Leave out one.")
    if settings.threshold is not None and len(split_list(settings.score)) > 2:
        raise InputError("threshold goes with two labels. Leave it out.")
