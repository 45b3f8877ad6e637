"""Many small sites: what counts in the sums over them, and what those sums may not tell."""

import numpy as np
import pandas as pd
import pytest
from lab import Lab
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import lipfed_flwr
from experiments.sites.audit_targets import layout_of, measure
from experiments.sites.many_clients import crowd
from lipfed_flwr.metrics.analysis import Analysis
from lipfed_flwr.metrics.counting import count_rows
from lipfed_flwr.metrics.evidence import Evidence

pytestmark = pytest.mark.usefixtures("ten_people", "no_charts", "no_waiting")
COLUMNS = {"label": "y", "client_column": "site", "quiet": True}


def patients(sites=40, rows=30):
    random = np.random.default_rng(0)
    x = random.normal(size=sites * rows)
    table = {"site": [f"s{k}x" for k in np.repeat(range(sites), rows)], "x": x}
    table |= {"sex": random.choice(["F", "M"], len(x))}
    return pd.DataFrame(table | {"y": (random.random(len(x)) < expit(2 * x)).astype(int)})


def test_an_audit_counts_hidden_cells_in_its_sums_and_shows_none():
    table = patients().assign(risk=lambda t: expit(2 * t["x"]))
    result = lipfed_flwr.audit(table, score="risk", group_by="sex", **COLUMNS)
    right, summary = (table["risk"] >= 0.5) == table["y"], result.summary
    by_site = right.groupby(table["site"]).mean()
    assert summary["accuracy"] == pytest.approx(by_site.mean(), abs=0.005)
    assert summary["worst_tenth_accuracy"] == pytest.approx(by_site.nsmallest(4).mean(), abs=0.02)
    groups = [each["value"] for each in summary["pooled_groups"].values()]
    assert groups == pytest.approx([*right.groupby([table["y"], table["sex"]]).mean()], abs=0.01)
    auc = roc_auc_score(table["y"], table["risk"])
    assert summary["pooled"]["auc"]["value"] == pytest.approx(auc, abs=0.01)
    is_hidden = table.groupby(["site", "y", "sex"], sort=False).size().lt(10).sum()
    assert result.subgroups["tpr"].isna().sum() == is_hidden
    assert "s1x" not in str(result) + (result._repr_html_())


def test_a_simulated_run_has_the_figures_of_its_test_rows_in_every_round(tmp_path):
    table = patients().assign(part=lambda t: np.where(t.index % 30 < 8, "test", "train"))
    settings = {"method": "fedavg", "rounds": 2, "engine": "local", "split_column": "part"}
    run = lipfed_flwr.run(data=table, out=tmp_path / "run", **settings | COLUMNS)
    test = table[table["part"] == "test"]
    right = run.predict(test)["prediction"].astype(int).to_numpy() == test["y"]
    by_site = right.groupby(test["site"]).mean()
    assert run.summary["accuracy"] == pytest.approx(by_site.mean(), abs=0.004)
    assert run.summary["worst_tenth_accuracy"] == pytest.approx(
        by_site.nsmallest(4).mean(), abs=0.01
    )
    assert run.rounds[["accuracy", "accuracy_spread", "worst_group_tpr"]].notna().all(axis=None)
    assert run.subgroups["tpr"].isna().all()
    assert run.sites["value"].isna().all()
    assert "s1x" not in str(run)

    def audit(rows):
        new = table.assign(
            site="new", x=table["x"] + 0.01, y=np.where(table.index < rows, 2, table["y"])
        )
        return lipfed_flwr.audit(run, data=new, quiet=True).subgroups["count"].sum()

    assert audit(rows=3) == len(table) - 3  # a rare label is left out, as in a run
    with pytest.raises(lipfed_flwr.InputError, match="2"):
        audit(rows=30)


@pytest.mark.parametrize("limit", [10, 0])
def test_equal_sites_show_no_gap_and_unequal_ones_do(limit):
    assert measure(lambda random: crowd(random, limit, sites=60), 60)["any gap"] <= 0.1
    unequal = measure(lambda random: crowd(random, limit, sites=100, spread=0.15), 20)
    assert unequal["spread found"] == 1
    assert unequal["spread covered"] >= 0.8


def told(cells, with_small=True):
    """Return all that an analysis says of cells of (site, group, rows, wrong ones)."""
    rows = [(k, g, g // 2 ^ (i < wrong)) for k, g, n, wrong in cells for i in range(n)]
    layout = layout_of(max(cell[0] for cell in cells) + 1, 2, 2)
    tally = count_rows(layout, *np.transpose(rows), fewest=10, with_small=with_small)
    analysis = Analysis(Evidence(layout, tally, 20, 10), 0.02)
    sites = pd.DataFrame(analysis.site_rows()).dropna().to_numpy().tolist()
    return analysis.summary(), sites, str([analysis.category_rows(), analysis.subgroup_columns()])


SMALL = [(k, g, 4, (k + g) % 3) for k in range(30) for g in (0, 2)]


def test_a_total_less_the_shown_parts_gives_no_hidden_cell():
    """Site 0 alone has hidden people in group 1, beside a cell that site 1 shows."""
    shown = [*SMALL, (1, 1, 25, 12)]
    others = [told([*shown, (0, 1, rows, wrong)]) for rows, wrong in ((0, 0), (3, 1), (9, 9))]
    assert others[0] == others[1] == others[2]
    assert others[0][0]["accuracy"] is not None


def test_a_pool_whose_parts_are_all_as_large_as_can_be_hidden_stays_back():
    one, other = (told([*SMALL, (0, 1, 9, wrong), (1, 1, 9, 3)]) for wrong in (0, 9))
    assert one == other


def test_few_errors_in_a_pool_look_like_another_number():
    def pool(wrong):
        return told([*SMALL, (0, 1, 6, wrong), (1, 1, 7, 0)])

    assert pool(1) == pool(2) != pool(3)


def test_a_site_in_the_pool_gives_no_total_of_its_own():
    """Its four and six people of one label would be pooled by label at a node."""
    cells = [*SMALL, *((k, 1, 6, 3) for k in range(30))]
    assert told(cells, with_small=False)[1]
    assert not told(cells)[1]


def test_few_sites_with_hidden_cells_are_in_no_sum():
    cells = [(k, g, 20, 5) for k in range(30) for g in (0, 2)]
    assert told([*cells, (0, 1, 6, 0), (1, 1, 7, 0)]) == told([*cells, (0, 1, 6, 6), (1, 1, 7, 5)])


def test_nodes_send_no_hidden_cell(tmp_path):
    nodes = [{"data": tmp_path / f"{k}.csv", "site": f"s{k}x"} for k in range(20)]
    for node, (_, rows) in zip(nodes, patients(sites=20).groupby("site"), strict=True):
        rows.drop(columns="site").to_csv(node["data"], index=False)
    lab = Lab(tmp_path, *nodes)
    settings = {"dataset": "table", "method": "fedavg", "rounds": 1, "secure_aggregation": False}
    run = lab.flwr_run(label="y", out=tmp_path / "run", **settings)
    assert not [name for name in run.evidence.received.arrays() if name.startswith("small")]
    assert run.summary["accuracy"] is None


def test_a_sweep_compares_the_figures_of_all_sites_together(tmp_path):
    settings = {"methods": ["local", "fedavg"], "seeds": [0], "rounds": 1, "engine": "local"}
    sweep = lipfed_flwr.compare(data=patients(sites=24), out=tmp_path / "s", **settings | COLUMNS)
    alone, joined = (run.summary for run in sweep.runs.values())
    for metric in ("accuracy", "accuracy_spread", "worst_tenth_accuracy", "worst_group_tpr"):
        assert [*sweep.summary[metric]] == [alone[metric], joined[metric]]
        assert sweep.differences[metric].item() == pytest.approx(alone[metric] - joined[metric])
    assert "s1x" not in str(sweep)
