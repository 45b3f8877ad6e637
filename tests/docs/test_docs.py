"""Runs the commands and examples of the manual as written, but with short runs, no reports and no Ray.

`manual.py` says how each kind is checked, and `tests/engines` starts Flower's own programs.
"""

import re
import shutil
import sys
from unittest.mock import MagicMock

import pytest
from made_up import clip_folders, image_list, notes, patients, scores, visits
from manual import check_page
from support import CHECKOUT

from experiments import tables
from lipfed_flwr import InputError
from lipfed_flwr.config import catalog
from lipfed_flwr.data.text.tokens import encoder_file
from lipfed_flwr.training.pretrained.timm_network import _from_hub

PAGES = [*sorted(CHECKOUT.glob("*.md")), *sorted((CHECKOUT / "docs").glob("*.md"))]
NEEDS = {"tutorial.md": ["impact", "ist", "gusto", "heart"], "data-sets.md": ["acs"]}


@pytest.fixture
def users_folder(tmp_path, monkeypatch, no_engine, no_reports, small_sample):
    shutil.copytree(CHECKOUT / "docs/examples", tmp_path, dirs_exist_ok=True)
    patients(240).to_csv(tmp_path / "patients.csv", index=False)
    patients(5, seed=1).drop(columns="outcome").to_csv(tmp_path / "new_patients.csv", index=False)
    parts = ["train"] * 9 + ["test"] * 3
    visits().assign(part=parts * 20).to_csv(tmp_path / "visits.csv", index=False)
    image_list(tmp_path, per_label=40)
    shutil.copytree(tmp_path / "scans/lab/up", tmp_path / "new_scans")
    scores(600).to_csv(tmp_path / "scores.csv", index=False)
    patients(seed=2).assign(site="East").to_csv(tmp_path / "new_site.csv", index=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setitem(sys.modules, "wandb", MagicMock())
    for dataset in catalog.DATASETS.values():
        for name, value in {"rounds": 1, "local_epochs": 1, "batch_size": 1024}.items():
            monkeypatch.setitem(dataset.defaults, name, value)
    for name, value in {"model": "logistic", "num_clients": 2}.items():
        monkeypatch.setitem(catalog.DATASETS["sample"].defaults, name, value)
    return tmp_path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_work(page, users_folder, real_data, ten_people, monkeypatch):
    for needed in NEEDS.get(page.name, ()):
        (users_folder / needed).symlink_to(real_data(needed))
    if page.name == "text-and-speech.md":
        monkeypatch.delitem(sys.modules, "wandb")  # transformers would look into the mock
        notes().to_csv("notes.csv", index=False)
        clip_folders(users_folder / "clips")
        try:
            encoder_file("hf:sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
        except InputError:
            pytest.skip("needs transformers, and the download of all-MiniLM-L6-v2")
    if page.name == "training.md":
        try:
            _from_hub("timm:resnet18.a1_in1k")
        except InputError:
            pytest.skip("needs the download of resnet18.a1_in1k")
    monkeypatch.setenv("LIPFED_DATA_DIR", str(users_folder))
    check_page(page.read_text("utf-8"))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```sh\nfrobnicate\n```", "Nothing checks this command"),
        ("```console\n$ lipfed run\n```", "Nothing checks a block"),
        ("- A step\n\n  ~~~\n  lipfed run\n  ~~~", "Nothing checks a block"),
        ("```text\nlipfed run --wrong\n```", "No file in docs/examples"),
        ("```toml\nrounds = 0\n```", "rounds"),
        ("    lipfed run", "in a fence"),
        ("`make tset`", "No rule"),
        ("`make tests`", "Nothing to be done"),
        ("`make test ARGS='-m slowest'`", "No such marker"),
        ("`pip install '.[pd]'`", "No such extra"),
        ("`python -m experiments.paper.figure_3`", "No module"),
        ("`python -m experiments.paper.figure_2 --wrong`", "^2$"),
        ("`python -m lipfed_flwr.wrong`", "No test runs"),
        ("`flwr run . --steam`", "No such option"),
        ("`flwr run . nowhere`", "nowhere"),
        ("`flwr run . --run-config round=1`", "'round' is not present"),
        ("`flwr run . --run-config rounds=0`", "Bad value for rounds"),
        ("`flwr run . --federation-config num-nodes=2`", "num.nodes"),
        ("`flwr run . --run-config $UNSET`", "sets no value"),
        ("```sh\nflower-superlink --wrong\n```", "^2$"),
        ("```sh\nexport A=dp-limt=1\nflower-supernode --node-config $A\n```", "dp-limt"),
    ],
)
def test_a_wrong_or_unchecked_command_fails(text, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((Exception, SystemExit), match=complaint):
        check_page(text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_text_runs_into_a_table(page):
    assert re.findall(r"^\|.*\|\n([^|\n].*)", page.read_text(), re.MULTILINE) == []


def test_the_index_names_every_page():
    index = (CHECKOUT / "docs/README.md").read_text()
    assert {page.name for page in CHECKOUT.glob("docs/*.md")} - {"README.md"} == set(
        re.findall(r"\]\(([\w-]+\.md)", index)
    )


def test_every_method_is_in_the_table():
    table = re.findall(r"^\| `([\w-]+)`", (CHECKOUT / "docs/methods.md").read_text(), re.MULTILINE)
    assert {*catalog.METHODS, *catalog.MODELS} <= set(table)


def test_the_published_tables_follow_from_the_result_files(monkeypatch):
    made = tables.tables()
    monkeypatch.setattr(tables, "tables", lambda: made)
    pages = tables.pages()
    assert [page.name for page, text in pages.items() if text != page.read_text("utf-8")] == []
    shown = re.findall(r"<!-- table: (\S+) -->\n\n\|", "".join(pages.values()))
    assert set(shown) == made.keys()
