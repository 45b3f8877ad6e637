"""A run's settings as a whole, and an audit's."""

import inspect
from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import Field

from lipfed_flwr.config import sections
from lipfed_flwr.config.options import checked_options
from lipfed_flwr.config.values import MethodName, NameList

_NO_SETTINGS = ("options", "given")


class Settings(
    sections.EngineSettings,
    sections.ReportSettings,
    sections.TrainingSettings,
    sections.DataSettings,
):
    """The settings of one run as read-only attributes, with the defaults filled in.

    A name has underscores for hyphens, and an unset value is None. The methods' settings are
    attributes too, as in `settings.learning_rate` and `settings.afl_step`.
    """

    method: MethodName = "lipfed"
    """The method, or several joined by +. Your own is package.module:Name."""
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
        yield from (pair for pair in vars(self).items() if pair[0] not in _NO_SETTINGS)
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

    score: NameList = None
    """The column with the probability of the positive label, or one for each label: p_cat,p_dog,p_fox."""
    prediction: str | None = None
    """The column with the predicted label. Unset: it follows from the scores."""
    score_scale: Literal["probability", "percent", "logit", "points"] | None = None
    """What the scores are. Points have no calibration. Unset: probability."""
    threshold: float | None = None
    """Scores from this up count as positive. Unset: a probability of a half."""


AUDIT_FIELDS = {
    k: field for k, field in AuditSettings.model_fields.items() if k not in _NO_SETTINGS
}
FIELDS = {k: field for k, field in Settings.model_fields.items() if k not in _NO_SETTINGS}
"""The settings that belong to no method. An audit's include its own."""


def names_in(*kinds: type[sections.Section]) -> set[str]:
    """Return the settings that these sections declare themselves, without those that they inherit."""
    return {name for kind in kinds for name in inspect.get_annotations(kind)}
