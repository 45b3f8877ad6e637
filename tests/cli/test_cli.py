"""The command line: its help, and how it refuses bad input."""

import re
import sys

import pytest
from support import command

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
    ("words", "message"),
    [
        ("run --rounds 0", "Bad value for rounds: '0'. It should be greater than or equal to 1."),
        ("run --learning-rate nan", "Bad value for learning-rate"),
        ("run --rounds many", "It should be a valid integer."),
        ("run --noise-std 0.1,x", "Bad value for noise-std"),
        ("run --local-epoch 2", "Did you mean 'local-epochs'?"),
        ("run --lr 2", "Did you mean 'learning-rate'?"),
        ("run --method lipfad", "Did you mean 'lipfed'?"),
        ("run --method lipfed+lipfed", "twice"),
        ("run --method afl+term", "each is a server rule"),
        ("run --method nowhere:Mine", "Cannot import 'nowhere'"),
        ("run --method json:loads", "is not a method"),
        ("run --method __main__:Mine", "must be in a .py file"),
        ("run --method flwr.server.strategy:FedAdam", "cannot be set up"),
        ("run --method fairfed", "fairfed needs two labels"),
        ("run --model json:loads", "The model 'json:loads' does not work here"),
        ("run --dataset MNIST", "Did you mean 'mnist'?"),
        ("run --device gpu", "Choose from: auto, cpu, cuda."),
        ("run --num-clients 601", "The data cannot feed 601 clients"),
        ("run --data x.csv", "set dataset to one of"),
        ("run --dataset table --data x.csv", "needs the setting label"),
        ("run --dataset table --data x.csv --label y", "does not exist"),
        ("run missing.toml", "Cannot read the settings file"),
        ("run broken.toml", "broken.toml is not valid TOML"),
        ("run wrong.toml", "Bad value for rounds"),
        ("run --out broken.toml/x", "is a file, not a folder"),
        ("run --rounds", "expected one argument"),
        ("rnu", "Did you mean 'run'?"),
        ("compare --methods fedavg,fedavg", "twice"),
        ("compare --seeds 0,x", "Bad value for seed"),
        ("compare --method afl", "through methods"),
        ("compare --vary tolerance=1,1.0", "twice"),
        ("compare --vary tolerance", "needs a setting and its values"),
        ("compare --vary rounds=1,-1", "Bad value for rounds"),
        ("compare --methods fedavg,afl+term", "each is a server rule"),
        ("report .", "holds no run or sweep"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_writes_nothing(
    words, message, tmp_path, monkeypatch, capsys, no_engine
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.toml").write_text("dataset = mnist")
    (tmp_path / "wrong.toml").write_text("rounds = true")
    assert main(words.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert len(list(tmp_path.iterdir())) == 2


def imported_by(code, tmp_path):
    code += "; import sys; print(*sorted({'torch', 'ray', 'flwr'} & sys.modules.keys()))"
    done = command(sys.executable, "-c", code, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_a_refusal_imports_nothing_heavy(tmp_path):
    assert (
        imported_by("from lipfed_flwr.cli import main; main(['run', '--rounds=0'])", tmp_path) == []
    )
