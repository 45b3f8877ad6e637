"""The page that a data-protection officer signs. It follows from the policy that the node enforces."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from textwrap import TextWrapper

from lipfed_flwr.client.node_config import COUNTING, STUDY, NodeConfig, package_version
from lipfed_flwr.client.policy import Policy
from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.settings import AuditSettings, Settings
from lipfed_flwr.data.names import RARE_NAME, natural_order
from lipfed_flwr.privacy.budget import outside_the_guarantee

Named = Mapping[str, Iterable[str]]
_ITEM = TextWrapper(100, "- ", "  ", break_on_hyphens=False, break_long_words=False)


def page(
    policy: Policy, settings: Settings, named: Named, updates: list[str], people: str, server: str
) -> str:
    """`named` has the names in the node's real first reply, and `people` how it tells people apart."""
    node, trains = policy.node, not isinstance(settings, AuditSettings)
    assert node is not None
    lists = {k: sorted(set(v) - {"", RARE_NAME}, key=natural_order) for k, v in named.items()}
    sent = [f"{what}: {', '.join(names)}" for what, names in lists.items() if names]
    sections = {
        "The study": _study(node, settings),
        "Who receives it": _recipients(server, trains),
        "What leaves this site": [*_what_leaves(policy, settings, trains), *updates],
        "The only words from the data that are sent": sent or ["None."],
        "How single people are protected": [*_protection(policy.hide_below, trains), people],
        "What it can still reveal": _what_is_left(policy, settings, trains),
        "What else the node would agree to": _limits(node),
    }
    lines = [f"What will leave site {node.name} (lipfed-flwr {package_version()}, {date.today()})"]
    for heading, items in sections.items():
        lines += ["", heading, *map(_ITEM.fill, items)]
    return "\n".join([*lines, "", "Approved by (name, date, signature): " + "_" * 50])


def _study(node: NodeConfig, settings: Settings) -> Iterator[str]:
    if isinstance(settings, AuditSettings):
        yield f"An audit of a model's outputs, the column '{settings.score or settings.prediction}'."
    else:
        yield f"Training a {settings.model} model by {settings.method}, in {settings.rounds} rounds."
    cut = "" if settings.label_threshold is None else f", above {settings.label_threshold:g} or not"
    outcome = f"the column '{settings.label}'" if settings.label else "the folder of each image"
    yield f"Data: {node.data}. Outcome: {outcome}{cut}."
    by = f" and by {settings.group_by}" if settings.group_by else ""
    yield f"People are grouped by outcome{by}."


def _recipients(server: str, trains: bool) -> Iterator[str]:
    yield f"Whoever can log in to the server at {server}, and whoever they give the results to."
    if trains:
        yield "The other sites get the shared model, and the words and averages of all sites, pooled."


def _what_leaves(policy: Policy, settings: Settings, trains: bool) -> Iterator[str]:
    yield "No row, text, image or clip is sent."
    yield "The site's name, software and device, and the kind of any warning or error."
    if policy.budget:
        model = "the model's updates, and " if policy.trains_privately else ""
        yield (
            f"Training rows: {model}each group's size, spread and mean error, with noise: "
            f"{policy.budget}."
        )
    elif trains:
        yield "Training rows: each group's size, spread and, in each round, mean error."
        if settings.dataset == "table" and not settings.text_column:
            yield (
                "Training rows: each column's mean, spread, kinds of cell and link with the outcome, "
                "and how often each word below occurs."
            )
        elif settings.dataset not in ("table", "audio"):
            yield "Training images: whether they are grey, and their range of brightness."
    if trains and settings.text_column and not settings.dp_model_epsilon:
        yield (
            f"Training texts: the model's updates can show that a word or a name occurs in "
            f"'{settings.text_column}', even if only one text has it. hide-below does not cover that."
        )
    rows = "Test rows" if trains else "All rows"
    if settings.hold_out_sites:
        rows = f"Test rows, or all rows if this site is held out ({settings.hold_out_sites})"
    yield f"{rows}: each group's size, and its right and wrong predictions, without noise."
    if policy.score_bins != 0:
        rows += ", and training rows with the outcome" if trains and settings.sensitivity else ""
        yield f"{rows}: how many lie in each range of the model's scores, and summaries of those."


def _protection(least: int, trains: bool) -> Iterator[str]:
    if least <= 1:
        yield "NOT AT ALL: hide-below is off, so a name or a count can be one person's."
        return
    yield (
        f"No value is named, and no group is described, that fewer than {least} people share. The "
        "server cannot lower that number."
    )
    if trains:
        yield f"Counts of training rows are rounded to a multiple of {least}."


def _what_is_left(policy: Policy, settings: Settings, trains: bool) -> Iterator[str]:
    if policy.trains_privately:
        yield (
            "The noise limits what the server or the model can tell of one training record, and does "
            f"not remove it. {outside_the_guarantee(settings)}"
        )
    elif trains:
        yield (
            "The model and its updates are outside that protection. They can reveal a "
            "record, or that someone took part. Treat them as personal data."
        )
    yield "What a whole group shares, such as an outcome, is then known of each of its members."
    yield "The server learns that a column has rare values, and each group's exact number of errors."
    yield (
        "The protection holds for one run. A server that compares many runs, or sends models made "
        "for the purpose, can work out facts about single people. An agreement has to forbid that."
    )


def _limits(node: NodeConfig) -> Iterator[str]:
    keys = (*STUDY, *COUNTING, "dp_limit", "allow_code")
    agreed = [f"{spelled(k)} = {value}" for k in keys if (value := getattr(node, k)) is not None]
    yield f"node.toml has {'; '.join(agreed) or 'no study'}. Other outcomes and groups are refused."
    runs = "any number of such runs and audits, also without noise"
    if (limit := node.limit) and limit.covers_model:
        runs = (
            f"only runs with a private model, up to epsilon {limit.epsilon:g} and delta "
            f"{limit.delta:g} in all. With adapt or ditto it also trains a model of its own without "
            "noise, which stays here, but whose scores leave"
        )
    elif limit:
        runs = f"runs with noise on the statistics, up to epsilon {limit.epsilon:g} for those alone"
    yield (
        f"While it runs, it joins {runs}. Runs may use any column of its file, so take out those that "
        "the study does not need."
    )
    yield f"Each request and reply is logged in {node.folder / 'log'}."
    yield "A change to node.toml or to the data calls for a new page."
    yield "Stopping the node withdraws the site, but not what has been sent."
