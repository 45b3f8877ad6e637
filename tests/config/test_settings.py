import re
import runpy
import shutil
import sys
import tomllib

import pytest
import tomli_w
from support import CHECKOUT

import lipfed_flwr
from experiments.reference import generated_files, reference
from lipfed_flwr import InputError, Settings, Task
from lipfed_flwr.config import catalog
from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.storage.recorder import Recorder
from lipfed_flwr.storage.settings_file import given_settings, read_settings_file

PYPROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
NAMES = {spelled(name) for name, _ in resolve_settings({})}


def test_the_run_config_and_the_reference_are_in_step(ten_people):
    for path, content in generated_files().items():
        assert path.read_text() == content, "Run `python -m experiments.reference`."
    assert len(reference().split()) <= 2700
    run_config = dict(PYPROJECT["tool"]["flwr"]["app"]["config"])
    assert run_config.pop("resume") is False
    assert run_config.keys() == NAMES | {"score", "score-scale", "prediction"}
    assert dict(resolve_settings(run_config)) == dict(resolve_settings({}))


def test_an_own_methods_settings_can_join_the_run_config(tmp_path, monkeypatch):
    for file in ("pyproject.toml", "docs/examples/my_method.py"):
        shutil.copy(CHECKOUT / file, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "argv", ["", "my_method:RobustAndCalm"])
    runpy.run_path(CHECKOUT / "lipfed_flwr/cli/reference.py", run_name="__main__")
    written = tomllib.loads((tmp_path / "pyproject.toml").read_text())
    assert written["tool"]["flwr"]["app"]["config"].pop("robustandcalm-strength") == 0.001
    assert (
        written["tool"]["flwr"]["app"]["components"] and written["project"] == PYPROJECT["project"]
    )


def test_the_version_and_the_public_names_are_in_step():
    assert PYPROJECT["project"]["version"] == lipfed_flwr.__version__
    documented = (CHECKOUT / "docs/reference.md").read_text()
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
    assert dict(resolve_settings(settings.as_table())) == dict(settings)
    assert Settings.model_validate_json(settings.model_dump_json()) == settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_settings_file_as_people_save_it(encoding, tmp_path):
    text = '# Größe\r\nlocal_epochs = 2\r\nnoise-std = [0, 0.5]\r\nout = "here"\r\n'
    (tmp_path / "s.toml").write_bytes(text.encode(encoding))
    settings = resolve_settings(read_settings_file(tmp_path / "s.toml"))
    assert (settings.local_epochs, settings.noise_std) == (2, "0.0,0.5")
    assert settings.out == str(tmp_path / "here")


def from_file(file, **flags):
    return dict(resolve_settings(given_settings(file, flags)))


@pytest.mark.parametrize(
    "given", [{"lipfed_max_slope": 3}, {"lipfed_max_slope": 3, "lipfed_preset": "lift"}, {}]
)
def test_the_defaults_in_a_saved_file_follow_an_override(given, tmp_path):
    (file := tmp_path / "s.toml").write_text(tomli_w.dumps(resolve_settings(given).as_table()))
    for change in ({}, {"lipfed_preset": "paper"}, {"rounds": 90}, {"dataset": "fer2013"}):
        assert from_file(file, **change) == dict(resolve_settings(given | change))


def test_a_value_that_was_given_or_edited_holds_though_it_is_a_default(tmp_path):
    settings = resolve_settings({"learning_rate": 0.05, "out": tmp_path})
    task = Task(clients=["a"], labels=["x", "y"], groups=["x", "y"], input_shape=(1,))
    Recorder(settings, task, False, lambda *_: {}).begin(None, {})
    file = tmp_path / "settings.toml"
    found = from_file(file, dataset="mnist")
    assert (found["learning_rate"], found["rounds"]) == (0.05, 65)
    file.write_text(file.read_text().replace('"lift"', '"paper"'))
    assert (from_file(file)["lipfed_preset"], from_file(file)["tolerance"]) == ("paper", 0.18)


def test_a_changed_copy_is_checked():
    settings = resolve_settings({"afl_step": 0.5})
    assert (settings.changed(rounds=3).afl_step, settings.changed(afl_step="2").afl_step) == (
        0.5,
        2,
    )
    for bad in ({"rounds": 0}, {"afl_step": -1}, {"no_such": 1}):
        with pytest.raises(ValueError, match=spelled(*bad).replace("-", ".")):
            settings.changed(**bad)
    assert not hasattr(settings, "no_such")


def test_python_raises_the_same_errors():
    with pytest.raises(InputError, match="Did you mean 'rounds'"):
        lipfed_flwr.run(round=3)
