"""`hide-below` on scored rows: what a site sends, and what can be worked out from shareable files."""

import re
import stat
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from lab import Lab
from made_up import scores
from sklearn.metrics import roc_auc_score

import lipfed_flwr
from lipfed_flwr import InputError
from lipfed_flwr.metrics.counting import count_rows
from lipfed_flwr.metrics.hiding import merged, shown
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.tally import Tally, standard_edges
from lipfed_flwr.storage.stored_run import JoinedFolds

pytestmark = pytest.mark.usefixtures("ten_people", "no_charts", "no_waiting")
COLUMNS = {"label": "died", "client_column": "hospital"}
OF_RISKS = ["calibration_slope", "calibration_intercept", "brier", "expected_auc", "net_benefit"]
OF_RISKS += ["npv", "selection_rate"]
SHAREABLE = ("summary.json", "subgroups.csv", "sites.csv", "categories.csv", "report.html")


def audit(table, **settings):
    return lipfed_flwr.audit(table, quiet=True, **COLUMNS | {"score": "risk"} | settings)


def small_cells(wrong, few, few_right):
    """A has 37 deaths, of which `wrong` are missed, and C has `few`. An x over 1 is flagged."""
    x = {
        ("A", 1): [0.9999] * wrong + [1.0001] * (9 - wrong) + [*np.linspace(1.5, 3, 28)],
        ("B", 1): np.linspace(-0.95, 3, 60),
        ("C", 1): [2] * few_right + [0] * (few - few_right),
    } | {(site, 0): np.linspace(-3, 1.93, 50 + k) for k, site in enumerate("ABC")}
    rows = [(site, died, value) for (site, died), values in x.items() for value in values]
    return pd.DataFrame(rows, columns=["hospital", "died", "x"])


def published(result, *more):
    """Every number in the terminal and in the shareable files, but for names and times."""
    text = str(result) + "".join((result.path / name).read_text() for name in SHAREABLE)
    text = re.sub(r'"run_id".*|base64,[^"]*|frame-\w+', "", text.replace(result.path.name, ""))
    numbers = [float(n) for n in re.findall(r"\d+\.?\d*(?:e-\d+)?", text)]
    return np.nan_to_num([*numbers, *np.ravel(more)])


def fitting(publish, truth, candidates):
    """Search for the hidden counts: return those that would have given all the same numbers."""
    seen, others = publish(*truth), {each: publish(*each) for each in candidates}
    return {
        each
        for each, numbers in others.items()
        if numbers.shape == seen.shape and np.allclose(numbers, seen, rtol=1e-4, atol=0)
    }


@pytest.mark.parametrize("limit", [10, 0])
def test_no_hidden_count_can_be_worked_out_from_an_audit(tmp_path, limit):
    def publish(*counts):
        table = small_cells(*counts).assign(risk=lambda t: 1 / (1 + np.exp(-t["x"])))
        out = tmp_path / f"audit{len([*tmp_path.iterdir()])}x"
        return published(audit(table, threshold=1 / (1 + np.exp(-1)), hide_below=limit, out=out))

    at_c = {(2, few, right) for few, right in ((0, 0), (1, 0), (4, 2), (4, 3), (5, 3), (9, 9))}
    found = fitting(publish, (2, 4, 3), at_c | {(wrong, 4, 3) for wrong in range(5)})
    assert found == (at_c | {(1, 4, 3)} if limit else {(2, 4, 3)})


@pytest.mark.parametrize("limit", [10, 0])
def test_no_hidden_count_can_be_worked_out_from_the_figures_of_risks(limit):
    """Riga has a ward with few deaths, and at B the model is sure of every case and misses a few."""
    random = np.random.default_rng(0)
    table = scores(900).query("hospital != 'Oslo'").assign(ward="large")
    sure = pd.DataFrame({"hospital": "B", "ward": "large", "died": ["yes", "no"] * 40})
    doubt = random.uniform(1e-5, 1e-4, 80)

    def publish(few, risk, missed):
        small = pd.DataFrame({"died": ["yes"] * few + ["no"] * 20, "risk": risk})
        is_flagged = (sure["died"] == "yes") & (sure.index >= 2 * missed)
        parts = (
            small.assign(hospital="Riga", ward="small"),
            sure.assign(risk=abs(is_flagged - doubt)),
        )
        sites = audit(pd.concat([table, *parts]), group_by="ward", hide_below=limit).sites
        figures = sites[sites["metric"].isin(OF_RISKS) & sites["client"].isin(["B", "Riga"])]
        assert figures.query("client == 'Riga'")["value"].notna().sum() == len(OF_RISKS)
        return np.nan_to_num(figures[["value", "low", "high"]].to_numpy())

    alike = {(1, 0.2, 2), (9, 0.2, 2), (3, 0.9, 2), (3, 0.2, 1)}
    assert fitting(publish, (3, 0.2, 2), alike | {(3, 0.2, 3)}) == (alike if limit else set())


@pytest.mark.parametrize("limit", [10, 0])
def test_no_hidden_count_can_be_worked_out_from_a_run(tmp_path, limit):
    random = np.random.default_rng(0)
    died = np.arange(300) % 2
    train = {"hospital": [*"ABC"] * 100, "died": died, "x": random.normal(2 * died - 1, 1.5)}

    def run(counts, **more):
        table = pd.concat([pd.DataFrame(train).assign(part="train"), small_cells(*counts)])
        table.fillna("test").to_csv(tmp_path / "data.csv", index=False)
        settings = {"method": "fedavg", "model": "logistic", "rounds": 2, "engine": "local"}
        settings |= {"split_column": "part", "positive": "1", "hide_below": limit, "quiet": True}
        out = tmp_path / f"run{len([*tmp_path.iterdir()])}x"
        return lipfed_flwr.run(data=tmp_path / "data.csv", out=out, **COLUMNS | settings | more)

    def publish(*counts):
        result = run(counts, threshold=cut)
        return published(result, result.rounds.drop(columns="seconds").to_numpy(float))

    first = run((2, 4, 3))
    cut = float(first.predict(pd.DataFrame({"x": [1.0]})).iloc[0, -1])
    others = {(1, 4, 3), (2, 7, 1)}
    assert fitting(publish, (2, 4, 3), others) == (others if limit else set())
    if limit:  # two folds of 1 or 2 errors each must not add up to the exact 4
        assert JoinedFolds([first, first]).counts.correct[0, 1] == 2 * first.counts.correct[0, 1]
        assert not any(stat.S_IMODE(p.stat().st_mode) & 0o77 for p in private(first.path))


def private(folder):
    return [folder, *(p for p in folder.rglob("*") if p.is_file() and p.stat().st_size)]


@pytest.mark.parametrize("fewest", [5, 10, 11])
def test_every_few_right_or_wrong_answers_look_like_another_number(fewest):
    for count in range(fewest, 45):
        right = np.arange(count + 1)
        layout = Layout(list(map(str, right)), ["only"])
        told = shown(Tally(0 * right[:, None] + count, right[:, None]), layout, fewest).correct[
            :, 0
        ]
        few, alike = np.minimum(right, count - right), Counter(told)
        assert all(alike[each] > 1 for each in told[(few > 0) & (few < fewest)])
        assert abs(told - right).max() <= 1 and (told == right)[(few == 0) | (few > fewest)].all()


@pytest.mark.parametrize("labels", [2, 4])
def test_a_site_counts_people_and_not_rows(labels):
    random, layout = (
        np.random.default_rng(0),
        Layout(["A"], [*"abcd"][:labels], {"ward": [*"wxyz"]}),
    )
    sizes = np.array([35, 9, 4, 0, 60, 12, 3, 0, 9, 9, 0, 0, 25, 1, 0, 0][: 4 * labels])
    people = np.repeat(np.arange(sizes.sum()), 5)
    groups = np.repeat(np.arange(len(sizes)), sizes)[people]
    risks = random.dirichlet(np.ones(labels), sizes.sum())[people]
    rows = 0 * groups, groups, risks.argmax(axis=1), risks, people
    sent = count_rows(layout, *rows, fewest=10, edges=standard_edges())
    assert (sent.count[0] == 5 * sizes * (sizes >= 10)).all() and sent.repeats is None
    # 9 + 4 is sent. 9 + 9 would tell both, and so is pooled with the 3 and the 1.
    assert sent.rest[0, :, 0].tolist() == ([65, 0, 0] if labels == 2 else [65, 0, 0, 0, 110])
    for bins in (sent.bins, sent.rival_bins)[: labels // 2]:
        assert bins[bins > 0].min() >= 50
    assert labels > 2 or (sent.score_sums[0] > 0).tolist() == [True, False, False, False]


def test_bins_merge_from_below_and_a_short_end_joins_the_last():
    rows = np.array([[4, 0, 6, 30, 0, 3, 8, 2]])
    bins, spreads = merged(rows, rows, 10)
    assert bins.tolist() == [[0, 10, 0, 30, 0, 0, 13, 0]] and spreads[0, [1, 3]].tolist() == [10, 0]


@pytest.mark.parametrize("rows", [300, 1200])
def test_a_sites_auc_is_that_of_all_its_rows(rows):
    table = scores(rows, women=0.3).assign(ward=np.arange(rows) % 7)
    table["risk"] = 0.5 + (table["risk"].round(2) - 0.5) / 100  # ties, and few standard bins
    result = audit(table, group_by="sex,ward")
    found = result.sites.query("metric == 'auc'").set_index("client")["value"]
    for site, own in table.groupby("hospital"):
        assert found[site] == pytest.approx(roc_auc_score(own["died"], own["risk"]), abs=0.002)


def test_nodes_hide_whatever_the_server_asks_and_as_a_local_audit_does(tmp_path):
    table = scores(1500, shift=1.0, women=0.5).assign(person=lambda t: t.index)
    rare = table[table["hospital"] == "Riga"].head(6)
    rare = rare.assign(person=rare["person"] + 9000).loc[rare.index.repeat(4)]
    table = pd.concat([table, rare[:16].assign(sex="Rarity"), rare[16:].assign(died="Oddity")])
    table.to_csv(tmp_path / "all.csv", index=False)
    settings = COLUMNS | {"score": "risk", "group_by": "sex", "id_column": "person"}
    nodes = [
        {"data": tmp_path / "all.csv", "site": site, "client_column": "hospital"}
        for site in table["hospital"].unique()
    ]
    lab = Lab(tmp_path, *nodes)
    deployed = lab.flwr_run(out=tmp_path / "a", hide_below=0, **settings)
    local = audit(table, **settings)
    assert not re.search("Rarity|Oddity", "".join(lab.replies) + local._page + deployed._page)
    for name in ("subgroups", "sites", "categories"):
        pd.testing.assert_frame_equal(getattr(deployed, name), getattr(local, name))
    assert deployed.summary["findings"][0]["cause"] == "threshold"
    assert stat.S_IMODE((tmp_path / "site-Riga").stat().st_mode) == 0o700


def test_too_few_people_stop_an_audit():
    table = scores(600).assign(person=lambda t: t.index)
    nine = table.assign(person=table["person"].where(table["hospital"] != "Riga", table.index % 9))
    with pytest.raises(InputError, match="Riga"):
        audit(nine, id_column="person")
    with pytest.raises(InputError, match="hide-below"):
        audit(table.assign(died=table.index < 9))
    with pytest.raises(InputError, match="'person'"):
        audit(table, group_by="person")


def test_a_folder_that_was_there_keeps_its_mode_and_gets_private_files(tmp_path):
    tmp_path.chmod(0o755)
    folder, *files = private(audit(scores(300), out=tmp_path).path)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o755
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}


def test_a_site_whose_deaths_are_hidden_has_no_accuracy_and_lifts_no_other():
    table = scores(2000)
    others = table[table["hospital"] != "Riga"]
    riga = pd.DataFrame({"hospital": "Riga", "died": ["yes"] * 8 + ["no"] * 32})
    riga["risk"] = np.linspace(0.01, 0.4, 40)[::-1]  # 80% right, and 100% of the survivors
    found = audit(pd.concat([others, riga]))
    accuracy = found.sites.query("metric == 'accuracy'").set_index("client")["value"]
    assert np.isnan(accuracy["Riga"])
    is_right = (others["risk"] >= 0.5) == (others["died"] == "yes")
    assert found.summary["pooled"]["accuracy"]["value"] == pytest.approx(is_right.mean())


def test_a_site_whose_accuracy_lacks_a_hidden_label_is_named():
    labels = np.repeat([*"abcabc"], [30, 30, 30, 30, 30, 4])
    table = pd.DataFrame({"hospital": np.repeat(["Bern", "Riga"], [90, 64]), "died": labels})
    result = audit(
        table.assign(said=np.where(table.index < 150, labels, "a")), score=None, prediction="said"
    )
    assert result.sites.query("metric == 'accuracy'")["value"].tolist() == [1, 1]
    [line] = (line for line in result.summary["answer"] if "accuracy" in line)
    assert "Riga" in line and "Bern" not in line
