"""Whether joining helped a site."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss, roc_auc_score

import lipfed_flwr
from lipfed_flwr.metrics.counting import count_rows
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.seeds import change_over_seeds
from lipfed_flwr.reporting.joining import paired


@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy"])
@pytest.mark.parametrize("resample", [True, False])
def test_intervals_cover_the_true_change(metric, resample):
    """At 600 like sites, joining puts 10% of the rare label's rows right and 4% of all rows wrong."""
    random, sites = np.random.default_rng(0), np.repeat(np.arange(600), 120)
    labels, luck = (random.random(len(sites)) < 0.25).astype(int), random.random(len(sites))
    alone, joined = luck < 0.7, (luck > 0.04) & (luck < 0.7 + 0.1 * labels)
    layout = Layout([str(k) for k in range(600)], ["no", "yes"])
    evidence = (
        Evidence(layout, count_rows(layout, sites, labels, labels ^ ~right, resample=resample))
        for right in (joined, alone)
    )
    before, change, variance = paired(*evidence, metric)
    truth = -0.04 + 0.1 * (0.25 if metric == "accuracy" else 0.5)
    found = [change_over_seeds(np.array([[change[k], variance[k]]]), 0.2) for k in range(600)]
    coverage = np.mean([each.low <= truth <= each.high for each in found])
    assert 0.93 < coverage < (0.99 if resample else 1.01)
    assert before.mean() == pytest.approx(0.7, abs=0.01)


@pytest.mark.parametrize("labels", [2, 3])
def test_changes_in_log_loss_and_auc_are_scikit_learns_and_vary_as_they_say(labels):
    random, sites = np.random.default_rng(0), np.repeat(np.arange(300), 150)
    true, noise = random.integers(labels, size=len(sites)), random.normal(size=(len(sites), labels))
    logits = np.eye(labels)[true] + noise
    risks = softmax(logits, axis=1), softmax(logits + random.normal(0, 0.5, noise.shape), axis=1)
    layout = Layout([str(k) for k in range(300)], [*"abc"][:labels])
    runs = [
        Evidence(layout, count_rows(layout, sites, true, true, p, resample=True)) for p in risks
    ]
    for metric, measure in (("log_loss", log_loss), ("auc", roc_auc_score)):
        before, change, variance = paired(*runs, metric)
        joined, alone = (measure(np.eye(labels)[true[:150]], p[:150]) for p in risks)
        assert (before[0], change[0]) == pytest.approx((alone, joined - alone))
        assert variance.mean() - 150**-2 == pytest.approx(change.var(), rel=0.25)


def test_a_sites_accuracy_counts_its_pooled_rows():
    layout, true = Layout(["A"], [*"abcd"]), np.repeat(range(4), [30, 30, 6, 6])
    tallies = (count_rows(layout, 0 * true, true, said, fewest=10) for said in (true, true % 2))
    before, change, _ = paired(*(Evidence(layout, tally) for tally in tallies), "accuracy")
    assert (before[0], change[0]) == pytest.approx((60 / 72, 12 / 72))


def test_a_sweep_tells_who_was_helped_and_who_was_hurt(table, no_engine, no_charts, no_run_reports):
    """At one site the outcome has another cause. Another has too few rows for its 200 columns."""
    random = np.random.default_rng(0)
    site = np.repeat(["large", "other way", "small", "tiny"], [3000, 500, 400, 20])
    x = random.normal(size=(len(site), 200))
    outcome = np.where(site == "other way", x[:, 0], x.sum(axis=1)) > 0
    frame = pd.DataFrame(x.round(2)).add_prefix("x").assign(site=site, outcome=outcome)
    frame.to_csv("p.csv", index=False)
    settings = table | {"local_epochs": 5, "learning_rate": 0.2}
    sweep = lipfed_flwr.compare(**settings, methods="local,fedavg", seeds=[0], quiet=True)
    found = sweep.joining.set_index("client")
    assert found["joining"][["other way", "small", "tiny"]].tolist() == [
        "hurt",
        "helped",
        "unclear",
    ]
    alone, joined = (sweep.runs[f"{m}/seed-0"].counts.client_accuracy for m in ("local", "fedavg"))
    assert found["accuracy_change"][:3].tolist() == pytest.approx((joined - alone)[:3])
    assert found.loc["other way", "log_loss_low"] > 0 and found.loc["small", "auc_low"] > 0
    assert np.isnan(found["accuracy_change"]["tiny"])
    assert ">helped</td>" in (sweep.path / "report.html").read_text()
    assert len(pd.read_csv(sweep.path / "tables/joining.csv")) == 4
