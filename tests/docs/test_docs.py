"""Runs the commands and examples of the manual as written, but with short runs and without Ray.

`test_engine.py` runs those that need Flower's own launcher.
"""

import re
import shlex
import shutil
import sys

import pytest
from made_up import image_folders, patients
from support import CHECKOUT

from experiments import tables
from lipfed_flwr.cli import main
from lipfed_flwr.config import catalog
from lipfed_flwr.core.schema import read_schema

PAGES = [*sorted(CHECKOUT.glob("*.md")), *sorted((CHECKOUT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python|toml)\n(.*?)^```", re.DOTALL | re.MULTILINE)
NEEDS = {"tutorial.md": "heart", "data-sets.md": "acs"}
RUN_ELSEWHERE = ("make", "pip", "export", "flwr", "python")


@pytest.fixture
def users_folder(tmp_path, monkeypatch, no_engine, no_charts):
    shutil.copytree(CHECKOUT / "docs/examples", tmp_path, dirs_exist_ok=True)
    patients().to_csv(tmp_path / "patients.csv", index=False)
    patients(5, seed=1).drop(columns="outcome").to_csv(tmp_path / "new_patients.csv", index=False)
    shutil.copytree(image_folders(tmp_path / "scans") / "lab/up", tmp_path / "new_scans")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for dataset in catalog.DATASETS.values():
        for name, value in {"rounds": 2, "local_epochs": 1, "batch_size": 1024}.items():
            monkeypatch.setitem(dataset.defaults, name, value)
    for name, value in {"model": "logistic", "num_clients": 2}.items():
        monkeypatch.setitem(catalog.DATASETS["sample"].defaults, name, value)
    return tmp_path


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_the_examples_of_a_page_work(page, users_folder, real_data, monkeypatch):
    if needed := NEEDS.get(page.name):
        (users_folder / needed).symlink_to(real_data(needed))
    monkeypatch.setenv("LIPFED_DATA_DIR", str(users_folder))
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(code, {})
        elif language == "toml" and "labels" in code:
            (users_folder / "by-hand.toml").write_text(code)
            assert read_schema(users_folder / "by-hand.toml").width == 7
        elif language == "toml":
            (users_folder / "heart.toml").write_text(code)
        else:
            for line in code.replace("\\\n", " ").splitlines():
                program, *words = shlex.split(line, comments=True)
                assert program in RUN_ELSEWHERE or (program, main(words)) == ("lipfed", 0), line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_text_runs_into_a_table(page):
    assert re.findall(r"^\|.*\|\n([^|\n].*)", page.read_text(), re.MULTILINE) == []


def test_the_lines_shown_for_an_own_flower_app_are_the_examples():
    example = (CHECKOUT / "docs/examples/own_flower_app.py").read_text()
    added = re.findall(r"^ *(.*)  # LipFed$", example, re.MULTILINE)
    shown = (CHECKOUT / "docs/flower.md").read_text().splitlines()
    assert len(added) == 5 and set(added) <= set(shown)


def test_the_index_names_every_page():
    index = (CHECKOUT / "docs/README.md").read_text()
    assert {page.name for page in CHECKOUT.glob("docs/*.md")} - {"README.md"} == set(
        re.findall(r"\]\(([\w-]+\.md)", index)
    )


def test_every_method_is_in_the_table():
    table = re.findall(r"^\| `(\w+)`", (CHECKOUT / "docs/methods.md").read_text(), re.MULTILINE)
    assert {*catalog.METHODS, *catalog.MODELS} <= set(table)


def test_the_published_tables_follow_from_the_result_files():
    pages = tables.pages()
    assert [page.name for page, text in pages.items() if text != page.read_text("utf-8")] == []
    shown = re.findall(r"<!-- table: (\S+) -->\n\n\|", "".join(pages.values()))
    assert set(shown) == tables.tables().keys()
