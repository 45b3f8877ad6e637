"""`lipfed adapt`: a site that was not in the federation adapts its model."""

from pathlib import Path

import pandas as pd
import pytest
from made_up import hospitals, image_folders, picture
from support import contents

import lipfed_flwr
from lipfed_flwr import InputError
from lipfed_flwr.cli import main
from lipfed_flwr.training import loop

pytestmark = pytest.mark.usefixtures("no_reports")
ROWS = hospitals()


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ROWS.to_csv("all.csv", index=False)
    ROWS[ROWS["site"].isin(["Plain", "Tiny"])].to_csv("old.csv", index=False)
    table = {"dataset": "table", "data": "old.csv", "label": "ill", "client_column": "site"}
    usual = table | {"method": "fedavg", "rounds": 5, "adapt_steps": 40, "out": "run"}
    return lambda **settings: lipfed_flwr.run(**usual | settings, quiet=True)


def rates(model, site):
    """The TPRs on fresh cases of a site."""
    rows = hospitals(seed=1).query("site == @site")
    is_right = model.predict(rows)["prediction"].astype(int) == rows["ill"]
    return is_right.groupby(rows["ill"]).mean().to_numpy()


def test_the_command_fixes_a_site_and_leaves_the_run_alone(train, capsys):
    run = train()
    before = contents(run.path)
    ROWS.query("site == 'Reversed'").drop(columns="site").to_csv("Reversed.csv", index=False)
    command = ["adapt", "run", "--data", "Reversed.csv", "--out", "r.safetensors"]
    assert main(command) == 2 and not Path("r.safetensors").exists()
    assert main([*command, "--accept", "reversed-labels"]) == 0
    assert "on 400 cases (finishing: 1.0" in capsys.readouterr().out
    assert (
        rates(run, "Reversed").max()
        < 0.3
        < 0.75
        < rates(lipfed_flwr.load("r.safetensors"), "Reversed").min()
    )
    assert contents(run.path) == before


def test_a_shifted_site_moves_only_its_threshold(train):
    run = train(rounds=10, learning_rate=0.3)
    model = lipfed_flwr.adapt(run, ROWS, site="low", out="l.safetensors", quiet=True)
    assert model.notes["finishing"] == 0 and model.notes["offset"] > 0
    assert rates(run, "Low")[1] < 0.6 and rates(model, "Low").min() > 0.75


def test_the_runs_sensitivity_holds_at_the_new_site(train):
    run = train(threshold="sensitivity=0.95")
    model = lipfed_flwr.adapt(run, "all.csv", site="Low", out="l.safetensors", quiet=True)
    assert rates(run, "Low")[1] < 0.8 and rates(model, "Low")[1] > 0.9


def test_a_tiny_site_keeps_the_global_model(train):
    run, rows = train(), ROWS.query("site == 'Tiny'")
    model = lipfed_flwr.adapt(run, rows, out="t.safetensors", quiet=True)
    assert model.site == "Tiny" and model.predict(rows).equals(run.predict(rows))


def test_images(tmp_path):
    settings = {"dataset": "images", "image_size": 8, "model": "logistic", "engine": "local"}
    settings |= {"data": image_folders(tmp_path / "old"), "rounds": 2, "adapt_steps": 30}
    run = lipfed_flwr.run(**settings, method="adapt", out=tmp_path / "run", quiet=True)
    for label, looks in (("up", "down"), ("down", "up")):  # this site's camera is upside down
        (folder := tmp_path / "new" / label).mkdir(parents=True)
        for seed in range(30):
            picture(looks, seed).save(folder / f"{seed}.png")
    model = lipfed_flwr.adapt(
        run, tmp_path / "new", out=tmp_path / "n.safetensors", accept="reversed-labels", quiet=True
    )
    assert set(run.predict(tmp_path / "new/up")["prediction"]) == {"down"}
    assert set(model.predict(tmp_path / "new/up")["prediction"]) == {"up"}


def test_a_new_site_needs_none_of_the_runs_split_columns(train, capsys):
    old = ROWS.query("site == 'Plain'").assign(part=["train", "test"] * 250)
    old.to_csv("old.csv", index=False)
    run = train(split_column="part", rounds=1)
    lipfed_flwr.adapt(run, ROWS, site="Low", out="l.safetensors")
    assert "on 400 cases" in capsys.readouterr().out


def test_a_persons_rows_stay_in_one_of_the_halves_that_judge_finishing(train, monkeypatch):
    thrice = pd.concat([ROWS.query("site == 'Plain'").reset_index(names="person")] * 3)
    thrice.to_csv("old.csv", index=False)
    run, seen = train(id_column="person", rounds=1), []

    class Watched(loop.Loop):
        def __init__(self, turn):
            seen.append(turn.examples.people)
            super().__init__(turn)

    monkeypatch.setattr(loop, "Loop", Watched)
    lipfed_flwr.adapt(run, thrice, out="p.safetensors", quiet=True)
    assert min(map(len, seen)) > 550 and not set(seen[0]) & set(seen[1])


def test_bad_input_writes_nothing(train):
    run = train()
    Path("taken.safetensors").write_text("mine")
    plain = ROWS.query("site == 'Plain'")
    for data, out, complaint in [
        ("all.csv", "m.safetensors", "several sites. Set site to one of: High"),
        ("none.csv", "m.safetensors", "does not exist"),
        (".", "m.safetensors", "is a folder"),
        (plain.drop(columns="ill"), "m.safetensors", "ill"),
        (plain.drop(columns="test"), "m.safetensors", "test"),
        (plain.assign(ill="maybe"), "m.safetensors", "Check its labels"),
        (plain, "m.pt", "ends in .safetensors"),
        (plain, "taken.safetensors", "a new file"),
    ]:
        with pytest.raises(InputError, match=complaint):
            lipfed_flwr.adapt(run, data, out=out, quiet=True)
    assert not list(Path().glob("m.*")) and Path("taken.safetensors").read_text() == "mine"
