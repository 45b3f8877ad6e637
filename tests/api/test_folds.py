"""Sweeps whose seeds share their test rows, and cross-validation."""

import shutil

import numpy as np
import pandas as pd
import pytest
from made_up import patients, visits
from scipy.stats import binomtest

import lipfed_flwr
from lipfed_flwr import InputError
from lipfed_flwr.metrics.counting import count_rows
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.tally import Tally

pytestmark = pytest.mark.usefixtures("no_charts", "no_run_reports")
TABLE = {
    "dataset": "table",
    "label": "outcome",
    "client_column": "site",
    "rounds": 1,
    "quiet": True,
}


@pytest.fixture
def compare(tmp_path):
    def compare(table, **settings):
        settings = TABLE | {"methods": "fedavg", "out": tmp_path / "sweep"} | settings
        return lipfed_flwr.compare(data=table, **settings)

    return compare


def test_folds_add_their_counts_before_the_metrics(compare):
    table = patients()
    sweep = compare(table, folds=3, seeds=[0])
    assert list(sweep.runs) == [f"fedavg/seed-0/fold-{k}" for k in (1, 2, 3)]
    count, correct = (
        sum(r.subgroups[name] for r in sweep.runs.values()) for name in ("count", "correct")
    )
    assert count.tolist() == table.groupby(["site", "outcome"]).size().tolist()
    assert not any(run.subgroups["judged"].any() for run in sweep.runs.values())
    assert sweep.subgroups["judged"].all()
    by_site = [cells.to_numpy().reshape(3, 2).sum(axis=1) for cells in (correct, count)]
    [row] = sweep.comparison.to_dict("records")
    assert row["accuracy"] == pytest.approx(np.mean(by_site[0] / by_site[1]))
    assert row["worst_subgroup_tpr"] == pytest.approx((correct / count).min())
    wilson = binomtest(correct[0], count[0]).proportion_ci(method="wilson")
    assert sweep.subgroups["low"][0] == pytest.approx(wilson.low, abs=1e-4)
    assert (
        pd.read_csv(sweep.path / "fedavg/seed-0/subgroups.csv")["count"].tolist() == count.tolist()
    )

    shutil.rmtree(sweep.path / "fedavg/seed-0/fold-2")
    partial = lipfed_flwr.load(sweep.path)
    assert list(partial.failures) == ["fedavg/seed-0/fold-2"] and partial.summary.empty
    assert partial.comparison["accuracy"].isna().all()
    resumed = lipfed_flwr.compare(resume=sweep.path, data=table, quiet=True)
    assert resumed.comparison.equals(sweep.comparison)
    with pytest.raises(InputError, match="folds was 3 and is now 4"):
        compare(table, folds=4, seeds=[0])


def test_copies_of_a_person_add_nothing_to_an_interval(compare):
    sweep = compare(visits(150), folds=2, seeds=[0], id_column="patient")
    for cell in sweep.subgroups.itertuples():
        people = cell.count // 3
        wilson = binomtest(round(cell.tpr * people), people).proportion_ci(method="wilson")
        assert (cell.low, cell.high) == pytest.approx(tuple(wilson), abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "share"),
    [
        ({"test_fraction": 0.4}, 0.4),
        ({"test_fraction": 0.5, "evaluate_on": "validation"}, 0.1),
        ({"split_seed": 0}, 1),
        ({"split_column": "part"}, 1),
        ({"test_after": "seen=2024-09-01"}, 1),
        ({"folds": 2}, 1),
    ],
)
def test_seeds_that_share_rows_are_not_taken_for_new_data(settings, share, compare):
    table = patients().assign(part=["train", "train", "test"] * 80)
    sweep = compare(table, seeds=[0, 1], **settings)
    assert sweep.variants[0].test_share == pytest.approx(share)
    if share == 1:
        [row], rows = sweep.summary.to_dict("records"), sweep.subgroups["count"].sum()
        one_test_set = 1.96 * np.sqrt(row["accuracy"] * (1 - row["accuracy"]) / rows)
        assert row["accuracy_high"] - row["accuracy"] > 0.85 * one_test_set


def test_a_site_without_ids_leaves_the_other_sites_people_in_place():
    layout, groups = Layout(["a"], ["0", "1"], {"sex": ["F", "M"]}, 1), np.arange(12) % 4
    rows = (layout, np.zeros(12, int), groups, np.arange(12) % 3 // 2, None)
    repeated, each_own = count_rows(*rows, groups), count_rows(*rows, np.arange(12))
    joined = Tally.of_clients({0: repeated, 1: count_rows(*rows)}, 2)
    assert np.array_equal(joined.repeats, np.concatenate([repeated.repeats, each_own.repeats]))
