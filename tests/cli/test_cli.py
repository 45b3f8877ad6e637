"""The command line: its help, and how it refuses bad input."""

import re
import shlex
import sys

import pytest
from made_up import patients
from support import command, flags

from lipfed_flwr.cli import COMMANDS, main, parse
from lipfed_flwr.cli.training import TABLE
from lipfed_flwr.config.audit import LOCAL
from lipfed_flwr.config.catalog import RULE
from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.resolve import resolve_settings

NAMES = {spelled(name) for name, _ in resolve_settings({})}


def help_of(words, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    capsys.readouterr()
    with pytest.raises(SystemExit, match="0"):
        main(words)
    return capsys.readouterr().out


def flags_in(text):
    return set(re.findall(r"^  --([\w-]+)", text, re.MULTILINE))


def examples_in(text):
    lines = text.partition("for example:\n")[2].replace("\\\n", "").splitlines()
    return [shlex.split(line)[1:] for line in lines]


@pytest.mark.parametrize("words", [[], ["--help"], *([name, "--help"] for name in COMMANDS)])
def test_a_help_is_short_and_has_an_example(words, capsys, monkeypatch):
    text = help_of(words, capsys, monkeypatch)
    assert len(text.splitlines()) <= 70 and max(map(len, text.splitlines())) <= 80
    assert [parse(example) for example in examples_in(text)]
    assert (RULE in " ".join(text.split())) == (words[:1] in (["run"], ["compare"]))


def test_the_long_help_lists_every_setting(capsys, monkeypatch):
    run, compare, audit = (
        flags_in(help_of([name, "--help-all"], capsys, monkeypatch))
        for name in ("run", "compare", "audit")
    )
    assert run == NAMES | {"quiet", "dry-run", "save-schema", "resume"}
    assert NAMES - compare == {"method", "seed"}
    assert audit >= set(map(spelled, LOCAL))


def test_the_examples_in_the_help_run(
    tmp_path, capsys, monkeypatch, no_engine, no_reports, no_charts, small_sample
):
    """`check` and `start` would contact the example's address, so they are only parsed."""
    monkeypatch.chdir(tmp_path)
    names = {"site": "hospital", "outcome": "died"}
    for file, seed in (("patients.csv", 0), ("new-patients.csv", 1), ("new-site.csv", 2)):
        rows = patients(240, seed)[["site", "age", "outcome"]].rename(columns=names)
        (rows.assign(hospital="Bern") if seed == 2 else rows).to_csv(file, index=False)
    rows.assign(hospital=["A", "B"] * 120, risk=1 - rows["age"] / 100).to_csv(
        "scores.csv", index=False
    )
    for job in ("1", "2"):
        words = [*TABLE.split(), "--rounds", "1", "--seed", job, "--out", f"runs/job-{job}"]
        assert main(["run", *words]) == 0

    shorter = {"run": [], "compare": ["--seeds=0"], "tune": ["--seeds=0", "--trials=1"]}
    for name in (
        "run",
        "compare",
        "tune",
        "audit",
        "report",
        "predict",
        "export",
        "adapt",
        "setup",
    ):
        for example in examples_in(help_of([name, "--help"], capsys, monkeypatch)):
            if name in shorter:
                example += shorter[name] + ([] if "mixed" in str(example) else ["--rounds=1"])
            assert main(example) == 0, capsys.readouterr().err


@pytest.mark.parametrize("value", ["-1e-3", "-999,-99", "-.5"])
def test_a_value_may_start_with_a_minus(value):
    _, options = parse(["run", "--missing-values", value, "--term-tilt", value])
    assert options == {"missing_values": value, "term_tilt": value}


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("run --rounds 0", "rounds"),
        ("run --learning-rate nan", "learning-rate"),
        ("run --rounds many", "rounds"),
        ("run --noise-std 0.1,x", "noise-std"),
        ("run --local-epoch 2", "'local-epochs'"),
        ("run --lr 2", "'learning-rate'"),
        ("run --method lipfad", "'lipfed'"),
        ("run --method lipfed+lipfed", "lipfed"),
        ("run --method afl+term", "'afl' and 'term'"),
        ("run --method nowhere:Mine", "nowhere"),
        ("run --method json:loads", "json:loads"),
        ("run --method __main__:Mine", "Mine"),
        ("run --method flwr.server.strategy:QFedAvg", "QFedAvg"),
        ("run --method fairfed", "fairfed"),
        ("run --model json:loads", "json:loads"),
        ("run --dataset MNIST", "'mnist'"),
        ("run --device gpu", "auto, cpu, cuda"),
        ("run --num-clients 601", "601"),
        ("run --data x.csv", "dataset"),
        ("run --dataset table --data x.csv", "label"),
        ("run --dataset table --data x.csv --label y", "x.csv"),
        ("run missing.toml", "missing.toml"),
        ("run broken.toml", "broken.toml"),
        ("run wrong.toml", "rounds"),
        ("run --out broken.toml/x", "broken.toml"),
        ("run --rounds", "--rounds"),
        ("run --learning-rate -1e-3", "learning-rate"),
        ("run --group-by sex, age race", "race"),
        ("audit s.csv --lable y", "--lable"),
        ("rnu", "'run'"),
        ("--rnu", "--rnu"),
        ("compare --methods fedavg,fedavg", "methods"),
        ("compare --seeds 0,x", "seed"),
        ("compare --method afl", "methods"),
        ("compare --vary tolerance=1,1.0", "vary"),
        ("compare --vary tolerance", "vary"),
        ("compare --vary rounds=1,-1", "rounds"),
        ("compare --methods fedavg,afl+term", "'afl' and 'term'"),
        ("report .", "summary.json"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_writes_nothing(
    words, named, tmp_path, monkeypatch, capsys, no_engine
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.toml").write_text("dataset = mnist")
    (tmp_path / "wrong.toml").write_text("rounds = true")
    assert main(words.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert named in line
    assert len(list(tmp_path.iterdir())) == 2


LIGHT_WORK = """
import contextlib, sys
from lipfed_flwr.cli import COMMANDS, main
for name in COMMANDS:
    for flag in ("--help", "--help-all"):
        with contextlib.suppress(SystemExit):
            main([name, flag])
assert main(["run", "--afl-step=-1"]) == main(["compare", "--vary=tolerance=1,x"]) == 2
assert main(["run", *sys.argv[1:], "--save-schema=s.toml"]) == 0
private = ["--method=afl+lipfed+adapt", "--schema-file=s.toml", "--dp-epsilon=1"]
assert main(["run", *sys.argv[1:], "--dry-run", *private]) == 0
sys.exit(", ".join({"torch", "ray", "flwr"} & sys.modules.keys()) or 0)
"""


def test_the_help_a_refusal_and_a_dry_run_on_a_table_import_nothing_heavy(table, tmp_path):
    done = command(sys.executable, "-c", LIGHT_WORK, *flags(table), cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "afl+term"},
        {"method": "local+lipfed"},
        {"method": "scaffold", "optimizer": "adam"},
        {"method": "fairfed"},
        {"method": "pooled", "fraction_fit": 0.5},
        {"method": "drfa", "dp_epsilon": 1},
        {"method": "lipfed", "dp_epsilon": 0.1, "rounds": 1},
    ],
)
def test_a_dry_run_says_the_same_with_and_without_a_trial(settings, table, capsys, monkeypatch):
    main(["run", *flags(table), "--save-schema=s.toml"])
    words = ["run", "--dry-run", *flags(table | settings | {"schema_file": "s.toml"})]
    capsys.readouterr()
    code, said = main(words), capsys.readouterr()
    assert code == 2 or "Warning" in said.out
    monkeypatch.setattr("lipfed_flwr.api.dry_run.needs_a_trial", lambda *_: True)
    assert (main(words), capsys.readouterr()) == (code, said)
