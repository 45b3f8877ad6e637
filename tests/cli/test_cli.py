"""The command line: its help, and how it refuses bad input."""

import re
import sys

import pytest
from support import command, flags

from lipfed_flwr.cli import main
from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.resolve import resolve_settings

NAMES = {spelled(name) for name, _ in resolve_settings({})}


def test_help_lists_every_setting(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["run", "--help"])
    flags = set(re.findall(r"^  --([\w-]+)", capsys.readouterr().out, re.MULTILINE))
    assert flags == NAMES | {"quiet", "dry-run", "save-schema", "resume"}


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
        ("rnu", "'run'"),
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
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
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
