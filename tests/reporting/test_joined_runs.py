"""`lipfed report RUN RUN --out DIR`, against a sweep of the same runs."""

import shutil

import pandas as pd
import pytest
from made_up import hospitals

import lipfed_flwr
from lipfed_flwr import InputError
from lipfed_flwr.cli import main

pytestmark = pytest.mark.usefixtures("ten_people", "no_engine", "no_charts", "no_run_reports")
TABLE = hospitals().query("site != 'Reversed' and site != 'Tiny'")


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("t.csv", index=False)
    return {"data": "t.csv", "label": "ill", "client_column": "site", "rounds": 1, "quiet": True}


def test_joined_runs_give_the_files_of_a_sweep_and_open_after_a_move(settings, tmp_path):
    sweep = lipfed_flwr.compare(methods="fedavg,local", seeds=[0, 1], out="both", **settings)
    shutil.copy("t.csv", "elsewhere.csv")
    lipfed_flwr.run(method="fedavg", out="a", **settings | {"data": "elsewhere.csv"})
    lipfed_flwr.run(method="local", out="b", **settings)
    lipfed_flwr.compare(methods="local,fedavg", seeds=[1], out="c", **settings)
    assert main(["report", "a", "b", "c", "--out", "joined"]) == 0
    for name in "abc":
        shutil.rmtree(name)
    moved = shutil.move(tmp_path / "joined", tmp_path / "moved")
    assert main(["report", "moved"]) == 0
    files = [{p.relative_to(f) for p in f.glob("[tf][ai]*/*.*")} for f in (sweep.path, moved)]
    assert files[0] == files[1] and len(lipfed_flwr.load(moved).comparison) == 4
    for file in (sweep.path / "tables").iterdir():
        assert (moved / "tables" / file.name).read_text() == file.read_text()
    with pytest.raises(InputError, match="joined"):
        lipfed_flwr.compare(resume=moved)


def test_runs_of_one_method_are_told_apart_and_paired_with_their_like(settings):
    kinds = [("fedavg", 0.01), ("fedavg", 0.5), ("term", 0.5)]
    runs = [lipfed_flwr.run(method=m, learning_rate=rate, **settings) for m, rate in kinds]
    sweep = lipfed_flwr.report(*runs, out="joined", quiet=True)
    names = [variant.name for variant in sweep.variants]
    assert names == ["fedavg (learning-rate=0.01)", "fedavg (learning-rate=0.5)", "term"]
    change = runs[2].metrics["accuracy"] - runs[1].metrics["accuracy"]
    assert sweep.differences["accuracy"].tolist() == [pytest.approx(change)]
    assert pd.read_csv("joined/comparison.csv")["learning-rate"].tolist()[:2] == [0.01, 0.5]

    unlike = lipfed_flwr.run(method="term", learning_rate=0.2, seed=1, **settings)
    sweep = lipfed_flwr.report(*runs[:2], unlike, out="unlike", quiet=True)
    assert sweep.differences.empty and "same seeds" in " ".join(str(sweep).split())
    assert sweep.layout.method_settings == {"term": {"learning-rate": 0.2}}


def test_runs_that_cannot_be_compared_are_refused_before_anything_is_written(settings, tmp_path):
    def run(out, **changes):
        lipfed_flwr.run(method="regression", out=out, **settings | changes)

    run("first")
    run("split", seed=1, test_fraction=0.3)
    run("scoring", seed=1, min_subgroup_size=30)
    run("fold", folds=2, fold=1)
    TABLE.assign(test=TABLE["test"] + 1).to_csv("t.csv", index=False)
    run("data", seed=1)
    shutil.copytree("first", "twice")
    summary = shutil.copytree("first", tmp_path / "stopped") / "summary.json"
    summary.write_text(summary.read_text().replace('"completed"', '"interrupted"'))
    causes = {"split": "test-fraction", "scoring": "min-subgroup-size", "data": "its data"}
    for other, cause in (causes | {"twice": "seed 0", "stopped": "interrupted"}).items():
        with pytest.raises(InputError, match=f"{other}.*{cause}"):
            lipfed_flwr.report("first", other, out="joined")
    with pytest.raises(InputError, match="fold 2"):
        lipfed_flwr.report("fold", out="joined")
    with pytest.raises(InputError, match="out"):
        lipfed_flwr.report("first", "twice")
    assert not (tmp_path / "joined").exists()
