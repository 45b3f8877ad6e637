"""`lipfed audit` as people use it, on made-up scores whose truth is known."""

import json
import re
import shlex
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import MetricFrame, true_negative_rate, true_positive_rate
from made_up import image_folders, patients, scores
from sklearn import metrics
from statsmodels.stats.proportion import proportion_confint
from support import CHECKOUT, command, flags

import lipfed_flwr
from lipfed_flwr import InputError
from lipfed_flwr.cli import main

COLUMNS = {"label": "died", "client_column": "hospital", "score": "risk"}
FITTED = ["calibration_slope", "calibration_intercept", "expected_auc"]  # test_risks.py has these
pytestmark = pytest.mark.usefixtures("no_engine", "no_charts")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def audit(table, **settings):
    return lipfed_flwr.audit(table, quiet=True, **COLUMNS | settings)


def words(result):
    return " ".join(str(result).split())


def found(result):
    return [(f["client"], f["group"], f["cause"]) for f in result.summary["findings"]]


def test_figures_agree_with_scikit_learn_statsmodels_and_fairlearn(tmp_path):
    table = scores(women=0.5)
    result = audit(table, group_by="sex", threshold=0.4)
    assert list(tmp_path.iterdir()) == [] and result.path is None
    table = table.assign(true=table["died"] == "yes", said=table["risk"] >= 0.4)
    sites = result.sites.set_index(["client", "metric"])
    for site, rows in table.groupby("hospital"):
        pair = rows["true"], rows["said"]
        hits, false_alarms = (rows["said"] & (rows["true"] == each) for each in (True, False))
        assert sites.loc[site, "value"].drop(FITTED).to_dict() == pytest.approx(
            {
                "npv": metrics.precision_score(*pair, pos_label=False),
                "selection_rate": rows["said"].mean(),
                "brier": metrics.brier_score_loss(rows["true"], rows["risk"]),
                "net_benefit": hits.mean() - false_alarms.mean() * 0.4 / 0.6,
                "accuracy": metrics.accuracy_score(*pair),
                "balanced_accuracy": metrics.balanced_accuracy_score(*pair),
                "auc": metrics.roc_auc_score(rows["true"], rows["risk"]),
                "sensitivity": metrics.recall_score(*pair),
                "specificity": metrics.recall_score(*pair, pos_label=False),
                "ppv": metrics.precision_score(*pair),
                "observed_over_expected": rows["true"].sum() / rows["risk"].sum(),
            },
            abs=1e-4,
        )
        flagged = rows.loc[rows["said"], "true"]
        expected = proportion_confint(flagged.sum(), len(flagged), method="wilson")
        assert tuple(sites.loc[(site, "ppv"), ["low", "high"]]) == pytest.approx(expected)
    by_sex = MetricFrame(
        metrics={"sensitivity": true_positive_rate, "specificity": true_negative_rate},
        y_true=table["true"],
        y_pred=table["said"],
        sensitive_features=table["sex"],
    ).by_group
    ours = result.categories.query("metric != 'tpr'").pivot(
        index="category", columns="metric", values="value"
    )
    assert ours[by_sex.columns].to_numpy() == pytest.approx(by_sex.to_numpy())
    assert [(f["column"], f["value"], f["label"]) for f in result.summary["group_findings"]] in (
        [("sex", "F", "no"), ("sex", "M", "yes")],
        [("sex", "M", "yes"), ("sex", "F", "no")],
    )
    assert words(result).startswith("Across the sites")


def test_one_bad_label_of_ten_is_found_from_scores_or_predictions():
    random = np.random.default_rng(0)
    site, label = random.integers(5, size=8000), random.integers(10, size=8000)
    logits = (
        random.normal(size=(8000, 10))
        + 3 * np.eye(10)[label] * ((site != 3) | (label != 7))[:, None]
    )
    p = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    names = [f"p({index})" for index in range(10)]
    table = pd.DataFrame(p, columns=names).assign(hospital=site, died=label, said=p.argmax(axis=1))
    result = audit(table, score=names[::-1])
    assert found(result) == [("3", "7", "unclear")] and "At hospital 3" in words(result)
    expected = metrics.roc_auc_score(label, p, multi_class="ovr")
    assert result.summary["pooled"]["auc"]["value"] == pytest.approx(expected, abs=1e-4)
    assert audit(table, score=None, prediction="said").subgroups.equals(result.subgroups)


def test_a_shifted_site_is_told_from_a_noisy_one_and_a_moved_threshold_holds_on_new_rows():
    shifted = audit(scores(shift=-0.8))
    assert found(shifted)[0] == ("Oslo", "yes", "threshold")
    moved = shifted.summary["findings"][0]["moved_threshold"]
    later = scores(80_000, seed=1, shift=-0.8).query("hospital == 'Oslo' and died == 'yes'")
    assert (later["risk"] >= moved["threshold"]).mean() == pytest.approx(
        moved["sensitivity"], abs=0.04
    )
    assert moved["specificity"] == pytest.approx(0.84, abs=0.04)
    assert {f[::2] for f in found(audit(scores(separation=0.8)))} == {("Oslo", "separation")}
    table = scores(shift=-0.8)
    bare = audit(
        table.assign(said=np.where(table["risk"] >= 0.5, "yes", "no")),
        score=None,
        prediction="said",
    )
    assert found(bare)[0] == ("Oslo", "yes", "unclear") and "--score COLUMN" in str(bare)


def test_no_finding_says_what_could_have_been_missed():
    small, large = (audit(scores(rows)) for rows in (500, 20_000))
    assert found(small) == found(large) == []
    widest = f"cannot rule out is {100 * small.summary['largest_gap_not_ruled_out']:.1f} points"
    assert widest in words(small)
    for name in ("detectable_gap", "largest_gap_not_ruled_out"):
        assert small.summary[name] > 0.15 and large.summary[name] < 0.05


def test_repeated_rows_make_findings_only_if_they_are_taken_for_different_people():
    table = pd.concat([scores(400).reset_index(names="person")] * 30)
    assert found(audit(table, accept="same-person")) and not found(audit(table, id_column="person"))


def test_the_first_label_can_be_the_positive_one():
    table = scores(shift=-0.8)
    plain, renamed = audit(table), table.replace({"yes": "dead", "no": "well"})
    with pytest.raises(InputError, match=r"higher for 'dead' than for 'well'.*Set positive"):
        audit(renamed)
    result = audit(renamed, positive="Dead")
    assert result.sites["value"].tolist() == pytest.approx(plain.sites["value"].tolist())
    assert found(result)[0] == ("Oslo", "dead", "threshold")
    assert audit(table.assign(died=table["died"] == "yes"), positive=True).sites.equals(plain.sites)


def test_a_rare_outcome_under_the_threshold_gets_a_next_step_that_runs(capsys):
    table = scores()
    table.assign(risk=table["risk"] / 2.01).to_csv("my scores.csv", index=False)
    assert main(["audit", "my scores.csv", *flags(COLUMNS)]) == 0
    text = capsys.readouterr().out
    assert "another threshold" in " ".join(text.split()) and "collapsed" not in text
    assert main(shlex.split(re.search(r"^  lipfed (.*)", text, re.MULTILINE)[1])) == 0


def test_a_file_a_folder_and_an_untidy_file_give_what_a_dataframe_gives(tmp_path):
    table = scores(1500, shift=-1).round(6)
    expected = audit(table, group_by="sex")
    (tmp_path / "sites").mkdir()
    for site, rows in table.groupby("hospital"):
        rows.drop(columns="hospital").to_csv(f"sites/{site}.csv", index=False)
    untidy = table.sample(frac=1, random_state=0).rename(columns=str.upper)
    untidy.iloc[:20, 0] = untidy.iloc[:20, 0].str.upper() + " "
    untidy.to_csv("untidy.csv", sep=";", decimal=",", encoding="utf-16")
    for result in (
        audit("sites", client_column=None, group_by="sex"),
        audit("untidy.csv", group_by="sex"),
    ):
        pd.testing.assert_frame_equal(result.sites, expected.sites)
        assert result.summary["findings"] == expected.summary["findings"] != []


def test_the_folder_opens_again_keeps_names_as_text_and_is_never_overwritten(tmp_path):
    table = scores(shift=-1).replace({"Oslo": "<script>x", "Bern": "=1+1", "Graz": "007"})
    result = audit(table, group_by="sex", out="audit")
    stored = lipfed_flwr.load("audit")
    assert stored.summary == json.loads(json.dumps(result.summary)) and str(stored) == str(result)
    for name in ("sites", "subgroups", "categories"):
        pd.testing.assert_frame_equal(getattr(stored, name), getattr(result, name))
    page = (tmp_path / "audit/report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;x" in stored._repr_html_()
    assert "'=1+1" in (tmp_path / "audit/sites.csv").read_text()
    with pytest.raises(InputError, match="already holds a run or an audit"):
        audit(table, out="audit")
    with pytest.raises(InputError, match="an audit"):
        lipfed_flwr.run(out="audit", resume=True)


def test_a_site_without_positive_cases_has_marked_empty_figures():
    result = audit(scores().query("hospital != 'Riga' or died == 'no'"))
    riga = result.sites.set_index(["client", "metric"]).loc["Riga", "value"]
    assert set(riga.index[riga.isna()]) == {"sensitivity", "auc", "balanced_accuracy", *FITTED[:2]}
    assert (
        "no cases with died = yes at Riga" in words(result) and "no figure" in result._repr_html_()
    )


def test_hidden_subgroups_leave_no_trace_in_the_figures():
    table = scores(900)
    is_rare = (table["hospital"] == "Riga") & (table["died"] == "yes")
    results = [
        audit(
            pd.concat([table[~is_rare], table[is_rare][part]]), hide_below=11, min_subgroup_size=1
        )
        for part in np.s_[:3, 10:17]
    ]
    for name in ("sites", "subgroups"):
        pd.testing.assert_frame_equal(*(getattr(r, name) for r in results), atol=1e-3)
    cells = results[0].subgroups.set_index(["client", "group"])
    assert cells.loc[("Riga", "yes"), ["count", "correct", "tpr", "low"]].isna().all()
    errors = cells["count"] - cells["correct"]
    assert not errors.between(1, 10).any() and "are hidden" in words(results[0])


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"risk": lambda t: t["risk"] * 100}, {}, r"row \d+, column 'risk'.*not between 0 and 1"),
        ({"risk": "high"}, {}, "'high' is not a number"),
        ({"risk": np.nan}, {}, "No site has a label"),
        ({"died": "no"}, {}, "at least two"),
        ({"died": lambda t: t.index % 3}, {}, "a column for each"),
        ({"said": 2}, {"prediction": "said"}, "predictions include 2, but the labels are no, yes"),
        ({"said": "no"}, {"prediction": "said", "threshold": 0.2}, "Leave out one"),
        ({}, {"positive": "dead"}, "no label. Choose from: no, yes"),
        ({}, {"score": "risc"}, "Did you mean 'risk'"),
        ({}, {"score": None}, "Set score"),
        ({}, {"client_column": None}, "Set client-column"),
        ({}, {"group_by": "died"}, "two settings"),
        ({}, {"threshold": 50}, "Bad value for threshold"),
        ({}, {"min_gap": 2}, "Bad value for min-gap"),
        ({}, {"rounds": 2}, "no setting 'rounds'"),
        ({}, {"data": "other.csv"}, "goes with a run"),
    ],
)
def test_bad_input_is_explained_and_nothing_is_written(change, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        audit(scores(200).assign(**change), out="audit", **settings)
    assert list(tmp_path.iterdir()) == []


def test_an_audit_of_scores_imports_neither_pytorch_nor_ray(tmp_path):
    scores(300).to_csv("scores.csv", index=False)
    code = (
        "import sys, lipfed_flwr.cli, lipfed_flwr.client_app, lipfed_flwr.server_app\n"
        "import lipfed_flwr.client.site\n"
        f"assert lipfed_flwr.cli.main({['audit', 'scores.csv', *flags(COLUMNS)]}) == 0\n"
        "assert not {'torch', 'ray'} & sys.modules.keys()"
    )
    done = command(sys.executable, "-c", code, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    patients(3000).to_csv(folder / "patients.csv", index=False)
    columns = {"label": "outcome", "client_column": "site", "group_by": "sex", "positive": "ill"}
    settings = {"dataset": "table", "method": "fedavg", "rounds": 3, "engine": "local"} | columns
    return lipfed_flwr.run(data=folder / "patients.csv", out=folder / "run", quiet=True, **settings)


def test_a_run_has_the_audits_files_and_is_audited_as_its_predictions_are(run):
    assert run.summary["positive"] == "ill" and run.summary["pooled"]["auc"]["value"] > 0.85
    pd.testing.assert_frame_equal(pd.read_csv(run.path / "sites.csv"), run.sites)
    new = patients(900, seed=1)
    new.loc[:4, "outcome"] = None
    result = lipfed_flwr.audit(run, data=new, quiet=True)
    outputs = new.assign(risk=run.predict(new)["p(ill)"])
    expected = audit(outputs, label="outcome", client_column="site", positive="ill", group_by="sex")
    pd.testing.assert_frame_equal(result.sites, expected.sites, atol=1e-3)
    assert "without a label: 5" in words(result)


def test_one_new_site_is_compared_with_the_sites_of_the_run(run):
    new = patients(900, seed=1).drop(columns="site")
    new.assign(age=new["age"] - 20).to_csv("Oslo.csv", index=False)
    assert main(["audit", str(run.path), "--data", "Oslo.csv", "--out", "new"]) == 0
    result = lipfed_flwr.load("new")
    assert set(found(result)) == {("Oslo", f"ill, sex={sex}", "threshold") for sex in "FM"}
    assert "the sites that the model was trained on" in words(result)
    with pytest.raises(InputError, match="Set data"):
        lipfed_flwr.audit(run)


def test_a_sites_warnings_stand_beside_its_findings(tmp_path):
    table = patients(3000)
    table.loc[table["site"] == "North", "age"] -= 25
    table.to_csv("patients.csv", index=False)
    settings = {"dataset": "table", "label": "outcome", "client_column": "site", "method": "fedavg"}
    run = lipfed_flwr.run(data="patients.csv", quiet=True, **settings)
    run.summary["site_warnings"] = {"North": ["Its ages are lower."]}
    assert "The data of North may be at fault" in words(run)
    assert re.search(r">North<small>[^<]*Its ages are lower", run._repr_html_())


def test_a_run_on_images_is_audited_on_folders_and_hides_small_counts(tmp_path):
    settings = {"dataset": "images", "image_size": 8, "rounds": 2, "model": "logistic"}
    run = lipfed_flwr.run(data=image_folders(tmp_path / "a"), hide_below=5, quiet=True, **settings)
    assert pd.read_csv(run.path / "subgroups.csv")[["count", "tpr"]].isna().all(axis=None)
    assert lipfed_flwr.load(run.path).subgroups["tpr"].isna().all()
    new, old = image_folders(tmp_path / "b"), {"accept": "trained-on", "quiet": True}
    for data, sites in ((new, ["clinic", "lab"]), (new / "lab", ["lab"])):
        cells = lipfed_flwr.audit(run, data=data, hide_below=0, **old).subgroups
        assert cells.groupby("client")["count"].sum().to_dict() == dict.fromkeys(sites, 20)


def test_stored_results_of_every_format_report(tmp_path):
    old = lipfed_flwr.load(
        shutil.copytree(CHECKOUT / "tests/formats/1/lipfed/seed-0", tmp_path / "1")
    )
    figures = old.sites.groupby("metric")["value"].count()
    assert (
        figures["sensitivity"] == 3 and figures["auc"] == 0 and "outcome = ill" in old._repr_html_()
    )
    stored = lipfed_flwr.load(CHECKOUT / "tests/formats/1-audit/audit")
    assert found(stored)[0] == ("Oslo", "yes", "threshold") and len(stored.sites) == 28
    binned = lipfed_flwr.load(CHECKOUT / "tests/formats/1-audit/run")
    written = pd.read_csv(binned.path / "sites.csv")
    kept = binned.sites[binned.sites["metric"].isin(written["metric"])]
    pd.testing.assert_frame_equal(written, kept.reset_index(drop=True))
    assert binned.sites.query("metric == 'brier'")["value"].between(0, 0.25).all()  # from its bins
