"""Calibration, net benefit, the range at a new site, fairness and causes, against others' values."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import demographic_parity_difference, equalized_odds_difference
from made_up import scores
from scipy.special import expit, logit
from statsmodels.api import GLM, add_constant, families

import lipfed_flwr
from experiments.sites import audit_targets as simulation
from lipfed_flwr.metrics.counting import count_rows
from lipfed_flwr.metrics.curves import net_benefits
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.intervals import Z
from lipfed_flwr.metrics.new_site import random_effects
from lipfed_flwr.metrics.performance import performance
from lipfed_flwr.metrics.tally import standard_edges

pytestmark = pytest.mark.usefixtures("ten_people")
FITTED = ["calibration_slope", "calibration_intercept"]


def audit(table, **settings):
    columns = {"label": "died", "client_column": "hospital", "score": "risk"}
    return lipfed_flwr.audit(table, quiet=True, **columns | settings)


def by_glm(rows):
    x, died = logit(rows["risk"].to_numpy()), (rows["died"] == "yes").to_numpy()
    slope = GLM(died, add_constant(x), families.Binomial()).fit()
    level = GLM(died, np.ones_like(x), families.Binomial(), offset=x).fit()
    return np.array([[fit.params[-1], *fit.conf_int()[-1]] for fit in (slope, level)])


def with_true_risks(sicker=0.0, boldness=1.0):
    """The patients of Oslo may be sicker than the others."""
    random, table = np.random.default_rng(0), scores(4000)
    truth = random.normal(sicker * (table["hospital"] == "Oslo"), 1.5)
    died = np.where(random.random(len(truth)) < expit(truth), "yes", "no")
    return table.assign(died=died, risk=expit(boldness * truth))


def causes(result):
    return {(f["client"], f["cause"]) for f in result.summary["findings"]}


def test_a_sites_figures_are_those_of_its_rows_and_the_others_are_near():
    table = scores(1600, shift=-0.5, women=0.3)
    result = audit(table, group_by="sex")
    sites = result.sites.set_index(["client", "metric"])
    for site, rows in table.groupby("hospital"):
        assert sites.loc[site].loc[FITTED].to_numpy() == pytest.approx(by_glm(rows), abs=1e-3)
        p = rows["risk"].to_numpy()
        pairs = np.outer(p, 1 - p) * ~np.eye(len(p), dtype=bool)
        expected = pairs[p[:, None] > p].sum() / pairs.sum()
        assert sites.loc[(site, "expected_auc"), "value"] == pytest.approx(expected, abs=1e-5)
    pooled, errors = result.summary["pooled"], (table["died"] == "yes") - table["risk"]
    assert [pooled[m]["value"] for m in FITTED] == pytest.approx(by_glm(table)[:, 0], abs=0.02)
    assert pooled["brier"]["value"] == pytest.approx((errors**2).mean(), abs=1e-6)
    width = 2 * Z * (errors**2).sem()
    assert pooled["brier"]["high"] - pooled["brier"]["low"] == pytest.approx(width, rel=0.01)
    women = result.categories.query("category == 'F'").set_index("metric").loc[FITTED, "value"]
    assert women.tolist() == pytest.approx(by_glm(table.query("sex == 'F'"))[:, 0], abs=0.03)


def test_folds_add_up_and_labels_that_do_not_overlap_have_no_slope():
    table, layout = scores(2000), simulation.layout_of(1, 2)
    died, risk = (table["died"] == "yes").to_numpy(int), table["risk"].to_numpy()
    first, second = (
        count_rows(layout, *(c[k::2] for c in (0 * died, died, died, risk))) for k in (0, 1)
    )
    found = performance(Evidence(layout, first + second))
    assert np.array([found[m] for m in FITTED]) == pytest.approx(by_glm(table), abs=0.01)
    apart = count_rows(layout, 0 * died, died, died, np.where(died, 1, risk / 2))
    found = performance(Evidence(layout, apart))
    assert np.isnan(found["calibration_slope"].value) and found["calibration_intercept"].high < 0


def test_the_decision_curve_is_the_net_benefit_at_each_threshold():
    table, thresholds = scores(3000), np.array([0, 0.1, 0.3, 0.8])
    died, flagged = (table["died"] == "yes").to_numpy(), table[["risk"]].to_numpy() >= thresholds
    worth = np.where(died[:, None], 1, -thresholds / (1 - thresholds))
    bins = (np.histogram(table["risk"][rows], standard_edges())[0] for rows in (died, ~died))
    model, everyone = net_benefits(*bins, standard_edges(), thresholds)
    assert model == pytest.approx((worth * flagged).mean(axis=0), abs=2e-3)
    assert everyone == pytest.approx(worth.mean(axis=0))


@pytest.mark.parametrize("within", [0.01, 5.0])
def test_equally_sure_sites_have_the_random_effects_of_a_t_interval(within):
    values = pd.Series([0.7, 0.9, 1.0, 1.4, 1.5])
    ranges, spread = random_effects(values.to_numpy(), np.full(5, within))
    between, t = max(values.var() - within, 0), 2.776445
    assert spread == pytest.approx(
        {"tau": between**0.5, "i_squared": between / values.var()}, abs=1e-6
    )
    assert ranges["high"] == pytest.approx(1.1 + t * values.sem())
    assert ranges["new_site_low"] == pytest.approx(1.1 - t * np.hypot(values.sem(), between**0.5))


def test_impacts_figures_are_those_of_r(real_data):
    folder, names = real_data("impact"), {"label": "mort", "client_column": "name"}
    result = audit(folder / "scores.csv", threshold=0.3, **names)
    ours = result.sites.pivot(index="client", columns="metric", values="value")
    theirs = pd.read_csv(folder / "r/left_out_sites.csv", index_col="site")
    renamed = {"slope": FITTED[0], "intercept": FITTED[1], "net_benefit_at_0.3": "net_benefit"}
    theirs = theirs.rename(columns=renamed)[["auc", "expected_auc", "brier", *renamed.values()]]
    assert ours.loc[theirs.index, theirs.columns].to_numpy() == pytest.approx(theirs, abs=1e-4)
    pooled = pd.read_csv(folder / "r/pooled.csv", index_col="metric").rename(index=renamed)
    for metric, row in pooled.iterrows():  # the AUC's variance is at least Hanley and McNeil's here
        near = 0.005 if metric == "auc" else 1e-4
        assert result.summary["new_site"][metric] == pytest.approx(row.to_dict(), abs=near)


def test_fairness_agrees_with_fairlearn():
    table = scores(6000, shift=-0.5, women=0.4)
    table["hospital"] += (table.index % 3).astype(str)
    summary = audit(table, group_by="sex", hide_below=0).summary
    true, said = table["died"] == "yes", table["risk"] >= 0.5
    for suffix, column in (("", "hospital"), (":sex", "sex")):
        for measure in (equalized_odds_difference, demographic_parity_difference):
            expected = measure(true, said, sensitive_features=table[column])
            assert summary[measure.__name__ + suffix] == pytest.approx(expected)
    accuracy = (true == said).groupby(table["hospital"]).mean()
    assert summary["worst_tenth_accuracy"] == pytest.approx(accuracy.nsmallest(2).mean())


@pytest.mark.parametrize("boldness", [1, 3])
def test_sicker_patients_are_case_mix_and_get_no_threshold(boldness):
    result = audit(with_true_risks(sicker=1.5, boldness=boldness))
    assert ("Oslo", "case-mix") in causes(result)
    assert not {cause for _, cause in causes(result)} & {"threshold", "separation"}
    assert not any(finding["moved_threshold"] for finding in result.summary["findings"])
    assert "compare" not in result.summary["next_step"]["command"]
    slope = result.summary["pooled"]["calibration_slope"]["value"]
    assert slope == pytest.approx(1 / boldness, rel=0.1)
    assert ("No change is advised" in " ".join(result.summary["answer"])) == (boldness == 1)
    assert (f"slope is {slope:.2f}" in " ".join(result.summary["answer"])) == (boldness == 3)


def test_right_risks_with_a_threshold_of_the_sites_own_blame_that_threshold():
    table = with_true_risks()
    is_flagged = table["risk"] >= np.where(table["hospital"] == "Oslo", 0.75, 0.5)
    result = audit(table.assign(said=np.where(is_flagged, "yes", "no")), prediction="said")
    assert ("Oslo", "threshold") in causes(result)


def test_true_risks_are_seldom_blamed_in_a_short_simulation():
    found = simulation.measure(partial(simulation.case_mix, sites=6, size=400), 40)
    assert (
        found["any finding"] > 0.9 and found["any blame"] <= 0.1 and found["called case mix"] > 0.85
    )
