"""The path that a user's data of any kind takes: sites of records are split, surveyed and checked."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, get_args

import numpy as np

from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.problems import Problem, Problems, confirmed
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.examples import Examples, FederatedData, Split
from lipfed_flwr.data.fewest import Fewest
from lipfed_flwr.data.grouping import group_indices
from lipfed_flwr.data.names import MISSING_NAME, RARE_NAME, positions
from lipfed_flwr.data.splitting import Records, Side, choose_sides, count_people, min_site_size
from lipfed_flwr.data.survey import Survey

Parts = tuple[Records, Records]
"""What a site trains on, and what it is scored on."""


class SitesOfRecords(FederatedData):
    """A kind of input gives each site's `Records`, and turns them into examples."""

    _noun, _needed = "rows", "people with a label"

    def __init__(
        self, settings: DataSettings, console: Console, problems: Problems, names: Iterable[str]
    ) -> None:
        self._settings, self._console, self._problems = settings, console, problems
        self._names = list(names)
        self._sites: dict[str, Records] = {}
        self._splits: dict[str, Parts] = {}
        self._checked: dict[tuple[int, Split], tuple[Task, Examples]] = {}
        """What `check` has made, until it is asked for."""

    @abstractmethod
    def _examples(
        self, task: Task, client: int, split: Split, site: Records, labels: Indices, groups: Indices
    ) -> Examples: ...

    @abstractmethod
    def _follow(self, task: Task) -> None:
        """Take up what a task says about how the data is read."""

    def _site(self, name: str) -> Records:
        return self._sites[name]

    def _split(self, name: str) -> Parts:
        if name not in self._splits:
            site = self._site(name)
            self._keep_split(site, choose_sides(site, self._settings, self._problems))
        return self._splits[name]

    def _keep_split(self, site: Records, sides: Indices) -> None:
        scored = Side[self._settings.evaluate_on.upper()]
        self._splits[site.name] = site.take(sides == Side.TRAIN), site.take(sides == scored)

    def _parts(self, name: str, task: Task) -> Parts:
        """A site that is held out is scored on all its records."""
        site = self._site(name)
        return self._split(name) if name in task.clients else (site.take(np.arange(0)), site)

    def _is_large_enough(self, site: Records) -> bool:
        has_people = count_people(site.ids, len(site)) >= self._settings.hide_below
        return has_people and len(site) >= min_site_size(self._settings)

    def surveys(self) -> list[Survey]:
        least, usable, lost = min_site_size(self._settings), [], []
        for site in map(self._site, self._console.progress(self._names, "Reading sites")):
            if self._is_large_enough(site):
                usable.append(site)
            elif site.is_stray:
                self._problems.add("stray-site", site.name)
            else:
                facts = {"least": str(least), "what": self._needed}
                lost.append(Problem("lost-site", site.name, facts=facts))
        if not usable:
            cause = f"the {least} {self._needed} that it needs (hide-below)"
            error = InputError(f"No site has {cause}. Check the labels and the sites.")
            raise error.sent_as(f"it lacks {cause}.")
        self._console.warn(*confirmed(lost, self._settings.accepted))
        return [self._survey(site) for site in self._console.progress(usable, "Summarising sites")]

    def _survey(self, site: Records) -> Survey:
        if self._settings.is_private:
            return Survey(site.name, **site.known)
        tallies = _shared_names(self._split(site.name)[0], self._settings.hide_below)
        has_rare_labels = RARE_NAME in tallies[0]
        if self._settings.names_every_group:
            in_all_rows = _shared_names(site, self._settings.hide_below)
            for counts, names in zip(tallies, in_all_rows, strict=True):
                counts.pop(RARE_NAME, None)
                counts.update(dict.fromkeys(names, 0))
        labels, *values = tallies
        labels.pop(RARE_NAME, None)
        attributes = {a.name: counts for a, counts in zip(site.attributes, values, strict=True)}
        return Survey(site.name, labels, has_rare_labels, attributes=attributes, **site.known)

    def resumed_task(self, stored: Task) -> Task:
        """The run keeps its names and preprocessing. The clients' checksums show any change in the data."""
        self.check(stored)
        known = set(stored.sites)
        names = [n for n in self._names if n in known or self._is_large_enough(self._site(n))]
        return stored.at_sites(names)

    def check(self, task: Task) -> None:
        self._follow(task)
        clients = {name: client for client, name in enumerate(task.sites) if name in self._names}
        for client in self._console.progress(clients.values(), "Checking sites"):
            for split in get_args(Split):
                self._checked[client, split] = task, self._known_examples(task, client, split)
        self._note_what_is_on_both_sides(task, [self._parts(name, task) for name in clients])
        self._problems.tell(self._console.warn)

    def examples(self, task: Task, client: int, split: Split) -> Examples:
        self._follow(task)
        checked, examples = self._checked.pop((client, split), (None, None))
        if examples is None or checked != task:
            return self._known_examples(task, client, split)
        return examples

    def _known_examples(self, task: Task, client: int, split: Split) -> Examples:
        """Leave out the records whose label or group the task lacks, if they are few."""
        site = self._parts(task.sites[client], task)[split != "train"]
        values = task.table.groups if task.table else task.attributes
        labels = positions(site.labels, task.labels)
        attributes = [
            (positions(names, values[attribute.name]), len(values[attribute.name]))
            for attribute, names in site.attributes.items()
        ]
        is_known = np.min([labels, *(places for places, _ in attributes)], axis=0) >= 0
        has_schema = self._settings.schema_file or (self._settings.is_private and task.table)
        where = "the schema lacks" if has_schema else "no site names"
        if split == "train" and not has_schema:
            _check_most_are_named(site, int((~is_known).sum()), self._settings.hide_below)
        if len(site) and not is_known.any():
            raise InputError(
                f"Site {site.name} is left without {self._noun} to train or to score on: they have "
                f"a label or group that {where} ({site.place(site.rows[0])}). Check its labels, or "
                "remove it."
            )
        site.note(self._problems, "unknown-group", ~is_known, what=self._noun, where=where)
        groups = group_indices(labels, attributes)[is_known]
        return self._examples(task, client, split, site.take(is_known), labels[is_known], groups)

    def _identity(self, site: Records) -> Any:
        """Return numbers that only equal inputs share, or None if equal ones may be other cases."""
        return site.copies

    def _note_what_is_on_both_sides(self, task: Task, sites: Sequence[Parts]) -> None:
        if self._settings.id_column:  # only the user knows whether sites share their IDs
            ids = [[{*np.asarray(part.ids)} - {""} for part in parts] for parts in sites]
            if shared := _on_both_sides(task, [(train, held - train) for train, held in ids]):
                self._problems.add("id-at-two-sites", "see id-column", len(shared))
        if not sites or self._identity(sites[0][0]) is None:
            return
        inputs = [[set(self._identity(part).tolist()) for part in parts] for parts in sites]
        copies = _on_both_sides(task, inputs)
        for scored in (train if task.turns else held for train, held in sites):
            is_copy = [key in copies for key in self._identity(scored).tolist()]
            scored.note(self._problems, "scored-copy", np.array(is_copy, bool))


def _shared_names(site: Records, least: int) -> list[Counter[str]]:
    """Count the labels, and then each `group-by` column's values, as they may be told."""
    few = Fewest(least, site.people)
    tallies = [few.named(site.labels)]
    for attribute, names in site.attributes.items():
        tallies.append(named := few.named(names))
        if attribute.cuts and (MISSING_NAME in named or MISSING_NAME not in names):
            named.pop(RARE_NAME, None)  # the server knows the bands, so none of them is rare
    return tallies


def _check_most_are_named(site: Records, unnamed: int, least: int) -> None:
    if least > 1 and unnamed > max(len(site) / 10, 2 * least):
        cause = (
            "have a label or group that too few people at any site share to be named (hide-below). "
            "Merge those, list them in a schema-file, or cut a number with label-threshold."
        )
        error = InputError(f"Many training rows of site {site.name} {cause}")
        raise error.sent_as(f"many of its training rows {cause}")


def _on_both_sides(task: Task, sites: Sequence[Sequence[set[Any]]]) -> set[Any]:
    """Return what is both trained on and scored. Under `each`, every site is scored in its turn."""
    trained = Counter(key for train, _ in sites for key in train)
    if task.turns:
        return {key for key, times in trained.items() if times > 1}
    return {key for _, held in sites for key in held if key in trained}
