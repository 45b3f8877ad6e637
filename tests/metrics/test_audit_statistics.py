"""Counts, intervals and tests against other libraries, and a quick run of the simulation."""

from functools import partial

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score
from statsmodels.api import OLS
from statsmodels.stats.contingency_tables import StratifiedTable
from statsmodels.stats.proportion import confint_proportions_2indep

from experiments.sites import audit_targets as simulation
from lipfed_flwr.metrics.checking import one_clients_tally
from lipfed_flwr.metrics.counting import count_rows
from lipfed_flwr.metrics.evidence import Evidence, Rate
from lipfed_flwr.metrics.findings import Gaps, find
from lipfed_flwr.metrics.intervals import Z, worst_interval
from lipfed_flwr.metrics.performance import performance
from lipfed_flwr.metrics.tally import Tally, standard_edges


def rows(size=4000, sites=3, seed=0):
    random = np.random.default_rng(seed)
    site, label = random.integers(sites, size=size), random.integers(2, size=size)
    scores = 1 / (1 + np.exp(-random.normal(3.0 * label - 1.5, 2.5)))
    return site, label, (scores > 0.3).astype(int), scores


def rate(correct, count):
    return Rate(np.array(correct), np.array(count), np.array(count))


def test_counts_add_up_over_folds_and_sites_in_the_coarsest_bins():
    layout, columns = simulation.layout_of(3, 2), (*rows(), np.arange(4000) // 4)
    whole = count_rows(layout, *columns)
    folds = [count_rows(layout, *(c[part] for c in columns)) for part in np.s_[:1000, 1000:]]
    each = {
        k: count_rows(
            simulation.layout_of(1, 2),
            np.zeros((columns[0] == k).sum(), int),
            *(c[columns[0] == k] for c in columns[1:]),
            edges=standard_edges(bins),
        )
        for k, bins in enumerate((512, 20, 64))
    }
    for total, bins in ((folds[0] + folds[1], 512), (Tally.of_clients(each, 3), 16)):
        expected = count_rows(layout, *columns, edges=standard_edges(bins))
        assert np.array_equal(total.bins.sum(axis=2), expected.bins.sum(axis=2))
        for name in ("count", "correct", "repeats", "score_sums"):
            assert getattr(total, name) == pytest.approx(getattr(whole, name))


def test_decisions_do_not_come_from_the_scores():
    layout, (site, label, _, scores) = simulation.layout_of(3, 2), rows()
    always, never = (
        performance(Evidence(layout, count_rows(layout, site, label, np.full(4000, said), scores)))
        for said in (1, 0)
    )
    assert (always["sensitivity"].value, never["sensitivity"].value) == (1, 0)
    assert always["auc"] == never["auc"] and np.isnan(never["ppv"].value)


@pytest.mark.parametrize("confidence", [0.3, 1, 6])
def test_the_standard_bins_give_scikit_learns_auc_for_timid_and_bold_scores(confidence):
    layout, (site, label, said, scores) = simulation.layout_of(3, 2), rows()
    scores = 1 / (1 + (1 / scores - 1) ** confidence)
    auc = performance(Evidence(layout, count_rows(layout, site, label, said, scores)))["auc"]
    assert auc.value == pytest.approx(roc_auc_score(label, scores), abs=3e-4)


def auc_by_pairs(label, scores):
    return (scores[label == 1, None] > scores[label == 0]).mean()


def test_the_aucs_interval_is_about_the_bootstraps():
    layout, (site, label, said, scores) = simulation.layout_of(3, 2), rows(600)
    auc = performance(Evidence(layout, count_rows(layout, site, label, said, scores)))["auc"]
    draws = np.random.default_rng(0).integers(600, size=(300, 600))
    spread = np.std([auc_by_pairs(label[draw], scores[draw]) for draw in draws])
    assert auc.high - auc.low == pytest.approx(2 * Z * spread, rel=0.15)


@pytest.mark.parametrize(
    "table", [(375, 500, 3825, 4500), (12, 20, 900, 1000), (97, 100, 9990, 10_000)]
)
def test_a_gap_agrees_with_fisher_and_newcombe(table):
    a, n, b, m = table
    gaps = Gaps.between(rate([[a]], [[n]]), rate([[b]], [[m]]))
    exact = stats.fisher_exact([[a, n - a], [b, m - b]], alternative="less").pvalue
    assert exact <= gaps.p_value[0] <= exact**0.75
    interval = confint_proportions_2indep(b, m, a, n, method="newcomb")
    assert gaps.figure((0,)) == pytest.approx((b / m - a / n, *interval))


def test_strata_are_combined_as_mantel_and_haenszel_do():
    a, n, b, m = np.array([[40, 70, 130], [100, 120, 300], [55, 65, 150], [110, 100, 310]])
    expected = StratifiedTable(np.array([[a, n - a], [b, m - b]])).test_null_odds(correction=True)
    found = Gaps.between(rate(a, n), rate(b, m)).p_value
    assert found == pytest.approx(expected.pvalue / 2, rel=0.03)


def test_a_hard_site_with_many_women_is_no_finding_about_women():
    count = np.array([[900, 100] * 2, [100, 900] * 2])
    correct = (count * np.array([[0.6], [0.9]])).astype(int)
    found = find(Evidence(simulation.layout_of(2, 2, 2), Tally(count, correct), 20), 0.02)
    assert not found.in_categories and {c.client for c in found.at_clients} == {0}


def test_a_gap_spread_over_small_subgroups_is_found_for_the_label():
    count = np.full((6, 24), 15)
    correct = np.full((6, 24), 13)
    correct[0, :12] = 9
    found = find(Evidence(simulation.layout_of(6, 2, 12), Tally(count, correct), 20), 0.02)
    assert [(c.client, c.label, c.stratum) for c in found.at_clients] == [(0, 0, None)]


def test_a_sure_but_tiny_gap_is_no_finding():
    tally = Tally(np.full((2, 2), 10**6), np.array([[840_000, 830_000], [850_000] * 2]))
    found = find(Evidence(simulation.layout_of(2, 2), tally), 0.02)
    assert [c.label for c in found.at_clients] == [1] and found.too_small_to_matter == 1


def test_copies_of_rows_add_nothing_and_single_rows_lose_nothing():
    layout, columns = simulation.layout_of(3, 2), rows(900)
    plain = performance(Evidence(layout, count_rows(layout, *columns)))
    for copies in (1, 3):
        repeated = (np.tile(column, copies) for column in (*columns, np.arange(900)))
        found = performance(Evidence(layout, count_rows(layout, *repeated)))
        for name, figure in plain.items():
            assert found[name] == pytest.approx(figure, abs=5e-4, nan_ok=True), name


def test_the_effective_size_gives_the_cluster_robust_error():
    random, layout = np.random.default_rng(0), simulation.layout_of(1, 2)
    people = random.integers(400, size=2000)
    is_right = random.random(2000) < random.beta(3, 1, 400)[people]
    zeros = np.zeros(2000, int)
    cell = Evidence(layout, count_rows(layout, zeros, zeros, 1 - is_right, people=people)).cells[
        0, 0, 0
    ]
    robust = OLS(is_right * 1.0, zeros + 1).fit(cov_type="cluster", cov_kwds={"groups": people})
    assert np.sqrt(cell.value * (1 - cell.value) / cell.size) == pytest.approx(
        robust.bse[0], rel=0.01
    )


def test_a_clearly_worst_subgroup_keeps_its_own_interval():
    low, high = worst_interval(np.array([0.4, *[0.9] * 99]), np.full(100, 200.0))
    test = stats.binomtest(80, 200)
    assert (low, high) == pytest.approx(
        (test.proportion_ci(method="wilson").low, test.proportion_ci().high)
    )


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("bins", lambda bins: bins * 2),
        ("bins", lambda bins: bins[..., :5]),
        ("edges", lambda edges: edges**2),
        ("score_sums", lambda sums: sums * 9),
        ("score_sums", lambda sums: sums * np.nan),
        ("correct", lambda correct: -correct),
    ],
)
def test_impossible_counts_are_refused(name, spoil):
    layout = simulation.layout_of(1, 2)
    arrays = count_rows(layout, *rows(sites=1)).arrays()
    assert one_clients_tally(arrays, layout).count.sum() == 4000
    with pytest.raises(ValueError):
        one_clients_tally(arrays | {name: spoil(arrays[name])}, layout)


def test_the_targets_hold_in_a_short_simulation():
    """The bounds leave room for the chance in so few trials."""
    cells = partial(simulation.cells, sites=10, labels=10)
    equal = simulation.measure(partial(cells, size=None), 200)
    assert equal["any finding"] <= 0.08 and equal["worst covered"] >= 0.92
    drop = simulation.measure(partial(cells, size=500, drop=0.1), 60)
    assert drop["found"] >= 0.8 and drop["worst covered"] >= 0.9 and drop["width"] < 0.1
    repeats = simulation.measure(
        partial(simulation.cells, sites=10, labels=2, size=40, visits=4), 80
    )
    assert repeats["any finding"] <= 0.08 and repeats["worst covered"] >= 0.9
    for share in (0.2, 1):
        sweep = simulation.measure(partial(simulation.sweep, seeds=6, test_share=share), 30)
        assert sweep["accuracy covered"] >= 0.9 and sweep["false difference"] <= 0.1
