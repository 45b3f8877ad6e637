"""The benchmarks, the drills and the other scripts, each at a tiny size where that is quick."""

import importlib
import json
import lzma
import os
import sys
import time
from base64 import b64decode
from functools import partial
from struct import pack
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from made_up import patients
from support import CHECKOUT, command

import lipfed_flwr
from experiments import tables
from experiments.benchmarks import (
    audit_speed,
    deployed_round,
    interfaces,
    scale,
    server_memory,
    speed,
    sweep_memory,
)
from experiments.benchmarks.peers import work
from experiments.common.measuring import LIPFED
from experiments.drills import heart_deployment, kill_and_resume, repeated_patients
from experiments.sites import audit_targets
from lipfed_flwr.cli import main
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.data.datasets.sample import SAMPLE_FILE
from lipfed_flwr.training import networks

pytestmark = pytest.mark.usefixtures("no_engine", "no_reports", "small_sample")
SMALLER = ["--dataset=sample", "--model=logistic", "--batch-size=4096"]


def watch_here(words, *arguments, more=(), **options):
    """Stand in for `watch`: run `lipfed` in this process, and report 1.5 GB throughout."""
    start = time.monotonic()
    assert words[: len(LIPFED)] == LIPFED and main([*words[len(LIPFED) :], *more]) == 0
    return [(at, 1.5) for at in np.linspace(0, time.monotonic() - start, 100)]


@pytest.fixture
def small_mnist(tmp_path, monkeypatch):
    """Write the embedded sample's test images as MNIST's raw files, for the peers."""
    (raw := tmp_path / "MNIST/raw").mkdir(parents=True)
    sample = json.loads(SAMPLE_FILE.read_text())["test"]
    labels = bytes(map(int, sample["labels"]))
    for split in (work.TRAIN, work.TEST):
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(pack(">2I", 0x801, 1000) + labels)
        header = pack(">4I", 0x803, 1000, 28, 28)
        (raw / f"{split}-images-idx3-ubyte").write_bytes(header + pixels_of(sample))
    monkeypatch.setenv("LIPFED_DATA_DIR", str(tmp_path))
    monkeypatch.chdir(CHECKOUT)


def pixels_of(split):
    return lzma.decompress(b64decode(split["pixels"]))


def test_speed_runs_each_of_our_contenders(tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "watch", partial(watch_here, more=[*SMALLER, "--num-clients=2"]))
    ours = [name for name in speed.CONTENDERS if name.startswith("ours") and "flwr" not in name]
    speed.main([f"--only={','.join(ours)}", "--turns=1", "--rounds=2", f"--csv={tmp_path}/a.csv"])
    rows = pd.read_csv(tmp_path / "a.csv")
    assert rows["contender"].tolist() == ours and rows["accuracy"].between(0.1, 1).all()


def test_plain_pytorch_is_timed_in_its_own_processes(tmp_path, small_mnist):
    speed.main(["--only=plain", "--turns=1", "--rounds=1", f"--csv={tmp_path}/a.csv"])
    [row] = pd.read_csv(tmp_path / "a.csv").itertuples()
    assert row.seconds > 0 and 0.05 < row.accuracy < 1


@pytest.mark.parametrize("name", work.MODELS)
def test_the_peers_models_compute_what_ours_do(name, small_mnist, tmp_path, monkeypatch):
    if name == "resnet18":
        speed.write_larger_mnist(tmp_path / "larger")
        monkeypatch.setenv("LIPFED_DATA_DIR", str(tmp_path / "larger"))
    images = work.read_mnist.__wrapped__(work.TEST, 0.01)[0] / 255
    ours, theirs = getattr(networks, name)(images.shape[1:], 10), work.MODELS[name]("cpu")
    theirs.load_state_dict(ours.state_dict())
    assert images.shape[-1] == (48 if name == "resnet18" else 28)
    assert torch.allclose(ours(images), theirs(images), atol=1e-4)


def test_with_pfl_scores_as_the_plain_loop(small_mnist):
    pytest.importorskip("pfl")
    pfl, plain = (
        float(command(*speed.CONTENDERS[name], "--rounds=1", cwd=CHECKOUT).stdout.split()[-1])
        for name in ("pfl", "plain")
    )
    assert pfl == pytest.approx(plain, abs=0.01)


def test_stock_flower_trains_alike_with_either_loader(small_mnist):
    with patch.dict(os.environ):
        from experiments.benchmarks.peers import stock_flower

    options = work.argument_parser(None).parse_args([])
    start = stock_flower.arrays_of(work.lenet("cpu"))
    clients = [kind(3, options) for kind in stock_flower.CLIENT_CLASSES.values()]
    cached, tutorial = (client.fit(start, {"round": 1})[0] for client in clients)
    assert not np.array_equal(cached[0], start[0])
    assert all(np.allclose(a, b, atol=1e-6) for a, b in zip(cached, tutorial, strict=True))
    assert clients[0].evaluate(cached, {}) == clients[1].evaluate(cached, {})


def test_server_memory_has_a_row_for_each_size(tmp_path, monkeypatch):
    monkeypatch.setattr(server_memory, "watch", partial(watch_here, more=SMALLER))
    monkeypatch.setattr(server_memory, "CLIENTS", (2, 3))
    server_memory.main([f"--csv={tmp_path}/a.csv"])
    assert pd.read_csv(tmp_path / "a.csv").values.tolist() == [[2, 1.5], [3, 1.5]]


def test_scale_measures_each_kind_of_work(tmp_path, monkeypatch):
    (tmp_path / "states").mkdir()
    for site, rows in patients(4000).rename(columns={"outcome": "PINCP"}).groupby("site"):
        rows[["age", "PINCP"]].to_csv(tmp_path / f"states/{site}.csv", index=False)
    monkeypatch.setattr(scale, "watch", partial(watch_here, more=["--rounds=1"]))
    for name, value in {"CODES": 3, "CLIENTS": {"100-clients": 2}}.items():
        monkeypatch.setattr(scale, name, value)
    work = ["rows-tenth", "rows-whole", "codes", "100-clients"]
    scale.main(
        [f"{tmp_path}/states", f"--work={','.join(work)}", "--turns=1", f"--csv={tmp_path}/a.csv"]
    )
    rows = pd.read_csv(tmp_path / "a.csv", index_col="work")
    assert list(rows.index) == work and rows["accuracy"]["rows-whole"] > 0.75
    assert rows["accuracy"].notna().all()


def test_interfaces_times_a_study_and_reads_its_result(real_data, tmp_path, monkeypatch):
    monkeypatch.setenv("LIPFED_DATA_DIR", str(real_data("impact").parent))
    interfaces.main(["--work=mixed", "--only=python", f"--csv={tmp_path}/a.csv"])
    [row] = pd.read_csv(tmp_path / "a.csv").itertuples()
    assert (row.work, row.interface) == ("mixed", "python") and 0.6 < row.accuracy < 1


def test_sweep_memory_reports_every_fifth_run(tmp_path, monkeypatch):
    monkeypatch.setattr(
        sweep_memory, "watch", partial(watch_here, more=[*SMALLER, "--num-clients=2", "--rounds=1"])
    )
    sweep_memory.main([f"{tmp_path}/out", "--seeds=3", f"--csv={tmp_path}/a.csv"])
    assert pd.read_csv(tmp_path / "a.csv").values.tolist() == [[5, 1.5]]


def test_deployed_round_has_valid_settings_for_both_apps(monkeypatch):
    from flwr.common.config import get_fused_config_from_dir, get_project_config

    assert resolve_settings(deployed_round.SETTINGS).model == "lenet"
    app = deployed_round.STOCK_APP
    assert get_fused_config_from_dir(app, {"rounds": 2, "out": "a"}) == {"rounds": 2, "out": "a"}
    monkeypatch.syspath_prepend(app)
    for reference in get_project_config(app)["tool"]["flwr"]["app"]["components"].values():
        module, name = reference.split(":")
        assert callable(getattr(importlib.import_module(module), name))


def test_heart_deployment_has_settings_that_fit_the_four_hospitals(real_data, tmp_path):
    run = lipfed_flwr.run(out=tmp_path, **heart_deployment.SETTINGS | {"data": real_data("heart")})
    assert len(run.task.clients) == 4 and run.summary["rounds_completed"] > 3


def test_kill_and_resume_can_tell_two_runs_apart(tmp_path):
    """`tests/engines` makes the kills."""
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        words = [*kill_and_resume.SETTINGS.split(), *SMALLER, "--rounds=2", f"--seed={seed}"]
        assert main(["run", *words, f"--out={tmp_path / name}"]) == 0
    a, b, c = (kill_and_resume.outcome(tmp_path / name) for name in "abc")
    assert a == b and all(one != other for one, other in zip(a, c, strict=True))


def test_make_sample_gives_the_embedded_sample(real_data, tmp_path, monkeypatch):
    from experiments import make_sample

    monkeypatch.setattr(make_sample, "SAMPLE_FILE", tmp_path / "sample.json")
    monkeypatch.setattr(lzma, "compress", partial(lzma.compress, preset=0))
    make_sample.main([str(real_data("MNIST").parent)])
    made, embedded = (json.loads(f.read_text()) for f in (tmp_path / "sample.json", SAMPLE_FILE))
    for sample in (made, embedded):
        for split in ("train", "test"):
            sample[split]["pixels"] = pixels_of(sample[split])
    assert made == embedded


def test_tables_rewrites_a_stale_table(tmp_path, monkeypatch):
    (tmp_path / "README.md").write_text("Before\n\n<!-- table: a -->\n| old |\nAfter\n")
    monkeypatch.setattr(tables, "CHECKOUT", tmp_path)
    monkeypatch.setattr(tables, "tables", lambda: {"a": "| new |\n"})
    tables.main([])
    expected = "Before\n\n<!-- table: a -->\n\n| new |\n\nAfter\n"
    assert (tmp_path / "README.md").read_text() == expected


def test_repeated_patients_widen_the_intervals_by_default(tmp_path):
    table = patients().drop(columns=["site", "seen"]).assign(regl=range(240))
    table["day30"] = (table.pop("outcome") == "ill").astype(int)
    result = repeated_patients.measure(table, tmp_path, patients=150, rounds=1, seeds=1)
    assert result["interval_width"].is_monotonic_increasing and result["unseen"].between(0, 1).all()


def test_audit_targets_measures_every_scenario(capsys):
    audit_targets.main(["--trials=1"])
    assert capsys.readouterr().out.count("%\n") == len(list(audit_targets.scenarios()))


def test_audit_speed_times_both_programs(capsys, monkeypatch):
    def in_this_process(words, **options):
        if words[1] == "-m":
            assert main(words[3:]) == 0
        else:
            monkeypatch.setattr(sys, "argv", ["-c", *words[3:]])
            exec(words[2], {})

    monkeypatch.setattr(audit_speed, "subprocess", SimpleNamespace(run=in_this_process, DEVNULL=0))
    monkeypatch.setattr(audit_speed, "SITES", 3)
    audit_speed.main(["--rows=300", "--repeats=1"])
    assert capsys.readouterr().out.count("scikit-learn") == 2
