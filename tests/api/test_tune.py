"""`lipfed tune`: equal trials, no test rows, and the same result after an interruption."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pandas as pd
import pytest
from pydantic import BaseModel
from support import QUIET, contents, flags, pixels

import lipfed_flwr
from lipfed_flwr import InputError, Method, RunError, Search, Task
from lipfed_flwr.api.sweeps.trials import propose
from lipfed_flwr.cli import main
from lipfed_flwr.config import catalog
from lipfed_flwr.config.options import own_fields
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.config.search import Range, ranges_of
from lipfed_flwr.data.layouts import layout_of
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.objectives import is_constant, score
from lipfed_flwr.metrics.tally import Tally
from lipfed_flwr.storage.sweep_layout import Trial

pytestmark = [pytest.mark.usefixtures("no_charts", "no_run_reports"), pytest.mark.timeout(120)]


@pytest.fixture
def short(table):
    return table | {"rounds": 1, "min_subgroup_size": 1, "seeds": [0], "quiet": True}


def test_equal_trials_then_the_best_on_test_data_and_the_same_after_a_stop(short):
    search = short | {"methods": "fedavg,term+fedprox", "trials": 6, "fedprox_mu": 0.5}
    sweep = lipfed_flwr.tune(out="whole", **search)
    trials = pd.read_csv("whole/tables/trials.csv")
    ours, theirs = (each for _, each in trials.groupby("method"))
    assert len(ours) == len(theirs) == 6 and "fedprox-mu" not in trials
    assert ours["learning-rate"].tolist()[:5] == theirs["learning-rate"].tolist()[:5]
    assert theirs["term-tilt"].iloc[0] == 1 and theirs["term-tilt"].nunique() == 6
    for method, tried in trials.query("status != 'constant'").groupby("method"):
        best, run = tried.loc[tried["objective"].idxmax()], sweep.runs[f"{method}/seed-0"]
        assert best["status"] == "chosen" and run.summary["evaluated_on"] == "test"
        assert (run.settings["learning-rate"], run.settings["fedprox-mu"]) == (
            best["learning-rate"],
            0.5,
        )
        trial = lipfed_flwr.load(f"whole/trials/{method}/trial-{best['trial']}/seed-100")
        sites = trial.sites.query("metric == 'balanced_accuracy'")["value"]
        assert best["objective"] == pytest.approx((sites.mean() + sites.min()) / 2)
    assert "What tuning chose" in Path("whole/report.html").read_text()

    def stop(run, round, metrics):
        if "fedavg/trial-4" in run.path.as_posix():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        lipfed_flwr.tune(out="cut", on_round=stop, **search)
    assert main(["tune", "--resume", "cut"]) == 0
    for file in ("comparison.csv", "tables/trials.csv", "term+fedprox/seed-0/model.safetensors"):
        assert Path("cut", file).read_bytes() == Path("whole", file).read_bytes()

    before = contents(Path("cut"))
    for change in ({"trials": 7}, {"objective": "auc"}, {"learning_rate": 0.05}, {"split_seed": 1}):
        with pytest.raises(InputError, match="holds a search with other settings"):
            lipfed_flwr.tune(resume="cut", **change)
    assert contents(Path("cut")) == before
    lipfed_flwr.compare(resume="cut", methods="fedavg,term+fedprox,afl", quiet=True)
    grown = lipfed_flwr.tune(resume="cut", seeds=[0, 1], quiet=True)
    assert len(grown.runs) == 6 and "disadvantage: afl." in " ".join(str(grown).split())


def test_no_trial_trains_or_scores_on_a_row_that_any_seed_tests_on(short):
    """Each row's age is its number, so the examples that a run got tell which rows they are."""
    pd.read_csv("p.csv").assign(age=range(90)).to_csv("p.csv", index=False)
    sweep = lipfed_flwr.tune(methods="fedavg", trials=1, out="t", **short | {"seeds": [0, 1, 2]})
    trial = lipfed_flwr.load("t/trials/fedavg/trial-1/seed-100")

    def rows(run, split, **changes):
        data = open_data(resolve_settings(run.settings | changes), QUIET)
        each = (pixels(data.examples(trial.task, k, split))[:, 0].tolist() for k in range(3))
        return {value for values in each for value in values}

    seen = rows(trial, "train") | rows(trial, "evaluate")
    for run in sweep.runs.values():
        tested = rows(run, "evaluate")
        assert not tested & seen and len(tested | seen) == 90
    assert rows(run, "evaluate", **{"split-seed": "auto"}) & rows(trial, "evaluate")


class Fragile(Method):
    class Options(BaseModel):
        mood: Annotated[Literal["calm", "wild", "refused"], Search()] = "calm"

    @classmethod
    def check(cls, settings, task, warn):
        if settings.fragile_mood == "refused":
            raise InputError("Not in that mood.")

    def loss_term(self, step):
        if Path("disk-is-full").exists():
            raise OSError(28, "No space left on device")
        return step.losses.sum() * np.nan if self.options.mood == "wild" else None


def test_a_diverging_or_refused_trial_fails_but_a_full_disk_costs_none(short, monkeypatch):
    moods = iter(["wild", "refused"])
    monkeypatch.setattr(
        "lipfed_flwr.api.sweeps.trials.propose", lambda *_: {"fragile-mood": next(moods)}
    )
    search = short | {"methods": ["fedavg", Fragile], "trials": 3, "learning_rate": 1, "out": "t"}
    Path("disk-is-full").touch()
    with pytest.raises(RunError, match="lipfed tune --resume"):
        lipfed_flwr.tune(**search)
    Path("disk-is-full").unlink()
    sweep = lipfed_flwr.tune(**search)
    assert sweep.trials["status"].tolist() == ["chosen", "chosen", "failed", "failed"]
    diverged, refused = sweep.trials["error"].dropna()
    assert "not finite" in diverged and refused == "Not in that mood." and not sweep.failures


def evidence(correct, count=((930, 70), (930, 70))):
    task = Task(clients=["a", "b"], labels=["0", "1"], groups=["0", "1"], input_shape=(1,))
    return Evidence(layout_of(task, None), Tally(np.array(count), np.array(correct)), 100)


def test_a_constant_model_loses_even_where_the_rare_label_is_too_small_to_judge():
    constant, useful = evidence([[930, 0], [930, 0]]), evidence([[837, 35], [837, 21]])
    for fooled in ("accuracy", "worst-subgroup-tpr"):
        assert score(fooled, constant) > score(fooled, useful)
    assert score("balanced", constant) == 0.5
    assert score("balanced", useful) == pytest.approx((0.65 + 0.6) / 2)
    assert is_constant(constant) and is_constant(evidence([[930, 0], [0, 70]]))
    assert not is_constant(useful)
    assert score("balanced", evidence([[900, 0], [0, 0]], count=[[900, 0], [0, 200]])) == 0.5
    assert score("subgroup-discrepancy", evidence([[930, 0], [837, 0]])) == pytest.approx(-0.1)


def test_a_constant_trial_is_not_chosen_though_it_scores_best(short):
    tuning = lipfed_flwr.tune(methods="fedavg", trials=1, **short).tuning
    tuning.tried["fedavg"] = [
        Trial(values={"rounds": 1}, score=0.93, is_constant=True),
        Trial(values={"rounds": 2}, score=0.8),
    ]
    assert tuning.chosen("fedavg") == {"rounds": 2}


def test_the_sampler_learns_where_the_best_value_lies():
    ranges, tried = {"x": Range(values=[1e-4, 100.0], log=True)}, []
    for _ in range(30):
        values = propose(ranges, tried, seed=0)
        tried.append(Trial(values=values, score=-abs(np.log10(values["x"]) - 1) / 5))
    # Drawn at random, the median distance would be two powers of ten.
    assert np.median([-5 * trial.score for trial in tried[15:]]) < 0.7


@pytest.mark.parametrize("method", catalog.METHODS)
def test_a_built_in_method_has_ranges_that_hold_its_defaults_and_that_it_accepts(method):
    ranges, defaults = ranges_of(method, 0.05), resolve_settings({}).as_table()
    assert len(ranges) > 1 or not own_fields(method) or method in catalog.EXACT
    for name, each in ranges.items():
        assert defaults[name] in each
        assert [resolve_settings({name: v}).as_table()[name] for v in each.values] == each.values


def test_a_runs_own_file_does_not_fix_its_defaults(short, table):
    run = lipfed_flwr.run(method="afl", term_tilt=3, quiet=True, **table)
    search = {"methods": "afl,term", "trials": 1, "seeds": [0], "quiet": True}
    ranges = lipfed_flwr.tune(run.path / "settings.toml", out="t", **search).tuning.ranges
    assert list(map(list, ranges.values())) == [["learning-rate", "afl-step"], ["learning-rate"]]


class Backwards(Method):
    class Options(BaseModel):
        size: Annotated[float, Search(2, 1)] | None = None


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--trials 0", "Bad value for trials"),
        ("--trials 5000", "at most 2000"),
        ("--objective acuracy", "Did you mean 'accuracy'?"),
        ("--folds 3", "none is left to tune on"),
        ("--evaluate-on validation", "Leave out evaluate-on"),
        ("--dp-epsilon 1", "every trial would spend it again"),
        ("--methods fedavg --learning-rate 0.1", "Nothing is left to search"),
        ("--methods mixed+adapt", "Nothing is left to search"),
        ("--methods test_tune:Backwards", "backwards-size cannot be searched"),
        ("--methods fedavg,afl+term", "each is a server rule"),
        ("--vary rounds=1,2", "goes with `lipfed compare`"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(words, message, table, capsys):
    assert main(["tune", *flags(table), "--out", "t", *words.split()]) == 2
    assert message in capsys.readouterr().err and not Path("t").exists()


def test_a_missing_optuna_gets_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(InputError, match=r"pip install 'optuna>="):
        lipfed_flwr.tune()
