"""Cells that can be read in two ways: 1,234 and 01/02/2024."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Readings:
    """Each text's value under two styles, with NaN where it does not fit one."""

    values: NDArray[np.float64]
    """Shaped (2, texts)."""
    is_evidence: NDArray[np.bool_] | bool = True

    @property
    def is_possible(self) -> NDArray[np.bool_]:
        return np.asarray(~np.isnan(self.values).all(axis=0))

    @property
    def _is_open(self) -> NDArray[np.bool_]:
        first, second = self.values
        return np.asarray(~np.isnan(first) & ~np.isnan(second) & (first != second))

    def styles_seen(self) -> set[int]:
        """Return the styles that texts fit alone. One or two among many open ones may be slips."""
        fits = ~np.isnan(self.values)
        enough = np.clip(self._is_open.sum() / 4, 1, 3)
        return {s for s in (0, 1) if (fits[s] & ~fits[1 - s] & self.is_evidence).sum() >= enough}

    def settled(self, fallback: int | None) -> NDArray[np.float64]:
        """Return one value a text. The column's own evidence counts first, then the fallback.

        A text with two readings stays NaN if neither decides, or if the column mixes the styles.
        """
        style = common_style([self], fallback)
        chosen = np.nan if style is None else self.values[style]
        return np.where(self._is_open, chosen, np.fmax(*self.values))


def common_style(columns: Iterable[Readings], default: int | None = None) -> int | None:
    """Return the one style that these columns show, or the default if they show none."""
    seen = {style for column in columns for style in column.styles_seen()}
    return default if not seen else seen.pop() if len(seen) == 1 else None
