"""The one command for a GPU, rehearsed on the CPU."""

import json
from contextlib import suppress

import psutil
import pytest
import torch
from manual import parse_arguments_of

from experiments.benchmarks import gpu
from experiments.common.measuring import LIPFED
from lipfed_flwr.cli import main

SMALL = ["--device=cpu", "--share=0.01", "--rounds=1", "--turns=1"]


def test_gpu_can_be_rehearsed(tmp_path, monkeypatch, capsys, no_reports):
    def ours_in_this_process(seconds, command, data, run_within=gpu.run_within):
        if command == gpu.TESTS:
            return None, "== 1 passed =="
        if command[: len(LIPFED)] != LIPFED:  # `test_scripts.py` runs the plain loop
            parse_arguments_of(command[2], command[3:])
            return run_within(seconds, ["sh", "-c", "sleep 0.01; echo accuracy 0.5"], data)
        assert main([*command[len(LIPFED) :], f"--data-dir={data}", "--model=logistic"]) == 0
        return None, ""

    monkeypatch.setattr(gpu, "run_within", ours_in_this_process)
    gpu.main([*SMALL, f"--out={tmp_path}/a.json"])
    figures = json.loads((tmp_path / "a.json").read_text())
    assert list(figures["medians"]) == list(gpu.CONTENDERS) and len(figures["ratios"]) == 3
    assert all(0.02 < each["accuracy"] < 1 for each in figures["medians"].values())
    assert "1 passed" in capsys.readouterr().out


def test_without_a_gpu_it_says_so_and_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="cuda"):
        gpu.main([f"--out={tmp_path}/a.json"])
    assert not list(tmp_path.iterdir())


def test_what_hangs_is_stopped_with_its_children_and_the_rest_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "TESTS", ["sh", "-c", "sleep 600 & echo $!; wait"])
    quick, broken = ["sh", "-c", "echo accuracy 0.5"], ["sh", "-c", "exit 3"]
    monkeypatch.setattr(gpu, "CONTENDERS", {"ours": broken, "plain": quick})

    def limited(seconds, command, data, run_within=gpu.run_within):
        return run_within(1 if command == gpu.TESTS else seconds, command, data)

    monkeypatch.setattr(gpu, "run_within", limited)
    with pytest.raises(SystemExit, match="failed"):
        gpu.main([*SMALL, "--turns=2", f"--out={tmp_path}/a.json"])
    figures = json.loads((tmp_path / "a.json").read_text())
    assert figures["tests"]["failure"] == "stopped after 1 s"
    child = int(figures["tests"]["printed"][0])
    with suppress(psutil.NoSuchProcess):  # it can be reaped at any moment
        assert psutil.Process(child).status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    assert [run.get("failure") for run in figures["runs"]] == ["exit code 3", None, None]


def test_our_median_time_is_held_against_the_faster_loop():
    seconds = {"ours": [9, 10, 90], "plain-per-core": [20], "plain": [33]}
    runs = [{"contender": c, "seconds": s, "accuracy": 0.9} for c in seconds for s in seconds[c]]
    assert gpu.summary_of(runs)["ratios"] == {"ours / plain-per-core": 0.5}
