"""`dataset = images` or `audio`: a user's own files, in folders or listed in a table.

Once it is decoded, a clip is a grey image.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.config.split import asks_for_dealing, refuse_dealing, ways_to_split
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RefusalError, listing
from lipfed_flwr.core.formats import CLIPS, media_of
from lipfed_flwr.core.problems import Problem, Problems, Warn, confirmed
from lipfed_flwr.core.schema import MAX_CLASSES
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.checks.labels import check_labels
from lipfed_flwr.data.checks.surveys import check_names
from lipfed_flwr.data.clips import SIDE
from lipfed_flwr.data.examples import Examples, FederatedData, Split
from lipfed_flwr.data.fewest import Fewest, check_most_are_named
from lipfed_flwr.data.grouping import (
    Attribute,
    group_names,
    known_groups,
    parse_group_by,
    values_of,
)
from lipfed_flwr.data.holding_out import (
    on_both_sides,
    training_surveys,
    unseen_labels,
    with_sites_held_out,
)
from lipfed_flwr.data.images.clips import decode_clips
from lipfed_flwr.data.images.decoding import decode_files, sound_rows
from lipfed_flwr.data.images.examples import ImageExamples, Images
from lipfed_flwr.data.images.pictures import with_channels
from lipfed_flwr.data.images.scale import (
    agree_on_range,
    compare_new_images,
    compare_ranges,
    given_range,
    joint_range,
    shared_range,
)
from lipfed_flwr.data.images.shifts import Pixels, Shift
from lipfed_flwr.data.images.sources import (
    SiteImages,
    images_in_folders,
    images_in_table,
    lacks_site_folders,
)
from lipfed_flwr.data.names import (
    RARE_NAME,
    Names,
    natural_order,
    numbered,
    positions,
    vocabulary,
)
from lipfed_flwr.data.partition import check_sites
from lipfed_flwr.data.splitting import (
    SiteRows,
    count_people,
    deal_out,
    min_site_size,
    note_people_on_both_sides,
    number_people,
    split_site,
    too_few_people,
)
from lipfed_flwr.data.survey import Survey
from lipfed_flwr.data.tables.profile import named_values
from lipfed_flwr.data.tables.user_table import (
    is_to_be_dealt,
    table_rules,
    training_sites,
)


class UserImages(FederatedData):
    """The images of all sites that are open here, as one row each, a site after the other."""

    def __init__(
        self, settings: DataSettings, console: Console, only_site: str | None = None
    ) -> None:
        self._console, self._media = console, media_of(settings)
        console.say(f"Data: {settings.data}")
        self._open(settings, only_site)

    def _open(self, settings: DataSettings, only_site: str | None) -> None:
        self._settings, self._problems, console = settings, Problems(), self._console
        if settings.path_column:
            self._is_dealt = not only_site and is_to_be_dealt(settings)
        else:
            may_be = not only_site and asks_for_dealing(settings)
            self._is_dealt = may_be and lacks_site_folders(Path(str(settings.data)))
        sites = self._find(only_site)
        check_sites(len(sites))
        self._files = [file for site in sites for file in site.files]
        self._label_names = np.concatenate([site.labels for site in sites])
        self._attributes = {
            name: np.concatenate([site.attributes[name] for site in sites])
            for name in sites[0].attributes
        }
        ids = [np.full(len(s.files), "", object) if s.ids is None else s.ids for s in sites]
        self._ids = np.concatenate(ids) if any(s.ids is not None for s in sites) else None
        self._sites = {site.name: site for site in sites}
        if not (settings.is_private and settings.schema_file):
            _check_classes(
                vocabulary([Counter(self._label_names)]), settings, 1 if only_site else 2
            )
        if self._media is CLIPS:
            self._decoded = decode_clips(self._files, settings, console, self._problems)
        elif self._files[0].suffix.lower() in CLIPS.suffixes:
            raise InputError("The table lists clips, and not images. Set dataset to audio.")
        else:
            self._decoded = decode_files(self._files, settings, console, given_range(settings))
        self._scaled = {given_range(settings): self._decoded}
        self._splits = self._split(sites)

    def _follow(self, task: Task) -> None:
        """A run that took train and test for two sites has num-clients filled in, and keeps them."""
        if self._is_dealt and not task.is_dealt:
            self._open(self._settings.changed(num_clients=None), None)

    def _find(self, only_site: str | None) -> list[SiteImages]:
        settings, problems = self._settings, self._problems
        if not settings.path_column:
            site = "all" if self._is_dealt else only_site
            sites = images_in_folders(settings, site, problems, self._console)
            if not self._is_dealt:
                refuse_dealing(settings)
            if (ways := ways_to_split(settings)) and any(s.sides is not None for s in sites):
                raise InputError(
                    f"{ways[0]} and the folders train and test would both choose the test files. "
                    f"Leave out {ways[0]}."
                )
            return sites
        table_rules(settings)  # refuses a column with two roles
        found = training_sites(settings, only_site, problems)
        tables = [site.read() for site in self._console.progress(found, "Reading sites")]
        sites = images_in_table(tables, settings, problems)
        if not any(site.files for site in sites):
            raise InputError("No row has both a site and a label. Check label and client-column.")
        return sites

    def _split(self, sites: list[SiteImages]) -> dict[str, list[Indices]]:
        sound = sound_rows(self._decoded, self._files, self._problems, self._media.item)
        starts = np.cumsum([0, *(len(site.files) for site in sites)])
        clients = {
            site.name: (start, sound[(start <= sound) & (sound < end)])
            for site, (start, end) in zip(sites, pairwise(starts), strict=True)
        }
        if self._is_dealt:
            shares = deal_out(self._to_split(sites[0], sound, sound), self._settings)
            clients = {name: (0, sound[own]) for name, own in shares.items()}
            self._sites = {name: replace(sites[0], name=name) for name in shares}
        self._rows = {name: rows for name, (_, rows) in clients.items()}
        splits, lost = {}, []
        sides: dict[int, int] = {}
        for name in self._console.progress(sorted(clients, key=natural_order), "Splitting sites"):
            site, (start, rows) = self._sites[name], clients[name]
            known = self._to_split(site, rows, rows - start)
            assert known.copies is not None
            least, people = min_site_size(self._settings), count_people(known.ids, len(rows))
            if len(set(known.copies)) < least or people < self._settings.hide_below:
                facts = {
                    "least": str(least),
                    "what": f"people with different usable {self._media.item}s",
                }
                lost.append(Problem("lost-site", site.name, facts=facts))
                continue
            parts = split_site(known, self._settings, self._problems)
            if site.ids is None and site.sides is None and len(parts[1]):
                parts = _following_other_sites(parts, known.copies, sides)
            splits[site.name] = [rows[part] for part in parts]
        if not splits and self._settings.hide_below > 1:
            raise too_few_people("Every site", self._settings.hide_below)
        if not splits:
            _check_classes([], self._settings)
        self._console.warn(*confirmed(lost, self._settings.accepted))
        return splits

    def _to_split(self, site: SiteImages, rows: Indices, own: Indices) -> SiteRows:
        """`rows` number the usable images among all, and `own` among the site's."""

        def checksums(which: Indices) -> Indices:  # pixels would give each image-size its own split
            return np.array([_checksum(self._files[row]) for row in which], dtype=np.int64)

        is_private = self._settings.is_private
        copies = checksums(rows) if is_private else self._decoded.identity[rows]
        return SiteRows(
            site.name,
            numbered(site.labels[own]),
            place=lambda at: self._files[rows[at]],
            contents=lambda at: (copies[at] if is_private else checksums(rows[at])).astype(
                np.uint64
            ),
            ids=None if site.ids is None else site.ids[own],
            copies=copies,
            sides=None if site.sides is None else site.sides[own],
        )

    def task(self) -> Task:
        task = images_task(self._settings, self.surveys(), self._console.warn, self._is_dealt)
        self.check(task)
        return task

    def resumed_task(self, stored: Task) -> Task:
        """The run keeps its names and scale. The clients' checksums show any change in the data."""
        self._follow(stored)
        self.check(stored)
        return stored.at_sites(list(self._splits))

    def surveys(self) -> list[Survey]:
        if self._settings.is_private:
            if joint_range(self._decoded.ranges) and not self._settings.pixel_range:
                raise RefusalError(
                    "With privacy on, images of over 8 bits need their scale in advance. Set "
                    "pixel-range, as in 0,4095."
                )
            return [Survey(name, Counter(self._sites[name].label_folders)) for name in self._splits]
        return [self._survey(name, train, held) for name, (train, held) in self._splits.items()]

    def _survey(self, name: str, train: Indices, held: Indices) -> Survey:
        def rule_for(rows: Indices) -> Fewest:
            people = None if self._ids is None else number_people(self._ids[rows])
            return Fewest(self._settings.hide_below, people)

        def tally(names: Names, attribute: Attribute) -> Counter[str]:
            counts = named_values(attribute, names[train], rule_for(train))
            if self._settings.names_every_group:
                counts.pop(RARE_NAME, None)
                both = np.concatenate([train, held])
                counts.update(
                    dict.fromkeys(named_values(attribute, names[both], rule_for(both)), 0)
                )
            return counts

        labels, by = (
            tally(self._label_names, Attribute("")),
            parse_group_by(self._settings.group_by),
        )
        return Survey(
            name,
            labels,
            has_rare_labels=labels.pop(RARE_NAME, None) is not None,
            attributes={a.name: tally(self._attributes[a.name], a) for a in by},
            has_split_folders=self._sites[name].sides is not None
            and not self._settings.path_column,
            problems=self._sites[name].problems,
            is_grey=bool(self._decoded.is_grey[train].all()),
            pixel_range=shared_range(self._decoded.ranges[train], rule_for(train)),
            has_8_bit_images=bool(np.isnan(self._decoded.ranges[train]).any()),
        )

    def check(self, task: Task) -> None:
        self._pixels(task)
        items = f"{self._media.item}s"
        where = "the schema lacks" if self._settings.schema_file else "no site names"
        sides = {name: self._sides(name, task) for name in self._splits}
        for name, parts in sides.items():
            for rows in filter(len, parts):
                is_known = self._groups(task, rows) >= 0
                if rows is parts[0] and not self._settings.schema_file:
                    check_most_are_named(name, is_known, self._settings.hide_below)
                for row in rows[~is_known]:
                    self._problems.add("unknown-group", self._files[row], what=items, where=where)
                if not is_known.any():
                    raise InputError(
                        f"Site {name} has too few {items} of its own to both train and test. Add more."
                    )
        if (ids := self._ids) is not None and self._settings.id_column:
            people = ([ids[rows] for rows in parts] for parts in sides.values())
            note_people_on_both_sides(task, people, self._problems)
        images = ([self._decoded.identity[rows] for rows in parts] for parts in sides.values())
        if self._settings.hold_out_sites and (copies := on_both_sides(task, images)):
            first = np.isin(self._decoded.identity, [*copies]).argmax()
            self._problems.add("scored-copy", self._files[first], len(copies))
        self._problems.tell(self._console.warn)

    def _sides(self, name: str, task: Task) -> list[Indices]:
        rows = self._rows[name]
        return self._splits[name] if name in task.clients else [rows[:0], rows]

    def unlike_training(self, task: Task) -> Iterable[Problem]:
        return compare_new_images(self._decoded.ranges, task.pixel_range)

    def _groups(self, task: Task, rows: Indices) -> Indices:
        columns = {name: names[rows] for name, names in self._attributes.items()}
        return known_groups(task, self._label_names[rows], columns)

    def examples(self, task: Task, client: int, split: Split) -> Examples:
        self._follow(task)
        rows = self._sides(task.sites[client], task)[split != "train"]
        rows = rows[self._groups(task, rows) >= 0]
        labels = positions(self._label_names[rows], task.labels)
        pixels, channels = self._pixels(task), task.input_shape[0]
        images = Images(pixels[:, :channels], rows, labels, self._groups(task, rows), rows)
        if client >= len(task.clients) and channels == 1 and not self._decoded.is_grey[rows].all():
            grey = np.stack([with_channels(pixels[row], 1) for row in rows])
            images = replace(images, pixels=grey, rows=np.arange(len(rows)))
        people = None if self._ids is None else number_people(self._ids[rows])
        return ImageExamples.of(
            images, Shift.of(self._settings, task.place_of(client), split), people
        )

    def _pixels(self, task: Task) -> Pixels:
        """Images of over 8 bits are decoded again, once the sites have agreed on their scale."""
        scale = task.pixel_range
        if scale not in self._scaled:
            is_needed = joint_range(self._decoded.ranges) is not None
            self._scaled[scale] = (
                decode_files(self._files, self._settings, self._console, scale)
                if is_needed
                else self._decoded
            )
        return self._scaled[scale].pixels


def images_task(
    settings: DataSettings,
    surveys: Sequence[Survey],
    warn: Warn,
    is_dealt: bool = False,
) -> Task:
    training = training_surveys(settings, surveys)
    labels, attributes = _names(settings, training)[0], _names(settings, surveys)[1]
    if len(labels) < 2 and any(survey.has_rare_labels for survey in surveys):
        raise InputError(
            "Fewer than two labels are shared by enough people at one site to be named (hide-below). "
            "Add files, or list them in a table and their labels in a schema-file."
        )
    _check_classes(labels, settings)
    problems: list[Problem] = []
    if not settings.schema_file:
        problems += unseen_labels({survey.site: survey.labels for survey in surveys}, labels)
    if not settings.is_private:
        by = parse_group_by(settings.group_by)
        problems += check_names(surveys, settings.label or "label", by, not is_dealt)
    elif all(
        survey.labels for survey in surveys
    ):  # the names of the folders, but not a list's labels
        problems += check_labels(surveys)
    grey = [survey.site for survey in surveys if survey.is_grey]
    if 0 < len(grey) < len(surveys):
        problems.append(Problem("grey-images", facts={"sites": listing(grey)}))
    warn(*confirmed([*problems, *compare_ranges(surveys)], settings.accepted))

    def form_without(site: str | None) -> dict[str, Any]:
        if media_of(settings) is CLIPS:
            return {"input_shape": (1, SIDE, SIDE)}
        others, side = [s for s in training if s.site != site], int(settings.image_size or 0)
        return {
            "input_shape": (1 if all(survey.is_grey for survey in others) else 3, side, side),
            "pixel_range": given_range(settings) or agree_on_range(others),
        }

    task = Task(
        clients=[survey.site for survey in surveys],
        labels=labels,
        groups=group_names(labels, attributes),
        attributes=attributes,
        has_split_folders=any(survey.has_split_folders for survey in surveys),
        is_dealt=is_dealt,
        **form_without(None),
    )
    return with_sites_held_out(task, settings, form_without)


def _names(
    settings: DataSettings, surveys: Sequence[Survey]
) -> tuple[list[str], dict[str, list[str]]]:
    """Return the labels, and the values of each `group-by` column."""
    labels = vocabulary(survey.labels for survey in surveys)
    if not settings.path_column:
        return labels, {}
    rules = table_rules(settings)
    if schema := rules.fixed_schema():
        return schema.labels, schema.groups
    if rules.roles.threshold is not None and (
        len(labels) > 1 or any(survey.has_rare_labels for survey in surveys)
    ):
        labels = rules.roles.threshold_labels
    return labels, values_of(rules.roles.attributes, [survey.attributes for survey in surveys])


def _checksum(file: Path) -> int:
    with suppress(OSError):  # such a file is left out as broken
        return int.from_bytes(hashlib.blake2b(file.read_bytes(), digest_size=7).digest())
    return 0


def _following_other_sites(
    parts: tuple[Indices, Indices], identity: Indices, sides: dict[int, int]
) -> tuple[Indices, Indices]:
    """Return a site's training and held-out rows. An image that an earlier site has keeps its side."""
    own = np.full(len(identity), -1)
    own[parts[0]], own[parts[1]] = 0, 1
    pairs = zip(identity.tolist(), own.tolist(), strict=True)
    agreed = np.array([sides.setdefault(image, side) for image, side in pairs])
    return np.flatnonzero(agreed == 0), np.flatnonzero(agreed == 1)


def _check_classes(labels: list[str], settings: DataSettings, least: int = 2) -> None:
    if not least <= len(labels) <= MAX_CLASSES:
        advice = "Check label" if settings.path_column else "Lay it out as SITE/LABEL/*"
        items = f"{media_of(settings).item}s"
        raise InputError(
            f"{settings.data or 'The data'} has {len(labels):,} labels with {items} to train on, and "
            f"there must be from 2 to {MAX_CLASSES:,}. {advice}, with at least "
            f"{min_site_size(settings)} {items} a site."
        )
