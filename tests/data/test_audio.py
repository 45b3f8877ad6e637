"""`dataset = audio`, on made-up tones that rise or fall."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
from lab import Lab
from made_up import clip_folders, tone
from support import model_bytes

import lipfed_flwr
from lipfed_flwr import InputError
from lipfed_flwr.data.clips import log_mel, read_clip

pytestmark = pytest.mark.usefixtures("no_engine", "no_reports", "ten_people")


@pytest.fixture
def given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clip_folders(tmp_path / "clips")
    return {"data": "clips", "data_dir": "cache", "model": "logistic", "rounds": 2}


@pytest.mark.parametrize("hertz", [300, 1000, 3500])
def test_a_tone_lights_its_own_mel_band(hertz):
    mel = 2595 * np.log10(1 + np.array([50, 8000, hertz]) / 700)
    expected = abs(np.linspace(*mel[:2], 34)[1:-1] - mel[2]).argmin()
    [bands] = log_mel(np.sin(2 * np.pi * hertz * np.arange(8000) / 16_000), 16_000)
    assert set(bands.argmax(axis=0)[1:-1]) == {expected}


@pytest.mark.parametrize(
    ("name", "rate"), [("a.wav", 8000), ("a.flac", 44_100), ("a.ogg", 22_050), ("a.mp3", 48_000)]
)
def test_format_rate_channels_loudness_and_silence_hardly_matter(name, rate, tmp_path):
    sound = np.pad(tone("up", 0, rate), rate // 2) / 4
    soundfile.write(tmp_path / name, np.column_stack([sound, sound]), rate)
    pixels = read_clip(tmp_path / name)[0].astype(float)
    same, other = (abs(pixels - log_mel(tone(k, 0), 16_000)).mean() for k in ("up", "down"))
    assert same < other / 4


def test_a_run_on_clips_counts_bad_files_and_predicts_audits_and_adapts(given):
    up = Path("clips/lab/up")
    (up / "broken.wav").write_text("RIFF")
    (up / "notes.txt").touch()
    soundfile.write(up / "empty.wav", [], 8000)
    soundfile.write(up / "silent.wav", np.zeros(800), 8000)
    soundfile.write(up / "long.wav", np.tile(tone("up", 0, 8000), 110), 8000)
    run = lipfed_flwr.run(**given)
    codes = {problem["code"] for problem in run.summary["problems"]}
    assert run.settings["dataset"] == "audio"
    assert codes >= {"broken-clip", "long-clip", "not-a-clip"}
    assert len(run.predict(up)) == 16 and {*run.predict("clips/lab/down")["prediction"]} == {"down"}
    with pytest.raises(InputError, match="trained-on"):
        lipfed_flwr.audit(run, data="clips")
    clip_folders(Path("later"), seed=1)
    assert lipfed_flwr.audit(run, data="later").summary["accuracy"] > 0.9
    assert (
        len(lipfed_flwr.adapt(run, "later/lab", out="lab.safetensors").predict("later/lab")) == 30
    )


def test_a_list_of_clips_and_nodes_train_what_the_folders_train(given, tmp_path, no_waiting):
    files = sorted(Path("clips").glob("*/*/*"))
    rows = [(file.parts[1], file.parts[2], file.with_suffix("")) for file in files]
    pd.DataFrame(rows, columns=["site", "way", "file"]).to_csv("list.csv", index=False)
    columns = {"label": "way", "client_column": "site", "path_column": "file", "dataset": "audio"}
    given["stack_clients"] = False
    folders, listed = (lipfed_flwr.run(**given | o) for o in ({}, columns | {"data": "list.csv"}))
    pd.read_csv("list.csv").assign(file=files).to_csv("full.csv")
    with pytest.raises(InputError, match="audio"):
        lipfed_flwr.dry_run(**given | columns | {"data": "full.csv", "dataset": None})
    del given["data"]
    nodes = ({"data": tmp_path / "clips" / s, "data_dir": tmp_path} for s in ("clinic", "lab"))
    deployed = (lab := Lab(tmp_path, *nodes)).flwr_run(**given, num_clients=2, out="deployed")
    assert model_bytes(folders.path) == model_bytes(listed.path) == model_bytes(deployed.path)
    assert not any(".wav" in reply for reply in lab.replies)
