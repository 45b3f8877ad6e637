"""The recipe for users' own data: shared steps, site weights, server momentum and a falling rate."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from lab import Lab
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from support import examples, final_model, model_bytes, round_loop, same_bits
from test_levelup import MLP, NOISY

import lipfed_flwr
from lipfed_flwr import Method
from lipfed_flwr.config import catalog
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.core.payload import view_of
from lipfed_flwr.core.requests import Train
from lipfed_flwr.methods.composition import load_parts
from lipfed_flwr.methods.recipe import drawn_equally

pytestmark = pytest.mark.usefixtures("no_engine", "no_reports")
ROWS = {"Big": 1000, "Mid": 200, "Small": 50}  # four fifths train, in 13, 3 and 1 batches of 64


@pytest.fixture
def uneven(tmp_path, monkeypatch):
    """The outcome is far more common at the large site."""
    monkeypatch.chdir(tmp_path)
    random, site = np.random.default_rng(0), np.repeat(list(ROWS), list(ROWS.values()))
    x = random.normal(size=len(site))
    ill = random.random(len(site)) < expit(x + np.where(site == "Big", 1, -1))
    pd.DataFrame({"site": site, "x": x.round(3), "ill": ill.astype(int)}).to_csv(
        "p.csv", index=False
    )
    table = {"dataset": "table", "data": "p.csv", "label": "ill", "client_column": "site"}
    return table | {"batch_size": 64, "rounds": 3, "method": "fedavg"}


class Counting(Method):
    replies_under_privacy = True

    def reply(self):
        return {"steps": self.turn.steps, "rate": self.turn.settings.learning_rate}


class Capped(Method):
    @classmethod
    def client_weights(cls, setup):
        sizes = setup.group_sizes.sum(axis=1)
        return sizes.clip(max=80) / sizes


def trainings(loop):
    list(loop)
    return [each for each in loop._attendance._engine.traffic if isinstance(each[1], Train)]


def flat(tensors):
    return np.concatenate([view_of(each) for each in tensors], axis=None).astype(float)


@pytest.mark.parametrize(
    ("changes", "steps"),
    [
        ({}, [5, 5, 5]),
        ({"local_epochs": 2}, [11, 11, 11]),
        ({"local_steps": 7}, [7, 7, 7]),
        ({"local_steps": 0}, [13, 3, 1]),
        ({"batch_size": 5000}, [1, 1, 1]),
    ],
)
def test_sites_share_the_steps_that_their_epochs_would_take(uneven, changes, steps):
    loop = round_loop("out", **uneven | {"method": f"{__name__}:Counting", "rounds": 1} | changes)
    assert [response.metrics["steps"] for _, _, response in trainings(loop)] == steps


@pytest.mark.parametrize(
    ("method", "changes", "steps"),
    [
        ("local", {}, [13, 3, 1]),
        ("local", {"local_steps": 2}, [2, 2, 2]),
        ("pooled", {}, [16]),
        ("pooled", {"site_weights": "equal"}, [16]),
        ("pooled", {"local_steps": 2}, [6]),
    ],
)
def test_the_references_keep_their_own_steps(uneven, monkeypatch, method, changes, steps):
    monkeypatch.setattr(load_parts(method)[0], "reply", Counting.reply)
    loop = round_loop("out", **uneven | {"method": method, "rounds": 1} | changes)
    assert [response.metrics["steps"] for _, _, response in trainings(loop)] == steps


def test_under_privacy_the_steps_follow_from_the_noisy_sizes_alone(uneven):
    lipfed_flwr.dry_run(**uneven, save_schema="schema.toml")
    private = {"method": f"{__name__}:Counting", "dp_epsilon": 0.05, "schema_file": "schema.toml"}
    loop = round_loop("out", **uneven | private | {"batch_size": 8, "rounds": 1})
    told = loop.setup.group_sizes.sum(axis=1)
    steps = np.ceil((told - 1) / 8).clip(min=1).sum() // 3
    assert {response.metrics["steps"] for _, _, response in trainings(loop)} == {steps}


@pytest.mark.parametrize(("weights", "shares"), [("size", [20, 4, 1]), ("equal", [1, 1, 1])])
def test_the_rounds_by_hand_with_one_exchange_each(uneven, weights, shares):
    settings = uneven | {"method": f"{__name__}:Counting", "site_weights": weights, "rounds": 10}
    loop = round_loop("out", **settings)
    kept = start = np.concatenate(list(loop.model.values()), axis=None)
    traffic, restarts = trainings(loop), 0
    assert len(loop._attendance._engine.traffic) == 3 + len(traffic) == 3 + 3 * 10
    for round in range(1, 11):
        turns = traffic[3 * round - 3 : 3 * round]
        for _, request, response in turns:
            assert flat(request.tensors) == pytest.approx(start, abs=1e-5)
            assert response.metrics["rate"] == pytest.approx(0.05 * min(1, (11 - round) / 5))
        new = np.average([flat(response.tensors) for *_, response in turns], 0, shares)
        restarts += (has_overshot := (new - start) @ (new - kept) < 0)
        kept, start = new, new + (0 if has_overshot else 0.8) * (new - kept)
    assert np.concatenate(list(loop.model.values()), axis=None) == pytest.approx(kept, abs=1e-5)
    assert 0 < restarts < 9


def test_a_methods_own_weights_take_the_place_of_site_weights(uneven):
    loop = round_loop("out", **uneven | {"method": f"{__name__}:Capped", "site_weights": "equal"})
    assert loop.setup.sizes.tolist() == [400, 400, 200]


def test_the_model_has_the_risks_of_a_pooled_fit_and_by_epochs_it_has_not(uneven):
    parts = [examples(client, "train", **uneven) for client in range(3)]
    x = np.concatenate([part.features(np.arange(len(part)), None) for part in parts])
    y = np.concatenate([part.labels for part in parts])
    pooled = LogisticRegression().fit(x, y).predict_proba(x)[:, 1]

    def error(**changes):
        weight, bias = final_model("out", **uneven | {"rounds": 15} | changes).values()
        return np.abs(expit(np.diff(x @ weight.T + bias)[:, 0]) - pooled).mean()

    assert error() < 0.015 and error(local_steps=0, server_momentum=0) > 0.04


def test_pooled_draws_as_many_rows_of_each_site():
    rows = drawn_equally([2, 3, 10], np.random.default_rng(0))
    assert np.histogram(rows, [0, 2, 5, 15])[0].tolist() == [5, 5, 5]
    assert sorted(Counter(rows).values()) == [1] * 6 + [2, 2, 2, 3]


def test_pooled_with_equal_sites_learns_their_mean_share(uneven):
    def risk(weights):
        settings = uneven | {"method": "pooled", "site_weights": weights, "rounds": 12}
        return expit(np.diff(list(final_model("out", **settings).values())[1]).item())

    assert risk("size") > 0.6 and risk("equal") < 0.45


@pytest.mark.parametrize("method", ["fedavgm", "pooled"])
def test_a_method_that_momentum_does_not_suit_has_none(uneven, method):
    models = (
        final_model("out", **uneven | {"method": method}, server_momentum=m) for m in (0, 0.8)
    )
    assert same_bits(*models)


def test_levelup_leaves_out_its_own_momentum_beside_the_runs(tmp_path):
    settings = NOISY | MLP | {"server_momentum": 0.5}
    loop = list(round_loop(tmp_path, **settings))
    assert loop[-2].logged["imitated_share"] > 0
    assert same_bits(loop[-1].model, final_model(tmp_path, **settings, levelup_momentum=0))


def test_a_momentum_that_a_method_leaves_out_is_named_if_it_was_given(uneven, capsys):
    for given in ({}, {"server_momentum": 0.5}):
        lipfed_flwr.dry_run(**uneven | {"method": "fedavgm"} | given)
        assert capsys.readouterr().out.count("server-momentum,") == len(given)


def test_a_stopped_run_has_the_bits_of_a_whole_one(uneven):
    settings = uneven | {"method": "lipfed", "tolerance": 0, "fraction_fit": 0.7, "rounds": 8}
    whole = lipfed_flwr.run(**settings, out="whole")
    with pytest.raises(ZeroDivisionError):
        lipfed_flwr.run(**settings, out="cut", on_round=lambda run, round, _: 1 / (round - 5))
    resumed = lipfed_flwr.run(resume="cut")
    assert model_bytes(resumed.path) == model_bytes(whole.path)
    assert resumed.summary["warnings"] == whole.summary["warnings"]


def test_a_rounds_scores_are_of_the_model_that_would_be_kept(uneven):
    runs = (lipfed_flwr.run(**uneven | {"rounds": n, "schedule": "constant"}) for n in (2, 3))
    short, longer = (run.rounds[["accuracy", "worst_subgroup_tpr"]][:2] for run in runs)
    assert short.equals(longer)


def test_a_finished_sweep_takes_more_rounds_and_says_that_fresh_runs_differ(uneven, capsys):
    del uneven["method"]
    [run] = lipfed_flwr.compare(methods="fedavg", seeds=[0], out="sweep", **uneven).runs.values()
    before = run.summary["warnings"]
    grown, fresh = lipfed_flwr.compare(resume="sweep", rounds=6, seeds=[0, 1]).runs.values()
    assert len(grown.rounds) == len(fresh.rounds) == 6
    assert len(grown.summary["warnings"]) == len(before) + 1
    assert "new out" in capsys.readouterr().out


def test_a_tiny_site_with_an_equal_share_is_named(uneven):
    rows = pd.read_csv("p.csv")
    rows[:-30].to_csv("p.csv", index=False)
    runs = [lipfed_flwr.run(**uneven, site_weights=each) for each in ("size", "equal")]
    [warning] = set(runs[1].summary["warnings"]) - set(runs[0].summary["warnings"])
    assert "Small" in warning and "site-weights" in warning


def test_nodes_follow_the_run_config_as_a_comparison_does(uneven, no_waiting, in_turn):
    given = uneven | {"local_steps": 2, "site_weights": "equal", "server_momentum": 0.5}
    method = given.pop("method")
    [simulated] = lipfed_flwr.compare(methods=method, seeds=[0], out="sweep", **given).runs.values()
    nodes = Lab("state", *({"data": given["data"], "site": site} for site in ROWS))
    deployed = nodes.flwr_run(method=method, out="deployed", **given)
    assert model_bytes(deployed.path) == model_bytes(simulated.path)
    assert deployed.rounds["accuracy"].tolist() == simulated.rounds["accuracy"].tolist()


def test_the_public_sets_keep_the_papers_recipe():
    for name in (name for name, dataset in catalog.DATASETS.items() if dataset.is_public):
        for profile, weights in ((None, "size"), ("authors", "equal")):
            found = resolve_settings({"dataset": name, "profile": profile})
            recipe = found.local_steps, found.server_momentum, found.schedule, found.site_weights
            assert recipe == (0, 0, "constant", weights)
