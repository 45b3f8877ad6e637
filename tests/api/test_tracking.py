"""TensorBoard's events and `on_round` have each round once, whatever stops the run."""

import os
import sys
import tempfile

import pandas as pd
import pytest
from support import contents, model_bytes
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import lipfed_flwr
from lipfed_flwr import InputError
from lipfed_flwr.storage.recorder import Recorder

pytestmark = [pytest.mark.usefixtures("no_charts", "no_run_reports"), pytest.mark.timeout(200)]


def events(run):
    """Read the files as they are: TensorBoard's own viewer would hide a doubled round."""
    files = (run.path / "tensorboard").iterdir()
    found = (event for file in files for event in LegacyEventFileLoader(str(file)).Load())
    return [(e.step, v.simple_value) for e in found for v in e.summary.value if v.tag == "accuracy"]


def expected(run):
    return [(row.round, pytest.approx(row.accuracy)) for row in run.rounds.itertuples()]


class Listener:
    def __init__(self, *failing):
        self.heard, self.failing, self.process = {}, set(failing), os.getpid()

    def __call__(self, run, round, metrics):
        assert os.getpid() == self.process
        if round in self.failing:
            self.failing.remove(round)
            raise ConnectionError("the tracking server is down")
        self.heard.setdefault(run.path, []).append((round, metrics["accuracy"]))


def test_a_sweep_passes_on_each_round_once_though_the_callback_fails(table):
    listener = Listener(2)
    sweep = table | {"rounds": 4, "seeds": [0], "out": "s", "quiet": True}
    with pytest.raises(ConnectionError):
        lipfed_flwr.compare(tracker="tensorboard", on_round=listener, **sweep)
    assert [[round for round, _ in each] for each in listener.heard.values()] == [[1]]
    runs = lipfed_flwr.compare(resume="s", on_round=listener, quiet=True).runs.values()
    assert len(runs) == 2
    for run in runs:
        assert listener.heard[run.path] == expected(run) == events(run)


@pytest.mark.engine
def test_so_does_a_sweep_on_ray_whose_frame_leaves_no_copy(table, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    listener, frame = Listener(), pd.read_csv("p.csv").assign(note="secret")
    table |= {"rounds": 4, "quiet": True}

    def fail_in_the_second_run(run, round, metrics):
        listener.failing = {2} if run.settings["method"] == "lipfed" else set()
        listener(run, round, metrics)

    sweep = {"data": frame, "drop_columns": "note", "tracker": "tensorboard", "out": "s"}
    sweep |= {"seeds": [0], "engine": "ray", "parallel_clients": 1}
    with pytest.raises(ConnectionError):
        lipfed_flwr.compare(on_round=fail_in_the_second_run, **table | sweep)
    assert [len(each) for each in listener.heard.values()] == [4, 1]
    assert not contents(temporary)
    assert not any(b"secret" in content for content in contents(tmp_path / "s").values())

    again = {"data": frame, "engine": "local", "quiet": True}
    for run in lipfed_flwr.compare(resume="s", on_round=listener, **again).runs.values():
        assert listener.heard[run.path] == expected(run) == events(run)
        from_file = lipfed_flwr.run(**table, method=run.settings["method"])
        assert model_bytes(run.path) == model_bytes(from_file.path)


def test_no_round_is_lost_right_after_a_checkpoint_or_after_the_last(table, monkeypatch):
    listener, write = Listener(4), Recorder.write

    def stop_after_round_3(self, warnings):
        if len(self.rounds) == 3:
            monkeypatch.setattr(Recorder, "write", write)
            raise KeyboardInterrupt
        write(self, warnings)

    monkeypatch.setattr(Recorder, "write", stop_after_round_3)
    settings = {"out": "r", "resume": True, "on_round": listener, "tracker": "tensorboard"}
    for error in (KeyboardInterrupt, ConnectionError):
        with pytest.raises(error):
            lipfed_flwr.run(**settings, **table | {"rounds": 4})
    for rounds in (4, 4, 5):
        run = lipfed_flwr.run(**settings, rounds=rounds)
        assert listener.heard[run.path] == expected(run) == events(run)


def test_bad_input_is_refused(table, monkeypatch):
    with pytest.raises(InputError, match="must be a Python function"):
        lipfed_flwr.run(on_round="print", **table)
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(InputError, match=r"pip install 'tensorboard>="):
        lipfed_flwr.run(tracker="tensorboard", **table)
