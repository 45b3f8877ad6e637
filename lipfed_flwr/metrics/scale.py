"""The scale of a model's scores. They are counted from 0 to 1, and shown on their own scale."""

from dataclasses import dataclass
from typing import Any

from scipy.special import expit, logit


@dataclass(frozen=True)
class Scale:
    name: str = "probability"
    low: float = 0
    high: float = 1
    """Bounds on points, on which all sites have agreed."""

    @property
    def gives_probabilities(self) -> bool:
        return self.name != "points"

    def to_unit(self, scores: Any) -> Any:
        if self.name == "logit":
            return expit(scores)
        return (scores - self.low) / (100 if self.name == "percent" else self.high - self.low)

    def from_unit(self, score: float) -> float:
        if self.name == "logit":
            return float(logit(min(max(score, 1e-15), 1 - 1e-15)))
        return self.low + score * (100 if self.name == "percent" else self.high - self.low)
