"""Test sets under a Dirichlet split, and users' data that has no sites."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
import torch
from hypothesis import given
from hypothesis import strategies as st
from lab import Lab
from made_up import image_list, patients, picture, visits
from safetensors.numpy import load_file
from support import CHECKOUT, QUIET, distance, model_bytes, pixels, plan_for

import lipfed_flwr
from lipfed_flwr import InputError
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.data.partition import split_by_mix

pytestmark = pytest.mark.usefixtures("no_engine", "no_charts")
TABLE = {"dataset": "table", "data": "p.csv", "label": "outcome", "num_clients": 3}
IMAGES = {"dataset": "images", "data": "photos", "image_size": 8, "data_dir": "cache"}
SAMPLE = {"model": "logistic", "method": "fedavg", "rounds": 1, "local_epochs": 1}
SAMPLE |= {"num_clients": 3, "noise_std": 0, "batch_size": 4096}
NO_GAP = "no gap between them can show"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    patients(300).drop(columns="site").to_csv("p.csv", index=False)


def shares(**settings):
    """Return the clients' training examples, and those that they score."""
    data = open_data(resolve_settings(settings), QUIET)
    clients = range(len((task := data.task()).clients))
    return ([data.examples(task, k, split) for k in clients] for split in ("train", "evaluate"))


def counts(parts, labels=2):
    return np.array([np.bincount(part.labels, minlength=labels) for part in parts])


def contents(part):
    return {row.numpy().tobytes() for row in pixels(part)}


def photos(root, per_label=15, start=0):
    for label in ("down", "up"):
        Path(root, label).mkdir(parents=True)
        for index in range(start, start + per_label):
            picture(label, index).save(Path(root, label, f"{index}.png"))


def test_dividing_by_the_mix_by_hand():
    trained = [np.repeat([0, 1], [30, 0]), np.repeat([0, 1], [10, 7])]
    labels = np.repeat([0, 1], [8, 3])
    parts = split_by_mix(labels, trained, np.random.default_rng(0))
    assert [labels[part].tolist() for part in parts] == [[0] * 6, [0, 0, 1, 1, 1]]


@given(st.integers(1, 12), st.integers(0, 20), st.integers(0, 1000))
def test_every_test_example_goes_to_one_client_and_every_client_has_one(clients, more, seed):
    generator = np.random.default_rng(seed)
    trained = [generator.integers(3, size=generator.integers(1, 4) ** 4) for _ in range(clients)]
    parts = split_by_mix(generator.integers(4, size=clients + more), trained, generator)
    assert all(map(len, parts)) and sorted(np.concatenate(parts)) == list(range(clients + more))


@pytest.mark.parametrize("more", [{}, {"divide_test": True}, {"evaluate_on": "validation"}])
def test_a_public_test_set_follows_the_label_mixes(more):
    train, held = (counts(each, 10) for each in shares(partition="dirichlet", **more))
    assert np.abs(held - train / train.sum(axis=0) * held.sum(axis=0)).max() < 1
    assert held.sum() == (750 if "evaluate_on" in more else 1000)


def test_a_run_whose_clients_score_the_same_data_says_so(capsys):
    run = lipfed_flwr.run(**SAMPLE)
    assert run.metrics["subgroup_discrepancy"] == 0
    assert NO_GAP in capsys.readouterr().out and NO_GAP in run.summary["warnings"][0]
    page = (run.path / "report.html").read_text()
    assert NO_GAP in page and "No gap between sites can show" in page


@pytest.mark.parametrize(
    ("change", "warns"),
    [
        ({"noise_std": "0.5,0.5,0.5,1"}, True),
        ({"partition": "dirichlet", "dirichlet_test": False}, True),
        ({"partition": "dirichlet"}, False),
        ({"divide_test": True}, False),
        ({"noise_std": "0,1"}, False),
        ({"contrast": "1,0.5"}, False),
    ],
)
def test_when_no_gap_can_show(change, warns):
    assert (NO_GAP in " ".join(map(str, plan_for(**SAMPLE | change).problems))) == warns


def test_a_released_dirichlet_run_keeps_its_split():
    shutil.copytree(CHECKOUT / "tests/formats/1-dirichlet", "stored")
    run = Path("stored/sweep/fedavg/seed-0")
    before = pd.read_csv(run / "subgroups.csv")
    assert before["count"].sum() == 2 * 1000
    again = lipfed_flwr.run(run / "settings.toml", out="again")
    assert again.subgroups[["count", "correct"]].equals(before[["count", "correct"]])
    assert distance(*(load_file(p / "model.safetensors") for p in (run, again.path))) < 1e-5
    longer = lipfed_flwr.run(resume=shutil.copytree(run, "longer"), rounds=2)
    assert longer.subgroups["count"].sum() == 2000

    repeated = {k: v for k, v in SAMPLE.items() if k != "method"} | {"num_clients": 2}
    repeated |= {"partition": "dirichlet", "methods": "fedavg", "out": "stored/sweep"}
    resumed = {"resume": shutil.copytree("stored/sweep", "copy")}
    for way in (resumed, repeated):
        sweep = lipfed_flwr.compare(seeds="0,1", **way)
        assert [run.subgroups["count"].sum() for run in sweep.runs.values()] == [2000, 2000]


def test_a_released_file_that_is_given_a_dirichlet_split_gets_the_new_one():
    stored = tomllib.loads((CHECKOUT / "tests/formats/1-settings.toml").read_text())["defaults"]
    Path("old.toml").write_text(tomli_w.dumps(stored))
    run = lipfed_flwr.run("old.toml", partition="dirichlet", **SAMPLE)
    assert run.subgroups["count"].sum() == 1000


def test_a_table_is_dealt_out_whole_and_evenly():
    train, held = shares(**TABLE)
    assert np.ptp(counts(train) + counts(held), axis=0).max() <= 1
    assert len(set().union(*map(contents, train + held))) == sum(map(len, train + held)) == 300


@pytest.mark.parametrize("marked", [False, True])
def test_a_tables_test_rows_follow_its_dirichlet_mixes(marked):
    patients(600).assign(part=["train"] * 480 + ["test"] * 120).to_csv("p.csv", index=False)
    settings = TABLE | {"partition": "dirichlet", "split_column": "part" if marked else None}
    train, held = map(counts, shares(**settings))
    assert np.ptp(train[:, 0] / train.sum(axis=1)) > 0.2 and held.sum() == pytest.approx(120, abs=1)
    assert np.abs(held - train / train.sum(axis=0) * held.sum(axis=0)).max() < 1.5


@pytest.mark.parametrize("partition", ["equal", "dirichlet"])
def test_a_person_stays_at_one_client_and_on_one_side(partition):
    visits().to_csv("p.csv", index=False)  # a person's three rows are equal
    train, held = shares(**TABLE, id_column="patient", partition=partition)
    assert sum(len(contents(part)) for part in train + held) == 80


def test_repeats_are_found_though_they_are_at_different_clients():
    visits().to_csv("p.csv", index=False)
    assert "same-person" in " ".join(map(str, plan_for(**TABLE | {"num_clients": 20}).problems))


def test_noise_on_a_table():
    clean, _ = shares(**TABLE)
    fixed, _ = shares(**TABLE, noise_std="0,2")
    assert [float((pixels(a) - pixels(b)).std()) for a, b in zip(fixed, clean, strict=True)] == (
        pytest.approx([0, 2, 0], rel=0.1)
    )
    assert torch.equal(fixed[1].tensor(np.array([7, 3]), 5), pixels(fixed[1])[[7, 3]])
    train, held = shares(**TABLE, noise_std=1, noise_fresh=True)
    assert not torch.equal(pixels(train[0], 0), pixels(train[0], 1))
    assert torch.equal(pixels(held[0], 0), pixels(held[0], 1))


def test_a_dealt_table_resumes_predicts_and_is_audited_and_adapted():
    settings = TABLE | {"partition": "dirichlet", "noise_std": "0,1", "noise_fresh": True}
    settings |= {"method": "scaffold+levelup"}
    whole = lipfed_flwr.run(out="whole", rounds=3, **settings)
    lipfed_flwr.run(out="half", rounds=2, **settings)
    assert model_bytes(lipfed_flwr.run(resume="half", rounds=3).path) == model_bytes(whole.path)
    assert "says nothing about real sites" in whole.summary["warnings"][0]
    patients(200, seed=1).to_csv("new.csv", index=False)
    right = whole.predict("new.csv")["prediction"] == pd.read_csv("new.csv")["outcome"]
    cells = lipfed_flwr.audit("whole", data="new.csv").subgroups
    assert cells["correct"].sum() == right.sum() > 120
    assert lipfed_flwr.adapt(whole, "new.csv", out="new.safetensors").task.labels == ["ill", "well"]


def test_folds_score_every_row_of_a_dealt_table_once():
    held = [part for fold in (1, 2) for part in list(shares(**TABLE, folds=2, fold=fold))[1]]
    assert counts(held).sum(axis=0).tolist() == patients(300).groupby("outcome").size().tolist()


def test_a_folder_of_labels_is_dealt_out_with_each_clients_shift():
    photos("photos")
    train, held = shares(**IMAGES, num_clients=3, contrast="1,0")
    assert (counts(train) == 4).all() and (counts(held) == 1).all()
    assert [bool(pixels(part)[0].std() < 1e-6) for part in held] == [False, True, False]


def test_a_copy_of_a_training_image_is_scored_at_no_client():
    photos("photos/train")
    photos("photos/test", 9, start=12)
    train, held = shares(**IMAGES, num_clients=2)
    assert counts(train).sum() == 30 and counts(held).sum(axis=0).tolist() == [6, 6]
    assert not set().union(*map(contents, train)) & set().union(*map(contents, held))


def test_a_run_that_took_train_and_test_for_sites_goes_on_so():
    photos("photos/train", 5)
    photos("photos/test", 5, start=5)
    with pytest.raises(InputError, match="split-as-sites"):
        lipfed_flwr.dry_run(**IMAGES)
    lipfed_flwr.run(out="run", rounds=1, model="logistic", accept="split-as-sites", **IMAGES)
    assert lipfed_flwr.run(resume="run", rounds=2).task.clients == ["test", "train"]


def test_a_list_of_images_keeps_a_person_at_one_client(tmp_path):
    listed = IMAGES | {"data": image_list(tmp_path), "path_column": "file", "label": "outcome"}
    train, held = shares(**listed, num_clients=2, id_column="patient", group_by="sex")
    people = np.concatenate([np.bincount(part.people) for part in train + held])
    assert people.tolist() == [2] * 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_clients": None}, "If there are no sites, set num-clients"),
        ({"num_clients": 101}, "cannot feed 101 clients"),
        ({"num_clients": 31, "partition": "dirichlet"}, "each needs 10 of the 300"),
        ({"blur_std": 1}, "blur-std does not apply"),
        ({"noise_clip": True}, "noise-clip does not apply"),
        ({"dirichlet_test": False}, "dirichlet-test does not apply"),
        ({"client_column": "ward", "partition": "dirichlet"}, "partition goes with data that"),
        ({"client_column": "ward", "noise_std": 1}, "Noise on a table is for made-up sites"),
        (IMAGES | {"label": None, "num_clients": None}, "without sites, set num-clients"),
        (IMAGES | {"label": None, "data": "all", "partition": "dirichlet"}, "partition goes with"),
    ],
)
def test_settings_that_do_not_fit_the_data_are_refused(change, message):
    photos("photos", 1)
    photos("all/lab", 1)
    with pytest.raises(InputError, match=message):
        plan_for(**TABLE | change)


def test_a_deployment_does_not_deal_out_a_nodes_data(no_waiting):
    lab, settings = Lab("state", {"data": "p.csv"}), {"dataset": "table", "label": "outcome"}
    with pytest.raises(InputError, match="partition goes with data that has no sites"):
        lab.flwr_run(out="refused", partition="dirichlet", **settings)
    lab.flwr_run(out="run", num_clients=1, rounds=1, **settings)
    assert json.loads(Path("run/task.json").read_text())["clients"] == ["p"]


def test_nodes_divide_a_public_test_set_as_a_simulation_does(no_waiting):
    nodes = ({"partition_id": k, "num_partitions": 3} for k in range(3))
    run = Lab("state", *nodes).flwr_run(out="run", partition="dirichlet", **SAMPLE)
    _, held = shares(partition="dirichlet", **SAMPLE)
    assert np.array_equal(run.counts.count, counts(held, 10))
