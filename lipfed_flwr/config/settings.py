"""A run's settings as a whole, and an audit's."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field
from pydantic.fields import FieldInfo

from lipfed_flwr.config import catalog, values
from lipfed_flwr.config.options import checked_options
from lipfed_flwr.config.sections import (
    AUDIT,
    RUN,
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

    method: Annotated[str, AfterValidator(values.known_method)] = setting(
        RUN,
        "lipfed",
        f"Parts joined by +: {', '.join(catalog.METHODS)}, or package.module:Name.",
    )
    options: dict[str, Any] = Field(default_factory=dict)
    """The methods' settings by name, as their `Options` have checked them."""
    given: tuple[str, ...] = ()
    """The names of the settings that the user gave. The others are defaults."""

    def __getattr__(self, name: str) -> Any:
        if name in (options := vars(self).get("options", {})):
            return options[name]
        raise AttributeError(f"There is no setting '{name}'.")

    def __iter__(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        """Yield every setting's name and value, the methods' too."""
        yield from (pair for pair in vars(self).items() if pair[0] not in ("options", "given"))
        yield from self.options.items()

    def __hash__(self) -> int:
        return hash(tuple(self))

    def changed(self, **others: Any) -> Self:
        if others.keys() - vars(self).keys():
            options = checked_options([self.method], dict(self) | others)
            others = {k: v for k, v in others.items() if k not in options} | {"options": options}
        return self.model_validate(vars(self) | others)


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
    score_scale: Literal["probability", "percent", "logit", "points"] | None = setting(
        AUDIT,
        None,
        "What the scores are. Points only put the cases in order, so they have no calibration. "
        "Unset: probability.",
    )
    threshold: float | None = setting(
        AUDIT, None, "Scores from this up count as positive. Unset: a probability of a half."
    )


def _declared(kind: type[Settings]) -> dict[str, FieldInfo]:
    return {name: field for name, field in kind.model_fields.items() if field.description}


FIELDS, AUDIT_FIELDS = _declared(Settings), _declared(AuditSettings)
"""The settings that belong to no method: a run's, and those with an audit's own."""


def names_in(*sections: str) -> set[str]:
    return {name for name, field in FIELDS.items() if section_of(field) in sections}
