"""The figures by which `lipfed tune` can choose."""

import numpy as np

from lipfed_flwr.core.types import Floats
from lipfed_flwr.metrics.crowd import Crowd, headline, overall
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.performance import performance


def score(objective: str, evidence: Evidence) -> float:
    """Return an objective, negated if lower is better, or NaN if the data cannot give it.

        balanced = (mean_k B[k] + min_k B[k]) / 2,   B[k] = the mean over labels of site k's TPR

    With two labels a constant model gets 1/2, however rare one of them is.
    """
    if objective == "balanced":
        rates = _label_rates(evidence)
        if np.isfinite(rates).sum() < 2:
            return np.nan
        by_site = np.nanmean(rates, axis=1)
        return float(by_site.mean() + by_site.min()) / 2
    name = objective.replace("-", "_")
    metrics = headline(evidence)
    value = metrics[name] if name in metrics else performance(overall(evidence))[name].value
    return -value if name.endswith("discrepancy") else value


def is_constant(evidence: Evidence) -> bool:
    """Tell whether no site gets cases of more than one label right. One label cannot show that."""
    rates = _label_rates(evidence)
    return bool(np.isfinite(rates).sum() > 1 and ((rates > 0).sum(axis=1) < 2).all())


def _label_rates(evidence: Evidence) -> Floats:
    """Return [sites, labels] for the sites with two labels and enough rows, or else for all as one."""
    crowd = Crowd.of(evidence)
    rates = (crowd.together if crowd else evidence).by_label
    is_judged = ((rates.count > 0).sum(axis=1) > 1) & (rates.count.sum(axis=1) >= evidence.min_size)
    return rates.value[is_judged] if is_judged.any() else rates.sum(axis=0).value[None]
