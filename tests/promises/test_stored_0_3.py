"""A project folder that release 0.3.0 wrote. `expected.json` has what that release predicted."""

import gzip
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from lab import Lab, pin_rosters
from support import CHECKOUT

import lipfed_flwr
from lipfed_flwr import InputError
from lipfed_flwr.privacy.roster import Roster

pytestmark = pytest.mark.usefixtures("ten_people", "no_reports")
STORED = CHECKOUT / "tests/formats/0.3.0"
EXPECTED = json.loads((STORED / "expected.json").read_text("utf-8"))
ROWS = pd.read_csv(STORED / "new.csv")


@pytest.fixture(autouse=True)
def project(as_a_user):
    """Copy the folder here, as if this were where it was made."""
    shutil.copytree(STORED, Path(), dirs_exist_ok=True)
    for file in [*Path().rglob("settings.toml"), *Path().glob("*/*.json")]:
        text = file.read_text("utf-8").replace("/tmp/project", Path.cwd().as_posix())
        file.write_text(text, "utf-8")


def assert_predicts(model, name, inputs=ROWS, **options):
    found, expected = model.predict(inputs, **options), EXPECTED[name]
    assert found["prediction"].tolist() == expected["prediction"]
    assert found["p(ill)"].tolist() == pytest.approx(expected["p(ill)"], abs=1e-4)


def assert_has_stored(table, file, column):
    stored = pd.read_csv(file)
    if "metric" in stored:  # a later release may have more
        table = table[table["metric"].isin(stored["metric"])]
    assert table[column].tolist() == pytest.approx(stored[column].tolist(), nan_ok=True)


@pytest.mark.parametrize(("name", "held_out"), [("mixed", 1), ("each", 3)])
def test_an_exact_fit_with_held_out_sites_opens_and_predicts(name, held_out):
    run = lipfed_flwr.load(name)
    assert_has_stored(run.sites, f"{name}/sites.csv", "value")
    assert_has_stored(run.subgroups, f"{name}/subgroups.csv", "tpr")
    assert run.sites.query("held_out")["client"].nunique() == held_out
    assert run.coefficients.set_index("term")["odds_ratio"]["age"] > 1
    assert_predicts(run, name)


def test_a_run_still_knows_the_rows_that_it_trained_on():
    with pytest.raises(InputError, match="trained-on"):
        lipfed_flwr.audit("mixed", data=pd.read_csv("north.csv"), quiet=True)
    now, stored = lipfed_flwr.audit("mixed", data="east.csv", quiet=True), lipfed_flwr.load("audit")
    assert now.summary["falls"] == stored.summary["falls"]
    assert now.subgroups["tpr"].tolist() == pytest.approx(stored.subgroups["tpr"].tolist())


def test_a_new_sites_own_part_and_models_of_text_and_speech_predict():
    assert_predicts(lipfed_flwr.load("east.safetensors"), "east.safetensors", site="East")
    assert_predicts(lipfed_flwr.load("audio"), "audio", "clip.wav")
    packed = Path("text/model.safetensors.gz")  # only to keep the example small
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    notes = pd.DataFrame({"note": ["Fever and PAIN", "calm, rested"]})
    assert_predicts(lipfed_flwr.load("text"), "text", notes)


def test_a_stopped_run_goes_on_with_its_momentum_and_its_best_round():
    assert lipfed_flwr.load("stopped").status == "interrupted"
    assert_predicts(lipfed_flwr.run(resume="stopped", quiet=True), "stopped, finished")


def test_a_stopped_private_model_goes_on_and_pays_for_nothing_twice():
    def releases():
        [own] = json.loads(Path("private/client-state/0/ledger.json").read_bytes())["runs"].values()
        return own

    before, run = releases(), lipfed_flwr.run(resume="private", quiet=True)
    assert_predicts(run, "private, finished")
    assert before == releases() and before["model"]["delta"] == run.summary["dp_delta"]
    assert run.summary["dp_epsilon_spent"] == 8 + 2


def test_a_sweep_with_an_exact_method_opens_and_takes_another_round():
    assert_has_stored(lipfed_flwr.load("sweep").comparison, "sweep/comparison.csv", "accuracy")
    sweep = lipfed_flwr.compare(resume="sweep", rounds=3, quiet=True)
    assert sweep.failures == {}
    assert_predicts(sweep.runs["fedavg/seed-0"], "sweep, round 3")


def test_joined_runs_open_and_cannot_be_continued():
    joined = lipfed_flwr.load("joined")
    assert joined.failures == {} and list(joined.runs) == ["fedavg/seed-0", "regression/seed-0"]
    assert_has_stored(joined.comparison, "joined/comparison.csv", "accuracy")
    with pytest.raises(InputError, match="joined"):
        lipfed_flwr.compare(resume="joined", seeds=[0, 1])


def test_a_secure_deployment_goes_on_with_its_nodes_state(no_waiting):
    """The example holds no private keys, so the sites make new ones."""
    assert_predicts(lipfed_flwr.load("deployed"), "deployed")
    sites = ("north", "south", "west")
    assert tuple(Roster.parse(Path("state/site-north/roster.toml").read_text()).keys) == sites
    pin_rosters(Path("state"), sites)
    nodes = Lab("state", *({"data": f"{s}.csv", "secure_aggregation": "auto"} for s in sites))
    run = nodes.flwr_run(resume="deployed", rounds=2)
    assert run.settings["secure-aggregation"] is True
    assert_predicts(run, "deployed, round 2")
