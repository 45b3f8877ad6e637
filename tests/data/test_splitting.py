"""Splitting real sites: by person, by the user's column, date or folders, and into folds."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from made_up import image_folders, image_list, patients, picture, visits
from PIL import Image

from lipfed_flwr import InputError
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.data.partition import hold_out
from lipfed_flwr.training.prepared import PreparedData

TABLE = {"dataset": "table", "label": "outcome", "client_column": "site"}
# With this schema, the one feature is a row's number in thousandths.
SCHEMA = 'labels = ["ill", "well"]\n[columns]\nn = { type = "number", mean = 0, std = 1000 }\n'


class Opened:
    def __init__(self, **settings):
        console = Console(lambda line: None)
        self.data = open_data(resolve_settings(settings), console)
        self.task = self.data.task()
        self.warnings, self.problems = " ".join(console.warnings), console.problems
        self.train, self.held = (
            [self.data.examples(self.task, k, split) for k in range(len(self.task.clients))]
            for split in ("train", "evaluate")
        )

    def features(self):
        return [
            np.concatenate([e.batch(np.arange(len(e))).features.flatten(1) for e in side])
            for side in (self.train, self.held)
        ]


@pytest.fixture
def opened(tmp_path):
    def opened(table, **settings):
        table.to_csv(tmp_path / "t.csv", index=False)
        return Opened(**TABLE | {"data": tmp_path / "t.csv"} | settings)

    return opened


@pytest.fixture
def split(opened, tmp_path):
    """Return a table's training rows and its scored rows."""

    def split(table, **settings):
        (tmp_path / "schema.toml").write_text(SCHEMA)
        numbered = table if "n" in table else table.assign(n=range(len(table)))
        result = opened(
            numbered, schema_file=tmp_path / "schema.toml", accept="other-scale", **settings
        )
        split.warnings = result.warnings
        return [numbered[numbered["n"].isin((1000 * f[:, 0]).round())] for f in result.features()]

    return split


@pytest.mark.parametrize(
    ("share", "expected"), [(0.2, slice(2, None, 5)), (1 / 8, slice(2, None, 8))]
)
def test_the_usual_shares_hold_out_what_the_first_release_did(share, expected):
    order = np.random.default_rng(0).permutation(103)
    _, held = hold_out(np.zeros(103, int), share, np.random.default_rng(0))
    assert held.tolist() == sorted(order[expected])


@pytest.mark.parametrize("share", [0.05, 0.3, 0.5, 0.75])
def test_test_fraction_holds_within_each_site_and_label(share, split):
    table = patients(600)
    _, held = split(table, test_fraction=share)
    counts = [part.groupby(["site", "outcome"]).size() for part in (table, held)]
    assert (share * counts[0] - counts[1]).abs().max() <= 1


@pytest.mark.parametrize("private", [{}, {"dp_epsilon": 1}])
def test_a_person_stays_on_one_side_at_every_site(private, split):
    table = visits(300)
    table["site"] = np.random.default_rng(0).permutation(table["site"])
    typed = np.where(table.index % 2, " " + table["patient"].str.lower(), table["patient"])
    settings = {"id_column": "typed", **private}
    train, test = split(table.assign(typed=typed), **settings)
    fit, validation = split(table.assign(typed=typed), evaluate_on="validation", **settings)
    people = [set(part["patient"]) for part in (fit, validation, test)]
    assert sum(map(len, people)) == len(set.union(*people)) == 300
    assert len(train) == len(fit) + len(validation) and 40 < len(people[2]) < 80


def test_people_reach_the_examples_and_the_shared_file_but_are_no_feature(opened, tmp_path):
    result = opened(visits(), id_column="patient")
    assert "patient" not in result.task.table.columns and not result.warnings
    assert set(np.bincount(result.held[0].people)) == {3}
    for source in (lambda: result.data, None):  # the second can only read what the first wrote
        prepared = PreparedData(source, result.task, torch.device("cpu"), tmp_path)
        assert prepared.examples(0, "evaluate").people.tolist() == result.held[0].people.tolist()


def test_a_value_of_one_person_is_not_sent_to_the_server(opened):
    table = visits().assign(name=[f"name {n // 3}" for n in range(240)])
    assert opened(table, id_column="patient").task.table.columns["name"].values == []


def test_rows_without_an_id_are_people_of_their_own(opened):
    result = opened(patients().assign(patient=None), id_column="patient")
    assert all(len(set(part.people)) == len(part) > 5 for part in result.held)
    assert "Rows without an ID" in result.warnings


@pytest.mark.parametrize("seed", range(8))
def test_a_site_of_three_people_still_has_both_sides(seed, split):
    train, held = split(visits(3).assign(site="a"), id_column="patient", seed=seed)
    assert {len(train), len(held)} == {3, 6} and not set(train["patient"]) & set(held["patient"])


@pytest.mark.parametrize(
    ("table", "settings", "warning"),
    [
        (visits(), {}, "'patient' repeat"),
        (visits(), {"drop_columns": "patient"}, "'patient' repeat"),
        (visits().drop(columns="patient"), {}, "whole rows repeat"),
        (visits().assign(patient=range(240), visit=[1, 2, 3] * 80), {}, "whole rows repeat"),
        (patients(), {}, None),
        (patients(2000)[["site", "sex", "ward", "age", "outcome"]], {}, None),
        (patients().assign(ward_id=[1, 2, 3] * 80, patient_age=[*range(60)] * 4), {}, None),
    ],
)
def test_repeated_rows_get_a_warning_and_chance_repeats_do_not(table, settings, warning, opened):
    warnings = opened(table, **settings).warnings
    assert warning in warnings if warning else "id-column" not in warnings


def test_one_split_seed_keeps_every_seeds_validation_rows_from_every_seeds_test_rows(split):
    def scored(**settings):
        return set(split(patients(), **settings)[1].index)

    assert scored(seed=0) & scored(seed=1, evaluate_on="validation")
    assert scored(seed=0, split_seed=7) == scored(seed=1, split_seed=7) == scored(seed=7)
    assert not scored(seed=0, split_seed=7) & scored(seed=1, split_seed=7, evaluate_on="validation")


def test_a_split_column_is_followed(split, opened):
    table = patients().assign(part=["train", "Train ", "val", "TEST", "training", ""] * 40)
    train, held = split(table, split_column="part")
    assert (set(train.index % 6), set(held.index % 6), len(train)) == ({0, 1, 4}, {3}, 120)
    assert "without a value of 'part': 40" in split.warnings and "validation rows" in split.warnings
    train, held = split(table, split_column="part", evaluate_on="validation")
    assert (len(train), set(held["part"]), len(held)) == (120, {"val"}, 40)
    assert "part" not in opened(table, split_column="part").task.table.columns

    train, held = split(
        table[table["part"] != "val"], split_column="part", evaluate_on="validation"
    )
    assert set(held.index % 6) == {0, 1, 4} and len(train) + len(held) == 120


def test_test_after_counts_whole_days_and_takes_numbers(split):
    table = patients().assign(year=[2019, 2020, 2021] * 80)
    table["seen"] += pd.Timedelta(hours=12)
    day = table["seen"].sort_values().iloc[180]
    train, held = split(table, test_after=f"seen = {day:%Y-%m-%d}")
    assert train["seen"].max() == day < held["seen"].min() and len(train) + len(held) == 240
    assert set(split(table, test_after="year=2020")[1]["year"]) == {2021}


def test_test_after_scores_only_people_that_did_not_train(split):
    table = visits().assign(year=[2019, 2019, 2019, 2019, 2021, 2021, *[2021] * 6] * 20)
    train, held = split(table, test_after="year=2020", id_column="patient")
    assert (len(train), len(held)) == (80, 120) and "earlier rows: 40" in split.warnings


def test_ids_that_a_given_split_divides_between_sites_get_a_warning(split):
    table = pd.concat([visits(10).assign(site=site) for site in "ab"], ignore_index=True)
    table["part"] = np.where(table.index.isin([0, 1, 2, 57, 58, 59]), "test", "train")
    split(table, split_column="part", id_column="patient")
    assert "are the same people: 2" in split.warnings


@pytest.mark.parametrize("people", [{}, {"id_column": "patient"}])
@pytest.mark.parametrize("size", [25, 100])
def test_folds_score_each_row_once(people, size, split):
    table = visits(size)
    folds = [split(table, folds=5, fold=k, **people) for k in range(1, 6)]
    assert sorted(pd.concat(held for _, held in folds).index) == list(table.index)
    for train, held in folds:
        assert sorted([*train.index, *held.index]) == list(table.index)
        assert not set(train["patient"]) & set(held["patient"])


def test_all_folds_have_a_group_that_only_one_row_has(opened):
    table = patients()
    table.loc[0, "sex"], table.loc[1, "outcome"] = "X", "odd"
    folds = [opened(table, group_by="sex", folds=3, fold=k) for k in (1, 2, 3)]
    assert folds[0].task.groups == folds[1].task.groups == folds[2].task.groups
    assert sum(len(part) for fold in folds for part in fold.held) == 240


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"id_column": "patent"}, r"no column 'patent' \(id-column\)"),
        ({"id_column": "outcome"}, "both the label and the id-column"),
        ({"id_column": "site"}, "too few people"),
        ({"split_column": "ward"}, "line 2, column 'ward': '.' is no side"),
        ({"split_column": "part", "id_column": "patient"}, "line 4: this person has rows on two"),
        ({"test_after": "seen=2030-01-01"}, "By test-after, site North has no test rows"),
        ({"test_after": "seen=01/02/2024"}, "as in admitted=2023-12-31"),
        ({"test_after": "seen=2024-02-30"}, "Bad value for test-after"),
        ({"test_after": "ward=2024-02-03"}, "is not a date"),
        ({"split_column": "part", "test_fraction": 0.3}, "would both choose the test rows"),
        ({"folds": 3}, "goes with `lipfed compare`"),
        ({"folds": 3, "fold": 4}, "set folds to at least"),
        ({"folds": 3, "evaluate_on": "validation"}, "none is left for validation"),
        ({"folds": 90, "fold": 1, "id_column": "patient"}, "too few for 90 folds"),
        ({"folds": 3, "dp_epsilon": 1}, "cannot be used with privacy on"),
        ({"test_after": "seen=2024-06-01", "id_column": "patient", "dp_epsilon": 1}, "combined"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(settings, cause, opened):
    table = visits().assign(part=["train", "train", "test"] * 80, site=["North", "West"] * 120)
    with pytest.raises(InputError, match=cause):
        opened(table, **settings)


@pytest.mark.parametrize("evaluate_on", ["test", "validation"])
@pytest.mark.parametrize(
    "settings",
    [
        {"id_column": "patient", "test_fraction": 0.4},
        {"split_column": "part", "id_column": "patient"},
        {"test_after": "seen=2024-09-01"},
    ],
)
def test_under_privacy_no_row_and_no_seed_moves_another_row(settings, evaluate_on, split):
    table = visits(120).assign(n=range(360), part=["train", "train", "val", "test"] * 90)
    table.loc[::17, "patient"] = ""
    settings = settings | {"dp_epsilon": 1, "evaluate_on": evaluate_on}
    whole = split(table, **settings)
    fewer = table.sample(250, random_state=0)
    changed = split(fewer, **settings, seed=3, split_seed=4, missing_values="patient=P1,patient=P2")
    for before, after in zip(whole, changed, strict=True):
        assert set(after["n"]) == set(before["n"]) & set(fewer["n"])


@pytest.fixture
def images(tmp_path):
    def images(data, **settings):
        own = {"dataset": "images", "data": data, "data_dir": tmp_path / "cache", "image_size": 8}
        return Opened(**own | settings)

    return images


def sizes(result):
    return [sum(map(len, side)) for side in (result.train, result.held)]


def test_folders_named_train_and_test_are_the_split(tmp_path, images):
    root = tmp_path / "scans"
    for index, part in enumerate(["train"] * 12 + ["Val"] * 4 + ["test"] * 6):
        for s, site in enumerate("ab"):
            (folder := root / site / part / ("up", "down")[index % 2]).mkdir(
                parents=True, exist_ok=True
            )
            picture(folder.name, 100 * s + index).save(folder / f"{index}.png")
    shutil.copy(root / "a/train/up/0.png", root / "a/test/up/copy.png")
    result = images(root, seed=5)
    assert (result.task.labels, sizes(result)) == (["down", "up"], [24, 12])
    assert "another side of the split: 1" in result.warnings and result.task.has_split_folders
    assert sizes(images(root, evaluate_on="validation")) == [24, 8]
    with pytest.raises(InputError, match="would both choose the test"):
        images(root, test_fraction=0.5)
    shutil.rmtree(root / "b/test")
    with pytest.raises(InputError, match="site b has no test rows"):
        images(root)


def test_a_test_image_that_another_site_trains_on_gets_a_warning(tmp_path, images):
    table = pd.read_csv(path := image_list(tmp_path))
    trained = table.query("site == 'clinic' and part == 'train'").index[0]
    scored = table.query("site == 'lab' and part == 'test'").index[0]
    table.loc[scored, "file"] = table.loc[trained, "file"]
    table.to_csv(path, index=False)
    found = images(path, **LIST, split_column="part").problems
    assert [p.count for p in found if p.code == "scored-copy"] == [1]


def test_train_can_be_a_label(tmp_path, images):
    root = image_folders(tmp_path / "scans")
    for site in root.iterdir():
        (site / "train").mkdir()
        (site / "up").rename(site / "train/freight")
    assert images(root).task.labels == ["down", "train"]


LIST = TABLE | {"dataset": "images", "path_column": "file"}


def test_a_list_gives_the_examples_of_the_same_images_in_folders(tmp_path, images):
    listed = images(image_list(tmp_path), **LIST, accept="same-person")
    folders = images(tmp_path / "scans")
    assert listed.task == folders.task
    assert all(map(np.array_equal, listed.features(), folders.features()))


def test_listed_images_have_groups_people_and_sides(tmp_path, images):
    path = image_list(tmp_path)
    result = images(path, **LIST, group_by="sex,age:60", id_column="patient")
    assert len(result.task.groups) == 8 and result.task.groups[1] == "down, sex=F, age=60 or more"
    table = pd.read_csv(path)
    found = sum(part.group_sizes(8) for part in result.train + result.held)
    assert found.tolist() == table.groupby(["outcome", "sex", table["age"] >= 60]).size().tolist()
    assert all(set(np.bincount(part.people)) == {2} for part in result.held)
    assert sizes(images(path, **LIST, split_column="part")) == [24, 16]
    assert images(path, **LIST).held[0].people.tolist() == result.held[0].people.tolist()


def test_people_who_share_an_image_stay_together(tmp_path, images):
    path = image_list(tmp_path)
    for n in range(0, 10, 2):
        shutil.copy(tmp_path / f"scans/lab/up/{n}.png", tmp_path / f"scans/lab/down/{n}.png")
    for seed in range(4):
        train, held = images(path, **LIST, id_column="patient", seed=seed).features()
        assert not set(map(bytes, train)) & set(map(bytes, held))


def test_paths_are_found_as_people_write_them(tmp_path, images):
    clean = images(path := image_list(tmp_path), **LIST)
    table = pd.read_csv(path)
    forms = [
        lambda f: f.replace("/", "\\"),
        str.upper,
        lambda f: f.removesuffix(".png"),
        lambda f: f" ./{f} ",
        lambda f: str(tmp_path / f),
    ]
    table["file"] = [forms[n % 5](file) for n, file in enumerate(table["file"])]
    Image.new("L", (4, 4)).save(tmp_path / "two.png")
    Image.new("L", (4, 4)).save(tmp_path / "two.jpg")
    lost = table[:3].assign(file=["gone.png", "", "two"])
    pd.concat([table, lost]).to_csv(path, index=False, sep=";")
    untidy = images(path, **LIST)
    assert all(map(np.array_equal, untidy.features(), clean.features()))
    assert "image was not found: 3 (first: " in untidy.warnings


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"path_column": "sex"}, "line 2: there is no file 'F'.* Paths start at"),
        ({"path_column": None}, "does not apply to a folder of images"),
        ({"path_column": None, "label": None, "client_column": None}, "or set path-column"),
        ({"label": None}, "needs the setting label"),
        ({"dp_epsilon": 1}, "a schema-file"),
    ],
)
def test_an_unusable_list_is_refused(settings, cause, tmp_path, images):
    with pytest.raises(InputError, match=cause):
        images(image_list(tmp_path), **LIST | settings)
