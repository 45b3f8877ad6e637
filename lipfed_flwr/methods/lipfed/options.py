"""LipFed's settings, and their presets. `docs/methods.md` describes them."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.options import options_of
from lipfed_flwr.config.search import Search
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.task import Task

PRESETS: dict[str, dict[str, Any]] = {
    "lift": {
        "lipfed_barrier": "round",
        "tolerance": 0.18,
        "lipfed_risk": "bounded",
        "lipfed_reduction": "mean",
        "lipfed_max_slope": 6.0,
        "lipfed_reference_margin": 0.0,
    },
    "tuned": {
        "lipfed_barrier": "minibatch",
        "tolerance": 0.1,
        "lipfed_risk": "bounded",
        "lipfed_reduction": "mean",
        "lipfed_max_slope": 6.0,
        "lipfed_reference_margin": 0.35,
    },
    "paper": {
        "lipfed_barrier": "minibatch",
        "tolerance": 0.01,
        "lipfed_risk": "cross-entropy",
        "lipfed_reduction": "sum",
        "lipfed_max_slope": 0.0,
        "lipfed_reference_margin": 0.0,
        "lipfed_warmup_rounds": 0,
    },
}
DEFAULT_PRESET = "lift"
_OF_THE_MINIBATCH_BARRIER = ("one_sided", "reduction", "max_slope", "t", "t_growth")


class LipFedOptions(BaseModel):
    """A field without a default gets one from the preset."""

    preset: Literal["lift", "tuned", "paper"] = Field(
        "lift", description="Fills the unset barrier settings. paper is literal, and trains badly."
    )
    barrier: Literal["round", "minibatch"] = Field(
        description="Whether the barrier sees each round's risks or, as in the paper, each batch's."
    )
    tolerance: Annotated[float, Search(0.01, 0.3, log=True)] = Field(
        alias="tolerance", ge=0, description="The bound on the constraint C."
    )
    weight: Annotated[float, Search(0.1, 10, log=True)] = Field(
        1.0, ge=0, description="Factor on the barrier term. 0 turns it off."
    )
    weighting: Literal["inverse-variance", "variance", "uniform"] = Field(
        "inverse-variance", description="How other clients' risks are weighted into a reference."
    )
    one_sided: bool = Field(
        False, description="Penalise a subgroup only for being worse than its reference."
    )
    risk: Literal["cross-entropy", "bounded"] = Field(
        description="The risk that C compares: -ln p, or 1 - p, of the true label."
    )
    reduction: Literal["mean", "sum"] = Field(
        description="Whether C is the mean or the sum of the groups' gaps."
    )
    max_slope: float = Field(ge=0, description="Cap on the barrier's slope. 0 is no cap.")
    reference_margin: float = Field(
        ge=0,
        description="Cap on how far a reference may be above a client's mean one. 0 is no cap.",
    )
    warmup_rounds: int | None = Field(
        None,
        ge=0,
        description="Rounds before the barrier starts. Unset: a fifth, or two thirds under tuned.",
    )
    slack: float = Field(
        0.02, ge=1e-6, description="The bound's least distance from the worst client's C."
    )
    group_slack: float = Field(
        0.2, ge=1e-6, description="The same for a client's hardest group. Less favours it more."
    )
    t: float = Field(5.0, ge=1e-3, le=1e6, description="The barrier's t in round 1.")
    t_growth: float = Field(1.1, ge=1, le=10, description="Factor on t per round.")

    @staticmethod
    def derived_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
        """A setting that only the barrier on each minibatch reads selects it, to have its effect."""
        is_implied = any(f"lipfed_{name}" in settings for name in _OF_THE_MINIBATCH_BARRIER)
        usual = "tuned" if is_implied and "lipfed_barrier" not in settings else DEFAULT_PRESET
        preset, rounds = str(settings.get("lipfed_preset", usual)), settings.get("rounds")
        values = {"lipfed_preset": usual} | PRESETS.get(preset, PRESETS[DEFAULT_PRESET])
        if not isinstance(rounds, int):
            return values
        warmup = 2 * rounds // 3 if preset == "tuned" else rounds // 5
        return {"lipfed_warmup_rounds": warmup} | values

    def warning(self) -> str | None:
        """Name a changed setting that the chosen barrier does not read."""
        is_round = self.barrier == "round"
        for name in _OF_THE_MINIBATCH_BARRIER if is_round else ("slack", "group_slack"):
            usual = PRESETS[self.preset].get(
                f"lipfed_{name}", type(self).model_fields[name].default
            )
            if getattr(self, name) != usual:
                return (
                    f"lipfed-{spelled(name)} has no effect while lipfed-barrier is "
                    f"{self.barrier}. Leave it out, or set lipfed-preset to "
                    f"{'tuned' if is_round else 'lift'}."
                )
        return None


class LipFed:
    """The method's declaration, as the others have in `methods/declarations.py`."""

    Options = LipFedOptions

    @classmethod
    def check(cls, settings: Settings, task: Task, warn: Callable[[str], None]) -> None:
        if warning := options_of(cls, settings).warning():
            warn(warning)
        first_round = max(settings.lipfed_warmup_rounds or 0, 1) + 1
        if settings.lipfed_weight and settings.rounds < first_round:
            warn(
                f"LipFed's barrier starts in round {first_round}, so it has no effect in this run. "
                "Raise rounds, or lower lipfed-warmup-rounds."
            )
        elif settings.lipfed_weight and settings.patience and first_round > 2:
            warn(
                f"LipFed's barrier starts in round {first_round}. If patience keeps an earlier round, "
                "that model is FedAvg's. Lower lipfed-warmup-rounds, or leave out patience."
            )
