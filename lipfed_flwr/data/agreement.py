"""The server's side: from the settings and the sites' surveys to one task, with its held-out sites."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lipfed_flwr.config.sections import DataSettings, SplitSettings
from lipfed_flwr.core.errors import InputError, listing, suggestion
from lipfed_flwr.core.problems import Problem, Warn, confirmed
from lipfed_flwr.core.randomness import stream
from lipfed_flwr.core.schema import MAX_CLASSES, Schema, read_schema
from lipfed_flwr.core.task import Task
from lipfed_flwr.data.checks.surveys import check_names
from lipfed_flwr.data.grouping import Roles, group_names, values_of
from lipfed_flwr.data.names import key_of, vocabulary
from lipfed_flwr.data.survey import Survey

Values = dict[str, list[str]]
"""Those of each `group-by` column."""
_DIFFERENCES = ("other-scale", "other-codes", "shifted-columns", "site-column")


@dataclass(frozen=True)
class Rules(ABC):
    """Names the labels and groups, and checks the sites. A kind of input adds its form and its checks."""

    settings: DataSettings
    roles: Roles
    is_dealt: bool = False

    @classmethod
    def of(cls, settings: DataSettings, is_dealt: bool = False) -> Self:
        _check_roles(settings, roles := Roles.of(settings))
        return cls(settings, roles, is_dealt)

    @abstractmethod
    def _form(
        self, labels: list[str], values: Values, training: list[Survey], problems: list[Problem]
    ) -> dict[str, Any]:
        """Return the task's `input_shape` and preprocessing, as these sites give them."""

    @abstractmethod
    def _checked(
        self, task: Task, surveys: Sequence[Survey], found: list[Problem]
    ) -> list[Problem]:
        """Return all problems, given those that any kind of input can have."""

    def task(self, surveys: Sequence[Survey], warn: Warn) -> Task:
        settings, roles, sites = self.settings, self.roles, [survey.site for survey in surveys]
        held_out, problems = sites_to_hold_out(settings, sites), list[Problem]()
        training = [survey for survey in surveys if survey.site not in held_out]
        if schema := self.fixed_schema():
            labels, values = schema.labels, schema.groups
        else:
            labels = self._labels(training)
            values = values_of(roles.attributes, [survey.attributes for survey in surveys])
            problems += unseen_labels({survey.site: survey.labels for survey in surveys}, labels)
        task = Task(
            clients=sites,
            labels=labels,
            **self._form(labels, values, training, problems),
            groups=group_names(labels, values),
            has_split_folders=any(survey.has_split_folders for survey in surveys),
            is_dealt=self.is_dealt,
        )
        if not settings.is_private:
            problems += check_names(surveys, roles.label, roles.attributes, not self.is_dealt)
        problems = confirmed(self._checked(task, surveys, problems), settings.accepted)
        warn(*problems)
        unlike: dict[str, list[str]] = {}
        for problem in (problem for problem in problems if problem.code in _DIFFERENCES):
            unlike.setdefault(problem.column or "", []).append(problem.site or "")

        def without(site: str) -> dict[str, Any]:
            return self._form(labels, values, [s for s in training if s.site != site], [])

        return with_sites_held_out(task.model_copy(update={"unlike": unlike}), settings, without)

    def fixed_schema(self) -> Schema | None:
        """Return `schema-file`, with only the groups that are asked for."""
        if self.settings.schema_file is None:
            return None
        schema = read_schema(path := Path(self.settings.schema_file))
        listed = {key_of(name): values for name, values in schema.groups.items()}
        groups = {a.name: listed.get(key_of(a.name)) for a in self.roles.attributes}
        if lacking := [name for name, values in groups.items() if not values]:
            raise InputError(f"List the values of '{lacking[0]}' under [groups] in {path}.")
        return schema.model_copy(update={"groups": groups})

    def _labels(self, surveys: Sequence[Survey]) -> list[str]:
        labels, roles = vocabulary(survey.labels for survey in surveys), self.roles
        has_rare = any(survey.has_rare_labels for survey in surveys)
        if roles.threshold is not None and (len(labels) > 1 or has_rare):
            return roles.threshold_labels
        if len(labels) < 2 and has_rare:
            raise InputError(
                f"Fewer than two values of '{roles.label}' are shared by enough people at one site to "
                "be named (hide-below). Add more cases, list the labels in a schema-file, or cut a "
                "number in two with label-threshold."
            )
        if len(labels) < 2:
            raise InputError(
                f"Every training row has the label '{listing(labels)}', so there is nothing to learn. "
                "Check label and label-threshold."
            )
        if len(labels) > MAX_CLASSES:
            raise not_classes(roles.label, len(labels), sum(s.labels.total() for s in surveys))
        return labels


def not_classes(label: str, values: int, rows: int) -> InputError:
    return InputError(
        f"The label column '{label}' has {values:,} different values in {rows:,} rows, so they are "
        f"not classes (the limit is {MAX_CLASSES:,}). Choose another label, or turn a number into two "
        "classes with label-threshold."
    )


def _check_roles(settings: DataSettings, roles: Roles) -> None:
    label, site = key_of(roles.label), key_of(settings.client_column or "")
    grouped = {key_of(attribute.name): attribute.name for attribute in roles.attributes}
    if name := grouped.get(label) or grouped.get(site):
        raise InputError(f"Leave '{name}' out of group-by: every subgroup has a label and a site.")
    if (text := settings.text_column) and key_of(text) in (site, *grouped):
        raise InputError(f"'{text}' is the text-column, so it cannot name sites or groups.")
    others = {"client-column": site, "path-column": settings.path_column, "text-column": text}
    for setting, column in (others | settings.split_columns).items():
        if key_of(column or "") == label:
            raise InputError(f"'{roles.label}' cannot be both the label and the {setting}.")


def sites_to_hold_out(settings: SplitSettings, sites: Sequence[str]) -> list[str]:
    """Return those that are named or drawn. Under `each` there are none: the final model has all."""
    by_key, named = {key_of(site): site for site in sites}, settings.named_to_hold_out
    if unknown := next((name for name in named if key_of(name) not in by_key), None):
        raise InputError(
            f"hold-out-sites names '{unknown}', which is no site. It takes sites' names, a share "
            f"such as 0.2, or each. {suggestion(unknown, sites)}"
        )
    held = {by_key[key_of(name)] for name in named}
    if share := settings.share_to_hold_out:
        # Not by the seed, or one run of a sweep or search would train on another's held-out sites.
        seed = 0 if settings.is_private else settings.split_seed or 0
        order = stream(seed, "held-out sites").permutation(len(sites))
        held = {sites[k] for k in order[: max(1, round(share * len(sites)))]}
    if settings.hold_out_sites and max(len(held), 1) == len(sites):
        raise InputError(
            f"hold-out-sites leaves none of {listing(sites)} to train. Hold out fewer."
        )
    return [site for site in sites if site in held]


def with_sites_held_out(
    task: Task, settings: SplitSettings, without: Callable[[str], dict[str, Any]] = lambda _: {}
) -> Task:
    """Give each of the task's clients its role.

    `without` returns the task's preprocessing as it would be without a site, for the turns of `each`.
    They keep the labels and groups, so that their counts can stand side by side.
    """
    if not settings.holds_out_each:
        return task.holding_out(sites_to_hold_out(settings, task.clients))
    sites_to_hold_out(settings, task.clients)  # refuses a single site
    turns = [task.model_copy(update=without(site)).holding_out([site]) for site in task.clients]
    return task.model_copy(update={"turns": turns})


def unseen_labels(labels: Mapping[str, Iterable[str]], known: list[str]) -> Iterator[Problem]:
    """`labels` are by site. A model cannot predict one that only a held-out site has."""
    keys = set(map(key_of, known))
    for site, own in labels.items():
        if unseen := sorted(name for name in own if key_of(name) not in keys):
            yield Problem("unseen-label", site, facts={"labels": listing(unseen)})
