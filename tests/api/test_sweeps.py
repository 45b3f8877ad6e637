"""Grids, runs that are not repeated, and settings of one method's own."""

import shutil
from pathlib import Path

import pytest
from support import CHECKOUT, contents, flags, model_bytes

import lipfed_flwr
from lipfed_flwr import InputError, Method
from lipfed_flwr.cli import main
from lipfed_flwr.metrics.intervals import holm
from lipfed_flwr.reporting.figures import against_varied

pytestmark = [pytest.mark.usefixtures("no_charts", "no_run_reports"), pytest.mark.timeout(120)]


def test_a_grid_trains_each_distinct_run_once_and_tests_it_once(table, capsys):
    table["rounds"] = 1
    vary = ["--vary", "term-tilt=1,30", "--vary", "afl-step=0.01,1"]
    words = ["compare", *flags(table), "--methods", "fedavg,term,afl", "--min-subgroup-size", "1"]
    assert main([*words, *vary, "--seeds", "0,1", "--out", "s"]) == 0
    assert capsys.readouterr().out.count("Training ") == 2 * (1 + 2 + 2)
    sweep = lipfed_flwr.load("s")
    assert len(sweep.comparison) == 24 and sweep.comparison["same_as"].isna().sum() == 10
    assert len(sweep.differences) == 8 and set(sweep.summary["seeds"]) == {2}
    raw = {each.variant.name: each.discrepancy.p_value for each in sweep.paired}
    adjusted = {each.variant.name: each.p_value for each in sweep.paired}
    assert len(raw) == 4
    assert list(adjusted.values()) == pytest.approx(holm(list(raw.values())), nan_ok=True)
    assert str(sweep).count("With fedavg") == 1

    name = "term/term-tilt=30/afl-step=1/seed-1"
    alone = lipfed_flwr.run(method="term", term_tilt=30, afl_step=1, seed=1, **table)
    assert model_bytes(sweep.runs[name].path) == model_bytes(alone.path)
    assert model_bytes(Path("s", name)) == model_bytes(alone.path)

    panel = against_varied(sweep.variants).axes[0]
    [line] = [line for line in panel.lines if line.get_label() == "1"]
    means = sweep.comparison.query("method == 'term'").groupby("term-tilt")["accuracy"].mean()
    assert line.get_xydata().T.tolist() == [[1, 30], pytest.approx(means.tolist())]

    capsys.readouterr()
    more = ["--vary", "afl-step=0.5,1,0.01", "--vary", "term-tilt=1,30"]
    assert main(["compare", "--resume", "s", *more]) == 0
    assert capsys.readouterr().out.count("Training ") == 2


class ReadsTolerance(Method):
    def loss_term(self, step):
        return self.turn.settings.tolerance * step.logits.square().mean()


def test_a_users_method_is_trained_for_each_value_of_a_built_in_setting(table):
    runs = lipfed_flwr.compare(
        methods=[ReadsTolerance], seeds=[0], vary="tolerance=0,5", **table
    ).runs
    assert len({model_bytes(run.path) for run in runs.values()}) == 2


def test_a_method_keeps_its_own_settings_and_what_follows_from_them(table):
    Path("own.toml").write_text("[method-settings.lipfed]\nlipfed-preset = 'paper'\n")
    own = {"fedavg": {"learning_rate": 0.3}}
    lipfed_flwr.compare("own.toml", seeds=[0], method_settings=own, out="s", **table)
    later = ["--methods", "fedavg,lipfed,term+lipfed", "--rounds", "3"]
    later += ["--method-settings", "term+lipfed.lipfed-preset=paper"]
    assert main(["compare", "--resume", "s", *later]) == 0
    sweep = lipfed_flwr.load("s")
    found = [(r.settings["learning-rate"], r.settings["tolerance"]) for r in sweep.runs.values()]
    assert found == [(0.3, 0.18), (0.05, 0.01), (0.05, 0.01)] and not sweep.failures
    alone = lipfed_flwr.run(method="fedavg", learning_rate=0.3, **table | {"rounds": 3})
    assert model_bytes(alone.path) == model_bytes(sweep.runs["fedavg/seed-0"].path)
    assert "fedavg has learning-rate=0.3" in Path("s/report.html").read_text()

    before = contents(Path("s"))
    with pytest.raises(InputError, match=r"was 0\.3 and is now 0\.2 for fedavg"):
        lipfed_flwr.compare(resume="s", method_settings="fedavg.learning-rate=0.2")
    assert contents(Path("s")) == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--vary rounds=1,2 --vary rounds=3", "names rounds twice"),
        ("--method-settings learning-rate=1", "needs a method, a setting and a value"),
        ("--method-settings afl.rounds=1", "not among the methods"),
        ("--method-settings fedavg.split-seed=1", "on the same rows"),
        ("--method-settings fedavg.tolerance=1", "fedavg cannot have a tolerance"),
        ("--method-settings fedavg.rounds=0", "Bad value for rounds"),
        ("--method-settings fedavg.rounds=1 --vary rounds=1,2", "not both"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(words, message, table, capsys):
    assert main(["compare", "--out", "s", *words.split()]) == 2
    assert message in capsys.readouterr().err and not Path("s").exists()


def test_a_sweep_of_the_first_release_gains_a_value(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(CHECKOUT / "tests/formats/1-sweep", tmp_path / "stored"))
    sweep = lipfed_flwr.compare(resume="sweep", vary="tolerance=0.05,0.1", quiet=True)
    assert not sweep.failures and len({run.path for run in sweep.runs.values()}) == 10


def test_a_sweep_warns_if_only_some_of_its_runs_were_given_more_rounds(table, capsys):
    lipfed_flwr.compare(methods="fedavg", seeds=0, out="s", **table | {"rounds": 1})
    lipfed_flwr.compare(resume="s", rounds=2)
    assert "schedule" not in capsys.readouterr().out
    lipfed_flwr.compare(resume="s", methods="fedavg,term")
    assert "schedule" in capsys.readouterr().out
