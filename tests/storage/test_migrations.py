"""What no stored example shows: a default that changes later, and warnings that were text."""

import shutil

import pytest
from support import CHECKOUT

import lipfed_flwr
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.storage import migrations
from lipfed_flwr.storage.settings_file import given_settings
from lipfed_flwr.storage.stored_tuning import Tuning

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
    assert summary["problems"] == [{"code": "start-from-may-flatter", "site": None, "column": None}]
