"""Checkpoints, and continuing runs and sweeps, without Ray."""

import errno
import shutil
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from flwr.common import ndarrays_to_parameters
from flwr.server.strategy import FedAdam
from made_up import patients
from support import TINY, contents, flags, model_bytes

import lipfed_flwr
from lipfed_flwr import InputError, RunError
from lipfed_flwr.cli import main

pytestmark = pytest.mark.usefixtures("no_engine", "no_reports", "small_sample")
HARD = TINY | {"method": "scaffold+lipfed", "dp_epsilon": 1, "fraction_fit": 0.7, "rounds": 4}


@pytest.fixture
def stop(monkeypatch):
    """Return a function that stops the next run just before its Nth file, or a named one, lands."""
    replace, plan = Path.replace, {"at": None, "seen": 0}

    def replacing(self, target):
        plan["seen"] += 1
        if plan["at"] in (plan["seen"], Path(target).name):
            plan["at"] = None
            raise plan["error"]
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", replacing)

    def stop(at, error=KeyboardInterrupt):
        seen = plan["seen"]
        plan.update(at=at, seen=0, error=error)
        return seen

    return stop


def outcome(folder):
    run = lipfed_flwr.load(folder)
    ledgers = [file.read_text() for file in sorted(folder.glob("client-state/*/ledger.json"))]
    return (
        model_bytes(folder),
        run.rounds.drop(columns="seconds").to_csv(),
        {name: value for name, value in run.summary.items() if name != "run_id"},
        [ledger.replace(run.summary["run_id"], "") for ledger in ledgers],
    )


@pytest.fixture
def uninterrupted(tmp_path, found=[]):  # noqa: B006
    """The outcome of a run with `HARD`, which is trained once."""
    if not found:
        found += outcome(lipfed_flwr.run(out=tmp_path / "whole", **HARD).path)
    return tuple(found)


def interrupted(folder, stop, at, **settings):
    stop(at)
    with pytest.raises(KeyboardInterrupt):
        lipfed_flwr.run(out=folder, quiet=True, **settings)
    return folder


def test_a_run_stopped_at_any_write_ends_as_if_it_never_stopped(tmp_path, stop):
    settings = HARD | {"rounds": 3, "num_clients": 2, "fraction_fit": 1, "batch_size": 4096}
    stop(None)
    expected = outcome(lipfed_flwr.run(out=tmp_path / "whole", **settings).path)
    writes = stop(None)
    assert writes > 40 and expected[2]["dp_epsilon_spent"] == 3.5
    for at in range(1, writes, 7):
        folder = tmp_path / str(at)
        interrupted(folder, stop, at, **settings)
        lipfed_flwr.run(out=folder, resume=True, quiet=True, **settings)
        assert outcome(folder) == expected, at


@pytest.mark.parametrize(
    "method",
    [
        "scaffold+lipfed",
        "afl",
        "gifair",
        "fedfv",
        "fedminmax",
        "test_resume:Adam+lipfed",
    ],
)
def test_every_method_with_a_memory_resumes_to_the_same_bits(method, tmp_path, stop, capsys):
    settings = HARD | {"method": method, "dp_epsilon": None, "num_clients": 4}
    whole = lipfed_flwr.run(out=tmp_path / "whole", quiet=True, **settings)
    folder = interrupted(tmp_path / "cut", stop, "round-3.safetensors", **settings)
    assert main(["run", "--resume", str(folder)]) == 0
    said = "starts again from round 1" if "Adam" in method else "Resuming after round 2"
    assert said in capsys.readouterr().out
    assert outcome(folder) == outcome(whole.path)


@pytest.mark.whole_sample
def test_levelup_resumes_to_the_same_bits_while_clients_imitate(tmp_path, stop):
    settings = TINY | {"method": "levelup+term", "model": "mlp", "batch_size": 64, "rounds": 5}
    settings |= {"noise_std": "0,1", "num_clients": 4, "fraction_fit": 0.75, "evaluate_every": 9}
    whole = lipfed_flwr.run(out=tmp_path / "whole", quiet=True, **settings)
    assert (whole.rounds["imitated_share"][3:] > 0).all()
    folder = interrupted(tmp_path / "cut", stop, "round-5.safetensors", **settings)
    assert outcome(lipfed_flwr.run(resume=folder, quiet=True).path) == outcome(whole.path)


class Adam(FedAdam):
    def __init__(self):

        start = [np.zeros((10, 784), "float32"), np.zeros(10, "float32")]
        super().__init__(initial_parameters=ndarrays_to_parameters(start))


def test_an_interrupt_says_how_to_resume_and_never_understates_the_spend(tmp_path, stop, capsys):
    stop("round-2.safetensors")
    assert main(["run", *flags(HARD), "--out", str(tmp_path)]) == 130
    assert f"Interrupted. To continue: lipfed run --resume {tmp_path}" in capsys.readouterr().err
    run = lipfed_flwr.load(tmp_path)
    assert (run.status, run.summary["rounds_completed"]) == ("interrupted", 1)
    assert run.summary["dp_epsilon_spent"] == 2.5  # round two was answered


def test_more_rounds_are_allowed_and_no_other_change(tmp_path, stop):
    longer = lipfed_flwr.run(out=tmp_path / "longer", **HARD | {"rounds": 5})
    folder = lipfed_flwr.run(out=tmp_path / "first", **HARD).path.rename(tmp_path / "moved")
    before = contents(folder)
    for change in ({"learning_rate": 0.5}, {"rounds": 3}, {"dp_epsilon": "auto"}, {"seed": 1}):
        with pytest.raises(InputError, match=f"{next(iter(change)).replace('_', '-')} was"):
            lipfed_flwr.run(resume=folder, **change)
    with FileLock(folder / ".lock"), pytest.raises(InputError, match="A run is running in"):
        lipfed_flwr.run(resume=folder, rounds=5)
    with pytest.raises(InputError, match="holds nothing to resume"):
        lipfed_flwr.run(resume=tmp_path / "typo")
    assert lipfed_flwr.run(resume=folder).status == "completed"
    assert contents(folder) == before

    interrupted(
        folder, stop, "round-5.safetensors", resume=True, rounds=400
    )  # a slip of the finger
    assert (
        model_bytes(lipfed_flwr.load(folder / "earlier/round-4").path)
        == before[folder / "model.safetensors"]
    )
    assert outcome(lipfed_flwr.run(resume=folder, rounds=5).path) == outcome(longer.path)

    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(InputError, match="checkpoints is empty or gone"):
        lipfed_flwr.run(resume=folder, rounds=6)


def test_a_total_budget_cannot_be_stretched_over_more_rounds(tmp_path):
    lipfed_flwr.run(out=tmp_path, **TINY, dp_total_epsilon=4)
    with pytest.raises(InputError, match="dp-total-epsilon is divided"):
        lipfed_flwr.run(resume=tmp_path, rounds=9)


@pytest.mark.parametrize("damage", [lambda b: b[:200], lambda b: b[:-9] + b"\x01" + b[-8:]])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, uninterrupted, tmp_path, stop):
    folder = interrupted(tmp_path / "cut", stop, "round-4.safetensors", **HARD)
    older, newer = sorted((folder / "checkpoints").iterdir())
    newer.write_bytes(damage(newer.read_bytes()))
    hopeless = shutil.copytree(folder, tmp_path / "hopeless")
    run = lipfed_flwr.run(resume=folder)
    assert outcome(folder)[:2] == uninterrupted[:2]
    assert "round-3.safetensors is damaged" in str(run.summary["warnings"])

    (hopeless / "checkpoints" / older.name).write_bytes(b"")
    before = contents(hopeless)
    with pytest.raises(InputError, match="No intact checkpoint is left"):
        lipfed_flwr.run(resume=hopeless)
    assert contents(hopeless) == before


@pytest.mark.parametrize("file", ["round-3.safetensors", "3.safetensors", "model.safetensors"])
def test_a_full_disk_is_named_and_the_run_can_go_on(file, uninterrupted, tmp_path, stop):
    stop(file, OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(RunError, match=file):
        lipfed_flwr.run(out=tmp_path / "full", **HARD)
    assert outcome(lipfed_flwr.run(resume=tmp_path / "full").path) == uninterrupted


def test_changed_data_is_refused_and_the_finished_run_is_kept(tmp_path):
    table, file = patients(), tmp_path / "patients.csv"
    table.to_csv(file, index=False)
    settings = {"dataset": "table", "data": file, "label": "outcome", "client_column": "site"}
    lipfed_flwr.dry_run(save_schema=tmp_path / "schema.toml", **settings)
    for name, schema in (("measured", None), ("fixed", tmp_path / "schema.toml")):
        table.to_csv(file, index=False)
        run = lipfed_flwr.run(out=tmp_path / name, rounds=2, schema_file=schema, **settings)
        before = contents(run.path)
        table.assign(age=table["age"] + (table.index < 9)).to_csv(file, index=False)
        with pytest.raises(InputError, match="data has changed"):
            lipfed_flwr.run(resume=run.path, rounds=3, quorum=0.5)
        assert contents(run.path) == before


def test_a_changed_method_file_is_disclosed(tmp_path, stop, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (file := tmp_path / "mended.py").write_text("from lipfed_flwr import Method\n")
    interrupted(tmp_path / "run", stop, "round-2.safetensors", **TINY, method="mended:Method")
    file.write_text(file.read_text() + "FACTOR = 2\n")
    assert "The code of mended changed after round 1" in str(
        lipfed_flwr.run(resume=tmp_path / "run")
    )


def test_a_sweep_resumes_inside_a_run_and_takes_more_rounds(tmp_path, stop, capsys):
    words = [
        "compare",
        *flags(TINY),
        "--methods",
        "afl",
        "--seeds",
        "3",
        "--vary",
        "afl-step=0.1,1",
    ]
    assert main([*words, "--rounds", "4", "--out", str(tmp_path / "whole")]) == 0
    stop("round-2.safetensors")
    folder = tmp_path / "cut"
    assert main([*words, "--out", str(folder)]) == 130
    assert f"lipfed compare --resume {folder}" in capsys.readouterr().err
    assert main(["compare", "--resume", str(folder)]) == 0
    assert capsys.readouterr().out.count("Resuming after round 1") == 1
    assert main([*words, "--rounds", "4", "--out", str(folder)]) == 2
    assert main(["run", "--resume", str(folder)]) == 2
    stop("round-4.safetensors")
    assert main(["compare", "--resume", str(folder), "--rounds", "4"]) == 130
    assert list(lipfed_flwr.load(folder).failures.values()) == [
        "interrupted",
        "has rounds 3, not 4",
    ]
    assert main(["compare", "--resume", str(folder)]) == 0
    ours, theirs = (lipfed_flwr.load(path).comparison for path in (folder, tmp_path / "whole"))
    assert ours.equals(theirs) and len(ours) == 2


def test_a_varied_value_added_on_resuming_gets_its_own_defaults(tmp_path):
    settings = {k: v for k, v in TINY.items() if k != "lipfed_warmup_rounds"} | {"quiet": True}
    vary = {"lipfed_preset": ["tuned"]}
    lipfed_flwr.compare(methods="fedavg", seeds="0", vary=vary, out=tmp_path, **settings)
    sweep = lipfed_flwr.compare(resume=tmp_path, vary="lipfed-preset=tuned,paper", quiet=True)
    names = ("tolerance", "lipfed-risk", "lipfed-warmup-rounds", "batch-size")
    assert [[run.settings[name] for name in names] for run in sweep.runs.values()] == [
        [0.1, "bounded", 2, 512],
        [0.01, "cross-entropy", 0, 512],
    ]


def test_resuming_takes_another_device_but_no_other_out_and_spares_foreign_files(tmp_path):
    lipfed_flwr.run(out=tmp_path / "a", quiet=True, **TINY, dp_every=2)
    with pytest.raises(InputError, match="but out is"):
        lipfed_flwr.run(resume=tmp_path / "a", out=tmp_path / "b", rounds=4)
    foreign, torn = tmp_path / "a/.notes.2024.tmp", tmp_path / "a/.rounds.csv.7.tmp"
    foreign.touch(), torn.touch()
    run = lipfed_flwr.run(resume=tmp_path / "a", rounds=4, device="auto", quiet=True)
    assert run.status == "completed" and foreign.exists() and not torn.exists()
    assert any("dp-every has no effect" in warning for warning in run.summary["warnings"])
