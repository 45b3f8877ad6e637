"""LipFed's default preset, whose barrier acts once a round, against cases worked by hand."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.common import FitRes, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server.strategy import DifferentialPrivacyServerSideFixedClipping
from flwr.server.strategy import FedAvg as StockFedAvg
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import TINY, distance, final_model
from test_lipfed import Everyone

from lipfed_flwr import LipFed, LipFedBarrier, dry_run
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.core.payload import pack, unpack
from lipfed_flwr.methods.lipfed.method import margins_from
from lipfed_flwr.methods.lipfed.strategy import MARGINS, WEIGHT

BY_HAND = {"rounds": 4, "tolerance": 0.1, "lipfed_group_slack": 0.5}
# With equal variances the references are the other client's risks, so C is 0 and (0.1 + 0.5) / 2.
GOOD, BAD = [0.1, 0.2], [0.2, 0.7]


def result(cid, risks, model, size=10):
    counts = 10 * ~np.isnan(risks)
    report = {"lipfed.counts": counts, "lipfed.risk-sums": counts * np.nan_to_num(risks)}
    metrics = pack(report | {"lipfed.variances": np.ones(len(risks))})
    parameters = ndarrays_to_parameters([np.array([model], dtype=float)])
    return SimpleNamespace(cid=cid), FitRes(None, parameters, size, metrics)


def asked(strategy, round, *cids):
    model = ndarrays_to_parameters([np.full(1, 0.5)])
    return [fit.config for _, fit in strategy.configure_fit(round, model, Everyone(*cids))]


def share_of_second(strategy, round, first, second, sizes=(10, 10)):
    asked(strategy, round, "a", "b")
    results = [result("a", first, 0, sizes[0]), result("b", second, 1, sizes[1])]
    return parameters_to_ndarrays(strategy.aggregate_fit(round, results, [])[0])[0].item()


def after_one_round(first, second, inner=None, **changes):
    strategy = LipFed(inner or StockFedAvg(), **BY_HAND | changes)
    assert share_of_second(strategy, 1, first, second) == pytest.approx(0.5)
    return strategy


@pytest.mark.parametrize(
    ("changes", "factor"),
    [
        ({}, 0.4 / 0.1),  # the bound is 4/3 of 0.3
        ({"lipfed_slack": 0.3}, 0.6 / 0.3),
        ({"tolerance": 0.9}, 0.9 / 0.6),
        ({"tolerance": 0.9, "lipfed_weight": 2}, 2),
        ({"lipfed_weight": 50}, 4),
        ({"lipfed_weight": 0}, 1),
        ({"lipfed_warmup_rounds": 2}, 1),
        ({"lipfed_preset": "tuned", "lipfed_warmup_rounds": 0}, 1),
    ],
)
def test_the_worse_served_client_counts_more_whatever_it_reports_in_that_round(changes, factor):
    share = share_of_second(after_one_round(GOOD, BAD, **changes), 2, BAD, GOOD, sizes=(3, 1))
    assert share == pytest.approx(factor / (3 + factor))


@pytest.mark.parametrize(
    "second", [GOOD, [math.nan, math.nan], [0.8, 0.7]], ids=["same", "unknown", "reversed"]
)
def test_without_a_gap_to_trust_the_sizes_stay(second):
    strategy = after_one_round(GOOD, second)
    assert not any(unpack(config)[MARGINS].any() for config in asked(strategy, 2, "a", "b"))
    assert share_of_second(strategy, 2, GOOD, second, sizes=(3, 1)) == 0.25


@given(arrays(float, (5, 3), elements=st.floats(0, 1) | st.just(math.nan)), st.floats(0.01, 100))
def test_no_weight_is_over_four_times_another(risks, weight):
    strategy = LipFed(StockFedAvg(), rounds=4, tolerance=0, lipfed_weight=weight)
    strategy.aggregate_fit(1, [result(str(k), own, 0) for k, own in enumerate(risks)], [])
    sent = [unpack(config) for config in asked(strategy, 2, *"01234", "new")]
    assert all(0.25 <= each[WEIGHT] <= 1 and np.isfinite(each[MARGINS]).all() for each in sent)


def test_one_rounds_risks_count_a_fifth():
    strategy = after_one_round(GOOD, BAD, tolerance=0.48)
    share_of_second(strategy, 2, GOOD, GOOD)
    assert share_of_second(strategy, 3, GOOD, GOOD) == pytest.approx(2 / 3)  # C is 0.24


def test_flowers_privacy_wrapper_keeps_the_weights_that_its_noise_is_for():
    private = DifferentialPrivacyServerSideFixedClipping(StockFedAvg(), 0, 10, 2)
    assert share_of_second(after_one_round(GOOD, BAD, private), 2, GOOD, BAD) == pytest.approx(0.5)


def test_each_client_trains_with_a_margin_on_its_harder_group():
    configs = asked(after_one_round(GOOD, BAD), 2, "a", "b", "new")
    # exp(margin) is (0.5 + largest risk - least risk) / 0.5. The new client has its references.
    margins = np.array([unpack(config)[MARGINS] for config in configs])
    assert np.exp(margins) == pytest.approx(np.array([[1, 1.2], [1, 2], [1, 1.6]]))

    labels = torch.tensor([0, 0, 0, 1])
    batches = [(torch.zeros(4, 1), labels)]
    barriers = [LipFedBarrier(torch.nn.Linear(1, 2), batches, config, 2) for config in configs]
    logits = torch.tensor([[0.0, math.log(4)]] * 4)  # odds of 4, which the margin makes 2
    total = np.log([5, 5, 5, 5 / 4]).mean() + barriers[1](logits, labels).item()
    assert total == pytest.approx(np.log([3, 3, 3, 3 / 2]).mean())
    assert [barrier.weighted(399) for barrier in barriers] == [100, 399, 100]


def test_a_margin_compares_the_labels_within_an_attributes_value():
    by_group = np.array([1, 2, 3, 10, 20, 30])  # two labels by three wards
    margins = margins_from({MARGINS: by_group}, 2, torch.device("cpu"))
    assert margins.tolist() == [[1, 10], [2, 20], [3, 30]] * 2


def test_afl_follows_the_factors_too(tmp_path):
    """Without a step, its weights are FedAvg's."""
    alone = final_model(tmp_path, **TINY, method="lipfed")
    joined = final_model(tmp_path, **TINY, method="afl+lipfed", afl_step=0)
    assert distance(alone, joined) < 1e-6


@pytest.mark.parametrize(
    "settings",
    [
        {"lipfed_preset": "lift", "lipfed_one_sided": True},
        {"lipfed_preset": "tuned", "lipfed_slack": 0.5},
    ],
)
def test_a_setting_of_the_other_barrier_gets_one_warning(settings, capsys, small_sample):
    LipFed(StockFedAvg(), rounds=3, **settings)
    assert capsys.readouterr().out.count("has no effect") == 1
    dry_run(**settings)
    assert capsys.readouterr().out.count("has no effect") == 1


def test_a_setting_of_the_papers_barrier_selects_it_unless_a_preset_is_named():
    given = [{"lipfed-t": "auto"}, {"lipfed-t": 5}, {"lipfed-t": 5, "lipfed-preset": "paper"}]
    assert [resolve_settings(each).lipfed_preset for each in given] == ["lift", "tuned", "paper"]


def test_a_client_that_is_seldom_drawn_keeps_its_gap_while_all_risks_fall():
    """One client trains in a round, and all risks fall by 0.02 a round. Client 6's are 0.15 higher."""
    strategy = LipFed(StockFedAvg(), rounds=30, lipfed_warmup_rounds=0)
    for round in range(1, 12):
        risks = np.full(2, 0.3 - 0.02 * round + 0.15 * (round == 6))
        asked(strategy, round, cid := str(round))
        strategy.aggregate_fit(round, [result(cid, risks, 0)], [])
    weights = [unpack(config)[WEIGHT] for config in asked(strategy, 12, "6", "1", "new")]
    # Client 1 reported the highest risks of the others, but only because it did so first.
    assert weights[0] > 2 * weights[1]
    assert weights[1] == pytest.approx(weights[2], rel=0.4)
