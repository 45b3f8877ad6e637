"""`hide-below` on training rows. `test_what_leaves_a_site.py` follows it through a deployment."""

from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import torch
from made_up import image_list, patients, visits

from lipfed_flwr import InputError
from lipfed_flwr.config.resolve import core_settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.problems import Problem, summary_of
from lipfed_flwr.data.fewest import Fewest, with_rest
from lipfed_flwr.data.images.scale import shared_range
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.training.statistics import GroupLosses
from lipfed_flwr.training.threshold import binned, threshold_for

pytestmark = pytest.mark.usefixtures("ten_people")


@pytest.fixture
def opened(tmp_path):
    def open_table(table, **given):
        table.to_csv(tmp_path / "t.csv", index=False)
        given |= {"data": tmp_path / "t.csv", "label": "outcome", "client_column": "site"}
        return open_data(core_settings(given), Console.for_user(quiet=True))

    return open_table


def test_only_records_of_people_hide_by_default():
    hidden = [core_settings(given).hide_below for given in ({"label": "a"}, {"dataset": "images"})]
    assert hidden == [10, 10]
    assert [core_settings({"dataset": name}).hide_below for name in ("mnist", "a:b")] == [0, 0]


@pytest.mark.parametrize("column", ["ward", "flag", "dose", "outcome"])
def test_a_survey_is_the_same_whatever_the_size_of_a_small_group(column, opened):
    table = pd.DataFrame({"site": "a", "part": ["train"] * 109 + ["test"] * 20})
    table = table.assign(ward="a", flag=0, dose=5.5, outcome=["ill"] * 50 + ["well"] * 79)
    rare = {"ward": "b", "flag": 1, "dose": np.nan, "outcome": "dead"}[column]
    surveys = []
    for few in (1, 4, 9):
        own = table.assign(
            **{column: table[column].mask(table.index.isin(range(60, 60 + few)), rare)}
        )
        [survey] = opened(own, split_column="part", group_by="ward").surveys()
        surveys.append(repr(survey))
    assert surveys[0] == surveys[1] == surveys[2]


def test_a_common_value_is_not_named_in_one_persons_spelling(opened):
    table = pd.DataFrame({"site": "a", "part": ["train"] * 90 + ["test"] * 30})
    table = table.assign(grade=["1", "2", ""] * 40, outcome=["ill", "well"] * 60)
    table.loc[:2, "grade"] = ["001", "$2", "unknown"]
    [survey] = opened(table, split_column="part").surveys()
    assert survey.profile.columns["grade"].categories == {"1": 20, "2": 20, "": 20}


def test_moments_tell_of_no_outlier_and_stay_close(opened):
    table = patients(400).assign(site="a", part=["train"] * 300 + ["test"] * 100, stay=0.0)
    table.loc[:6, "stay"], means = np.arange(7) + 1.5, []
    for oldest in (10**4, 10**6):
        table.loc[0, "dose"] = 1000 * oldest
        columns = opened(table, split_column="part").surveys()[0].profile.columns
        means.append(columns["dose"].mean)
    assert means[0] == means[1] and columns["stay"].mean == columns["stay"].squared_deviations == 0
    ages = table["age"][:300]
    assert columns["age"].mean == round(ages.mean())
    assert columns["age"].squared_deviations == 300 * round(ages.std(ddof=0)) ** 2


def test_what_is_rare_at_one_site_still_trains_and_nameless_groups_are_pooled(opened):
    table = patients(600).assign(part=["train"] * 450 + ["test"] * 150)
    north = table.index[table["site"] == "North"]
    table.loc[north, "outcome"] = ["ill"] * 4 + ["well"] * (len(north) - 4)
    table.loc[north[:5], "ward"] = ["x", "x", "y", "y", "z"]
    data = opened(table, split_column="part", group_by="ward")
    assert set(data.surveys()[0].labels) == {"well"}
    task = data.task()
    assert task.table.groups["ward"] == ["a", "b", "c", "(rare)"]
    examples = data.examples(task, 0, "train")
    assert len(examples) == (north < 450).sum() and (examples.labels == 0).sum() == 4
    assert (examples.groups % 4 == 3).sum() == 5


def test_other_rare_codes_at_each_site_are_not_taken_for_another_coding(opened):
    table = patients(900)
    common = table["site"].map({"North": 1, "Süd": 2, "West End": 2})
    table["ecg"] = np.where(table.index % 2, 0, np.where(table.index < 20, 3 - common, common))
    assert opened(table).task().table.columns["ecg"].width == 1


@pytest.mark.parametrize(
    "outcome", [["well"] * 8 + ["ill"] * 600, ["well", "ill"] * 154 + [f"k{n}" for n in range(300)]]
)
def test_labels_that_no_site_can_name_stop_with_the_way_out(outcome, opened):
    with pytest.raises(InputError, match=r"hide-below.*schema-file"):
        opened(patients(608).assign(outcome=outcome)).task()


@pytest.mark.parametrize(("people", "may_join"), [(9, False), (10, True)])
def test_a_site_needs_ten_people_however_many_rows_it_has(people, may_join, opened):
    table = pd.concat([visits(90).assign(site="large"), visits(people, 1).assign(site="small")])
    data = opened(table, id_column="patient", accept="lost-site")
    assert data.task().clients == ["large", "small"][: 1 + may_join]


def test_a_split_may_not_leave_one_person_to_train_on(opened):
    table = patients(40).assign(site="a", part=["train"] + ["test"] * 39)
    with pytest.raises(InputError, match="hide-below"):
        opened(table, split_column="part").surveys()


def test_a_list_of_images_counts_people(tmp_path):
    table = pd.read_csv(file := image_list(tmp_path)).assign(site="a", part="train")
    table["sex"], table.loc[38:, "part"] = ["F"] * 14 + ["M"] * 26, "test"  # of 7 and 13 people
    table.to_csv(file, index=False)
    given = {"data": file, "path_column": "file", "label": "outcome", "client_column": "site"}
    given |= {"id_column": "patient", "group_by": "sex", "split_column": "part", "image_size": 8}
    data = open_data(core_settings(given | {"data_dir": tmp_path}), Console.for_user(quiet=True))
    [survey] = data.surveys()
    assert dict(survey.attributes["sex"]) == {"M": 20, "(rare)": 0}
    assert dict(survey.labels) == {"down": 20, "up": 0}


@pytest.mark.parametrize("side", ["test", "validation"])
@pytest.mark.parametrize(("people", "is_named"), [(9, False), (10, True)])
def test_images_name_a_group_by_all_the_sites_people(people, is_named, side, tmp_path):
    table = pd.read_csv(file := image_list(tmp_path)).assign(site="a", sex="M")
    table.loc[: people - 1, "sex"] = "F"
    table.drop(columns=["patient", "age", "part"]).to_csv(file, index=False)
    given = {"data": file, "path_column": "file", "label": "outcome", "client_column": "site"}
    given |= {"group_by": "sex", "evaluate_on": side, "image_size": 8, "data_dir": tmp_path}
    [survey] = open_data(core_settings(given), Console.for_user(quiet=True)).surveys()
    assert survey.attributes["sex"].keys() == {"M", "F" if is_named else "(rare)"}
    assert survey.attributes["sex"]["F"] == 0


def test_a_pixel_range_is_not_that_of_a_few_people():
    ranges, people = (
        np.array([[0, 3000.0]] * 30 + [[-500, 60_123]] * 12),
        np.arange(42).clip(max=31),
    )
    assert shared_range(ranges, Fewest(10, people)) == (0, 3100)
    assert shared_range(ranges[:9], Fewest(10)) is None


@pytest.mark.parametrize(("small", "mean"), [((3, 4), 1), ((6, 6), (20 + 10 * 9) / 30)])
def test_small_groups_are_in_a_sites_loss_only_together(small, mean):
    sizes = np.array([23, *small])
    groups, losses = torch.arange(3).repeat_interleave(torch.tensor(sizes)), torch.ones(sizes.sum())
    measured = GroupLosses.of(losses + 8 * (groups > 0), losses > 0, groups, sizes, Fewest(10))
    assert measured.told.tolist() == measured.as_told(measured.loss_sum).tolist() == [20, 0, 0]
    assert measured.client_mean(measured.loss_sum) == pytest.approx(mean)
    assert with_rest(measured.told, 10).tolist() == [24, 3, 3]


@pytest.mark.parametrize("rows", [9, 10, 37, 400])
def test_bins_for_a_threshold_have_ten_people(rows):
    scores, people = np.random.default_rng(rows).beta(4, 2, 2 * rows), np.arange(2 * rows) // 2
    counts, _ = binned(scores, None, Fewest(10, people))
    assert not (counts % 10).any() and counts.any() == (rows >= 10)
    assert np.count_nonzero(counts) <= rows // 10


@pytest.mark.parametrize("aim", [0.5, 0.8, 0.9, 0.95])
def test_merged_bins_come_near_the_sensitivity_and_do_not_flag_everyone(aim):
    sites = [np.random.default_rng(rows).beta(2, 6, rows) for rows in (110, 85, 92, 119)]
    threshold = threshold_for(aim, *(binned(scores, None, Fewest(10)) for scores in sites))
    assert (np.concatenate(sites) >= threshold).mean() == pytest.approx(aim, abs=0.025)


def test_a_shareable_warning_has_no_place_no_rare_value_and_no_small_count():
    problems = [Problem("broken-image", count=n, place="Jane.png") for n in (3, 7, 27)]
    problems.append(Problem("missing-code", column="age", facts={"value": "99"}, quotes_few=True))
    told = [asdict(problem.without_cells(10)) for problem in problems]
    assert told[0] == told[1] and told[2]["count"] == 20 and not told[3]["facts"]
    assert not any(word in str(summary_of(problems, 10)) for word in ("Jane", "99", "3", "7"))


def test_one_sites_count_is_not_said_to_hold_for_another():
    def told(count):
        sites = {"A": 1, "B": count}
        return summary_of([Problem("broken-image", k, count=n) for k, n in sites.items()], 10)

    assert told(1)["warnings"] == told(9)["warnings"] != told(53)["warnings"]
