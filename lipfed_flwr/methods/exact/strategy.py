"""The server's side of an exact fit: a Newton step a round, until nothing moves."""

from functools import cached_property
from itertools import compress
from statistics import NormalDist
from typing import Any

import numpy as np

from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.types import Floats, Weights
from lipfed_flwr.data.layouts import positive_index
from lipfed_flwr.methods.exact.sums import SCALE, TOLERANCE, VARIANCES, Sums
from lipfed_flwr.methods.exact.terms import Terms, independent
from lipfed_flwr.methods.fedavg import FedAvg, Setup, Update
from lipfed_flwr.training.weights import Linear

_FIRST_VARIANCES, _VARIANCE_RANGE = (0.25, 0.01), (1e-6, 25)
_SEPARATED_SD = 2.5
"""Of the normal prior on a term whose likeliest coefficient is infinite."""


class Newton(FedAvg):
    """It steps in the coefficients of the `Terms` that it keeps, and sends those of the features.

    For `mixed`, the sites' variances and the ridge's maximise the Laplace approximation of the
    marginal likelihood.
    """

    needs_only_sums = True
    takes_server_momentum = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        assert setup.task.table
        self._terms, self._labels = Terms(setup.task.table), len(setup.task.labels) - 1
        is_mixed = "mixed" in self.settings.method.split("+")
        self._has_variances = np.array([is_mixed, is_mixed and self.settings.mixed_slopes])

    @property
    def has_converged(self) -> bool:
        return bool(self.state.get("converged"))

    def aggregate(self, updates: list[Update]) -> Weights:
        sizes, state = [update.size for update in updates], self.state
        mean, variances = self.average(updates, sizes), self.model[VARIANCES]
        sums = Sums(*(mean[name] * (sum(sizes) / SCALE) for name in Sums._fields))
        if self.round == 1:
            self._choose_terms(sums)
        now, prior = state["coefficients"], self._prior()
        loss = sums.loss[0] + now @ prior @ now / 2
        if loss > state["loss"] * (1 + 1e-9):  # the last step was too long
            state["coefficients"] = (now + state["before"]) / 2
        else:
            state |= {"before": now, "loss": np.array(loss)}
            variances = self._step(sums, prior, variances)
        features = (self._basis @ state["coefficients"]).reshape(self._labels, -1)
        return self.model | Linear.of(features).weights | {VARIANCES: variances}

    def _choose_terms(self, sums: Sums) -> None:
        """In round 1 every row has the same risk, so the information has the terms' products."""
        basis, people = self._terms.basis, sums.people.min(axis=0).round(3)
        is_rare = (people > 0) & (people < self.settings.hide_below)
        occurs = sums.people[0] > 0
        if (terms := int(occurs.sum())) >= self.setup.sizes.sum():
            raise InputError(
                f"The columns make {terms:,} terms, and there are no more training rows than that. "
                "List some columns in drop-columns."
            )
        products = basis.T @ sums.information[: len(basis), : len(basis)] @ basis
        kept = independent(products, ~is_rare & occurs)
        self.state |= {"kept": kept, "rare": is_rare, "ridge": np.array(1.0)}
        self.state["collinear"] = ~kept & ~is_rare & occurs
        self._start(np.zeros(self._labels * kept.sum(), bool))

    def _start(self, separated: Any) -> None:
        self.state |= {"separated": separated, "coefficients": np.zeros(len(separated))}
        self.state |= {"loss": np.array(np.inf), "spread": np.full(len(separated), np.inf)}

    def _step(self, sums: Sums, prior: Floats, variances: Floats) -> Floats:
        """Move the coefficients, and return the sites' next variances."""
        state, basis = self.state, self._basis
        inverse = np.asarray(np.linalg.inv(basis.T @ sums.information @ basis + prior))
        gradient = basis.T @ sums.gradient - prior @ state["coefficients"]
        length = abs(gradient @ (step := inverse @ gradient))
        self.logged["step"], spread = length**0.5, inverse.diagonal()
        state["covariance"] = inverse @ (basis.T @ sums.scatter @ basis + prior) @ inverse
        state["by_person"] = np.array(not np.allclose(sums.scatter, sums.information))
        # A separated term's variance grows e-fold with each step, which gains next to nothing.
        runs_off = (spread > 100) & (spread > 2 * state["spread"])
        if length < 1e-3 and runs_off.any():
            self._start(state["separated"] | runs_off)
            return variances
        state |= {"coefficients": state["coefficients"] + step, "spread": spread}
        if self.round == 1:
            better = np.array(_FIRST_VARIANCES) * self._has_variances
        elif length < 1 and self._has_variances.any():  # further off, all sites would seem unusual
            better = self._better_variances(sums, inverse, variances)
        else:
            better = None
        if better is None:
            state["converged"] = np.array(length < TOLERANCE)
        elif better.any():
            state["loss"] = np.array(np.inf)  # the next cannot be compared with it
        return variances if better is None else better

    def _better_variances(self, sums: Sums, inverse: Floats, variances: Floats) -> Floats | None:
        """Return None once each is within a hundredth of its standard error."""
        gradient, *informations = sums.of_variances[:, self._has_variances]
        now, information = variances[self._has_variances], np.max(informations, axis=0) + 1e-30
        factors = (now * (1 + gradient / information)).clip(*_VARIANCE_RANGE) / now
        ridge = was = self.state["ridge"]
        if self._has_variances[1]:  # MacKay's rule. One made-up slope of 1/2 keeps it from 0.
            slopes, penalty = self.state["coefficients"], self._penalty
            fitted = np.count_nonzero(penalty.diagonal()) - (inverse * penalty).sum() / was
            ridge = (slopes @ penalty @ slopes + 0.25) / (fitted + 1)
        if (information * np.square(factors - 1)).max() < 1e-4 and abs(ridge / was - 1) < 1e-2:
            return None
        self.state["ridge"] = np.array(ridge)
        return np.append(now * factors.clip(0.1, 100), variances[len(now) :])

    def _prior(self) -> Floats:
        """Return the precision of the coefficients before any data."""
        prior = np.diag(self.state["separated"] / _SEPARATED_SD**2)
        return prior + self._penalty / self.state["ridge"] if self._has_variances[1] else prior

    @cached_property
    def _basis(self) -> Floats:
        return self._for_each_label(self._terms.basis[:, self.state["kept"]])

    @cached_property
    def _penalty(self) -> Floats:
        """The ridge is on the features' slopes, so that no value of a category is special."""
        basis, slopes = self._terms.basis, np.flatnonzero(self.state["kept"])[1:]
        covariance = np.linalg.inv(basis.T @ basis)[np.ix_(slopes, slopes)]
        return self._for_each_label(np.pad(np.linalg.inv(covariance), (1, 0)))

    def _for_each_label(self, matrix: Any) -> Floats:
        return np.asarray(np.kron(np.eye(self._labels), matrix))

    # What the run stores.

    @np.errstate(over="ignore")
    def coefficients(self) -> dict[str, Any]:
        """Return the columns of `coefficients.csv`."""
        kept, labels = self.state["kept"], self.setup.task.labels
        units = self._for_each_label(self._terms.to_users_units()[np.ix_(kept, kept)])
        if self._labels == 1 and positive_index(labels, self.settings.positive) == 0:
            units = -units
        estimates = units @ self.state["coefficients"]
        errors = np.sqrt((units @ self.state["covariance"] * units).sum(axis=1))
        margins = NormalDist().inv_cdf(0.975) * errors
        return ({"label": np.repeat(labels[1:], kept.sum())} if self._labels > 1 else {}) | {
            "term": [*compress(self._terms.names, kept)] * self._labels,
            "estimate": estimates,
            "se": errors,
            "odds_ratio": np.exp(estimates),
            "low": np.exp(estimates - margins),
            "high": np.exp(estimates + margins),
        }

    def facts(self, model: Weights) -> dict[str, Any]:
        """Return `fit` of `summary.json`."""
        state, (intercepts, slopes) = self.state, np.sqrt(model[VARIANCES]).tolist()
        separated = state["kept"].copy()
        separated[state["kept"]] = state["separated"].reshape(self._labels, -1).any(axis=0)
        marks = {"rare": state["rare"], "collinear": state["collinear"], "separated": separated}
        by_label = self.setup.group_sizes.sum(axis=0).reshape(self._labels + 1, -1).sum(axis=1)
        return {
            "converged": self.has_converged,
            "site_intercept_sd": intercepts,
            "site_slope_sd": slopes,
            "rows_per_term": round(float(by_label.min() / state["kept"].sum()), 1),
            "compared_with": self._terms.compared_with,
            "errors_by_person": bool(state["by_person"]),
            **{name: [*compress(self._terms.names, each)] for name, each in marks.items()},
        }


def warnings_of(facts: dict[str, Any]) -> list[str]:
    reasons = {
        "rare": "These terms are left out, since too few people have them (hide-below)",
        "collinear": "These terms are left out, since they are constant or follow from others",
        "separated": "These terms predict the label without fail, so their estimates would be "
        "infinite. A weak prior holds them back, so do not report their sizes. Check that they do "
        "not give the label away",
    }
    found = [
        f"{why}: {listing(facts[kind], most=20)}." for kind, why in reasons.items() if facts[kind]
    ]
    if facts["rows_per_term"] < 5 and not facts["site_slope_sd"]:  # which comes with a ridge
        found.append(
            "The rarest label has fewer than 5 training rows for each term, so the estimates tend to "
            "be too large. Drop some columns, or choose the method mixed, which shrinks them."
        )
    unfinished = "The fit has not converged, so its figures are not final. Resume with more rounds."
    return found if facts["converged"] else [*found, unfinished]
