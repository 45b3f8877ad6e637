"""What release 0.1.0 stored, and the other examples in `formats/`. Never change what is there."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lab import Lab
from safetensors.numpy import load_file
from support import CHECKOUT, distance

import lipfed_flwr
from lipfed_flwr import InputError, RunError, Task
from lipfed_flwr.cli import main
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.training.models import build_model

pytestmark = pytest.mark.usefixtures("ten_people")
FORMATS = CHECKOUT / "tests/formats"
SITES = ("north", "south")


def copy_here(example):
    shutil.copytree(FORMATS / example, Path(), dirs_exist_ok=True)


def weights(run):
    return load_file(run.path / "model.safetensors")


def test_a_stored_image_run_opens_and_predicts():
    copy_here("1-images")
    run, stored = lipfed_flwr.load("run"), pd.read_csv("predictions.csv")
    assert (run.status, run.task.input_shape, len(run.rounds)) == ("completed", (3, 6, 6), 3)
    assert run.subgroups["correct"].tolist() == pd.read_csv("run/subgroups.csv")["correct"].tolist()
    found = run.predict("images")
    assert [Path(file).absolute() for file in found["file"]] == [
        Path(file).absolute() for file in stored["file"]
    ]
    assert found["prediction"].tolist() == stored["prediction"].tolist()
    columns = ["p(down)", "p(up)"]
    assert np.allclose(found[columns], stored[columns], rtol=0, atol=1e-5)
    assert run.predict(stored["file"][0])["p(up)"].item() == pytest.approx(
        stored["p(up)"][0], abs=1e-5
    )
    assert main(["report", "run"]) == 0 and Path("run/report.html").exists()


def test_a_stored_image_run_takes_more_rounds(no_reports):
    copy_here("1-images")
    before = load_file("run/model.safetensors")
    run = lipfed_flwr.run(resume="run", rounds=5, quiet=True)
    assert distance(load_file("after-5-rounds.safetensors"), weights(run)) < 1e-5
    assert distance(before, weights(lipfed_flwr.load("run/earlier/round-3"))) == 0


def nodes():
    limit = {"dp_limit": 30, "dp_limit_covers": "statistics"}
    return Lab("state", *({"data": f"{site}.csv"} | limit for site in SITES))


def releases(site):
    [entries] = json.loads(Path(f"state/site-{site}/ledger.json").read_text())["runs"].values()
    return entries


def test_a_stored_deployment_resumes_with_its_nodes_state_and_ledgers(no_reports):
    """The copy was taken in the last round, after north had trained and before south had.

    So all the noise that can reach the model is in the ledgers, and new noise would change it.
    """
    copy_here("1-deployed")
    assert lipfed_flwr.load("run").status == "interrupted"
    before = {site: releases(site) for site in SITES}
    run = nodes().flwr_run(resume="run")
    assert run.status == "completed" and run.rounds["round"].tolist() == [1, 2, 3, 4]
    assert distance(load_file("uninterrupted.safetensors"), weights(run)) < 1e-5
    assert releases("north") == before["north"]
    assert releases("south").items() > before["south"].items()
    assert run.summary["privacy"]["spent_by_client"] == dict.fromkeys(SITES, 20.5)


def test_a_stored_ledger_counts_against_its_nodes_limit():
    copy_here("1-deployed")
    settings = {"dataset": "table", "label": "outcome", "schema_file": "schema.toml", "rounds": 1}
    with pytest.raises(RunError, match="dp-limit"):
        nodes().flwr_run(out="new", dp_total_epsilon=10.0, **settings)


def test_a_stored_sweep_opens_whole():
    copy_here("1")
    sweep = lipfed_flwr.load(".")
    run = sweep.runs["lipfed/seed-0"]
    stored = pd.read_csv("comparison.csv")["accuracy"].tolist()
    assert sweep.comparison["accuracy"].tolist() == pytest.approx(stored)
    assert [run.metrics["accuracy"]] == pytest.approx(stored)
    rows = pd.DataFrame(
        {"age": [25, 85], "dose": [1.0, None], "sex": ["F", "M"], "ward": ["a", "b"]}
    )
    assert run.predict(rows, accept="other-scale:dose")["prediction"].tolist() == ["well", "ill"]
    assert main(["report", "."]) == main(["report", str(run.path)]) == 0


def assert_is_as_if_never_stopped(run):
    afresh = lipfed_flwr.run(run.path / "settings.toml", quiet=True, out=f"{run.path}-afresh")
    assert distance(weights(run), weights(afresh)) < 1e-5


def test_a_stopped_private_run_resumes_with_its_ledgers(no_reports):
    copy_here("1-interrupted")
    ledger = Path("run/client-state/0/ledger.json")
    [before] = json.loads(ledger.read_text())["runs"].values()
    run = lipfed_flwr.run(resume="run", quiet=True)
    [after] = json.loads(ledger.read_text())["runs"].values()
    assert before.items() < after.items() and run.summary["dp_epsilon_spent"] == 20.5
    assert_is_as_if_never_stopped(run)


def test_a_stored_sweep_of_the_methods_with_state_takes_more_rounds(no_reports):
    copy_here("1-sweep")
    sweep = lipfed_flwr.compare(resume="sweep", rounds=5, quiet=True)
    assert sweep.failures == {} and len(sweep.runs) == 5
    with_lipfed = sweep.runs["fedminmax+lipfed/tolerance=0.05/seed-0"].settings
    assert (with_lipfed["lipfed-preset"], with_lipfed["lipfed-reference-margin"]) == ("tuned", 0.35)
    for run in sweep.runs.values():
        assert lipfed_flwr.load(run.path / "earlier/round-4").status == "completed"
        assert_is_as_if_never_stopped(run)


def test_a_stored_settings_file_follows_a_preset_that_is_given_with_it(no_reports):
    copy_here("1-sweep")
    file = "sweep/fedminmax+lipfed/tolerance=0.05/seed-0/settings.toml"
    settings = lipfed_flwr.run(file, lipfed_preset="paper", rounds=2, quiet=True).settings
    assert (settings["lipfed-risk"], settings["tolerance"]) == ("cross-entropy", 0.05)


def test_the_weights_of_each_model_keep_their_names_and_shapes():
    task = Task(clients=["a"], labels=["x", "y"], groups=["x", "y"], input_shape=(1, 32, 32))
    for model, stored in json.loads((FORMATS / "1-models.json").read_text()).items():
        state = build_model(resolve_settings({"model": model}), task).state_dict()
        assert [f"{k}:{'x'.join(map(str, v.shape))}" for k, v in state.items()] == stored.split()


def test_stored_site_models_predict():
    copy_here("1-site-models")
    rows = pd.DataFrame({"age": [30, 60, 75], "site": ["North", "Süd", "East"]})
    found = lipfed_flwr.load("run").predict(rows)
    assert found["p(ill)"].tolist() == pytest.approx([0.307431, 0.497489, 0.655957], abs=1e-5)
    at_node = lipfed_flwr.load("site-model.safetensors")
    assert at_node.predict(rows[:1]).loc[0, "prediction"] == "ill"  # through its offset


def test_a_stored_grid_takes_more_rounds_with_each_methods_own_settings(no_reports):
    copy_here("2-sweep")
    stored = pd.read_csv("grid/comparison.csv")["accuracy"].tolist()
    assert lipfed_flwr.load("grid").comparison["accuracy"].tolist() == pytest.approx(stored)
    grid = lipfed_flwr.compare(resume="grid", rounds=3, quiet=True)
    assert not grid.failures and {len(run.rounds) for run in grid.runs.values()} == {3}
    assert [run.settings["learning-rate"] for run in grid.runs.values()] == [0.1, 0.05] * 2


def test_a_stored_run_refuses_data_that_has_changed():
    copy_here("1-interrupted")
    rows = pd.read_csv("patients.csv")
    rows.assign(age=rows["age"] - 1).to_csv("patients.csv", index=False)
    with pytest.raises((InputError, RunError), match="changed"):
        lipfed_flwr.run(resume="run", quiet=True)


@pytest.mark.parametrize("kind", ["table", "images"])
def test_a_run_on_untidy_data_opens_and_predicts(kind, monkeypatch):
    """Release 0.1.0 read this data in another way, so the probabilities may differ."""
    copy_here("1-untidy")
    monkeypatch.setenv("LIPFED_DATA_DIR", str(Path("cache").absolute()))
    rows = pd.read_csv("rows.csv", dtype=str, keep_default_na=False)[:-1]
    found = lipfed_flwr.load(kind).predict(
        rows if kind == "table" else "scans", accept="other-codes"
    )
    stored = pd.read_csv(f"{kind}-predictions.csv")
    assert len(found) == len(stored) and found.iloc[:, -1].between(0, 1).all()


def test_a_schema_file_of_version_2_opens():
    copy_here("1-untidy")
    settings = {"dataset": "table", "data": "rows.csv", "label": "y", "client_column": "site"}
    settings |= {"accept": "lost-site"}
    lipfed_flwr.dry_run(**settings, schema_file=FORMATS / "2-schema.toml", save_schema="now.toml")
    saved = tomllib.loads(Path("now.toml").read_text("utf-8"))
    assert saved["labels"] == ["no", "yes"] and saved["columns"]["dose"]["unit"] == "mg"
