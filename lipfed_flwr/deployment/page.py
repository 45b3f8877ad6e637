"""The page that a data-protection officer signs. It follows from the node's policy and its reply."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from textwrap import TextWrapper
from typing import Any

from lipfed_flwr.client import handlers
from lipfed_flwr.client.node_config import COUNTING, RISKS, STUDY, NodeConfig, package_version
from lipfed_flwr.client.policy import Policy
from lipfed_flwr.client.site import Site
from lipfed_flwr.client.sum_rules import MAX_SHARE, SumRules
from lipfed_flwr.config import catalog
from lipfed_flwr.config.audit import DEPLOYED, audit_settings, check_columns
from lipfed_flwr.config.fields import spelled, split_list
from lipfed_flwr.config.importing import allow_only
from lipfed_flwr.config.resolve import is_unset, resolve_settings
from lipfed_flwr.config.run_description import RunDescription
from lipfed_flwr.config.settings import AuditSettings, Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import listing
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.requests import AuditNames
from lipfed_flwr.data.loading import agree_on_task, open_site
from lipfed_flwr.data.names import RARE_NAME, natural_order
from lipfed_flwr.privacy.budget import outside_the_guarantee
from lipfed_flwr.privacy.replies import Named

_ITEM = TextWrapper(100, "- ", "  ", break_on_hyphens=False, break_long_words=False)


def try_audit(config: NodeConfig, given: Mapping[str, Any], server: str) -> str:
    """Give the audit's first answer. Return the verdict, and the page."""
    check_columns(settings := audit_settings(given, DEPLOYED))
    reply = Site(config).answer(AuditNames(description=settings.model_dump_json()))
    assert isinstance(reply, Named)
    words = _words({"Outcomes": reply.names.labels}, reply.names.attributes)
    policy, own = Policy.for_audit(config, settings), config.applied_to(settings)
    return f"Fits the audit.\n\n{_page(policy, own, words, [], reply.problems, server)}"


def try_run(config: NodeConfig, given: Mapping[str, Any], server: str, console: Console) -> str:
    """Do what the node does before round one, as if it were the only site."""
    from lipfed_flwr.training.models import build_model  # these import PyTorch
    from lipfed_flwr.training.private.steps import check_model

    allow_only(split_list(config.allow_code))
    if is_unset(given.get("dataset")) and is_unset(given.get("path-column")):
        given = {**given, "dataset": config.own_dataset}
    settings = resolve_settings(given)
    if config.num_partitions:
        settings = settings.changed(num_clients=config.num_partitions)
    description = RunDescription(run="0" * 8, settings=settings).model_dump_json()
    run = handlers.open_run(config, description)
    sent = run.policy.passed(handlers.survey(run)).survey
    # Other sites may name what is rare here.
    own = run.settings if settings.schema_file else run.settings.changed(hide_below=0)
    [survey] = open_site(own, config.name, config.partition_id, run.console).surveys()
    survey.site, labels = survey.site or config.name, listing(sorted(survey.labels))
    if len(survey.labels) == 1:  # other sites may have the rest
        survey.labels["(another label)"] = 1
    task = agree_on_task(own.changed(hold_out_sites=None), [survey], console.warn)
    open_site(own, config.name, config.partition_id, run.console).check(task)  # with its spellings
    model = build_model(own, task)
    if run.policy.trains_privately:
        check_model(model, own.model, task.input_shape)

    verdict = f"Fits the run. Its labels are {labels}." if labels else "Fits the run."
    if not config.data:
        return verdict
    columns = sent.profile.columns.values() if sent.profile else ()
    words = _words(
        {"Column headings": sent.column_names, "Outcomes": sent.labels},
        {column.name: column.categories for column in columns} | sent.attributes,
    )
    updates = _updates(run.sum_rules)
    return f"{verdict}\n\n{_page(run.policy, run.settings, words, updates, sent.problems, server)}"


def _page(
    policy: Policy,
    settings: Settings,
    words: list[str],
    updates: Iterable[str],
    problems: list[Problem],
    server: str,
) -> str:
    node, trains = policy.node, not isinstance(settings, AuditSettings)
    assert node is not None
    people = [*_protection(policy.hide_below, trains), _people(settings, problems)]
    sections = {
        "The study": _study(node, settings),
        "Who receives it": _recipients(server, trains),
        "What leaves this site": [*_what_leaves(policy, settings, trains), *updates],
        "The only words from the data that are sent": words or ["None."],
        "How single people are protected": people,
        "What it can still reveal": _what_is_left(policy, settings, trains),
        "What else the node would agree to": _limits(node),
    }
    lines = [f"What will leave site {node.name} (lipfed-flwr {package_version()}, {date.today()})"]
    for heading, items in sections.items():
        lines += ["", heading, *map(_ITEM.fill, items)]
    return "\n".join([*lines, "", "Approved by (name, date, signature): " + "_" * 50])


def _words(names: Mapping[str, Iterable[str]], columns: Mapping[str, Iterable[str]]) -> list[str]:
    found = {**names, **{f"Values of '{name}'": values for name, values in columns.items()}}
    lists = {k: sorted(set(v) - {"", RARE_NAME}, key=natural_order) for k, v in found.items()}
    return [f"{what}: {', '.join(names)}" for what, names in lists.items() if names]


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
    if trains and catalog.is_exact(settings.method):
        yield (
            "Training rows: the update is exact sums over them, for each pair of features. Such a sum "
            "can be one person's, and hide-below does not cover that."
        )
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


def _updates(rules: SumRules | None) -> Iterator[str]:
    if not rules:
        yield "No model leaves."
        return
    if not rules.insists:
        yield (
            "The server can get this site's model update on its own, since the site does not "
            "insist on secure aggregation. An update can reveal single records."
        )
        return
    yield from (
        "This site's model update leaves only masked. The server can read only its weighted sum "
        f"with those of the roster: {', '.join(rules.roster.keys)}.",
        f"The roster's fingerprint is {rules.roster.fingerprint}. Compare it with each of those sites, "
        "and not through the server.",
        f"The site refuses a sum that lacks one of them, has fewer than three, or gives one over "
        f"{MAX_SHARE:.0%} of the weight{', except as follows' if rules.consents else ''}.",
        *(f"The site has consented to {name}. {RISKS[name]}" for name in rules.consents),
        "Counts and statistics are not masked. The sum and the model can still reveal records, "
        "above all to a server that departs from the protocol or works with the other sites.",
        "This secure aggregation has had no outside review.",
    )


def _people(settings: Settings, problems: list[Problem]) -> str:
    if column := settings.id_column:
        return f"People are told apart by the column '{column}', whose values stay here."
    guess = "Each row or image is taken for one person"
    if sign := next((p.facts["sign"] for p in problems if p.code == "same-person"), None):
        guess = f"People are told apart by a guess, since {sign}"
    return f"{guess}. If that is wrong, the protection fails: set id-column in node.toml."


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
