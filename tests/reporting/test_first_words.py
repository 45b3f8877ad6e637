"""What a report leads with: what was simulated, one picture, and a next step that runs."""

import re
import shlex

import numpy as np
import pytest
from made_up import hospitals, scores
from scipy import stats
from support import TINY

import lipfed_flwr
from lipfed_flwr.cli import main
from lipfed_flwr.config.catalog import DEMONSTRATION, RULE
from lipfed_flwr.metrics.analysis import Analysis
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.tally import Tally
from lipfed_flwr.reporting.run import run_document

pytestmark = pytest.mark.usefixtures("ten_people", "no_engine", "no_charts", "no_run_reports")


def test_examples_that_every_client_scores_count_once():
    layout = Layout([*"ABCDE"], ["x", "y"])
    tally = Tally(np.full((5, 2), 100), np.array([[60, 80], *[[80, 80]] * 4]))
    shared = Analysis(Evidence(layout, tally, shares_test=True), 0.02)
    once = stats.binomtest(156, 200).proportion_ci(method="wilson")
    assert shared.pooled["accuracy"][1:] == pytest.approx(tuple(once))
    two = Tally(tally.count[:2], tally.correct[:2])
    pair = Analysis(Evidence(Layout([*"AB"], ["x", "y"]), two), 0.02)
    assert shared.findings.at_clients[0].gap == pytest.approx(pair.findings.at_clients[0].gap)


def test_a_simulation_says_what_it_did(tmp_path, small_sample):
    run = lipfed_flwr.run(**TINY, noise_std="0,0.7,0.2", out=tmp_path, quiet=True)
    document = run_document(run)
    figures = " ".join(re.findall(r"\d[\d.]*\d|\d", document.answer[0]))
    assert figures == "3 0.2 2 0.7 1 600 200 3"  # clients; each level and its client; the images
    assert "--methods fedavg,lipfed " in document.step.command and not run.summary["new_site"]
    assert "patient" not in run._repr_html_() and "images" in document.picture.caption
    run.summary["given"] = []
    assert run_document(run).step.command == DEMONSTRATION


@pytest.mark.parametrize(
    ("given", "methods"),
    [({}, ["mixed+adapt", "lipfed"]), ({"class_weight": "balanced"}, ["adapt", "lipfed"])],
)
def test_the_next_step_states_the_rule_follows_it_and_runs(tmp_path, given, methods):
    hospitals().query("site in ('High', 'Low')").to_csv(tmp_path / "t.csv", index=False)
    given = given | {"data": tmp_path / "t.csv", "label": "ill", "client_column": "site"}
    run = lipfed_flwr.run(method="term", rounds=1, out=tmp_path / "my run", **given)
    step = run_document(run).step
    assert RULE in step.text and main([*shlex.split(step.command)[1:], "--seeds", "0"]) == 0
    sweep = lipfed_flwr.load(tmp_path / "my run-compared")
    assert sweep.layout.methods == ["fedavg", *methods]
    first_choice = sweep.runs[f"{methods[0]}/seed-0"]
    assert not first_choice.summary["warnings"]
    assert shlex.join(["lipfed", "export", str(first_choice.path)]) in str(sweep)


def test_an_audit_of_a_run_adapts_it_to_the_site_that_is_served_worse(tmp_path):
    old, new = (hospitals(seed).query("site in ('Plain', 'Low')") for seed in (0, 1))
    columns = {"label": "ill", "client_column": "site", "quiet": True}
    run = lipfed_flwr.run(method="regression", data=old, out=tmp_path / "run", **columns)
    new.to_csv(tmp_path / "new.csv", index=False)
    summary = lipfed_flwr.audit(run, data=tmp_path / "new.csv", quiet=True).summary
    assert main(shlex.split(summary["next_step"]["command"])[1:]) == 0
    adapted = lipfed_flwr.load(tmp_path / "run-adapted.safetensors")
    assert adapted.site == summary["findings"][0]["client"]


def test_with_many_sites_each_is_a_dot_and_only_hidden_cells_are_not():
    table = scores(4000).assign(hospital=lambda t: t.index % 32)
    is_rare = (table["hospital"] == 0) & (table["died"] == "yes") & (table.index > 200)
    columns = {"label": "died", "client_column": "hospital", "score": "risk"}
    result = lipfed_flwr.audit(table[~is_rare], quiet=True, **columns)
    lead = result._repr_html_().partition("<details>")[0]
    assert lead.count("<circle") == result.subgroups["judged"].sum() < 64
