"""A problem that would make a figure wrong is put right, or stops the work. Sound data goes on."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import lipfed_flwr
from lipfed_flwr.config.resolve import core_settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.problems import Problem, StopError, summed_up
from lipfed_flwr.data.checks.labels import auc_if_reversed
from lipfed_flwr.data.loading import agree_on_task, open_data, open_site

pytestmark = pytest.mark.usefixtures("no_engine", "no_reports")
BASE = {"dataset": "table", "label": "ill", "client_column": "site"}


def wards(rows=900, seed=0):
    random = np.random.default_rng(seed)
    age, weight = random.integers(20, 90, rows), random.normal(75, 13, rows).round(1)
    risk = 1 / (1 + np.exp((55 - age) / 12 + (75 - weight) / 15))
    return pd.DataFrame(
        {
            "site": np.resize(["east", "north", "west"], rows),
            "age": age,
            "weight": weight,
            "glucose": random.lognormal(1.8, 0.3, rows).round(2),
            "sex": random.choice(["F", "M"], rows),
            "smoker": random.integers(2, size=rows),
            "ill": (random.random(rows) < risk).astype(int),
        }
    )


TABLE = wards()
NORTH = TABLE["site"] == "north"


def at_north(column, values):
    return TABLE.assign(**{column: TABLE[column].astype(object).mask(NORTH, values)})


def every(nth, column, value):
    return TABLE.assign(**{column: TABLE[column].mask(TABLE.index % nth == 1, value)})


@pytest.fixture
def opened(tmp_path):
    def open_table(table, at_nodes=False, **given):
        table.to_csv(tmp_path / "t.csv", index=False)
        settings = core_settings(BASE | {"data": tmp_path / "t.csv"} | given)
        console = Console.for_user(quiet=True)
        if at_nodes:
            nodes = [open_site(settings, s, None, console) for s in sorted(set(table["site"]))]
            surveys = [node.surveys()[0] for node in nodes]
            return surveys, agree_on_task(settings, surveys, console.warn), console.problems
        data = open_data(settings, console)
        return data, data.task(), console.problems

    return open_table


def named(problems):
    return {(problem.code, problem.site, problem.column) for problem in problems}


STOPS = {
    "pounds": (at_north("weight", TABLE["weight"] * 2.2), "other-scale", "north", "weight"),
    "mg/dL": (at_north("glucose", TABLE["glucose"] * 18), "other-scale", "north", "glucose"),
    "decades": (at_north("age", TABLE["age"] / 10), "other-scale", "north", "age"),
    "always 0": (at_north("weight", 0), "other-scale", "north", "weight"),
    "counted from 1": (
        TABLE.assign(grade=TABLE["age"] % 3 + NORTH),
        "other-codes",
        "north",
        "grade",
    ),
    "1 and 2": (at_north("smoker", TABLE["smoker"] + 1), "other-codes", "north", "smoker"),
    "in words": (
        at_north("smoker", np.where(TABLE["smoker"], "y", "n")),
        "other-codes",
        "north",
        "smoker",
    ),
    "W for F": (at_north("sex", TABLE["sex"].replace("F", "W")), "other-codes", "north", "sex"),
    "label 1 and 2": (at_north("ill", TABLE["ill"] + 1), "other-codes", "north", "ill"),
    "label in words": (
        at_north("ill", np.where(TABLE["ill"], "y", "n")),
        "other-labels",
        "north",
        None,
    ),
    "reversed": (at_north("ill", 1 - TABLE["ill"]), "reversed-labels", "north", None),
    "one -9999": (every(900, "weight", -9999), "missing-code", "north", "weight"),
    "999": (every(30, "age", 999), "missing-code", "north", "age"),
    "-1": (every(30, "age", -1), "missing-code", "north", "age"),
    "9 for unknown": (every(30, "smoker", 9), "missing-code", "north", "smoker"),
    "copy": (TABLE.assign(bed=np.where(TABLE["ill"], "icu", "-")), "label-copy", None, "bed"),
    "filled if ill": (
        TABLE.assign(days=TABLE["glucose"].where(TABLE["ill"] == 1)),
        "label-copy",
        None,
        "days",
    ),
    "copy with noise": (
        TABLE.assign(days=5 * TABLE["ill"] + TABLE["age"] / 100),
        "label-copy",
        None,
        "days",
    ),
    "copy at a site": (at_north("smoker", TABLE["ill"]), "label-copy", "north", "smoker"),
    "measurement": (
        TABLE.assign(ill=TABLE["weight"].clip(55, 95) // 2),
        "measurement",
        None,
        "ill",
    ),
}


@pytest.mark.parametrize("at_nodes", [False, True])
@pytest.mark.parametrize("case", STOPS)
def test_it_stops_until_that_one_problem_is_accepted(case, at_nodes, opened):
    table, code, site, column = STOPS[case]
    with pytest.raises(StopError) as stop:
        opened(table, at_nodes, accept="trained-on,other-scale:height")
    assert named(stop.value.problems) == {(code, site, column)}
    assert all(name in str(stop.value) for name in (site, column) if name)
    problems = opened(table, at_nodes, accept=str(stop.value).rpartition(" ")[2])[2]
    assert [problem.code for problem in problems if problem.accepted] == [code]


def test_a_site_that_would_vanish_stops_it_and_a_total_does_not(opened):
    with pytest.raises(StopError) as stop:
        opened(at_north("ill", None))
    assert named(stop.value.problems) == {("lost-site", "north", None)}
    assert opened(at_north("ill", None), accept="lost-site:north")[1].clients == ["east", "west"]
    total = pd.DataFrame({"site": ["Total"], "age": [900]})
    assert len(opened(pd.concat([TABLE, total]))[1].clients) == 3


SOUND = {
    "alike": TABLE,
    "only the oldest": at_north("age", 80 + TABLE["age"] % 10),
    "no smokers": at_north("smoker", 0),
    "one more category": at_north("sex", TABLE["sex"].mask(TABLE.index % 4 == 0, "X")),
    "each site's own wards": TABLE.assign(ward=TABLE["site"] + (TABLE.index % 2).astype(str)),
    "a column that a site lacks": at_north("glucose", None),
    "the site's number of beds": TABLE.assign(
        beds=TABLE["site"].map({"east": 90, "north": 900, "west": 95})
    ),
    "a scale below 0": TABLE.assign(frost=TABLE["age"] // 3 - 7),
    "26 numbered classes": TABLE.assign(ill=TABLE.index % 26),
    "columns that follow from age": TABLE[["site", "age", "ill"]].assign(
        months=12 * TABLE["age"], born=2020 - TABLE["age"], band=TABLE["age"] // 10
    ),
    "codes that end in id": TABLE.assign(ward_id=TABLE.index % 11, lipid=TABLE.index * 7 % 900 / 8),
}


@pytest.mark.parametrize("case", SOUND)
def test_real_differences_stop_nothing_and_cost_no_feature(case, opened):
    _, task, problems = opened(SOUND[case])
    assert {problem.code for problem in problems} <= {"site-column", "empty-column"}
    assert set(task.table.used_columns) == set(SOUND[case]) - {"site", "ill"}


def test_many_columns_that_shift_together_get_one_notice(opened):
    noise = np.random.default_rng(0).normal(size=(len(TABLE), 40)) + 6 * NORTH.to_numpy()[:, None]
    problems = opened(TABLE.join(pd.DataFrame(noise).add_prefix("x")))[2]
    assert named(problems) == {("shifted-columns", "north", None)}


def test_problems_of_one_kind_make_one_message():
    found = [
        Problem("empty-column", f"s{k}", f"c{j}", {"where": ""})
        for k in range(30)
        for j in range(40)
    ]
    [message] = summed_up(found)
    assert len(message) < 700


def test_slices_of_one_census_get_no_warning(real_data, opened):
    census = pd.read_csv(min(real_data("income_by_state").glob("*.csv"))).rename(
        columns={"PINCP": "ill"}
    )
    assert not opened(
        census.assign(site=np.random.default_rng(0).integers(60, size=len(census))),
        accept="same-person",
    )[2]


PEOPLE = wards(300).assign(
    mrn=[f"R{7000 + k}" for k in range(300)], nr=np.random.default_rng(0).permutation(300)
)
VISITS = PEOPLE.loc[PEOPLE.index.repeat(3)].reset_index(drop=True)
NEW_GLUCOSE = {"glucose": TABLE["glucose"]}
REPEATS = {
    "a named ID, and nothing else alike": TABLE.assign(site=VISITS["site"], PatientID=VISITS["nr"]),
    "text that fixes the rest": VISITS.drop(columns="nr")
    .rename(columns={"mrn": "who"})
    .assign(**NEW_GLUCOSE),
    "a number that fixes the rest": VISITS.drop(columns="mrn").assign(
        pulse=TABLE["age"], **NEW_GLUCOSE
    ),
    "whole rows": VISITS.drop(columns=["mrn", "nr"]),
    "whole rows but the visit": VISITS.drop(columns=["mrn", "nr"]).assign(visit=VISITS.index % 3),
}


@pytest.mark.parametrize("case", REPEATS)
def test_a_person_is_on_one_side_and_counts_once(case, opened):
    data, task, problems = opened(REPEATS[case])
    assert {p.site for p in problems if p.code == "same-person"} == set(task.clients)
    sizes = [
        np.bincount(data.examples(task, k, s).people)
        for k in range(3)
        for s in ("train", "evaluate")
    ]
    assert np.concatenate(sizes).tolist() == [3] * 300
    assert not {"PatientID", "who", "nr"} & set(task.table.used_columns)
    assert {"age", "weight", "glucose"} <= set(task.table.used_columns)
    data, task, _ = opened(REPEATS[case], accept="same-person")
    assert data.examples(task, 0, "train").people is None


def test_no_name_or_number_leaves_a_site(opened):
    table = VISITS.assign(
        surname=[f"Family{k // 12}" for k in VISITS.index],
        note=[f"seen in room {k // 6} with a cough today" for k in VISITS.index],
    )
    surveys, task, _ = opened(table, at_nodes=True)
    assert not [word for word in ("R70", "Family", "cough") if word in repr((surveys, task))]
    assert "nr" in opened(table, accept="identifier:nr")[1].table.used_columns


@pytest.mark.parametrize("values", [TABLE.index + 1000, [f"P-{row * 7919}" for row in TABLE.index]])
def test_an_id_is_no_feature_whatever_its_name(values, opened):
    _, task, problems = opened(TABLE.assign(extra=values))
    assert named(problems) == {("identifier", None, "extra")}
    assert task.input_shape == opened(TABLE)[1].input_shape


def test_a_private_run_detects_nothing_across_rows(opened, tmp_path):
    (tmp_path / "s.toml").write_text(opened(TABLE)[1].table.to_toml())
    table = VISITS.assign(weight=VISITS["weight"].mask(VISITS["site"] == "north", -9999))
    data, task, problems = opened(table, schema_file=tmp_path / "s.toml", dp_epsilon=1)
    assert data.examples(task, 0, "train").people is None
    assert not {problem.code for problem in problems} & {"same-person", "missing-code"}


def test_a_few_grades_with_text_are_a_category(opened):
    task = opened(TABLE.assign(grade=np.resize(["1/2", "3", "3", "4", "4"], 900)))[1]
    assert set(task.table.columns["grade"].values) == {"1/2", "3", "4"}


def test_a_reversed_auc_is_scikit_learns():
    scores, is_ill = -TABLE["age"].to_numpy(float), TABLE["ill"].to_numpy(bool)
    assert auc_if_reversed(scores, is_ill, 900, 3) == pytest.approx(roc_auc_score(is_ill, scores))
    assert auc_if_reversed(-scores, is_ill, 900, 3) is None
    assert auc_if_reversed(scores, is_ill, 9, 3) is None


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lipfed_flwr.reporting.report.write_report", lambda result: [])
        out = tmp_path_factory.mktemp("run")
        return lipfed_flwr.run(**BASE, data=TABLE, rounds=3, method="fedavg", out=out, quiet=True)


NEW = wards(300, seed=1).assign(site="south")


@pytest.mark.parametrize(
    ("table", "code", "column"),
    [
        (NEW.assign(weight=NEW["weight"] * 2.2), "other-scale", "weight"),
        (NEW[:1].assign(glucose=6000), "other-scale", "glucose"),
        (NEW.assign(smoker=NEW["smoker"] + 1), "other-codes", "smoker"),
        (NEW[:2].assign(sex="female"), "other-codes", "sex"),
        (NEW.assign(age=NEW["age"].mask(NEW.index == 5, -999)), "missing-code", "age"),
        (pd.concat([wards(), NEW[:30].assign(age=NEW["age"] * 12)]), "other-scale", "age"),
    ],
)
def test_predict_stops_too(run, table, code, column):
    with pytest.raises(StopError) as stop:
        run.predict(table)
    assert [(p.code, p.column) for p in stop.value.problems] == [(code, column)]
    assert len(run.predict(table, accept=f"{code}:{column}")) == len(table)


def test_predict_takes_any_sound_rows_and_names_a_gap(run, capsys):
    for rows in (
        NEW[NEW["age"] > 80],
        NEW[NEW["sex"] == "F"],
        *(NEW[k : k + 1] for k in range(40)),
    ):
        run.predict(rows)
    assert capsys.readouterr().err == ""
    run.predict(NEW.assign(age=NEW["age"].mask(NEW.index == 6)))
    assert "'age'" in (told := capsys.readouterr().err) and "row 7" in told


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"ill": 1 - NEW["ill"]}, "reversed-labels"),
        ({"glucose": NEW["glucose"] * 18}, "other-scale"),
    ],
)
def test_adapt_stops_before_it_writes(run, change, code, tmp_path):
    out = tmp_path / "south.safetensors"
    with pytest.raises(StopError) as stop:
        lipfed_flwr.adapt(run, NEW.assign(**change), out=out, quiet=True)
    assert [(p.code, p.site) for p in stop.value.problems] == [(code, "south")] and not out.exists()


def test_a_summary_lists_what_was_accepted(tmp_path):
    settings = {"rounds": 1, "accept": "other-scale:WEIGHT", "out": tmp_path, "quiet": True}
    run = lipfed_flwr.run(**BASE, data=STOPS["pounds"][0], **settings)
    listed = {"code": "other-scale", "site": "north", "column": "weight", "accepted": True}
    assert run.summary["problems"] == [listed]
    assert len(run.predict(STOPS["pounds"][0])) == len(TABLE)
    with pytest.raises(lipfed_flwr.InputError, match="other-scale"):
        core_settings({"accept": "other-scal"})
