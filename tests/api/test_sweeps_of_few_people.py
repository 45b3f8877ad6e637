"""`hide-below` in a sweep: what its files give away, and what its figures must not claim."""

import re

import numpy as np
import pandas as pd
import pytest
from test_ten_people import COLUMNS, fitting, small_cells

import lipfed_flwr
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.objectives import is_constant
from lipfed_flwr.metrics.tally import Tally
from lipfed_flwr.reporting.sweep import sweep_document
from lipfed_flwr.reporting.verdict import caveats

pytestmark = pytest.mark.usefixtures("ten_people", "no_charts", "no_run_reports")
SHORT = {"model": "logistic", "rounds": 1, "engine": "local", "quiet": True}


def compare(folder, scored, seeds):
    """Train on the same rows whatever is scored. Every model then flags the rows with a high x."""
    random, died = np.random.default_rng(0), np.arange(300) % 2
    train = {"hospital": [*"ABC"] * 100, "died": died, "x": random.normal(2 * died - 1, 1.5)}
    scored = scored.assign(x=np.where(scored["x"] > 1, 9, -9))
    table = pd.concat([pd.DataFrame(train).assign(part="train"), scored])
    table.fillna("test").to_csv(folder / "data.csv", index=False)
    given = {"data": folder / "data.csv", "split_column": "part", "methods": ["fedavg", "local"]}
    out = folder / f"sweep{len([*folder.iterdir()])}x"
    return lipfed_flwr.compare(out=out, seeds=seeds, **COLUMNS | SHORT | given)


def test_no_hidden_count_can_be_worked_out_from_a_sweep(tmp_path):
    """Intervals over several seeds use the exact halves, and the docs say that they give a hint."""

    def publish(*counts):
        sweep = compare(tmp_path, small_cells(*counts), seeds=[0])
        files = ["comparison.csv", "report.html", *sorted(sweep.path.glob("tables/*"))]
        text = str(sweep) + "".join((sweep.path / file).read_text() for file in files)
        text = re.sub(r'base64,[^"]*|frame-\w+', "", text.replace(sweep.path.name, ""))
        return np.array(re.findall(r"\d+\.?\d*(?:e-\d+)?", text), float)

    alike = {(1, 4, 3), (2, 7, 1)}
    assert fitting(publish, (2, 4, 3), alike | {(3, 4, 3)}) == alike


def test_a_sweep_that_sees_no_death_says_so_and_makes_no_figure_of_the_survivors(tmp_path):
    scored = small_cells(2, 4, 3)
    scored = pd.concat(
        [scored.query("died == 0"), scored.query("died == 1").groupby("hospital").head(8)]
    )
    sweep = compare(tmp_path, scored, seeds=[0])
    joining = pd.read_csv(sweep.path / "tables/joining.csv")
    assert joining[["accuracy_alone", "balanced_accuracy_alone"]].isna().all(axis=None)
    assert not is_constant(sweep.variants[0].first.evidence)  # it finds the deaths
    assert sweep.differences["seeds"].tolist() == [1]
    assert "hide-below" in sweep_document(sweep).answer[0]
    assert re.search(r"\bA\b.*\bB\b.*\bC\b", " ".join(caveats(sweep.variants)))


def test_a_site_has_no_accuracy_over_folds_if_one_of_them_hides_its_deaths():
    layout = Layout(["A", "B"], ["0", "1"])
    counts = [np.array([[100, deaths], [100, 10]]) for deaths in (10, 9)]
    first, second = (Evidence(layout, Tally(n, n * [1, 0]), hide_below=10).tally for n in counts)
    accuracy = Evidence(layout, first + second, hide_below=10).counts.client_accuracy
    assert accuracy == pytest.approx([np.nan, 200 / 220], nan_ok=True)
