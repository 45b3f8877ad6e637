import re
import sys
import tomllib

import pytest
import tomli_w
from support import CHECKOUT, command

import lipfed_flwr
from lipfed_flwr import InputError, Settings
from lipfed_flwr.cli import main
from lipfed_flwr.cli.reference import generated_files
from lipfed_flwr.config import catalog
from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.resolve import given_settings, read_settings_file, resolve_settings

PYPROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
NAMES = {spelled(name) for name, _ in resolve_settings({})}


def test_the_run_config_and_the_reference_are_in_step():
    for path, content in generated_files(CHECKOUT).items():
        assert path.read_text() == content, "Run `python -m lipfed_flwr.cli.reference`."
    run_config = dict(PYPROJECT["tool"]["flwr"]["app"]["config"])
    assert run_config.pop("resume") is False
    assert run_config.keys() == NAMES
    assert resolve_settings(run_config) == resolve_settings({})


def test_help_lists_every_setting(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["run", "--help"])
    flags = set(re.findall(r"^  --([\w-]+)", capsys.readouterr().out, re.MULTILINE))
    assert flags == NAMES | {"quiet", "dry-run", "save-schema", "resume"}


def test_the_version_and_the_public_names_are_in_step():
    assert PYPROJECT["project"]["version"] == lipfed_flwr.__version__
    documented = (CHECKOUT / "docs/python.md").read_text()
    for name in lipfed_flwr.__all__:
        assert getattr(lipfed_flwr, name) is not None
        assert re.search(rf"`{name}\b", documented), name


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        ("mnist", ("lenet", 256, 0.9, 1e-4, 0.01, 5, 65)),
        ("fashion-mnist", ("vgg", 256, 0.9, 5e-4, 0.01, 5, 65)),
        ("fer2013", ("resnet18", 128, 0.9, 5e-4, 0.01, 5, 30)),
        ("utkface", ("resnet18", 64, 0.9, 5e-4, 0.01, 5, 75)),
        ("acs-income", ("logistic", 128, 0, 0, 0.001, 5, 10)),
        ("acs-employment", ("logistic", 128, 0, 0, 0.001, 5, 10)),
    ],
)
def test_defaults_are_the_papers_table_3(dataset, expected):
    s = resolve_settings({"dataset": dataset})
    found = (
        s.model,
        s.batch_size,
        s.momentum,
        s.weight_decay,
        s.learning_rate,
        s.local_epochs,
        s.rounds,
    )
    assert found == expected


def test_a_given_setting_beats_the_preset():
    settings = resolve_settings({"lipfed-preset": "paper", "tolerance": "0.3"})
    assert (settings.tolerance, settings.lipfed_reduction, settings.lipfed_max_slope) == (
        0.3,
        "sum",
        0,
    )
    assert (settings.lipfed_warmup_rounds, settings.lipfed_reference_margin) == (0, 0)


@pytest.mark.parametrize("dataset", catalog.DATASETS)
def test_resolved_settings_resolve_to_themselves(dataset):
    needed = dict.fromkeys(catalog.DATASETS[dataset].needs, "x")
    settings = resolve_settings({"dataset": dataset} | needed)
    assert resolve_settings(settings.as_table()) == settings
    assert Settings.model_validate_json(settings.model_dump_json()) == settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_settings_file_as_people_save_it(encoding, tmp_path):
    text = '# Größe\r\nlocal_epochs = 2\r\nnoise-std = [0, 0.5]\r\nout = "here"\r\n'
    (tmp_path / "s.toml").write_bytes(text.encode(encoding))
    settings = resolve_settings(read_settings_file(tmp_path / "s.toml"))
    assert (settings.local_epochs, settings.noise_std) == (2, "0.0,0.5")
    assert settings.out == str(tmp_path / "here")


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


def test_the_defaults_in_a_saved_file_follow_an_override(tmp_path):
    saved = resolve_settings({"lipfed_max_slope": 3})
    (tmp_path / "s.toml").write_text(tomli_w.dumps(saved.as_table()))
    assert resolve_settings(given_settings(tmp_path / "s.toml", {})) == saved
    for change in ({"lipfed_preset": "paper"}, {"rounds": 90}, {"dataset": "fer2013"}):
        changed = resolve_settings(given_settings(tmp_path / "s.toml", change))
        assert changed == resolve_settings(change | {"lipfed_max_slope": 3})


def test_python_raises_the_same_errors():
    with pytest.raises(InputError, match="Did you mean 'rounds'"):
        lipfed_flwr.run(round=3)


def imported_by(code, tmp_path):
    code += "; import sys; print(*sorted({'torch', 'ray', 'flwr'} & sys.modules.keys()))"
    done = command(sys.executable, "-c", code, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_a_refusal_imports_nothing_heavy(tmp_path):
    assert (
        imported_by("from lipfed_flwr.cli import main; main(['run', '--rounds=0'])", tmp_path) == []
    )
