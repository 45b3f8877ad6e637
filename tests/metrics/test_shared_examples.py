"""Clients that all score the same examples, as those of a simulation do."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, ndtr

from experiments.sites.audit_targets import layout_of, measure
from lipfed_flwr.metrics.analysis import Analysis
from lipfed_flwr.metrics.counting import count_rows
from lipfed_flwr.metrics.evidence import Evidence


def scored(clients, groups, said, risks=None, strata=1, fewest=0):
    """`said` has a row for each client, or one for all."""
    layout, shape = layout_of(clients, 2, strata), (clients, len(groups))
    rows = [np.arange(clients)[:, None], groups, said, *([] if risks is None else [risks])]
    rows = (np.broadcast_to(each, shape).ravel() for each in rows)
    tally = count_rows(layout, *rows, fewest=fewest, with_small=True)
    return Analysis(Evidence(layout, tally, 20, shares_test=True), 0.02)


def test_exact_copies_have_every_pooled_figure_and_interval_of_one():
    random = np.random.default_rng(0)
    risks = expit(random.normal(0, 1.5, 800))
    groups = 2 * (random.random(800) < risks) + np.arange(800) % 2
    one, five = (scored(clients, groups, risks > 0.5, risks, strata=2) for clients in (1, 5))
    for ours, theirs in [
        (five.pooled, one.pooled),
        *zip(five.by_category.values(), one.by_category.values(), strict=True),
    ]:
        for name, figure in theirs.items():
            assert ours[name] == pytest.approx(figure, abs=4e-3, nan_ok=True), name
    right = stats.binomtest(int(((risks > 0.5) == groups // 2).sum()), 800)
    assert five.pooled["accuracy"][1:] == pytest.approx(tuple(right.proportion_ci(method="wilson")))


@pytest.mark.parametrize("alike", [[0, *[1] * 7], [0.7] * 8, [0] * 8])
def test_equally_served_clients_have_no_finding_however_alike_their_errors_are(alike):
    """The worst case is the first: one client errs on its own, and all others are copies."""
    labels, alike = np.arange(300) % 2, np.array(alike)[:, None]

    def trial(random):
        margins = alike**0.5 * random.normal(size=300)
        margins += (1 - alike) ** 0.5 * random.normal(size=margins.shape)
        analysis = scored(8, labels, labels ^ (margins > 0.8))
        _, low, high = analysis.pooled["accuracy"]
        return {"found": bool(analysis.findings.at_clients), "covered": low <= ndtr(0.8) <= high}

    found = measure(trial, 150)
    assert found["found"] <= 0.05 and found["covered"] >= 0.93


def test_a_crowd_counts_them_once_and_their_copies_are_not_ten_people():
    groups = np.repeat([0, 1, 2], [20, 3, 20])
    said = groups // 2 ^ (np.arange(43) % 4 == 0)
    pooled = scored(30, groups, said, strata=2).summary()["pooled_groups"]["0, sex=0"]
    once = stats.binomtest(15, 20).proportion_ci(method="wilson")
    assert (pooled["low"], pooled["high"]) == pytest.approx(tuple(once))
    hidden = scored(30, groups, said, strata=2, fewest=10).summary()["pooled_groups"]["0, sex=1"]
    assert hidden["value"] is None
