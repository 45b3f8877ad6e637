"""A run's settings as a whole, and an audit's."""

from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict

from lipfed_flwr.config import catalog, values
from lipfed_flwr.config.options import option_fields
from lipfed_flwr.config.sections import (
    AUDIT,
    RUN,
    USUAL_THRESHOLD,
    DataSettings,
    EngineSettings,
    ReportSettings,
    TrainingSettings,
    section_of,
    setting,
)
from lipfed_flwr.config.values import NameList


class Settings(EngineSettings, ReportSettings, TrainingSettings, DataSettings):
    """The settings of one run as read-only attributes, with the defaults filled in.

    A name has underscores for hyphens, and an unset value is None. The methods' settings are
    attributes too, as in `settings.learning_rate` and `settings.afl_step`.
    """

    model_config = ConfigDict(extra="allow")

    method: Annotated[str, AfterValidator(values.known_method)] = setting(
        RUN,
        "lipfed",
        f"Parts joined by +: {', '.join(catalog.METHODS)}, or package.module:Name.",
    )

    def __getattr__(self, name: str) -> Any:
        if name in (self.model_extra or {}):
            return (self.model_extra or {})[name]
        is_probe = name.startswith("_") or name == "keys"  # as by copy() and dict()
        if not is_probe and (field := option_fields().get(name)):
            return field.default  # in a `Settings` that was built by hand
        raise AttributeError(f"There is no setting '{name}'.")


class AuditSettings(Settings):
    """With those that only an audit has. `audit.py` says which of the others it takes."""

    score: NameList = setting(
        AUDIT,
        None,
        "The column with the model's probability of the positive label. With more labels, a column "
        "for each, whose name ends in that label, as in p_cat,p_dog,p_fox.",
    )
    prediction: str | None = setting(
        AUDIT, None, "The column with the predicted label. Unset: it follows from the scores."
    )
    threshold: float | None = setting(
        AUDIT, None, f"Scores from this up count as positive. Unset: {USUAL_THRESHOLD}.", ge=0, le=1
    )


def names_in(*sections: str) -> set[str]:
    return {name for name, field in Settings.model_fields.items() if section_of(field) in sections}
