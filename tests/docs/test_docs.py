"""Runs the commands and examples of the manual as written, but with short runs, no reports and no Ray.

`manual.py` says how each kind is checked, and `tests/engines` starts Flower's own programs.
"""

import shutil
import sys

import pandas as pd
import pytest
from made_up import clip_folders, image_list, notes, patients, scores, visits
from manual import PAGES, check_page
from support import CHECKOUT

from lipfed_flwr.config import catalog


@pytest.fixture(scope="module")
def users_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    shutil.copytree(CHECKOUT / "docs/examples", folder, dirs_exist_ok=True)
    tables = {
        "patients": patients(240),
        "new_patients": patients(5, seed=1).drop(columns="outcome"),
        "new_site": patients(seed=2).assign(site="East"),
        "visits": visits().assign(part=(["train"] * 9 + ["test"] * 3) * 20),
        "scores": scores(600),
        "notes": notes(),
    }
    for name, table in tables.items():
        table.to_csv(folder / f"{name}.csv", index=False)
    image_list(folder, per_label=40)
    shutil.copytree(folder / "scans/lab/up", folder / "new_scans")
    clip_folders(folder / "clips")
    return folder


@pytest.fixture
def users_folder(users_files, tmp_path, monkeypatch, no_engine, no_reports, small_sample):
    shutil.copytree(users_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for dataset in catalog.DATASETS.values():
        for name, value in {"rounds": 1, "local_epochs": 1, "batch_size": 1024}.items():
            monkeypatch.setitem(dataset.defaults, name, value)
    for name, value in {"model": "logistic", "num_clients": 2}.items():
        monkeypatch.setitem(catalog.DATASETS["sample"].defaults, name, value)
    return tmp_path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_work(page, users_folder, real_data, ten_people, monkeypatch):
    if page.name == "tutorial.md":  # it trains once for each study, so it gets four of the 15
        impact = pd.read_csv(real_data("impact") / "impact.csv", dtype=str)
        (users_folder / "impact").mkdir()
        is_kept = impact["name"].isin(["APOE", "EBIC", "PEG", "UK4"])
        impact[is_kept].to_csv("impact/impact.csv", index=False)
    monkeypatch.setenv("LIPFED_DATA_DIR", str(users_folder))
    check_page(page.read_text("utf-8"))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```sh\nfrobnicate\n```", "Nothing checks this command"),
        ("```console\n$ lipfed run\n```", "Nothing checks a block"),
        ("- A step\n\n  ~~~\n  lipfed run\n  ~~~", "Nothing checks a block"),
        ("```text\nlipfed run --wrong\n```", "No file in docs/examples"),
        ("```toml\nrounds = 0\n```", "rounds"),
        ("    lipfed run", "in a fence"),
        ("`make tset`", "No rule"),
        ("`make tests`", "Nothing to be done"),
        ("`make test ARGS='-m slowest'`", "No such marker"),
        ("`pip install '.[pd]'`", "No such extra"),
        ("`python -m experiments.paper.figure_3`", "No module"),
        ("`python -m experiments.paper.figure_2 --wrong`", "^2$"),
        ("`python -m lipfed_flwr.wrong`", "No test runs"),
        ("`flwr run . --steam`", "No such option"),
        ("`flwr run . nowhere`", "nowhere"),
        ("`flwr run . --run-config round=1`", "'round' is not present"),
        ("`flwr run . --run-config rounds=0`", "Bad value for rounds"),
        ("`flwr run . --federation-config num-nodes=2`", "num.nodes"),
        ("`flwr run . --run-config $UNSET`", "sets no value"),
        ("```sh\nflower-superlink --wrong\n```", "^2$"),
        ("```sh\nexport A=dp-limt=1\nflower-supernode --node-config $A\n```", "dp-limt"),
    ],
)
def test_a_wrong_or_unchecked_command_fails(text, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((Exception, SystemExit), match=complaint):
        check_page(text)
