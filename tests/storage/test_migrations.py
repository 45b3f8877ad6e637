"""What no stored example shows: a default that changes later, and warnings that were text."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
from support import CHECKOUT

import lipfed_flwr
from lipfed_flwr import InputError
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.storage import migrations
from lipfed_flwr.storage.settings_file import given_settings
from lipfed_flwr.storage.sweep_layout import Tuning

STORED = CHECKOUT / "tests/formats/0.2.0"


def test_one_entry_gives_all_stored_work_a_new_settings_old_value(tmp_path, monkeypatch):
    monkeypatch.setitem(migrations._OLD_DEFAULTS, "recipe", ("old", lambda table: True))
    sweep = shutil.copytree(STORED / "sweep", tmp_path / "sweep", symlinks=True)
    found = [
        lipfed_flwr.load(STORED / "run").settings,
        lipfed_flwr.load(STORED / "east.safetensors").settings,
        *lipfed_flwr.load(sweep).layout.settings.values(),
        Tuning.read(STORED / "stopped-tuning").settings,
        given_settings(STORED / "run/settings.toml", {}),
        given_settings(None, {"out": sweep}, for_sweep=True),
    ]
    assert [table["recipe"] for table in found] == ["old"] * 7
    (tmp_path / "by-hand.toml").write_text("rounds = 2")
    assert given_settings(tmp_path / "by-hand.toml", {}) == {"rounds": 2}


RECIPE = ("local-steps", "site-weights", "server-momentum", "schedule")


def as_of_the_release(folder):
    """Take what came later out of the settings that a folder holds."""
    for file in folder.rglob("settings.toml"):
        file.write_text(
            re.sub(rf"(?m)^({'|'.join(RECIPE[:3])}) .*", "", file.read_text("utf-8")), "utf-8"
        )
    sweep = json.loads((folder / "sweep.json").read_text("utf-8"))
    sweep["settings"][""] = {k: v for k, v in sweep["settings"][""].items() if k not in RECIPE[:3]}
    (folder / "sweep.json").write_text(json.dumps(sweep | {"given": []}), "utf-8")


def test_a_runs_settings_file_keeps_its_recipe_and_one_by_hand_gets_todays(tmp_path):
    old = resolve_settings(given_settings(STORED / "run/settings.toml", {})).as_table()
    assert [old[name] for name in RECIPE] == [0, "size", 0, "constant"]
    (tmp_path / "new.toml").write_text('dataset = "images"')
    new = resolve_settings(given_settings(tmp_path / "new.toml", {})).as_table()
    assert [new[name] for name in RECIPE] == ["auto", "equal", 0.8, "falling"]
    assert (
        migrations.settings({"dataset": "mnist", "profile": "authors"})["site-weights"] == "equal"
    )


def test_an_old_sweep_gains_runs_with_its_recipe_but_none_of_another_lift(table, no_reports):
    old = dict(zip(RECIPE, (0, "size", 0.0, "constant"), strict=True))
    lipfed_flwr.compare(methods="fedavg,lipfed", seeds=[0], out="old", **table, **old)
    as_of_the_release(Path("old"))
    again = partial(lipfed_flwr.compare, methods="fedavg,lipfed,afl", out="old", **table)
    added = again(seeds=[0]).runs["afl/seed-0"]
    assert {name: added.settings[name] for name in RECIPE} == old
    assert not lipfed_flwr.compare(resume="old", rounds=3).failures
    with pytest.raises(InputError, match="lipfed"):
        lipfed_flwr.compare(resume="old", seeds=[0, 1])


@pytest.mark.parametrize("side", ["test", "validation"])
def test_stored_warnings_become_problems_and_keep_their_words(side):
    flatters = (
        "The model of start-from may have trained on rows that this run scores, which would flatter "
        f"the figures. Trust them only if no earlier run trained on this run's {side} rows, or on "
        "the same people."
    )
    texts = ["Site Süd: Few rows.", "Site Nowhere: Odd.", flatters]
    results = migrations.checkpoint_results({"warnings": texts}, STORED / "run")
    problems = [Problem(**each) for each in results["problems"]]
    assert list(map(str, problems)) == texts and [p.site for p in problems] == ["Süd", None, None]
    summary = migrations.summary({"warnings": texts, "client_devices": {"Süd": "cpu"}}, STORED)
    assert summary["site_warnings"] == {"Süd": ["Few rows."]}
    assert summary["problems"] == [
        {"code": "start-from-may-flatter", "site": None, "column": None, "accepted": False}
    ]
