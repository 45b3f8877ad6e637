"""The scripts of the paper's experiments, at their tiny size and without Ray."""

import shutil
from functools import partial

import pandas as pd
import pytest
from manual import parse_arguments_of

import lipfed_flwr
from experiments import stale
from experiments.common.command import main
from experiments.common.paths import RESULTS
from experiments.common.profiles import PAPER_DATA, seconds_of, settings_of
from experiments.common.results import Experiment, Results
from experiments.common.signature import are_alike
from experiments.paper import figure_2, full_length, reproduce
from experiments.sites import first_comparison
from lipfed_flwr.config.options import method_classes
from lipfed_flwr.config.resolve import resolve_settings

pytestmark = pytest.mark.usefixtures("no_engine", "no_reports", "small_sample")
EXPERIMENTS = [experiment for script in reproduce.SCRIPTS for experiment in script.EXPERIMENTS]


def test_stale_finds_the_rows_that_a_change_alters_and_no_others(tmp_path, monkeypatch, capsys):
    results = Results(tmp_path / "results/tiny")
    for method, changes in {"fedavg": {}, "term": {"term_tilt": 5.0}}.items():
        results.make(Experiment("sample", method, changes, (0,)), tmp_path)
    check = partial(stale.main, ["--results", str(tmp_path / "results")])
    check()
    assert "Rows: 2 current, 0 stale" in capsys.readouterr().out

    def favour_the_first(self, updates):
        return self.average(updates, [1.2, 1])

    monkeypatch.setattr(method_classes("term")["term"], "aggregate", favour_the_first)
    with pytest.raises(SystemExit):
        check()
    assert capsys.readouterr().out.splitlines() == [
        "Stale in tiny: sample, term, term-tilt=5.0, seeds [0]",
        "Rows: 1 current, 1 stale",
    ]
    assert not are_alike("", results.runs(results.stored()[0])["signature"][0])


def test_every_published_row_has_a_signature():
    for results in map(Results, [RESULTS / "reduced", RESULTS / "paper"]):
        files = set(results.folder.glob("*.csv")) - set(results.folder.glob("*.rounds.csv"))
        rows = pd.concat(map(pd.read_csv, files))
        assert rows["signature"].str.fullmatch(r"[0-9a-f]{8}( \S+){4}", na=False).all()


def test_a_script_stores_its_runs_and_makes_none_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(Experiment, "signature", lambda *_: "")  # which would double the time
    words = ["--profile", "tiny", "--out", str(tmp_path)]
    main(figure_2, words=words)
    results = Results(tmp_path / "results/tiny")
    assert results.missing(figure_2.EXPERIMENTS) == []
    assert (results.folder / "figure_2.png").exists()
    run = lipfed_flwr.load(tmp_path / "tiny/sample/plain/fedavg/fedavg/seed-0")
    row = results.runs(Experiment("mnist", "fedavg")).loc[0]
    assert row[list(run.metrics)].to_dict() == pytest.approx(run.metrics, abs=1e-6)

    monkeypatch.setattr(Results, "make", lambda *_: pytest.fail("it trained again"))
    main(figure_2, words=words)


def test_every_script_draws_published_results(tmp_path):
    for name in ("mnist.csv", "mnist.rounds.csv", "authors-fashion-mnist.csv", "acs-income.csv"):
        shutil.copy(RESULTS / "reduced" / name, tmp_path)
    shutil.copy(
        tmp_path / "mnist.csv", tmp_path / "sample.csv"
    )  # for scripts without published rows
    for script in [*reproduce.SCRIPTS, first_comparison]:
        folder = RESULTS / "reduced" if script is first_comparison else tmp_path
        assert any(axes.has_data() for axes in script.draw(Results(folder)).axes), script


def test_the_estimate_and_a_figure_without_runs_train_nothing(tmp_path, capsys):
    main(figure_2, words=["--estimate", "--data", "mnist", "--out", str(tmp_path)])
    assert capsys.readouterr().out.startswith("3 runs are left: about 0.1 hours")
    assert list(tmp_path.iterdir()) == []
    main(figure_2, words=["--draw-only", "--out", str(tmp_path)])
    assert [file.name for file in tmp_path.rglob("*.*")] == ["figure_2.png"]


def test_full_length_is_in_the_paper_profile(tmp_path, capsys):
    main(full_length, words=["--draw-only", "--out", str(tmp_path)])
    assert capsys.readouterr().out.startswith("15 runs are left")
    assert (tmp_path / "results/paper/full_length.png").exists()


@pytest.mark.parametrize("profile", ["paper", "reduced"])
def test_every_experiment_has_valid_settings_and_an_estimate(profile):
    for experiment in EXPERIMENTS:
        settings = experiment.settings(profile) | {"method": experiment.method}
        assert seconds_of(resolve_settings(settings)) > 0
    without_rows = {*lipfed_flwr.config.catalog.METHODS} - {each.method for each in EXPERIMENTS}
    assert without_rows == {
        "fairfed",
        "local",
        "pooled",
        "fedbn",
        "ditto",
        "adapt",
        "regression",
        "mixed",
    }


def test_the_paper_profile_is_table_3():
    found = [resolve_settings(settings_of("paper", data)) for data in PAPER_DATA]
    names = ("model", "batch_size", "momentum", "weight_decay", "learning_rate", "rounds")
    assert [tuple(getattr(settings, name) for name in names) for settings in found] == [
        ("lenet", 256, 0.9, 0.0001, 0.01, 65),
        ("vgg", 256, 0.9, 0.0005, 0.01, 65),
        ("resnet18", 128, 0.9, 0.0005, 0.01, 30),
        ("resnet18", 64, 0.9, 0.0005, 0.01, 75),
        ("logistic", 128, 0, 0, 0.001, 10),
        ("logistic", 128, 0, 0, 0.001, 10),
    ]
    assert {settings.local_epochs for settings in found} == {5}


@pytest.mark.parametrize("script", [reproduce, *reproduce.SCRIPTS], ids=lambda s: s.__name__)
def test_each_script_takes_its_arguments_and_refuses_an_unknown_data_set(script):
    parse_arguments_of(script.__name__, ["--profile", "paper", "--data", "heart"])
    with pytest.raises(SystemExit):
        parse_arguments_of(script.__name__, ["--data", "minst"])


def test_results_are_read_once_and_again_after_a_change(tmp_path, monkeypatch):
    reads, read_csv = [], pd.read_csv
    monkeypatch.setattr(pd, "read_csv", lambda *a, **k: reads.append(a) or read_csv(*a, **k))
    rows = "method,variant,seed\nfedavg,plain,0\n"
    (tmp_path / "mnist.csv").write_text(rows)
    runs = partial(Results(tmp_path).runs, Experiment("mnist", "fedavg"))
    assert [len(runs()), len(runs()), len(reads)] == [1, 1, 1]
    (tmp_path / "mnist.csv").write_text(rows + "fedavg,plain,1\n")
    assert len(runs()) == 2
