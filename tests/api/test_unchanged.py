"""Stored work goes on after a move, and never with other data or code."""

import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import contents, model_bytes

import lipfed_flwr
from lipfed_flwr import InputError, Method

pytestmark = pytest.mark.usefixtures("no_reports")
SWEEP = {"methods": ["fedavg"], "seeds": [0], "out": "runs/s", "quiet": True}


def edit(file):
    """Swap two cells, which changes neither a count nor a column's mean."""
    rows = pd.read_csv(file)
    rows.loc[[0, 1], "age"] = rows.loc[[1, 0], "age"].to_numpy()
    rows.to_csv(file, index=False)


@pytest.fixture
def project(table, monkeypatch):
    Path("project/data").mkdir(parents=True)
    shutil.move("p.csv", "project/data")
    monkeypatch.chdir("project")
    table["data"] = "data/p.csv"
    lipfed_flwr.dry_run(save_schema="schema.toml", **table)
    return table | {"schema_file": "schema.toml"}


def test_a_moved_project_resumes_and_can_move_again(project, tmp_path, monkeypatch):
    whole = model_bytes(lipfed_flwr.run(method="fedavg", **project | {"rounds": 3}).path)
    lipfed_flwr.run(method="fedavg", out="runs/a", **project)
    lipfed_flwr.compare(**SWEEP, **project)
    monkeypatch.chdir(tmp_path)
    shutil.move("project", "moved")
    assert model_bytes(lipfed_flwr.run(resume="moved/runs/a", rounds=3).path) == whole
    assert len(lipfed_flwr.compare(resume="moved/runs/s", seeds=[0, 1]).runs) == 2
    shutil.move("moved", "again")
    sweep = lipfed_flwr.compare(resume="again/runs/s", rounds=3)
    assert sweep.failures == {} and model_bytes(sweep.runs["fedavg/seed-0"].path) == whole


def test_a_new_path_counts_only_if_it_holds_the_same_examples(project):
    run = lipfed_flwr.run(out="runs/a", **project)
    lipfed_flwr.compare(**SWEEP, **project)
    shutil.copy("data/p.csv", "same.csv")
    edit(shutil.copy("data/p.csv", "other.csv"))
    before = contents(Path("runs"))
    with pytest.raises(InputError, match=r"data has changed .*other\.csv now gives other examples"):
        lipfed_flwr.run(resume=run.path, data="other.csv")  # though nothing is left to train
    with pytest.raises(InputError, match="data has changed"):
        lipfed_flwr.compare(**SWEEP, **project | {"data": "other.csv"})
    assert contents(Path("runs")) == before
    assert lipfed_flwr.run(resume=run.path, data="same.csv", rounds=3).status == "completed"


@pytest.mark.parametrize("more", [{"seeds": [0, 1]}, {"methods": ["fedavg", "afl"]}])
def test_a_sweep_takes_no_more_runs_after_its_data_has_changed(more, project):
    lipfed_flwr.compare(**SWEEP, **project)
    edit("data/p.csv")
    before = contents(Path("runs"))
    with pytest.raises(InputError, match="data has changed"):
        lipfed_flwr.compare(**SWEEP | more, **project)
    assert contents(Path("runs")) == before


@pytest.mark.parametrize("file", ["own_rule", "own_helper"])
def test_a_sweep_takes_no_more_runs_after_a_methods_file_has_changed(file, table):
    Path("own_helper.py").write_text("FACTOR = 1\n")
    Path("own_rule.py").write_text("import own_helper\nfrom lipfed_flwr import Method\n")
    sweep = SWEEP | table | {"methods": ["own_rule:Method"]}
    lipfed_flwr.compare(**sweep)
    with Path(f"{file}.py").open("a") as code:
        code.write("FACTOR = 2\n")
    with pytest.raises(InputError, match=f"The code of {file} has changed"):
        lipfed_flwr.compare(**sweep | {"seeds": [0, 1]})


def test_a_sweep_notices_a_class_that_was_older_than_its_file(table, monkeypatch):
    code = "import lipfed_flwr\nclass M(lipfed_flwr.Method):\n def reply(self): return {'v': %d}"
    Path("held.py").write_text(code % 1)
    monkeypatch.syspath_prepend(".")
    held = importlib.import_module("held")
    Path("held.py").write_text(code % 22)
    lipfed_flwr.compare(**SWEEP | table | {"methods": [held.M]})
    shutil.rmtree("runs/s/held~M/seed-0/checkpoints")
    with pytest.raises(InputError, match="The code of held:M has changed"):
        lipfed_flwr.compare(resume="runs/s", methods=[importlib.reload(held).M], seeds=[0, 1])


CELL = """
class Mine(Method):
    SCALE = [1]
    def loss_term(self, step):
        return 0.1 * self.SCALE[0] * step.losses.sum()

def net(shape, labels, *, last=torch.nn.ReLU):
    return torch.nn.Sequential(torch.nn.Linear(shape[0], labels), last())
"""


@pytest.fixture
def run_cell(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", notebook := type(sys)("__main__"))
    vars(notebook).update(Method=Method, torch=torch)
    return lambda code: exec(code, vars(notebook)) or notebook


@pytest.mark.parametrize("change", [("0.1", "0.2"), ("[1]", "[9]"), ("ReLU", "Tanh")])
def test_a_cell_that_is_run_again_counts_as_changed_only_if_it_was_edited(change, table, run_cell):
    cell = run_cell(CELL)
    lipfed_flwr.compare(**SWEEP | table | {"methods": [cell.Mine], "model": cell.net})
    assert run_cell("\n\n" + CELL).Mine.__annotations__ == {}
    assert len(lipfed_flwr.compare(resume="runs/s", seeds=[0, 1]).runs) == 2
    run_cell(CELL.replace(*change))
    with pytest.raises(InputError, match=r"The code of __main__:(Mine|net) has changed"):
        lipfed_flwr.compare(resume="runs/s", seeds=[0, 1, 2])


def test_a_model_that_was_redefined_predicts_with_a_warning(table, run_cell, capsys):
    path = lipfed_flwr.run(model=run_cell(CELL).net, **table).path
    for code, warns in ((CELL, False), (CELL.replace("ReLU", "Tanh"), True)):
        run_cell(code)
        lipfed_flwr.load(path).predict("p.csv")
        assert ("__main__:net has changed" in capsys.readouterr().err) == warns


HOLDS_ROWS = """
import pathlib
from lipfed_flwr.core.files import temporary_folder
with temporary_folder() as folder:
    pathlib.Path(folder, "rows").touch()
    print(folder, flush=True)
    input()
"""


def test_a_run_removes_the_rows_of_a_killed_run_and_not_of_a_live_one(table, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDS_ROWS], **pipes) as other:
        rows = Path(other.stdout.readline().strip(), "rows")
        lipfed_flwr.run(**table)
        assert rows.exists()
        other.kill()
    lipfed_flwr.run(**table)
    assert list(tmp_path.glob("lf*")) == []
