"""A project folder that release 0.2.0 wrote. `expected.json` has what that release predicted."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from lab import Lab
from support import CHECKOUT

import lipfed_flwr
from lipfed_flwr import RunError
from lipfed_flwr.cli import main

pytestmark = pytest.mark.usefixtures("ten_people")
STORED = CHECKOUT / "tests/formats/0.2.0"
EXPECTED = json.loads((STORED / "expected.json").read_text("utf-8"))
ROWS = pd.read_csv(STORED / "new.csv")
NO_SITE = ROWS.drop(columns="site")
NORTHS_MODEL = next(STORED.glob("state/site-north/*/*/site-model.*")).relative_to(STORED)


@pytest.fixture(autouse=True)
def project(as_a_user):
    """Copy the folder here, as if this were where it was made."""
    shutil.copytree(STORED, Path(), symlinks=True, dirs_exist_ok=True)
    for file in [*Path().rglob("settings.toml"), *Path().glob("*/*.json")]:
        text = file.read_text("utf-8").replace("/tmp/project", Path.cwd().as_posix())
        file.write_text(text, "utf-8")


def assert_predicts(model, name, rows=ROWS):
    found, expected = model.predict(rows), EXPECTED[name]
    assert found["prediction"].tolist() == expected["prediction"]
    assert found["p(ill)"].tolist() == pytest.approx(expected["p(ill)"], abs=1e-5)


def assert_goes_on_under_todays_lift(run, name):
    assert run.predict(ROWS)["p(ill)"].tolist() == pytest.approx(EXPECTED[name]["p(ill)"], abs=0.03)
    assert any("earlier release" in warning for warning in run.summary["warnings"])


def assert_has_its_stored_figures(result, folder):
    summary = json.loads((STORED / folder / "summary.json").read_text("utf-8"))
    for key in ("accuracy", "subgroup_discrepancy", "worst_subgroup_tpr", "positive"):
        assert result.summary[key] == summary[key]
    assert len(result.summary["findings"]) == len(summary["findings"])
    for name, column in {"subgroups": "correct", "sites": "value", "categories": "value"}.items():
        stored, found = pd.read_csv(STORED / folder / f"{name}.csv"), getattr(result, name)
        if "metric" in stored:
            found = found[found["metric"].isin(stored["metric"])]
        assert found[column].tolist() == pytest.approx(stored[column].tolist(), nan_ok=True)


def releases(folder):
    runs = json.loads(Path(folder, "ledger.json").read_text("utf-8"))["runs"]
    return {(run, name): entry for run in runs for name, entry in runs[run].items()}


def nodes(**keys):
    return Lab("state", *({"data": f"{site}.csv"} | keys for site in ("north", "south")))


def test_a_run_with_site_models_opens_predicts_and_takes_another_round():
    run = lipfed_flwr.load("run")
    assert (run.status, run.settings["method"], len(run.rounds)) == ("completed", "lipfed+adapt", 2)
    assert run.summary["site_models"]["North"]["notes"]["offset"] == -0.201
    assert_has_its_stored_figures(run, "run")
    assert_predicts(run, "run")
    assert main(["report", "run"]) == 0 and "Süd" in Path("run/report.html").read_text("utf-8")
    assert_goes_on_under_todays_lift(lipfed_flwr.run(resume="run", rounds=3), "run, round 3")
    assert_predicts(lipfed_flwr.load("run/earlier/round-2"), "run")


def test_a_stopped_private_run_resumes_and_pays_for_no_round_twice(no_reports):
    assert lipfed_flwr.load("private").status == "interrupted"
    before = releases("private/client-state/0")
    run = lipfed_flwr.run(resume="private", quiet=True)
    assert_goes_on_under_todays_lift(run, "private, finished")
    after = releases("private/client-state/0")
    assert before.items() < after.items()
    assert sum(entry["epsilon"] for entry in after.values()) == 25.5
    assert run.summary["privacy"]["spent_by_client"] == {"North": 25.5, "Süd": 25.5}


def test_a_sweep_with_a_linked_run_opens_and_takes_another_round(no_reports):
    sweep = lipfed_flwr.load("sweep")
    stored = pd.read_csv("sweep/comparison.csv")["accuracy"].tolist()
    assert sweep.comparison["accuracy"].tolist() == pytest.approx(stored)
    assert sweep.failures == {} and len(sweep.runs) == 4 and len(sweep.differences) == 2
    for name, run in sweep.runs.items():
        assert_predicts(run, f"sweep/{name}")
    sweep = lipfed_flwr.compare(resume="sweep", rounds=3, quiet=True)
    assert sweep.failures == {} and len(sweep.runs) == 4
    for name, run in sweep.runs.items():
        assert_predicts(run, f"sweep/{name}, round 3")


def test_a_tuning_opens_and_a_stopped_one_goes_on(no_reports):
    finished = lipfed_flwr.load("tuning")
    resumed = lipfed_flwr.tune(resume="stopped-tuning", quiet=True)
    for sweep in (finished, resumed):
        assert sweep.trials["status"].tolist() == ["chosen", "completed"]
        assert sweep.trials["learning-rate"].tolist() == [0.05, 0.00846]
        assert sweep.trials["objective"].tolist() == pytest.approx([0.673977] * 2, abs=1e-5)
    assert_predicts(finished.runs["fedavg/seed-0"], "tuning/fedavg/seed-0")
    assert_predicts(resumed.runs["fedavg/seed-0"], "stopped-tuning, finished")


def test_an_audit_opens():
    audit = lipfed_flwr.load("audit")
    assert_has_its_stored_figures(audit, "audit")
    assert {finding["cause"] for finding in audit.summary["findings"]} == {"threshold"}


def test_the_model_files_of_a_new_site_and_of_a_node_predict():
    east, north = lipfed_flwr.load("east.safetensors"), lipfed_flwr.load(NORTHS_MODEL)
    assert (east.site, east.notes["offset"], north.site) == ("East", -0.377, "north")
    assert_predicts(east, "east.safetensors", NO_SITE)
    assert_predicts(north, "north's model", NO_SITE)


def test_a_deployed_run_goes_on_from_its_nodes_state_and_adds_to_their_logs(no_reports):
    assert_predicts(lipfed_flwr.load("deployed"), "deployed", NO_SITE)
    before = (log := Path("state/site-north/log/requests.jsonl")).read_bytes()
    assert_predicts(nodes().flwr_run(resume="deployed", rounds=3), "deployed, round 3", NO_SITE)
    later = Path(NORTHS_MODEL).with_name("site-model-3-rounds.safetensors")
    assert_predicts(lipfed_flwr.load(later), "north's model, round 3", NO_SITE)
    assert_predicts(lipfed_flwr.load(NORTHS_MODEL), "north's model", NO_SITE)
    assert log.read_bytes().startswith(before) and log.stat().st_size > len(before)


def test_a_nodes_ledger_is_still_charged(no_reports):
    assert_predicts(lipfed_flwr.load("deployed-private"), "deployed-private", NO_SITE)
    before = releases("state/site-north")  # 10.5 in all
    settings = {"dataset": "table", "label": "outcome", "schema_file": "schema.toml", "rounds": 1}
    with pytest.raises(RunError, match="dp-limit"):
        nodes(dp_limit=20, dp_limit_covers="statistics").flwr_run(
            out="refused", dp_total_epsilon=10.0, **settings
        )
    assert releases("state/site-north") == before
    run = nodes(dp_limit=20, dp_limit_covers="statistics").flwr_run(
        out="allowed", dp_total_epsilon=9.0, **settings
    )
    after = releases("state/site-north")
    assert run.status == "completed" and before.items() < after.items()
    spent = run.summary["privacy"]["spent_by_client"]["north"]
    assert sum(entry["epsilon"] for entry in after.values()) == pytest.approx(10.5 + spent)
