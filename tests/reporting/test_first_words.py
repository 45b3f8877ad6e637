"""What a report leads with: what was simulated, one picture, and a next step that runs."""

import re
import shlex

import pytest
from made_up import hospitals, scores
from support import TINY

import lipfed_flwr
from lipfed_flwr.cli import main
from lipfed_flwr.config.catalog import DEMONSTRATION, RULE
from lipfed_flwr.reporting.models import threshold_text
from lipfed_flwr.reporting.run import run_document
from lipfed_flwr.reporting.sweep import sweep_document

pytestmark = pytest.mark.usefixtures("ten_people", "no_engine", "no_charts", "no_run_reports")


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
    [({}, ["mixed+adapt"]), ({"class_weight": "balanced"}, ["adapt", "lipfed"])],
)
def test_the_next_step_states_the_rule_follows_it_and_runs(tmp_path, given, methods):
    hospitals().query("site in ('High', 'Low')").to_csv(tmp_path / "t.csv", index=False)
    given = given | {"data": tmp_path / "t.csv", "label": "ill", "client_column": "site"}
    run = lipfed_flwr.run(method="term", rounds=1, out=tmp_path / "my run", **given)
    step = run_document(run).step
    assert RULE in step.text and main([*shlex.split(step.command)[1:], "--seeds", "0"]) == 0
    sweep = lipfed_flwr.load(tmp_path / "my run-compared")
    assert sweep.layout.methods == ["local", "fedavg", *methods]
    assert not sweep.runs[f"{methods[0]}/seed-0"].summary["warnings"]
    assert f"{methods[0]}/seed-0/settings.toml' --test-fraction 0" in str(sweep)


def test_sites_held_out_in_turn_lead_to_a_comparison_and_folds_to_a_fit_on_all_rows(tmp_path):
    hospitals().query("site in ('High', 'Low')").to_csv(tmp_path / "t.csv", index=False)
    given = {"data": tmp_path / "t.csv", "label": "ill", "client_column": "site", "quiet": True}
    run = lipfed_flwr.run(
        method="term", rounds=1, hold_out_sites="each", out=tmp_path / "r", **given
    )
    words = shlex.split(run_document(run).step.command)[1:]
    assert main([*words, "--seeds", "0", "--folds", "2"]) == 0
    sweep = lipfed_flwr.load(tmp_path / "r-compared")
    assert not any(each.task.turns for each in sweep.runs.values())

    document, folds = sweep_document(sweep), sweep.variants[0].first
    found = document.sections["Findings"][0]
    assert len(found.rows) == len(folds.summary["findings"]) > 0
    assert main([*shlex.split(document.step.command)[1:], "--threshold", "0.4"]) == 0
    final = lipfed_flwr.load(tmp_path / "r-compared-final")
    assert final.settings["method"] == "mixed+adapt" and not final.is_tested
    assert "0.4" in threshold_text(final)
    assert shlex.split(run_document(final).step.command)[1:3] == ["export", str(final.path)]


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
