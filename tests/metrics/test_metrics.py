import math

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import MetricFrame
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from lipfed_flwr.metrics.counts import SubgroupCounts
from lipfed_flwr.metrics.intervals import Estimate, holm, wilson_interval


def counts(count, correct, min_size=1):
    return SubgroupCounts(np.array(count), np.array(correct), min_size)


def test_metrics_worked_by_hand():
    # TPR: 0.9 0.5 0.8 / 0.6 0.4 1.0 / 0.7 0.5 0.2
    table = counts([[10, 10, 10], [20, 10, 10], [10, 20, 10]], [[9, 5, 8], [12, 4, 10], [7, 10, 2]])
    assert table.metrics() == pytest.approx(
        {
            "accuracy": (22 / 30 + 26 / 40 + 19 / 40) / 3,
            "subgroup_discrepancy": 0.3,  # the median of 0.3, 0.1 and 0.8
            "group_discrepancy": 0.5,  # the median of 0.4, 0.6 and 0.5
            "worst_client_accuracy": 19 / 40,
            "worst_subgroup_tpr": 0.2,
        }
    )


def test_an_empty_cell_is_not_scored_zero_and_a_lone_cell_is_not_called_fair():
    metrics = counts([[10, 10], [10, 0]], [[9, 8], [5, 0]]).metrics()
    assert metrics["worst_subgroup_tpr"] == 0.5
    assert metrics["subgroup_discrepancy"] == pytest.approx(0.4)
    assert metrics["group_discrepancy"] == pytest.approx(0.1)


def test_small_cells_count_for_accuracy_alone():
    metrics = counts([[50, 50], [50, 50], [50, 2]], [[40, 45], [40, 40], [40, 0]], 20).metrics()
    assert metrics["worst_subgroup_tpr"] == 0.8
    assert metrics["subgroup_discrepancy"] == pytest.approx(0.05)
    assert metrics["worst_client_accuracy"] == 40 / 52


def test_nothing_to_compare_gives_nan():
    table = counts([[10, 10]], [[9, 8]])
    assert math.isnan(table.metrics()["subgroup_discrepancy"])
    assert math.isnan(table.sampling_floor())


def test_a_constant_classifier_has_no_discrepancy_and_a_worst_subgroup_of_zero():
    metrics = counts([[10, 10]] * 3, [[10, 0]] * 3).metrics()
    assert (metrics["subgroup_discrepancy"], metrics["worst_subgroup_tpr"]) == (0, 0)


def test_the_floor_matches_the_expected_range_of_ten_normal_draws():
    table = counts([[1000]] * 10, [[800]] * 10)
    assert table.sampling_floor() == pytest.approx(3.078 * math.sqrt(0.16 / 1000), rel=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_metrics_agree_with_fairlearn(seed):
    generator = np.random.default_rng(seed)
    rows = pd.DataFrame({"client": generator.choice(4, 900, p=[0.1, 0.2, 0.3, 0.4])})
    rows["label"] = generator.integers(3, size=900)
    is_right = generator.random(900) < 0.9 - 0.1 * rows["client"]
    rows["predicted"] = np.where(is_right, rows["label"], generator.integers(3, size=900))

    def frame(part, by):
        return MetricFrame(
            metrics=lambda truth, guess: np.mean(np.equal(truth, guess)),
            y_true=part["label"],
            y_pred=part["predicted"],
            sensitive_features=part[by],
        )

    hits = (rows["label"] == rows["predicted"]).groupby([rows["client"], rows["label"]])
    table = counts(hits.count().unstack(), hits.sum().unstack())
    gaps = {
        within: [frame(part, between).difference() for _, part in rows.groupby(within)]
        for within, between in (("label", "client"), ("client", "label"))
    }
    assert table.metrics() == pytest.approx(
        {
            "accuracy": frame(rows, "client").by_group.mean(),
            "subgroup_discrepancy": np.median(gaps["label"]),
            "group_discrepancy": np.median(gaps["client"]),
            "worst_client_accuracy": frame(rows, "client").group_min(),
            "worst_subgroup_tpr": frame(rows, ["client", "label"]).group_min(),
        }
    )


@given(st.integers(1, 500), st.floats(0, 1))
def test_wilson_agrees_with_scipy(count, share):
    correct = round(share * count)
    expected = stats.binomtest(correct, count).proportion_ci(method="wilson")
    assert wilson_interval(correct, count) == pytest.approx(tuple(expected), abs=1e-9)


def test_an_estimate_agrees_with_scipy():
    values = [0.03, 0.01, 0.025, -0.002]
    estimate, expected = Estimate.of([*values, np.nan]), stats.ttest_1samp(values, 0)
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected.confidence_interval()))
    assert (estimate.n, estimate.p_value) == (4, pytest.approx(expected.pvalue))


def test_one_seed_has_no_interval_and_equal_differences_are_not_significant():
    assert math.isnan(Estimate.of([0.3]).low)
    assert math.isnan(Estimate.of([0.01, 0.01]).p_value)
    assert Estimate.of([0.0, 0.0]).p_value == 1


def test_holm_worked_by_hand():
    adjusted = holm([0.04, np.nan, 0.01, 0.03, 0.9])
    assert adjusted == pytest.approx([0.09, np.nan, 0.04, 0.09, 0.9], nan_ok=True)
