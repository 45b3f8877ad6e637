"""`hide-below` in a sweep: what its files give away, and what its figures must not claim."""

import re

import numpy as np
import pandas as pd
import pytest
from test_ten_people import COLUMNS, fitting, small_cells

import lipfed_flwr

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
