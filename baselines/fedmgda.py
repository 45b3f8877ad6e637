"""FedMGDA+ (Hu, Shaloudegi, Zhang and Yu 2022).

Unlike in the paper, the step is in units of the median update's length, and does not decay.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds, LinearConstraint, minimize

from lipfed_flwr import FedAvg, Update, Weights

from . import declarations

Array = NDArray[np.float64]


class FedMGDA(declarations.FedMGDA, FedAvg):
    """Steps along the shortest mixture of the updates' directions u_k = d_k / |d_k|.

        lambda = argmin |sum_k lambda_k u_k|^2 in the simplex, with |lambda_k - p_k| <= radius
        w <- w - step median|d_k| sum_k lambda_k u_k

    At radius 1 that step goes against no client. A client that has not moved is left out.
    """

    def aggregate(self, updates: list[Update]) -> Weights:
        deltas = np.array([self.delta(update) for update in updates])
        # einsum avoids BLAS, which splits sums by its thread count, and that differs by launcher.
        lengths = np.sqrt(np.einsum("kp,kp->k", deltas, deltas))
        if not (moved := lengths > 0).any():
            return super().aggregate(updates)
        deltas, lengths = deltas[moved], lengths[moved]
        if self.options.normalise:
            deltas *= (np.median(lengths) / lengths)[:, None]

        sizes = np.array([update.size for update in updates])[moved]
        mixture = sizes / sizes.sum()
        if self.options.radius:
            gram = np.einsum("jp,kp->jk", deltas, deltas)
            mixture = shortest_mixture(gram, mixture, self.options.radius)
        return self.descend(self.options.step * np.einsum("k,kp->p", mixture, deltas), updates)


def shortest_mixture(gram: Array, centre: Array, radius: float) -> Array:
    """Return the point of the simplex within `radius` of `centre` with the least x' G x."""
    gram = gram / gram.max() + 1e-8 * np.eye(len(gram))  # it may be singular
    found = minimize(
        lambda x: np.einsum("j,jk,k->", x, gram, x),
        centre,
        jac=lambda x: 2 * np.einsum("jk,k->j", gram, x),
        method="SLSQP",
        bounds=Bounds(np.maximum(centre - radius, 0), centre + radius),
        constraints=LinearConstraint(np.ones(len(gram)), 1, 1),
        options={"ftol": 1e-12, "maxiter": 1000},
    )
    # Its last point is of use even if the tolerance was out of reach, provided that it is allowed.
    return np.asarray(found.x) if abs(found.x.sum() - 1) < 1e-6 else centre
