"""Data that would make an audit's answer wrong: it is put right, stops it, or becomes the answer."""

import json
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from flwr.common.config import parse_config_args
from lab import Lab
from made_up import image_folders, patients, picture, scores
from scipy.special import logit, softmax
from sklearn.metrics import roc_auc_score

import lipfed_flwr
from lipfed_flwr import InputError
from lipfed_flwr.cli import main
from lipfed_flwr.core.problems import StopError

COLUMNS = {"label": "died", "client_column": "hospital", "score": "risk"}
SAID = {"score": None, "prediction": "said"}
TABLE = scores(1600).round(5).assign(said=lambda t: np.where(t["risk"] >= 0.5, "yes", "no"))
OSLO = TABLE["hospital"] == "Oslo"
RUN = {"dataset": "table", "label": "outcome", "client_column": "site", "method": "fedavg"}
RUN |= {"rounds": 3, "engine": "local", "quiet": True}
pytestmark = pytest.mark.usefixtures("no_engine", "no_charts", "no_run_reports")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def audit(table, **settings):
    return lipfed_flwr.audit(table, quiet=True, **COLUMNS | settings)


def at_oslo(**columns):
    return TABLE.assign(**{n: TABLE[n].mask(OSLO, values) for n, values in columns.items()})


def stops(function, *arguments, **settings):
    with pytest.raises(StopError) as caught:
        function(*arguments, **settings)
    return {(problem.code, problem.site) for problem in caught.value.problems}


def at_nodes(table, folder, **settings):
    nodes = []
    for site, rows in table.groupby("hospital"):
        rows.to_csv(folder / f"{site}.csv", index=False)
        nodes.append({"data": folder / f"{site}.csv"})
    given = {name: value for name, value in (COLUMNS | settings).items() if value is not None}
    return Lab(folder, *nodes).flwr_run(out=folder / "deployed", num_clients=len(nodes), **given)


RISK, FLIPPED = TABLE["risk"], {"yes": "no", "no": "yes"}
MISTAKES = [
    ("other-labels", at_oslo(died=TABLE["died"].map({"yes": "1", "no": "0"})), SAID),
    ("other-codes", at_oslo(sex=TABLE["sex"].map({"F": "2", "M": "1"})), {"group_by": "sex"}),
    ("lost-site", at_oslo(risk=RISK[OSLO].head(2).reindex(TABLE.index)), {}),
    ("reversed-scores", at_oslo(risk=1 - RISK), {}),
    ("reversed-scores", at_oslo(said=TABLE["said"].map(FLIPPED)), SAID),
    ("confidence", at_oslo(risk=np.maximum(RISK, 1 - RISK)), {}),
    ("other-scale", at_oslo(risk=RISK / 100).eval("risk = 100 * risk"), {"score_scale": "percent"}),
    ("other-scale", TABLE.assign(risk=RISK.where(OSLO, logit(RISK))), {"score_scale": "logit"}),
    ("other-scale", at_oslo(risk=10 * RISK), {"score_scale": "points", "threshold": 0.5}),
]


@pytest.mark.parametrize(("code", "table", "settings"), MISTAKES)
def test_a_mistake_at_one_site_stops_until_it_is_accepted(code, table, settings):
    assert stops(audit, table, **settings) == {(code, "Oslo")}
    if code != "other-labels":
        problems = audit(table, accept=f"{code}:Oslo", **settings).summary["problems"]
        assert [(p["code"], p["site"]) for p in problems if p["accepted"]] == [(code, "Oslo")]


@pytest.mark.parametrize(("code", "table", "settings"), [MISTAKES[k] for k in (1, 3, 6)])
def test_a_deployed_audit_stops_too(code, table, settings, tmp_path, no_waiting):
    assert stops(at_nodes, table, tmp_path, **settings) == {(code, "Oslo")}


def test_a_site_that_is_only_shifted_or_useless_is_a_finding():
    for table in (scores(1600, shift=2.5), scores(1600, shift=-2.5), scores(1600, separation=0)):
        assert {f["client"] for f in audit(table).summary["findings"]} >= {"Oslo"}


def test_a_measurement_a_missing_code_and_too_many_subgroups_are_refused():
    pressure = (120 + 40 * RISK).round() * 2
    assert ("measurement", None) in stops(audit, TABLE.assign(died=pressure, said=pressure), **SAID)
    aged = TABLE.assign(age=np.where(OSLO & (TABLE.index % 9 == 0), -999, 20 + TABLE.index % 60))
    assert stops(audit, aged, group_by="age:60") == {("missing-code", "Oslo")}
    with pytest.raises(InputError, match="100,000"):
        audit(TABLE.assign(hospital=TABLE.index % 101, ward=TABLE.index % 500), group_by="ward")


def test_an_accepted_reversal_is_the_answer_and_gets_no_cause():
    summary = audit(at_oslo(risk=1 - RISK), accept="reversed-scores").summary
    assert summary["reversed_clients"] == ["Oslo"] and "Oslo" in summary["answer"][0]
    assert {(f["cause"], f["moved_threshold"]) for f in summary["findings"]} == {("reversed", None)}
    assert shlex.split(summary["next_step"]["command"])[1] == "audit"


def test_repeated_people_are_found_in_a_wide_table_and_at_only_some_sites():
    visits = TABLE.assign(mrn=TABLE.index).head(400)
    visits = pd.concat([visits, *[visits[visits["hospital"] != "Bern"]] * 5], ignore_index=True)
    noise = pd.DataFrame(np.random.default_rng(0).integers(9, size=(len(visits), 40)))
    wide = pd.concat([noise.iloc[:, :20], visits, noise.iloc[:, 20:]], axis=1).rename(columns=str)
    wide.to_csv("wide.csv", index=False)
    expected = audit(visits, id_column="mrn").sites
    for table in (wide, "wide.csv", visits.set_index("mrn")):
        pd.testing.assert_frame_equal(audit(table).sites, expected)
    assert not audit(visits, accept="same-person").sites.equals(expected)


def test_equal_scores_of_a_model_with_few_inputs_are_not_one_person():
    random = np.random.default_rng(0)
    x = pd.DataFrame(random.integers(4, size=(1200, 3)), columns=[*"abc"])
    risk = np.random.default_rng(1).random((4, 4, 4))[x["a"], x["b"], x["c"]]
    table = x.assign(hospital=x.index % 3, risk=risk, died=random.random(1200) < risk)
    assert audit(table).summary["problems"] == []


@pytest.mark.parametrize(
    ("scale", "convert", "threshold"),
    [("percent", lambda p: 100 * p, 25), ("logit", logit, logit(0.25))],
)
def test_other_scales_give_the_figures_of_probabilities(scale, convert, threshold):
    table = scores(1600, shift=-1)
    plain = audit(table, threshold=0.25)
    result = audit(
        table.assign(risk=convert(table["risk"])), score_scale=scale, threshold=threshold
    )
    pd.testing.assert_frame_equal(result.sites, plain.sites, atol=1e-6)
    moved = (r.summary["findings"][0]["moved_threshold"]["threshold"] for r in (result, plain))
    assert next(moved) == pytest.approx(convert(next(moved)), rel=1e-3)


def test_points_give_an_auc_and_rates_here_and_at_nodes(tmp_path, no_waiting):
    table = scores(3000, shift=-0.8).assign(risk=lambda t: (12 * t["risk"]).round() - 2)
    settings = {"score_scale": "points", "threshold": 4}
    for result in (audit(table, **settings), at_nodes(table, tmp_path, **settings)):
        pooled, died = result.summary["pooled"], table["died"] == "yes"
        assert pooled["auc"]["value"] == pytest.approx(roc_auc_score(died, table["risk"]))
        assert pooled["sensitivity"]["value"] == pytest.approx((table["risk"][died] >= 4).mean())
        assert pooled["observed_over_expected"]["value"] is None
        moved = result.summary["findings"][0]["moved_threshold"]["threshold"]
        assert moved < 4 and moved == pytest.approx(round(moved), abs=0.1)
    with pytest.raises(InputError, match="threshold"):
        audit(table, score_scale="points")


def test_rounding_and_true_for_yes_change_nothing():
    expected = audit(TABLE, **SAID).subgroups
    for said in (TABLE["said"] == "yes", (TABLE["said"] == "yes") * 1):
        assert audit(TABLE.assign(said=said), **SAID).subgroups.equals(expected)
    cut = TABLE.assign(died=np.where(TABLE["died"] == "yes", 90, 10), said=TABLE["said"] == "yes")
    assert audit(cut, label_threshold=50, **SAID).subgroups["tpr"].equals(expected["tpr"])
    stretched = TABLE.assign(risk=RISK.mask(RISK > 0.99, 1.0000001).mask(RISK < 0.01, -1e-9))
    assert audit(stretched).subgroups.equals(expected)


@pytest.mark.parametrize("pattern", ["p{}", "class_{}_prob"])
def test_a_class_that_no_row_has_can_still_be_predicted(pattern):
    random = np.random.default_rng(0)
    label = random.integers(3, size=900)
    p = softmax(random.normal(size=(900, 4)) + 1.5 * np.eye(4)[label], axis=1)
    names = [*map(pattern.format, range(4))]
    table = pd.DataFrame(p, columns=names).assign(hospital=np.arange(900) % 2, died=label)
    table["said"] = p.argmax(axis=1)
    for settings in ({"score": names[::-1]}, SAID):
        accuracy = audit(table, **settings).summary["pooled"]["accuracy"]["value"]
        assert accuracy == pytest.approx((table["said"] == label).mean())
    assert stops(audit, table, score=names[:3]) == {("score-sum", "0"), ("score-sum", "1")}
    table["said"] = table["said"].where(table["hospital"] == 0, (table["said"] + 1) % 3)
    assert stops(audit, table, **SAID) == {("reversed-scores", "1")}


def test_a_site_without_a_comparable_group_is_judged_as_a_whole():
    table = scores(1600, shift=-1.5)
    is_blank = (table["hospital"] == "Oslo") ^ (table.index % 50 == 0)
    summary = audit(table.assign(sex=table["sex"].mask(is_blank)), group_by="sex").summary
    assert [(f["client"], f["label"]) for f in summary["label_findings"]] == [("Oslo", "yes")]


def test_what_could_not_be_judged_comes_first():
    summary = audit(TABLE[~OSLO | (TABLE.index < 60)]).summary
    assert summary["not_judged"] == [{"client": "Oslo", "label": name} for name in ("no", "yes")]
    assert "Oslo" in summary["answer"][0] and "No site was found" not in str(summary["answer"])


def test_nothing_is_a_sensitivity_until_the_positive_label_is_named():
    table = TABLE.replace({"yes": "dead", "no": "well"})
    result = audit(table, **SAID)
    text = str(result) + result._repr_html_() + json.dumps(result.summary) + result.sites.to_csv()
    assert not any(word in text.lower() for word in ("sensitivity", "specificity", "ppv"))
    named = audit(table, positive="dead", **SAID).summary["pooled"]
    assert result.summary["pooled"]["tpr:dead"] == named["sensitivity"]
    with pytest.raises(InputError, match="positive"):
        audit(table.assign(risk=1 - RISK), threshold=0.2)


def test_a_suggested_command_keeps_the_settings_and_runs_whatever_the_names(tmp_path, no_waiting):
    names = {"died": "-it's", "hospital": "a b", "risk": '"p"', "sex": "x, y"}
    table = TABLE.assign(risk=RISK / 2.01, who=TABLE.index // 2)
    table.rename(columns=names).to_csv("-s.csv", index=False)
    settings = {
        "label": "-it's",
        "client_column": "a b",
        "score": ['"""p"""'],
        "group_by": ["x, y"],
    }
    settings |= {"id_column": "who", "missing_values": "-9", "accept": "lost-site", "min_gap": 0.1}
    first = audit("-s.csv", **settings).summary
    assert main([*shlex.split(first["next_step"]["command"])[1:], "--out", "again", "--quiet"]) == 0
    again = lipfed_flwr.load("again").summary["settings"]
    assert again == first["settings"] | {"threshold": again["threshold"]} != first["settings"]

    odd = table.rename(columns={"died": 'it\'s "so"'})
    command = at_nodes(odd, tmp_path, label='it\'s "so"').summary["next_step"]["command"]
    config = parse_config_args([shlex.split(command)[-1]])
    assert (config["label"], config["num-clients"]) == ('it\'s "so"', 4)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its training file is gone."""
    folder = tmp_path_factory.mktemp("run")
    old = patients(1500).assign(part=lambda t: np.where(t.index % 4, "train", "test"))
    old.to_csv(folder / "old.csv", index=False)
    result = lipfed_flwr.run(
        data=folder / "old.csv", out=folder / "run", split_column="part", **RUN
    )
    (folder / "old.csv").unlink()
    return result


def on(run, data, **settings):
    return lipfed_flwr.audit(run, data=data, quiet=True, **settings).summary


def test_training_rows_are_recognised_in_any_form_and_other_rows_pass(run):
    old, new = patients(1500), patients(900, seed=1)
    old.sample(frac=1, random_state=0).iloc[:, ::-1].to_csv("copy.csv", sep=";", decimal=",")
    everywhere = {("trained-on", site) for site in run.task.clients}
    assert stops(on, run, "copy.csv") == stops(on, run, old.head(150)) == everywhere
    mixed = pd.concat([new, old[old["site"] == "North"].assign(site="East")])
    assert stops(on, run, mixed) == {("trained-on", "East")}
    assert on(run, new)["problems"] == on(run, old[::4])["problems"] == []
    assert "trained" in on(run, old, accept="trained-on")["answer"][0]


def test_with_few_distinct_rows_only_a_whole_copy_stops():
    old, new = (patients(600, seed)[["site", "age", "outcome"]] for seed in (0, 1))
    run = lipfed_flwr.run(data=old, **RUN)
    assert {code for code, _ in stops(on, run, old[::-1])} == {"trained-on"}
    assert on(run, new)["problems"] == []


def test_a_private_run_knows_its_file_and_no_row(run, tmp_path):
    patients(300).to_csv("old.csv", index=False)
    private = lipfed_flwr.run(
        data="old.csv", schema_file=run.path / "schema.toml", dp_epsilon=5, **RUN
    )
    assert stops(on, private, shutil.copy("old.csv", "copy.csv")) == {("trained-on", None)}
    assert on(private, patients(300))["not_compared"] == ["auc", "observed_over_expected", "filled"]


def test_images_are_recognised_by_their_content(tmp_path):
    settings = {"dataset": "images", "image_size": 8, "rounds": 1, "model": "logistic"}
    run = lipfed_flwr.run(data=image_folders(tmp_path / "a", "L"), quiet=True, **settings)
    for k, file in enumerate(image_folders(tmp_path / "b", "L").glob("*/*/*")):
        if "clinic" in file.parts:
            picture(file.parent.name, 1000 + k, mode="L").save(file)
    assert stops(on, run, "b") == {("trained-on", "lab")}
    (tmp_path / "b/empty").mkdir()
    assert stops(on, run, "b") == {("lost-site", "empty")}


def test_a_fall_in_auc_calibration_or_filled_cells_is_the_answer(run):
    def falls(table):
        summary = on(run, table)
        return {(f["metric"], f["client"], f["column"]) for f in summary["falls"]}

    new = patients(1500, seed=2)
    assert falls(new) == set()
    assert ("auc", None, None) in falls(new.assign(age=new["age"].to_numpy()[::-1]))
    assert ("observed_over_expected", None, None) in falls(new.assign(age=new["age"] + 18))
    gaps = new.assign(dose=new["dose"].mask(new["site"] == "North"))
    assert falls(gaps) == {("filled", None, "dose"), ("filled", "North", "dose")}
    assert "dose" in on(run, gaps)["answer"][0]


def test_a_sweep_gives_no_verdict_on_a_reversed_site_or_on_missing_figures():
    table, settings = patients(1500)[["site", "age", "outcome"]], RUN | {"seeds": [0]}
    del settings["method"]
    flipped = table["outcome"].map({"ill": "well", "well": "ill"})
    table["outcome"] = table["outcome"].mask(table["site"] == "North", flipped)
    methods = {"methods": "fedavg,local", "accept": "reversed-labels"}
    sweep = lipfed_flwr.compare(data=table, **settings | methods)
    assert (
        set(sweep.joining["joining"]) == {"unclear"} and sweep.differences["p_value"].isna().all()
    )
    assert "lowered" not in str(sweep) and "raised" not in str(sweep)
    learnt = sweep.runs["local/seed-0"]
    assert learnt.summary["reversed_clients"] == [] and "reversed at North" in " ".join(
        str(learnt).split()
    )
    assert "sensitivity" not in learnt.summary["pooled"]

    tiny = lipfed_flwr.compare(data=patients(90), methods="fedavg,local", **settings)
    assert "No method" not in str(tiny) and tiny.differences["levels_down"].tolist() == ["n/a"]


def test_the_command_to_compare_methods_keeps_the_people_and_the_reading():
    table = scores(1600, shift=-1.5).round(3).assign(who=lambda t: t.index // 2)
    table.to_csv("s.csv", index=False, sep=";", decimal=",", encoding="cp1251")
    kept = {"id_column": "who", "missing_values": "-1,-9", "decimal": "comma", "encoding": "cp1251"}
    command = (
        audit("s.csv", **kept).summary["next_step"]["command"].replace("TRAINING_DATA", "s.csv")
    )
    short = ["--methods=fedavg", "--seeds=0", "--rounds=1", "--out=sweep", "--quiet"]
    assert main([*shlex.split(command)[1:], *short]) == 0
    [run] = lipfed_flwr.load("sweep").runs.values()
    assert {name: run.setting(name) for name in kept} == kept


@pytest.mark.parametrize("threshold", [0.2, "sensitivity=0.8"])
def test_a_runs_threshold_needs_a_clear_positive_label(threshold):
    with pytest.raises(InputError, match="Set positive"):
        lipfed_flwr.run(data=patients(90), threshold=threshold, **RUN)
