"""Do the risks come true? Brier score, expected AUC, and calibration slope and intercept.

The functions take cells in order of score: each one's logit `x`, its positive rows, and its rows.
"""

import numpy as np
from scipy.special import expit, logit

from lipfed_flwr.core.types import Floats, Marks

FITS = ("brier", "brier_squares", "expected_auc", "calibration_slope", "calibration_intercept")
_SUREST, _CELLS, _STEPS, _TOLERANCE = 1e-6, 4096, 50, 1e-5


def logits(risks: Floats) -> Floats:
    """A risk of 0 or 1 has no logit, so none counts as surer than one in a million."""
    risks = risks.clip(_SUREST, 1 - _SUREST)
    return np.asarray(np.log(risks / (1 - risks)))  # several times faster than SciPy's


def site_fits(risks: Floats, is_positive: Marks, fewest: int) -> Floats:
    """Return the `fits` of a site's rows, or zeros if they would count its errors.

    Where nearly all risks are 0 or 1, the squared errors add up to the number of wrong answers. So
    the risks must leave as much doubt as `fewest` tosses of a coin, and take that many values.
    """
    if not len(risks) or 4 * risks @ (1 - risks) < fewest:
        return np.zeros((len(FITS), 2))
    x = logits(risks)
    cells = ((x - x.min()) * (_CELLS / max(np.ptp(x), 1e-12))).astype(int)
    rows, positives, sums = (np.bincount(cells, w).astype(float) for w in (None, is_positive, x))
    if len(used := np.flatnonzero(rows)) < fewest:
        return np.zeros((len(FITS), 2))
    return fits(sums[used] / rows[used], positives[used], rows[used])


def fits(x: Floats, positives: Floats, rows: Floats) -> Floats:
    """Return each of `FITS` times its weight, and that weight, so that folds can be added up.

    The slope and the intercept weigh the inverse of their variance, and the others the rows. The
    expected AUC is that of outcomes drawn from the risks p, over pairs of different rows:

        sum p_i (1 - p_j) ([p_i > p_j] + [p_i = p_j] / 2) / sum p_i (1 - p_j)
    """
    p, n = expit(x), rows.sum()
    under, over, negatives = np.square(1 - p), np.square(p), rows - positives
    squares = positives @ under + negatives @ over, positives @ under**2 + negatives @ over**2
    ill, well = rows * p, rows * (1 - p)
    with_itself = ill @ (1 - p)
    ordered, pairs = ill @ (well.cumsum() - well / 2), ill.sum() * well.sum()
    expected = (n * (ordered - with_itself / 2) / (pairs - with_itself), n) if n > 1 else (0, 0)
    (_, slope), covariance = line(x, positives, rows)
    level, variance = shift(x, positives, rows)
    weighted = [np.divide((slope, 1), covariance[1, 1]), np.divide((level, 1), variance)]
    return np.nan_to_num([(squares[0], n), (squares[1], n), expected, *weighted])


def line(x: Floats, positives: Floats, rows: Floats) -> tuple[Floats, Floats]:
    """Fit logit P(positive) = a + b x by Newton's method. Return (a, b) and their covariance.

    They are NaN unless the labels' scores overlap, as the slope is then infinite.
    """
    ill, well = x[positives > 0], x[positives < rows]
    if len(ill) and len(well) and ill[0] < well[-1] and well[0] < ill[-1]:
        basis = np.stack([np.ones_like(x), x])
        found = np.array([logit(positives.sum() / rows.sum()), 0])
        for _ in range(_STEPS):
            p = expit(found @ basis)
            (aa, ab), (_, bb) = (basis * (rows * p * (1 - p))) @ basis.T
            if not (determinant := aa * bb - ab * ab) > 0:
                break
            covariance = np.array([[bb, -ab], [-ab, aa]]) / determinant
            found += (step := covariance @ (basis @ (positives - rows * p)))
            if abs(step).max() < _TOLERANCE:
                return found, covariance
    return np.full(2, np.nan), np.full((2, 2), np.nan)


def shift(x: Floats, positives: Floats, rows: Floats) -> tuple[float, float]:
    """Fit logit P(positive) = a + x. Return a and its variance, or NaN with only one label."""
    found, seen = 0.0, positives.sum()
    for _ in range(_STEPS if 0 < seen < rows.sum() else 0):
        p = expit(found + x)
        information = max(rows @ (p * (1 - p)), 1e-12)
        found += (step := min(max((seen - rows @ p) / information, -1), 1))
        if abs(step) < _TOLERANCE:
            return found, 1 / information
    return np.nan, np.nan
