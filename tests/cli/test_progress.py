from itertools import count

import pandas as pd
import pytest

import lipfed_flwr
from lipfed_flwr.core.console import Console


@pytest.fixture
def slow(monkeypatch):
    """Each look at the clock takes a second."""
    monkeypatch.setattr("lipfed_flwr.core.console.monotonic", count().__next__)


def test_quick_work_is_silent():
    said = []
    assert list(Console(said.append).progress("abc", "Reading")) == ["a", "b", "c"]
    assert not said


def test_slow_work_says_how_far_it_is_ever_less_often(slow):
    said = []
    assert list(Console(said.append).progress(range(1000), "Reading")) == list(range(1000))
    assert said[:3] == [f"Reading: {done} of 1,000" for done in (2, 5, 10)]
    assert len(said) < 30


def test_progress_without_a_total_and_when_quiet(slow, capsys):
    for quiet in (True, False):
        list(Console.for_user(quiet).progress(iter("abc"), "Reading"))
    assert capsys.readouterr().out == "Reading: 2\n"


@pytest.mark.parametrize("quiet", [False, True])
def test_a_slow_audit_counts_its_files_unless_it_is_quiet(quiet, slow, tmp_path, capsys):
    for site in "abc":
        pd.DataFrame({"y": [0, 1] * 9, "p": [0.2, 0.7] * 9}).to_csv(tmp_path / f"{site}.csv")
    lipfed_flwr.audit(tmp_path, label="y", score="p", quiet=quiet)
    out = capsys.readouterr().out
    assert not out if quiet else "2 of 3\n" in out


def test_a_slow_dry_run_counts_its_sites(slow, table, capsys):
    lipfed_flwr.dry_run(**table)
    assert "Reading sites: 2 of 3\n" in capsys.readouterr().out
