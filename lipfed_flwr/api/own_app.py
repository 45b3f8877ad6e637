"""The audit of a user's own Flower app: `Audited` on the server, and `audit_counts` on each client."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from pydantic import BaseModel

from lipfed_flwr.api.audit import finish
from lipfed_flwr.api.results import Audit
from lipfed_flwr.config.audit import REPORT, audit_settings
from lipfed_flwr.config.resolve import fresh_folder, resolve_settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RunError, listing
from lipfed_flwr.core.payload import pack_reply
from lipfed_flwr.core.problems import Problem, Problems, StopError, confirmed
from lipfed_flwr.core.site_model import softmax
from lipfed_flwr.core.types import Floats, Payload
from lipfed_flwr.data.grouping import group_indices
from lipfed_flwr.data.layouts import NamesFound, agree_on_layout, positive_index, problems_in
from lipfed_flwr.data.names import key_of, natural_order, positions, tidy
from lipfed_flwr.data.partition import check_sites
from lipfed_flwr.data.scores import scored_rows
from lipfed_flwr.data.tables.finding import find_sites
from lipfed_flwr.methods.app_wrapper import EvaluationWrapper, MessageStrategy, Strategy
from lipfed_flwr.metrics.checking import one_clients_tally
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.tally import Tally, bins_for, edges_to_send, standard_edges
from lipfed_flwr.storage.run_folder import check_free
from lipfed_flwr.training.evaluation import in_mode

PREFIX = "lipfed-audit."
QUESTION, SITE = PREFIX + "question", PREFIX + "site"
_SETTINGS = ("group_by", "id_column", "accept", *REPORT)
_NOT_LOGITS = (
    "The model does not give a logit for each label. Put it in eval mode, and pass a function that "
    "gives probabilities, such as lambda x: model(x).sigmoid() for a single logit."
)


class _Site(BaseModel):
    """What a client says beside its counts. Its labels are the numbers of the model's outputs."""

    name: str
    names: NamesFound
    problems: list[Problem]


class Audited(EvaluationWrapper):
    """Audits the final model of your own Flower app, and writes the report.

    The Strategy trains and aggregates as before. In round 1, each connected client is asked for its
    names, so that a mistake shows early. In the last round it is asked for its counts.

    Args:
        strategy: A Strategy of either API, or `LipFed` around one. Its clients return
            `audit_counts` among the metrics of their evaluation.
        rounds: The length of the run.
        labels: The labels' names, in the order of the model's outputs. Unset: 0, 1 and so on.
        **settings: `out`, `group_by`, `id_column`, `accept`, `positive`, `threshold`,
            `min_gap`, `min_subgroup_size` and `hide_below`, as in `docs/audit.md`.

    Attributes:
        audit: The `Audit`, after the last round. An error there is printed and not raised, so that
            the trained model is not lost, and this stays None.

    Raises:
        InputError: A setting is bad, or `out` already holds results.
        RunError: In round 1, no client answered, or the answers do not fit together.

    Example:
        strategy = Audited(FedAvg(), rounds=30, out="/srv/audits/first", labels=["well", "ill"])
    """

    prefix = PREFIX

    def __init__(
        self,
        strategy: Strategy | MessageStrategy,
        /,
        *,
        rounds: int,
        labels: Sequence[str] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(strategy, resolve_settings({"rounds": rounds}).rounds)
        self._settings = audit_settings(settings, _SETTINGS)
        self._folder = self._settings.folder if self._settings.out else fresh_folder("audit")
        check_free(self._folder)
        self._labels = None if labels is None else [tidy(str(name)) for name in labels]
        names = ["0", "1"] if self._labels is None else self._labels
        if isinstance(labels, str) or len(set(map(key_of, names)) - {""}) < max(len(names), 2):
            raise InputError("labels must be a list of different names, one for each label.")
        self._positive = positive_index(names, self._settings.positive)
        self._sites: dict[str, str] = {}  # by client
        self.audit: Audit | None = None

    def question(self, round: int) -> Payload | None:
        if round == 1:
            check_free(self._folder)
            self._console.say(f"Audit folder, written after round {self._rounds}: {self._folder}")
        if round == self._rounds + 1:
            self._console.warn(f"The audit is of round {self._rounds}, and training goes on.")
        if round not in (1, self._rounds):
            return None
        sent = self._settings.model_dump(include={"group_by", "id_column", "threshold", "accept"})
        sent["hide_below"] = self._settings.hide_below
        sent["positive"] = self._settings.positive and str(self._positive)
        return {QUESTION: json.dumps({"settings": sent, "counts": round == self._rounds})}

    def answered(
        self, round: int, asked: list[str], replies: dict[str, Payload], errors: list[str]
    ) -> None:
        if round != self._rounds:
            self._agree(replies, errors)
            if errors:  # they may yet recover, so this is not for the report
                self._console.say(f"Warning: not every client could be audited. {errors[0]}")
            return
        try:
            self._write(asked, replies, errors)
        except Exception as error:  # the trained model must not be lost to its audit
            self._console.say(f"Error: the audit was not written. {error}")

    def _agree(
        self, replies: dict[str, Payload], errors: list[str]
    ) -> tuple[dict[str, _Site], Layout, list[Problem]]:
        """Return the sites by client, the names of them all in the same order, and the problems."""
        if not replies:
            cause = errors[0].strip() if errors else "None replied in time."
            raise RunError(f"No client could evaluate the model for the audit. {cause}")
        if silent := [client for client, reply in replies.items() if SITE not in reply]:
            raise RunError(
                f"Client {silent[0]} sent nothing for the audit. Its evaluation must return "
                "audit_counts(...) among its metrics, and pass it the config that it received."
            )
        found = {
            client: _Site.model_validate_json(reply[SITE]) for client, reply in replies.items()
        }
        sites = dict(sorted(found.items(), key=lambda item: natural_order(item[1].name)))
        self._sites |= {client: site.name for client, site in sites.items()}
        names, each = [s.name for s in sites.values()], [s.names for s in sites.values()]
        check_sites(len(names))
        if twice := [name for name, times in Counter(map(key_of, names)).items() if times > 1]:
            raise RunError(f"Two clients are the site '{twice[0]}'. Give each its own name.")
        labels = self._labels or [*each[0].labels]
        if other := [s for s in sites.values() if len(s.names.labels) != len(labels)]:
            raise RunError(
                f"The model at site {other[0].name} has {len(other[0].names.labels)} labels, but "
                f"{len(labels)} were expected: {listing(labels)}. Check labels, and that site's model."
            )
        seen = [n.model_copy(update={"labels": +Counter(n.labels)}) for n in each]
        problems = [replace(p, site=site.name) for site in sites.values() for p in site.problems]
        # The labels are the numbers of the model's outputs, so no site can spell them another way.
        named = problems_in(names, seen, self._settings, labels_given=True)
        problems += (
            p for p in named if p.column not in (None, "label") or p.code == "similar-names"
        )
        try:
            problems = confirmed(problems, self._settings.accepted)
        except StopError as error:
            raise RunError(str(error)) from None
        return sites, self._layout(names, each, labels), problems

    def _layout(self, sites: list[str], found: list[NamesFound], labels: list[str]) -> Layout:
        """A model's outputs are in the order of its labels, so the positive one is never in doubt."""
        settings = self._settings.changed(
            positive=labels[self._positive] if len(labels) == 2 else None
        )
        return agree_on_layout(sites, found, settings, labels)

    def _write(self, asked: list[str], replies: dict[str, Payload], errors: list[str]) -> None:
        sites, layout, found = self._agree(replies, errors)
        problems = [*self._console.problems, *found]
        missing = {name for name in self._sites.values() if name not in layout.clients}
        missing |= {f"client {client}" for client in asked if client not in self._sites}
        if missing:
            problems.append(Problem("missing-sites", facts={"sites": listing(sorted(missing), 20)}))
        tallies = {}
        for place, (client, site) in enumerate(sites.items()):
            own = self._layout([site.name], [site.names], layout.labels)
            arrays = {name.removeprefix(PREFIX): value for name, value in replies[client].items()}
            try:
                tallies[place] = _widened(one_clients_tally(arrays, own), own, layout)
            except (KeyError, ValueError) as error:
                raise RunError(f"Site {site.name} sent impossible counts: {error}.") from None
        if unbinned := [layout.clients[k] for k, each in tallies.items() if each.bins is None]:
            problems.append(Problem("no-score-bins", facts={"sites": listing(unbinned)}))

        positive = layout.labels[layout.positive] if layout.is_binary else None
        columns = {"label": "label", "client_column": "site", "score": "score"}
        settings = self._settings.changed(**columns, positive=positive, out=str(self._folder))
        tally = Tally.of_clients(tallies, len(sites))
        facts = {"data": None, "round": self._rounds, "labels": self._labels}
        facts |= {"missing_clients": sorted(missing)}
        self.audit = finish(layout, tally, settings, problems, facts)
        self._console.say(str(self.audit))


def _widened(tally: Tally, own: Layout, whole: Layout) -> Tally:
    """Move a site's counts from the `group-by` values that it has to those of all sites."""
    if tally.edges is not None:
        tally = tally.coarsened(min(len(tally.edges), len(standard_edges(bins_for(whole)))) - 1)
    _, labels, size = whole.shape
    values = np.array(own.stratum_values, dtype=object).T
    pairs = zip(values, whole.attributes.values(), strict=True)
    strata = group_indices(
        np.zeros(own.shape[2], int), [(positions(a, b), len(b)) for a, b in pairs]
    )
    groups, width = (size * np.arange(labels)[:, None] + strata).ravel(), labels * size
    levels = np.append(groups, width + np.arange(labels + 1)), width + labels + 1
    axes = {"score_sums": (strata, size), "repeats": levels, "effects": levels}
    wide: Payload = {}
    for name, array in (
        replace(tally, edges=None, fewest=None, rest=None, own=None, fits=None).arrays().items()
    ):
        places, length = axes.get(name, (groups, width))
        wide[name] = np.zeros((1, length, *array.shape[2:]), array.dtype)
        np.add.at(wide[name][0], places, array[0])
    return replace(tally, **wide)


def audit_counts(
    model: Callable[[Any], Any],
    batches: Iterable[Sequence[Any]],
    config: Mapping[str, Any],
    site: str | int,
    *,
    score_bins: int | None = None,
    hide_below: int | None = None,
) -> dict[str, Any]:
    """Return a client's part of an audit, to go among the metrics of its evaluation.

    It is empty, and the model is not run, in the rounds in which `Audited` asks for nothing.

    Args:
        model: A `torch.nn.Module` with the global weights, which gives a logit for each label. Or
            another function, such as `predict_proba`, which gives probabilities: one for each
            label, or that of label 1 alone.
        batches: Cases that the model was not trained on, as (features, labels), with labels from 0.
            For `group_by` and `id_column`, a third entry is a dict of those columns.
        config: The config that the evaluation received.
        site: This site's name in the report.
        score_bins: The most score bins to send. 0 sends none, and there is then no AUC.
        hide_below: Nothing that is sent describes fewer people, whatever the server asks. Unset: 10.

    Raises:
        InputError: The batches or the model's outputs cannot be used.

    Example:
        metrics = {"num-examples": size, **audit_counts(model, test_loader, config, "North")}
    """
    if QUESTION not in config:
        return {}
    if not (name := tidy(str(site))):
        raise InputError("site is empty. Give this site a name.")
    question, problems = json.loads(config[QUESTION]), Problems()
    asked = question["settings"]
    fewest = max(audit_settings({"hide_below": hide_below}).hide_below, asked.get("hide_below", 0))
    settings = audit_settings(asked | {"label": "label", "hide_below": fewest})
    table, scores = _scored(model, batches)
    own = replace(find_sites(table, settings, problems)[0].read(), name=name)
    rows, found = scored_rows(own, settings)
    if lost := [problem for problem in found if problem.code == "lost-site"]:
        raise InputError(f"Site {name} needs {lost[0].facts['least']} people for an audit.")
    labels = [str(label) for label in range(scores.shape[1])]
    rows = replace(rows, scores=scores[own.rows], score_names=labels)
    seen = rows.names(fewest)
    names = seen.model_copy(update={"labels": dict.fromkeys(labels, 0) | seen.labels, "span": None})
    layout = agree_on_layout([name], [names], settings, labels)
    if settings.threshold is not None and not layout.is_binary:
        raise InputError("threshold goes with two labels. Leave it out.")
    problems.tell((console := Console.for_user(quiet=True)).warn)
    sent = [problem.without_cells(fewest) for problem in (*console.problems, *found)]
    reply: Payload = {SITE: _Site(name=name, names=names, problems=sent).model_dump_json()}
    if question["counts"]:
        tally = rows.count(layout, settings.threshold, edges_to_send(layout, score_bins), fewest)
        reply |= {PREFIX + key: array for key, array in tally.arrays().items()}
    return pack_reply(reply, config)


def _scored(
    model: Callable[[Any], Any], batches: Iterable[Sequence[Any]]
) -> tuple[pd.DataFrame, Floats]:
    """Return a table of each case's label and other columns, and its probability of each label."""
    tables, parts = [], []
    # A shuffling DataLoader draws random numbers, which must not change the training.
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        for batch in batches:
            if not isinstance(batch, tuple | list) or not (
                len(batch) == 2 or (len(batch) == 3 and isinstance(batch[2], Mapping))
            ):
                raise InputError(
                    "Each batch must be (features, labels), or those and a dict of columns. For "
                    "batches that are dicts, pass ((b['image'], b['label']) for b in loader)."
                )
            columns = dict(*batch[2:], label=batch[1])
            parts.append(_outputs(model, batch[0]))
            columns = {name: _array(values).ravel() for name, values in columns.items()}
            if any(len(values) != len(parts[-1]) for values in columns.values()):
                raise InputError("A batch needs one label, and one value of each column, per case.")
            tables.append(pd.DataFrame(columns))
    if not sum(map(len, tables)):
        raise InputError("The batches hold no cases to audit. Pass this site's test data.")
    table = pd.concat(tables, ignore_index=True)
    scores = _probabilities(np.concatenate(parts, dtype=float), isinstance(model, torch.nn.Module))
    if not table["label"].astype(object).isin(range(scores.shape[1])).all():
        raise InputError(
            f"The model has {scores.shape[1]} labels, so each case's label must be a whole number "
            f"from 0 to {scores.shape[1] - 1}."
        )
    return table.astype({"label": int}), scores


def _outputs(model: Callable[[Any], Any], features: Any) -> Any:
    if not isinstance(model, torch.nn.Module):
        return _array(model(features))
    if isinstance(features, torch.Tensor):
        features = features.to(next(model.parameters(), features).device)
    with in_mode(model, training=False):
        logits = model(features)
    if not isinstance(logits, torch.Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
        raise InputError(_NOT_LOGITS)
    return _array(logits.cpu().double())


def _probabilities(outputs: Floats, are_logits: bool) -> Floats:
    if not np.isfinite(outputs).all():
        raise InputError("The model's outputs are not finite. Lower the learning rate.")
    if outputs.shape[1:] in ((), (1,)):
        outputs = np.column_stack([1 - outputs, outputs])
    add_up = outputs.ndim == 2 and outputs.min() >= 0 and np.allclose(outputs.sum(1), 1, atol=0.01)
    if are_logits and add_up:  # a second softmax would silently spoil the calibration
        raise InputError(_NOT_LOGITS)
    if not (are_logits or add_up):
        raise InputError(
            "A function must give probabilities that add up to 1 for each case. For logits, pass the "
            "torch.nn.Module itself."
        )
    return softmax(outputs) if are_logits else outputs


def _array(values: Any) -> Any:
    return values.cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)
