"""What the manual's pages link to, name and repeat, and how long they are."""

import re
from functools import cache

import pytest
from manual import MANUAL, PAGES, PROJECT
from markdown_it import MarkdownIt
from support import CHECKOUT

from experiments import tables
from experiments.sites.first_comparison import FAINT_SITE
from lipfed_flwr.client.node_config import NodeConfig
from lipfed_flwr.config import catalog
from lipfed_flwr.config.catalog import RULE
from lipfed_flwr.core.extras import EXTRAS

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(*names):
    return "".join((CHECKOUT / name).read_text("utf-8") for name in names)


@cache
def anchors(page):
    """Return the anchors that GitHub gives to the page's headings."""
    tokens = MarkdownIt().parse(read(page))
    headings = [tokens[n + 1].content for n, t in enumerate(tokens) if t.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def exists(path, anchor):
    return path.exists() and (not anchor or anchor in anchors(path))


@every_page
def test_every_link_and_anchor_leads_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page))
    assert [(to, at) for to, at in links if not exists(page.parent / (to or page), at)] == []


@pytest.mark.parametrize("folder", ["lipfed_flwr", "baselines", "experiments"])
def test_every_page_that_a_message_or_comment_names_exists(folder):
    missing = [
        (file.name, page, anchor)
        for file in (CHECKOUT / folder).rglob("*.py")
        for page, anchor in re.findall(r"(docs/[\w-]+\.md)\b#?([\w-]*)", read(file))
        if not exists(CHECKOUT / page, anchor)
    ]
    assert missing == []


@every_page
def test_no_text_runs_into_a_table(page):
    assert re.findall(r"^\|.*\|\n([^|\n].*)", read(page), re.MULTILINE) == []


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", read("README.md")))
    assert linked == {page.name for page in MANUAL}


@pytest.mark.parametrize(
    "page", ["README.md", "docs/tutorial.md", "docs/methods.md", "docs/deployment.md"]
)
def test_the_rule_for_choosing_is_that_of_the_report(page):
    words = [word for word in read(page).split() if word != ">"]  # it may be a quotation
    assert RULE in " ".join(words)


def test_the_first_comparison_is_the_same_wherever_it_is_offered_and_measured():
    assert catalog.DEMONSTRATION in read("README.md").splitlines()
    flags = (f"--{name.replace('_', '-')} {value}" for name, value in FAINT_SITE.items())
    assert (
        catalog.DEMONSTRATION.split()
        == f"lipfed compare {' '.join(flags)} --seeds 0,1,2,3,4".split()
    )


def test_the_manual_has_at_most_26_000_words():
    words = {page.name: len(read(page).split()) for page in [CHECKOUT / "README.md", *MANUAL]}
    assert sum(words.values()) <= 26_000, words


def test_every_built_in_name_and_key_of_a_node_is_described():
    keys = [field.alias for field in NodeConfig.model_fields.values()]
    for names, text in [
        (catalog.METHODS, read("docs/methods.md")),
        (catalog.MODELS, read("docs/training.md", "docs/data.md")),
        (keys, read("docs/deployment.md")),
    ]:
        assert [name for name in names if f"`{name}`" not in text] == []


def test_the_published_tables_follow_from_the_result_files(monkeypatch):
    made = tables.tables()
    monkeypatch.setattr(tables, "tables", lambda: made)
    pages = tables.pages()
    assert [page.name for page, text in pages.items() if text != read(page)] == []
    shown = re.findall(r"<!-- table: (\S+) -->\n\n\|", "".join(pages.values()))
    assert set(shown) == made.keys()


def test_messages_ask_for_the_libraries_that_each_extra_installs():
    declared = PROJECT["project"]["optional-dependencies"]
    asked = {extra: [*map("".join, own.items())] for extra, own in EXTRAS.items()}
    assert asked == {extra: own for extra, own in declared.items() if extra in asked}
