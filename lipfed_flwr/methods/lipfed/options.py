"""LipFed's settings, and their presets. `docs/method.md` says how the tuned values were chosen."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from lipfed_flwr.config.search import Search

PRESETS: dict[str, dict[str, Any]] = {
    "tuned": {
        "tolerance": 0.1,
        "lipfed_risk": "bounded",
        "lipfed_reduction": "mean",
        "lipfed_max_slope": 6.0,
        "lipfed_reference_margin": 0.35,
    },
    "paper": {
        "tolerance": 0.01,
        "lipfed_risk": "cross-entropy",
        "lipfed_reduction": "sum",
        "lipfed_max_slope": 0.0,
        "lipfed_reference_margin": 0.0,
        "lipfed_warmup_rounds": 0,
    },
}


class LipFedOptions(BaseModel):
    """A field without a default gets one from the preset."""

    preset: Literal["tuned", "paper"] = Field(
        "tuned", description="Fills the unset barrier settings. paper is literal, and trains badly."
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
        None, ge=0, description="Rounds before the barrier starts. Unset: two thirds of them."
    )
    t: float = Field(5.0, ge=1e-3, le=1e6, description="The barrier's t in round 1.")
    t_growth: float = Field(1.1, ge=1, le=10, description="Factor on t per round.")

    @staticmethod
    def derived_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
        rounds = settings.get("rounds")
        warmup = {"lipfed_warmup_rounds": 2 * rounds // 3} if isinstance(rounds, int) else {}
        return warmup | PRESETS.get(str(settings.get("lipfed_preset")), PRESETS["tuned"])
