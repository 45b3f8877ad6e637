"""`patience`: it stops on validation rows, and keeps the best round at the server and the sites."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lab import Lab
from support import contents, model_bytes

import lipfed_flwr
from lipfed_flwr import InputError, RunError
from lipfed_flwr.server.rounds import is_lower
from lipfed_flwr.storage.checkpoints import Checkpoints

pytestmark = pytest.mark.usefixtures("no_engine", "no_reports")


@pytest.fixture
def noisy(tmp_path, monkeypatch):
    """A table that a network soon learns by heart, with the user's own split."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    rows = pd.DataFrame(random.normal(size=(200, 12)).round(3)).add_prefix("x")
    rows["ill"] = (rows["x0"] + random.normal(size=200) > 0.4).astype(int)
    rows["part"] = ["train", "train", "train", "validation", "test"] * 40
    Path("sites").mkdir()
    rows[:120].to_csv("sites/a.csv", index=False)
    rows[120:].to_csv("sites/b.csv", index=False)
    settings = {"dataset": "table", "data": "sites", "label": "ill", "split_column": "part"}
    settings |= {"learning_rate": 0.15, "local_epochs": 1}
    settings |= {"schedule": "constant"}  # or a shorter run would have other rates
    return settings | {"model": "mlp", "batch_size": 16, "method": "fedavg", "rounds": 30}


@pytest.mark.parametrize("method", ["fedavg", "ditto+adapt", "local", "pooled"])
def test_the_result_is_that_of_a_run_which_ends_at_the_best_round(method, noisy):
    settings = noisy | {"method": method, "class_weight": "balanced", "adapt_steps": 4}
    run = lipfed_flwr.run(**settings, patience=3)
    kept, losses = run.summary["round_kept"], run.rounds["validation_loss"]
    assert kept == losses.idxmin() + 1 == len(losses) - 3 and 1 < kept < 27
    assert run.rounds["accuracy"].notna().all() and f"model of round {kept}," in str(run)
    short = lipfed_flwr.run(**settings | {"rounds": kept})
    assert run.predict("sites/a.csv").equals(short.predict("sites/a.csv"))
    assert run.subgroups.equals(short.subgroups)


def test_the_loss_is_that_of_the_validation_rows_and_no_test_row_moves_it(noisy):
    run = lipfed_flwr.run(**noisy, patience=2)
    means = []
    for file in sorted(Path("sites").iterdir()):
        rows = pd.read_csv(file)
        held = rows[rows["part"] == "validation"]
        chance = run.predict(held)["p(1)"]
        means.append(-np.log(np.where(held["ill"], chance, 1 - chance)).mean())
        rows.loc[rows["part"] == "test", "ill"] ^= 1
        rows.to_csv(file, index=False)
    assert run.rounds["validation_loss"].min() == pytest.approx(np.average(means, weights=[3, 2]))
    flipped = lipfed_flwr.run(**noisy, patience=2)
    assert model_bytes(flipped.path) == model_bytes(run.path)
    assert flipped.metrics["accuracy"] == pytest.approx(1 - run.metrics["accuracy"])


def test_drawn_validation_rows_do_not_train(noisy, tmp_path):
    settings = noisy | {"split_column": None, "drop_columns": "part", "patience": 2}
    run = lipfed_flwr.run(**settings)
    sizes = Checkpoints(run.path).latest(print)[0].group_sizes.sum(axis=1)
    assert sizes == pytest.approx([120 * 0.64, 80 * 0.64], abs=1.5)
    assert run.counts.count.sum() == pytest.approx(40, abs=1)


def test_it_resumes_to_the_same_bits_before_and_after_the_best_round(noisy, monkeypatch):
    settings = noisy | {"method": "ditto", "patience": 4, "optimizer": "adam", "fraction_fit": 0.5}
    settings["learning_rate"] = 0.01
    whole = lipfed_flwr.run(**settings)
    kept, last = whole.summary["round_kept"], whole.summary["rounds_completed"]
    assert last == kept + 4
    lipfed_flwr.run(**settings | {"rounds": 1}, out="run")
    for rounds in (kept + 3, 30, 40):
        run = lipfed_flwr.run(resume="run", rounds=rounds)
        assert run.predict("sites/b.csv").equals(whole.predict("sites/b.csv"))
    assert run.rounds.drop(columns="seconds").equals(whole.rounds.drop(columns="seconds"))
    before = contents(run.path)
    assert contents(lipfed_flwr.run(resume="run").path) == before


def test_a_deployment_stops_where_a_simulation_does(noisy, tmp_path, no_waiting):
    settings = noisy | {"patience": 1, "method": "ditto", "learning_rate": 0.2}
    simulated = lipfed_flwr.run(**settings)
    lab = Lab(tmp_path / "state", *({"data": file} for file in (tmp_path / "sites").iterdir()))
    del settings["data"]
    deployed = lab.flwr_run(**settings, num_clients=2, out=tmp_path / "deployed")
    assert model_bytes(deployed.path) == model_bytes(simulated.path)
    assert deployed.subgroups.equals(simulated.subgroups) and len(deployed.rounds) < 30


def test_the_absence_of_a_hard_site_is_no_gain():
    best, sizes = np.array([0.2, 0.9]), np.array([1, 1])
    assert not is_lower(np.array([0.3, np.nan]), best, sizes)
    assert is_lower(np.array([0.1, np.nan]), best, sizes)


def test_what_patience_cannot_do_is_said(table):
    with pytest.raises(InputError, match="With privacy on, patience"):
        lipfed_flwr.run(patience=2, dp_epsilon=1)
    with pytest.raises(RunError, match="5 validation rows"):
        lipfed_flwr.run(**table, patience=2, test_fraction=0.6)
    run = lipfed_flwr.run(**table | {"rounds": 3}, patience=2, lipfed_warmup_rounds=2)
    assert any("that model is FedAvg's" in text for text in run.summary["warnings"])
