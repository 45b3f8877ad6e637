"""Runs that the first release made of untidy data predict and resume as it read that data."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from support import CHECKOUT

import lipfed_flwr

SCHEMA_2 = CHECKOUT / "tests/formats/2-schema.toml"


@pytest.fixture(autouse=True)
def stored(as_a_user, monkeypatch):
    shutil.copytree(CHECKOUT / "tests/formats/1-untidy", ".", dirs_exist_ok=True)
    monkeypatch.setenv("LIPFED_DATA_DIR", str(Path("cache").absolute()))


@pytest.mark.parametrize("kind", ["table", "images"])
def test_they_predict_the_same_and_take_more_rounds(kind):
    rows = pd.read_csv("rows.csv", dtype=str, keep_default_na=False)[:-1]
    predicted = lipfed_flwr.load(kind).predict(rows if kind == "table" else "scans")
    expected = pd.read_csv(f"{kind}-predictions.csv").iloc[:, -1]
    assert predicted.iloc[:, -1].tolist() == pytest.approx(expected.tolist(), abs=1e-6)
    for rounds in (3, 4):  # the clients' stored checksums prove that they read the same
        run = lipfed_flwr.run(resume=kind, rounds=rounds, quiet=True, engine="local")
        assert run.summary["rounds_completed"] == rounds


def test_two_scales_of_percentages_get_only_a_warning(capsys):
    rows = pd.DataFrame({"spo2": ["94%", "94"], "plan": "1e3", "dose": "10 mg"})
    assert len(lipfed_flwr.load("table").predict(rows)) == 2
    assert "Cells of 'spo2' without the %" in capsys.readouterr().err


def test_changed_data_is_still_refused():
    Path("rows.csv").write_text(Path("rows.csv").read_text().replace("10 mg", "20 mg"))
    with pytest.raises((lipfed_flwr.InputError, lipfed_flwr.RunError), match="data has changed"):
        lipfed_flwr.run(resume="table", rounds=3, quiet=True)


def test_a_schema_of_version_2_opens(capsys):
    settings = {"dataset": "table", "data": "rows.csv", "label": "y", "client_column": "site"}
    lipfed_flwr.dry_run(**settings, schema_file=SCHEMA_2)
    printed = capsys.readouterr().out
    assert "Labels (2): no, yes" in printed and "in mg" in printed
