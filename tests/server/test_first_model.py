"""`start-from`."""

import shutil
from pathlib import Path

import pytest
from made_up import image_folders, patients
from support import TINY, model_bytes, plan_for, same_bits

import lipfed_flwr
from lipfed_flwr import InputError
from lipfed_flwr.server.first_model import first_model
from lipfed_flwr.training.weights import get_weights

pytestmark = pytest.mark.usefixtures("no_engine", "no_reports")


def may_flatter(run):
    return "start-from-may-flatter" in [problem["code"] for problem in run.summary["problems"]]


@pytest.mark.parametrize("method", ["fedavgm", "flwr.server.strategy:FedMedian"])
def test_a_run_starts_from_the_model_and_resumes_once_that_is_gone(method, table):
    earlier = lipfed_flwr.run(**table, out="earlier")
    settings = table | {"start_from": "earlier", "method": method}
    plan = plan_for(**settings, out="unused")
    assert same_bits(first_model(plan.settings, plan.task), get_weights(earlier.model))
    whole = lipfed_flwr.run(**settings | {"rounds": 3})
    assert not may_flatter(whole)
    lipfed_flwr.run(**settings, out="run")
    shutil.rmtree("earlier")
    assert model_bytes(lipfed_flwr.run(resume="run", rounds=3).path) == model_bytes(whole.path)
    Path("run/checkpoints/first-model.safetensors").unlink()
    with pytest.raises(InputError, match=r"first-model\.safetensors is missing"):
        lipfed_flwr.run(resume="run", rounds=4)


def test_what_does_not_fit_is_refused(table):
    lipfed_flwr.run(**table, out="earlier")
    lipfed_flwr.run(**table, method="local", out="alone")
    rows = patients(90, seed=1)[["site", "age", "outcome"]]
    rows.to_csv("other.csv", index=False)
    rows.replace("ill", "sick").to_csv("renamed.csv", index=False)
    for own, message in (
        ({"start_from": "nowhere"}, "holds no run"),
        ({"start_from": "alone"}, "no global model"),
        ({"model": "mlp"}, "Set model to logistic"),
        ({"data": "renamed.csv"}, "has the labels ill, well"),
        ({"data": "other.csv"}, "Set schema-file to .*schema.toml"),
        ({"seed": 1}, "Set split-seed as it was there: 0"),
        ({"test_fraction": 0.3}, "Set test-fraction"),
        ({"folds": 3, "fold": 1}, "Set folds as it was there"),
        ({"evaluate_on": "validation"}, "Set evaluate-on as it was there: test"),
    ):
        with pytest.raises(InputError, match=message):
            lipfed_flwr.run(**table | {"start_from": "earlier", "out": "run"} | own)
    with pytest.raises(InputError, match="split-seed"):
        lipfed_flwr.dry_run(**table, start_from="earlier", seed=1)
    assert not Path("run").exists()
    assert not may_flatter(lipfed_flwr.run(**table, start_from="earlier", seed=1, split_seed=0))


def test_images_must_have_the_same_size(table):
    settings = {"dataset": "images", "data": image_folders(Path("scans")), "data_dir": "cache"}
    settings |= {"rounds": 1, "model": "logistic"}
    lipfed_flwr.run(**settings, image_size=8, out="earlier")
    with pytest.raises(InputError, match="same image-size"):
        lipfed_flwr.run(**settings, image_size=12, start_from="earlier")


def test_a_grown_file_gets_a_warning_that_lasts_and_is_passed_on(table):
    lipfed_flwr.run(**table, out="earlier")
    patients(120)[["site", "age", "outcome"]].to_csv("p.csv", index=False)
    settings = table | {"schema_file": "earlier/schema.toml"}
    assert may_flatter(lipfed_flwr.run(**settings, start_from="earlier", out="second"))
    assert may_flatter(lipfed_flwr.run(resume="second", rounds=3))
    assert may_flatter(lipfed_flwr.run(**settings, start_from="second"))


def test_a_shuffled_copy_of_the_earlier_runs_rows_stops_it(table):
    rows = patients(400)[["site", "age", "dose", "outcome"]]
    rows.to_csv("p.csv", index=False)
    rows[::-1].to_csv("copy.csv", index=False)
    lipfed_flwr.run(**table, out="earlier")
    again = {"data": "copy.csv", "start_from": "earlier", "schema_file": "earlier/schema.toml"}
    with pytest.raises(InputError, match="started-on"):
        plan_for(**table | again, out="unused")
    patients(400, seed=1)[[*rows]].to_csv("copy.csv", index=False)
    assert not plan_for(**table | again, out="unused").problems


def test_a_public_test_set_is_safe_under_any_seed(tmp_path, small_sample):
    earlier = lipfed_flwr.run(**TINY | {"rounds": 1}, out=tmp_path / "earlier")
    settings = TINY | {"rounds": 1, "seed": 1, "start_from": earlier.path}
    assert not may_flatter(lipfed_flwr.run(**settings, out=tmp_path / "run"))
