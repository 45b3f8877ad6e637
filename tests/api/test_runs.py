"""Runs and sweeps through the public interface, without Ray."""

import json
import shutil
import sys
import tomllib

import numpy as np
import pandas as pd
import pytest
import torch
from filelock import FileLock
from support import CHECKOUT, TINY, contents, examples, flags, model_bytes, pixels

import lipfed_flwr
from lipfed_flwr import FedAvg, InputError, Method, RunError
from lipfed_flwr.cli import main
from lipfed_flwr.core.text import METRIC_TITLES
from lipfed_flwr.training import device

pytestmark = pytest.mark.usefixtures("no_engine", "no_charts", "small_sample")
QUICK = TINY | {"rounds": 2}


def test_a_run_prints_its_progress_and_fills_its_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["run", *flags(QUICK)]) == 0
    [folder] = (tmp_path / "runs").iterdir()
    printed = capsys.readouterr().out
    for text in (
        "Device cpu: clients 0, 1, 2",
        "Round 2/2",
        "left",
        "The worst subgroup",
        str(folder),
    ):
        assert text in printed

    summary, cells = (
        json.loads((folder / "summary.json").read_text()),
        pd.read_csv(folder / "subgroups.csv"),
    )
    assert (summary["format_version"], summary["status"], summary["device"]) == (
        1,
        "completed",
        "cpu",
    )
    assert list(cells) == ["client", "group", "count", "correct"]
    tpr = (cells["correct"] / cells["count"]).groupby(cells["group"])
    assert summary["subgroup_discrepancy"] == pytest.approx((tpr.max() - tpr.min()).median())
    last = pd.read_csv(folder / "rounds.csv").iloc[-1]
    assert last[list(METRIC_TITLES)].to_dict() == pytest.approx(
        {m: summary[m] for m in METRIC_TITLES}
    )

    before = contents(folder)
    assert main(["run", "--out", str(folder)]) == 2
    assert "already holds a run" in capsys.readouterr().err
    assert contents(folder) == before

    again = lipfed_flwr.run(folder / "settings.toml", out="again", quiet=True)
    assert model_bytes(again.path) == model_bytes(folder)
    assert tomllib.loads((folder / "settings.toml").read_text())["learning-rate"] > 0


def test_the_loaded_model_scores_what_the_run_reported(tmp_path):
    run = lipfed_flwr.run(out=tmp_path, quiet=True, **QUICK)
    test = examples(1, "evaluate", **QUICK)
    with torch.no_grad():
        hits = run.model(pixels(test)).argmax(dim=1).numpy() == test.labels
    assert run.tpr.loc["1"].tolist() == [hits[test.labels == digit].mean() for digit in range(10)]


def test_a_users_file_in_the_folder_is_kept(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match=r"already holds report\.html"):
        lipfed_flwr.run(out=tmp_path, **QUICK)


class FailsAtOneClient(Method):
    def loss_term(self, step):
        if (self.turn.client, self.turn.round) == (1, 2):
            return step.losses.sum() * np.nan


class LosesTheModel(FedAvg):
    def aggregate(self, updates):
        return self.descend(self.delta(updates[0]) * np.nan, updates)


class ForgetsToAskForLosses(FedAvg):
    def aggregate(self, updates):
        return self.average(updates, [update.loss for update in updates])


class SaysSeven(Method):
    def transform_batch(self, batch):
        return batch._replace(labels=torch.full_like(batch.labels, 7))


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        ("FailsAtOneClient", "Client 1 failed in round 2: the training loss is not finite"),
        ("LosesTheModel", "Round 1 failed: the server rule gave a model that is not finite"),
        ("ForgetsToAskForLosses", "needs_losses = True"),
    ],
)
def test_a_failed_run_gives_its_cause_and_no_model(method, cause, tmp_path, capsys):
    assert (
        main(["run", *flags(QUICK), "--method", f"test_runs:{method}", "--out", str(tmp_path)]) == 1
    )
    assert cause in capsys.readouterr().err
    run = lipfed_flwr.load(tmp_path)
    assert (run.status, run.summary["accuracy"]) == ("failed", None)
    assert cause in run.summary["error"] and cause in (tmp_path / "report.html").read_text()
    assert not (tmp_path / "model.safetensors").exists()
    with pytest.raises(InputError, match="its status is failed"):
        _ = run.model


def test_a_diverging_run_raises(tmp_path):
    with pytest.raises(RunError, match="not finite"):
        lipfed_flwr.run(out=tmp_path, **QUICK | {"model": "mlp", "learning_rate": 1e30})


@pytest.mark.whole_sample
def test_a_collapsed_model_and_an_unused_gpu_get_warnings(tmp_path, monkeypatch):
    monkeypatch.setattr(device, "_gpu_is_present", lambda: True)
    run = lipfed_flwr.run(out=tmp_path, method="test_runs:SaysSeven", **QUICK)
    gpu, small, collapse = run.summary["warnings"]
    assert "A GPU is present but unused" in gpu and "are '7'" in collapse
    assert "1 of 29 subgroups have fewer than 5 training examples" in small
    assert "has collapsed" in str(run) and "has collapsed" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    "setting", ["method=my_method:RobustAndCalm+lipfed", "model=my_model:residual_mlp"]
)
def test_the_examples_load_from_the_working_folder_and_learn(setting, tmp_path, monkeypatch):
    shutil.copytree(CHECKOUT / "docs/examples", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert (
        main(
            [
                "run",
                *flags(QUICK | {"partition": "equal", "batch_size": 128, "method": "fedavg"}),
                f"--{setting}",
                "--out",
                "run",
            ]
        )
        == 0
    )
    assert lipfed_flwr.load("run").metrics["accuracy"] > 0.4


class FailsWhileAsked(Method):
    is_asked = True

    def __init__(self, turn):
        if self.is_asked and turn.settings.seed == 1:
            raise RunError("asked to fail")
        super().__init__(turn)


def test_a_sweep_survives_a_failure_continues_and_refuses_changes(
    no_run_reports, tmp_path, monkeypatch, capsys
):
    out, flaky = tmp_path / "sweep", "test_runs:FailsWhileAsked"
    words = ["compare", *flags(QUICK), "--methods", f"fedavg,{flaky},term", "--out", str(out)]
    assert main([*words, "--seeds", "0,1"]) == 1
    sweep = lipfed_flwr.load(out)
    assert list(sweep.failures) == ["test_runs~FailsWhileAsked/seed-1"]
    assert sweep.summary["seeds"].tolist() == [2, 1, 2]
    assert "1 of 6 runs did not complete" in (out / "report.html").read_text()

    before = contents(out)
    for change in (["--seeds", "0,1", "--learning-rate", "0.5"], ["--seeds", "1"]):
        assert main([*words, *change]) == 2
    assert "learning-rate was" in capsys.readouterr().err
    with FileLock(out / ".lock"):
        assert main([*words, "--seeds", "0,1"]) == 2
    assert contents(out) == before

    monkeypatch.setattr(FailsWhileAsked, "is_asked", False)
    assert main([*words, "--seeds", "0,1,2"]) == 0
    assert capsys.readouterr().out.count("Training ") == 4
    assert contents(out / "term/seed-1").items() <= before.items()
    # A method that changes nothing gets FedAvg's split, noise and first model, and so its bits.
    assert model_bytes(out / "test_runs~FailsWhileAsked/seed-1") == model_bytes(
        out / "fedavg/seed-1"
    )
    assert model_bytes(out / "fedavg/seed-0") != model_bytes(out / "fedavg/seed-1")
    assert pd.read_csv(out / "comparison.csv")["status"].tolist() == ["completed"] * 9


def test_a_sweep_over_a_setting(tmp_path, no_run_reports):
    sweep = lipfed_flwr.compare(
        methods=["fedavg", "lipfed"],
        seeds=[4],
        vary={"noise_std": [[0, 1], 0.5]},
        out=tmp_path,
        **QUICK,
    )
    assert sweep.runs["lipfed/noise-std=0,1/seed-4"].settings["noise-std"] == "0.0,1.0"
    assert sweep.comparison["noise-std"].tolist() == ["0,1", "0,1", "0.5", "0.5"]
    accuracy = sweep.comparison["accuracy"].to_numpy()
    assert sweep.differences["accuracy"].tolist() == pytest.approx(accuracy[1::2] - accuracy[::2])
    assert sweep.summary["accuracy_low"].isna().all()
    assert "no interval over seeds" in " ".join(str(sweep).split())
