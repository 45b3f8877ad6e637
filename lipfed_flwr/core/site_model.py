"""What a site adds to the global model, and how logits become decisions."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from lipfed_flwr.core.types import Floats, Indices, Weights

Notes = dict[str, bool | int | float | str]


def softmax(logits: NDArray[Any]) -> Floats:
    odds = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=np.float64)
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))


@dataclass
class SiteModel:
    """One site's own part of a model. An empty one stands for the global model.

    A method finds it in `turn.site`, and changes it in place.
    """

    weights: Weights = field(default_factory=dict)
    """Entries of the state dict that replace the global model's."""
    offsets: Floats | None = None
    """A number per label, added to the logits for decisions and never for probabilities."""
    threshold: float | None = None
    """With two labels, the probability from which the positive one is chosen. Set by the run."""
    notes: Notes = field(default_factory=dict)
    """What the site took, for `summary.json` and the report."""

    def decide(self, logits: NDArray[Any], positive: int = 1) -> Indices:
        """Return each row's label: the largest of z = logits + offsets or, with a threshold,
        the positive one where softmax(z)[positive] >= threshold.
        """
        if self.threshold is None:
            return np.asarray(self._shifted(logits).argmax(axis=1))
        return np.where(self.scores(logits, positive) >= self.threshold, positive, 1 - positive)

    def scores(self, logits: NDArray[Any], positive: int) -> Floats:
        """Return what the threshold is compared with."""
        return softmax(self._shifted(logits))[:, positive]

    def cut_off(self, positive: int) -> float:
        """Return the probability from which the positive of two labels is chosen, offsets included."""
        start = 0.5 if self.threshold is None else self.threshold
        offsets = np.zeros(2) if self.offsets is None else self.offsets
        return float(
            start / (start + (1 - start) * np.exp(offsets[positive] - offsets[1 - positive]))
        )

    def _shifted(self, logits: NDArray[Any]) -> Floats:
        return logits.astype(np.float64) + (0 if self.offsets is None else self.offsets)


class SiteReport(BaseModel):
    """What a site tells the server of its finished model. It goes into `summary.json`."""

    model_config = ConfigDict(allow_inf_nan=False)

    threshold: float | None = Field(default=None, ge=0, le=1)
    notes: Notes = {}
    gained: list[NonNegativeInt | None] | None = None
    missed: list[NonNegativeInt | None] | None = None
    """Per label, the scored rows that the site's offsets put right, and those they put wrong.
    None stands for fewer people than `hide-below`."""

    def check(self, count: Indices, correct: Indices) -> None:
        """Raise `ValueError` unless this fits the site's rows and correct decisions per label."""
        if self.gained is None and self.missed is None:
            return
        for rows, most in ((self.gained, correct), (self.missed, count - correct)):
            if rows is None or len(rows) != len(most) or ([n or 0 for n in rows] > most).any():
                raise ValueError("its cases gained and missed do not fit its scores")
