"""Sites that take no part in training, and a final model on all rows."""

import numpy as np
import pandas as pd
import pytest
from lab import Lab, pin_rosters
from made_up import image_folders, patients, picture, visits
from support import QUIET, model_bytes

import lipfed_flwr
from lipfed_flwr import InputError, RunError
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.core.problems import StopError
from lipfed_flwr.data.loading import open_data

pytestmark = pytest.mark.usefixtures("no_engine", "no_reports", "no_waiting", "in_tmp")
TABLE = {"label": "outcome", "client_column": "site", "rounds": 2, "quiet": True}
EXACT = {"label": "outcome", "method": "regression"}
IMAGES = {"image_size": 8, "model": "logistic", "rounds": 1, "method": "fedavg", "quiet": True}
SCHEMA = 'labels = ["ill", "well"]\n[columns]\nage = { type = "number", range = [0, 100] }\n'


@pytest.fixture
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def people(rows=360):
    """North has older patients, and a ward of its own."""
    table = patients(rows)[["site", "age", "ward", "sex", "outcome"]]
    table.loc[table["site"] == "North", "age"] += 8
    table.loc[(table["site"] == "North") & (table.index % 6 == 0), "ward"] = "d"
    return table


def opened(**settings):
    data = open_data(resolve_settings(settings), console := QUIET.for_one_run())
    return data, data.task(), {problem.code for problem in console.problems}


def accuracy_of(run, site):
    rows = run.sites.query("held_out and metric == 'accuracy'").set_index("client")
    return rows.loc[site, "value"]


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "lipfed+adapt", "threshold": "sensitivity=0.8", "positive": "ill"},
        {"method": "pooled", "class_weight": "balanced", "patience": 1},
        {"method": "mixed", "rounds": 4},
    ],
)
def test_a_held_out_site_changes_nothing_and_gets_the_global_model(settings, ten_people):
    table = people()
    north, others = table[table["site"] == "North"], table[table["site"] != "North"]
    run = lipfed_flwr.run(data=table, hold_out_sites="north", **TABLE | settings)
    without = lipfed_flwr.run(data=others, **TABLE | settings)
    assert run.task.table == without.task.table and run.task.clients == without.task.clients
    assert model_bytes(run.path) == model_bytes(without.path)
    assert run.subgroups.equals(without.subgroups) and run.metrics == pytest.approx(
        without.metrics, nan_ok=True
    )
    assert run.summary.get("site_models") == without.summary.get("site_models")

    right = (
        without.predict(north, accept="other-codes")["prediction"].to_numpy() == north["outcome"]
    )
    assert run.held_out.evidence.received.count.sum() == len(north)
    assert run.held_out.evidence.received.correct.sum() == right.sum()
    assert run.summary["held_out"]["accuracy"] == pytest.approx(right.mean(), abs=0.01)
    assert set(pd.read_csv(run.path / "sites.csv").query("held_out")["client"]) == {"North"}
    assert "unknown-category" in {problem["code"] for problem in run.summary["problems"]}


def test_each_equals_a_loop_over_scikit_learn_and_resumes(monkeypatch):
    linear = pytest.importorskip("sklearn.linear_model")
    table = people()[["site", "age", "outcome"]]
    table.to_csv("p.csv", index=False)
    real, done = lipfed_flwr.server.rounds.RoundLoop.score_held_out, []

    def killed_in_the_second_turn(self, threshold):
        done.append(self)
        if len(done) == 2:
            raise KeyboardInterrupt
        return real(self, threshold)

    monkeypatch.setattr(
        "lipfed_flwr.server.rounds.RoundLoop.score_held_out", killed_in_the_second_turn
    )
    with pytest.raises(KeyboardInterrupt):
        lipfed_flwr.run(data="p.csv", client_column="site", hold_out_sites="each", out="a", **EXACT)
    assert lipfed_flwr.load("a").status == "interrupted"
    run = lipfed_flwr.run(resume="a", quiet=True)
    assert len(done) == 4

    def fitted(rows):
        return linear.LogisticRegression(C=1e9, tol=1e-9).fit(rows[["age"]], rows["outcome"])

    for site, own in table.groupby("site"):
        model = fitted(table.drop(own.index))
        assert accuracy_of(run, site) == pytest.approx(model.score(own[["age"]], own["outcome"]))
    assert run.counts.count.sum() == len(table)
    assert run.summary["held_out"]["accuracy"] == run.summary["accuracy"]
    slope = run.coefficients.set_index("term").loc["age", "estimate"]
    assert slope == pytest.approx(fitted(table).coef_[0, 0], rel=1e-3)


def test_each_turn_has_the_preprocessing_of_the_other_sites():
    (table := people()).to_csv("p.csv", index=False)
    _, task, _ = opened(data="p.csv", label="outcome", client_column="site", hold_out_sites="each")
    for turn in task.turns:
        others = table[~table["site"].isin(turn.held_out)]
        assert turn.table.columns["age"].mean == pytest.approx(others["age"].mean())
        assert turn.table.columns["ward"].values == sorted(set(others["ward"]))


def test_a_final_model_trains_on_all_rows_and_has_no_figure(ten_people):
    table = people()
    run = lipfed_flwr.run(data=table, test_fraction=0, method="fedavg+adapt", **TABLE)
    assert run.summary["tested"] is False and run.sites.empty
    assert np.isnan([*run.metrics.values()]).all() and run.rounds["accuracy"].isna().all()
    assert len(run.predict(table)) == len(table) and len(run.summary["site_models"]) == 3
    table.to_csv("p.csv", index=False)
    data, task, _ = opened(data="p.csv", label="outcome", client_column="site", test_fraction=0)
    assert sum(len(data.examples(task, k, "train")) for k in range(3)) == len(table)


def test_an_audit_knows_a_final_models_rows_and_takes_a_held_out_sites():
    table = patients(300)[["site", "age", "dose", "outcome"]].dropna()
    settings = {"data": table, "client_column": "site", "quiet": True} | EXACT
    run = lipfed_flwr.run(**settings, test_fraction=0, hold_out_sites="North")
    audit = lipfed_flwr.audit(run.path, data=table[table["site"] == "North"], quiet=True)
    assert audit.summary["accuracy"] == run.summary["held_out"]["accuracy"]
    with pytest.raises(StopError) as stop:
        lipfed_flwr.audit(run.path, data=table[table["site"] == "Süd"][:40], quiet=True)
    assert stop.value.problems[0].code == "trained-on"


def test_a_share_is_the_same_sites_for_every_seed_and_keeps_each_sites_noise(small_sample):
    data, whole, _ = opened(num_clients=5)
    tasks = [opened(num_clients=5, hold_out_sites=0.4, seed=seed) for seed in (0, 1)]
    (held, task, _), (_, other, _) = tasks
    assert task.held_out == other.held_out and len(task.held_out) == 2
    rows = np.arange(3)
    for client, name in enumerate(task.clients):
        ours, theirs = (
            held.examples(task, client, "train"),
            data.examples(whole, int(name), "train"),
        )
        assert np.array_equal(ours.features(rows, None), theirs.features(rows, None))
    sides = (data.examples(whole, int(task.held_out[0]), side) for side in ("train", "evaluate"))
    assert len(held.examples(task, 3, "evaluate")) == sum(map(len, sides))


def test_images_are_held_out_with_their_colour_and_copies(tmp_path):
    root = image_folders(tmp_path / "images", "L")
    for index in range(12):
        (folder := root / "new" / ("up" if index % 2 else "down")).mkdir(
            parents=True, exist_ok=True
        )
        picture(folder.name, 500 + index).save(folder / f"{index}.png")
    (root / "new/up/copy.png").write_bytes((root / "lab/up/0.png").read_bytes())
    run = lipfed_flwr.run(data=root, hold_out_sites="each", **IMAGES)
    assert [turn.input_shape[0] for turn in run.task.turns] == [3, 3, 1]
    assert run.counts.count.sum(axis=1).tolist() == [20, 20, 13]
    assert "scored-copy" in {problem["code"] for problem in run.summary["problems"]}
    data, task, _ = opened(data=root, image_size=8, hold_out_sites="new")
    brightness = picture("down", 500).resize((8, 8), 2).convert("L")
    found = data.examples(task, 2, "evaluate").features(np.arange(1), None)
    assert 255 * found[0, 0] == pytest.approx(np.asarray(brightness), abs=1.01)


def test_a_held_out_site_that_lacks_a_column_is_told_which(tmp_path):
    (folder := tmp_path / "sites").mkdir()
    for site, rows in people().groupby("site"):
        lacking = ["site", "age"] if site == "North" else ["site"]
        rows.drop(columns=lacking).to_csv(folder / f"{site}.csv", index=False)
    with pytest.raises(InputError, match=r"North.*'age'"):
        opened(data=folder, label="outcome", hold_out_sites="North")


def test_what_only_a_held_out_site_has():
    table = people()
    table.loc[table["site"] == "North", "sex"] = ["F", "X", "M"] * 40 + ["F"] * (
        (table["site"] == "North").sum() - 120
    )
    table.assign(part=np.where(table["site"] == "North", "test", ["train", "test"] * 180)).to_csv(
        "p.csv", index=False
    )
    settings = {
        "data": "p.csv",
        "label": "outcome",
        "client_column": "site",
        "hold_out_sites": "North",
    }
    data, task, _ = opened(**settings, group_by="sex", split_column="part")
    assert len(data.examples(task, 2, "evaluate")) == (table["site"] == "North").sum()

    table.loc[table["sex"] == "X", "outcome"] = "dead"
    table.to_csv("p.csv", index=False)
    with pytest.raises(StopError) as stop:
        opened(**settings)
    assert [(p.code, p.site) for p in stop.value.problems] == [("unseen-label", "North")]
    assert opened(**settings, accept="unseen-label")[1].labels == ["ill", "well"]


@pytest.mark.parametrize("held", ["North", "each"])
def test_a_person_who_is_at_a_training_site_too_is_told_of(held):
    (table := visits()).to_csv("p.csv", index=False)
    settings = {
        "data": "p.csv",
        "label": "outcome",
        "client_column": "site",
        "id_column": "patient",
    }
    assert "id-at-two-sites" not in opened(**settings, hold_out_sites=held)[2]
    pd.concat([table, table[::3].assign(site="North")]).to_csv("p.csv", index=False)
    assert "id-at-two-sites" in opened(**settings, hold_out_sites=held)[2]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"hold_out_sites": "Nroth"}, "North"),
        ({"hold_out_sites": "North,Süd,West End"}, "hold-out-sites"),
        ({"hold_out_sites": 0.99}, "hold-out-sites"),
        ({"hold_out_sites": "North", "method": "local"}, "local"),
        ({"hold_out_sites": "North", "folds": 2, "fold": 1}, "folds"),
        ({"hold_out_sites": "each", "test_fraction": 0.2}, "test-fraction"),
        ({"hold_out_sites": "each", "evaluate_on": "validation"}, "validation"),
        ({"hold_out_sites": "each", "dp_epsilon": 1}, "hold-out-sites"),
        ({"test_fraction": 0, "split_column": "sex"}, "split-column"),
    ],
)
def test_what_is_unsound_is_refused(settings, named):
    with pytest.raises(InputError, match=named):
        lipfed_flwr.run(data=people(), **TABLE, **settings)


def test_a_model_that_trained_at_a_held_out_site_is_no_start():
    settings = TABLE | {"data": people(), "method": "fedavg", "rounds": 1, "schema_file": "s.toml"}
    with open("s.toml", "w") as file:
        file.write(SCHEMA)
    first = lipfed_flwr.run(**settings)
    with pytest.raises(StopError) as stop:
        lipfed_flwr.run(**settings, start_from=first.path, hold_out_sites="North")
    assert [(p.code, p.site) for p in stop.value.problems] == [("started-on", "North")]


def test_validation_scores_no_held_out_site_and_a_sweep_lists_them_apart():
    settings = TABLE | {"data": people(), "hold_out_sites": "North", "rounds": 1}
    assert lipfed_flwr.run(**settings, evaluate_on="validation").held_out is None
    sweep = lipfed_flwr.compare(**settings, methods="fedavg", seeds=[0])
    [run], [row] = sweep.runs.values(), sweep.comparison.to_dict("records")
    assert row["held_out_accuracy"] == accuracy_of(run, "North") != row["accuracy"]


@pytest.fixture
def nodes(tmp_path):
    (folder := tmp_path / "sites").mkdir()
    table = people(160).assign(site=["A", "B", "C", "D"] * 40)
    for name, rows in table.groupby("site"):
        rows[["age", "outcome"]].to_csv(folder / f"{name}.csv", index=False)
    return [{"data": file} for file in sorted(folder.iterdir())]


@pytest.mark.parametrize("held", ["B", "each"])
def test_nodes_give_the_simulated_figures(held, tmp_path, nodes, ten_people):
    settings = {"label": "outcome", "method": "fedavg", "rounds": 1, "hold_out_sites": held}
    nodes.pop()["data"].unlink()
    deployed = Lab(tmp_path, *nodes).flwr_run(out=tmp_path / "a", **settings)
    simulated = lipfed_flwr.run(data="sites", quiet=True, **settings)
    assert deployed.task == simulated.task
    assert np.array_equal(
        *(run.held_out.evidence.received.correct for run in (deployed, simulated))
    )
    pd.testing.assert_frame_equal(deployed.sites, simulated.sites, atol=1e-3)


def test_a_deployment_resumes_with_each_site_in_its_place(tmp_path, nodes):
    settings = {
        "label": "outcome",
        "method": "fedavg",
        "hold_out_sites": "A",
        "out": tmp_path / "a",
    }
    lab = Lab(tmp_path, *nodes[:3])
    lab.flwr_run(rounds=1, **settings)
    run = lab.flwr_run(resume=tmp_path / "a", rounds=2)
    rows = pd.read_csv(nodes[0]["data"])
    right = run.predict(rows)["prediction"] == rows["outcome"]
    assert run.summary["rounds_completed"] == 2
    assert accuracy_of(run, "A") == pytest.approx(right.mean())


def test_a_secure_sum_without_a_site_needs_that_sites_consent_too(tmp_path, nodes):
    pin_rosters(tmp_path, "ABCD")
    secure = {"secure_aggregation": True, "secure_consent": "part-of-roster"}
    settings = {"label": "outcome", "method": "fedavg", "rounds": 1}
    lab = Lab(tmp_path, nodes[0] | {"secure_aggregation": True}, *(n | secure for n in nodes[1:]))
    for held in ("A", "each"):
        with pytest.raises(RunError, match=r"Client A refused before training.*part-of-roster"):
            lab.flwr_run(out=tmp_path / held, hold_out_sites=held, **settings)
    lab = Lab(tmp_path, *(node | secure for node in nodes))
    run = lab.flwr_run(out=tmp_path / "b", hold_out_sites="A", **settings)
    assert run.settings["secure-aggregation"] and run.held_out.evidence.received.count.sum() == 40


def test_a_node_with_a_privacy_limit_is_not_held_out(tmp_path, nodes):
    (tmp_path / "s.toml").write_text(SCHEMA)
    settings = {"label": "outcome", "method": "fedavg", "rounds": 1, "schema_file": "s.toml"}
    settings |= {"dp_total_epsilon": 1, "dp_model_epsilon": 1}
    lab = Lab(tmp_path, nodes[0] | {"dp_limit": 5}, *nodes[1:3])
    with pytest.raises(RunError, match=r"Client A refused before training.*hold-out-sites"):
        lab.flwr_run(out=tmp_path / "a", hold_out_sites="A", **settings)
    run = lab.flwr_run(out=tmp_path / "b", hold_out_sites="B", **settings)
    assert list(run.summary["privacy"]["spent_by_client"]) == ["A", "C"]
