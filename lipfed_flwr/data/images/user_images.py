"""`dataset = images` or `audio`: a user's own files, in folders or listed in a table.

Once it is decoded, a clip is a grey image.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.config.split import asks_for_dealing, refuse_dealing
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RefusalError, listing
from lipfed_flwr.core.formats import CLIPS, media_of
from lipfed_flwr.core.problems import Problem, Problems
from lipfed_flwr.core.schema import MAX_CLASSES
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.agreement import Rules, Values
from lipfed_flwr.data.checks.labels import check_labels
from lipfed_flwr.data.examples import Examples, Split
from lipfed_flwr.data.fewest import Fewest
from lipfed_flwr.data.images import scale, sources
from lipfed_flwr.data.images.decoding import decode_files, side_of
from lipfed_flwr.data.images.examples import ImageExamples, Shift
from lipfed_flwr.data.images.pictures import with_channels
from lipfed_flwr.data.names import key_of, natural_order
from lipfed_flwr.data.partition import check_sites
from lipfed_flwr.data.sites import SitesOfRecords
from lipfed_flwr.data.splitting import Records, Side, choose_sides, dealt_out, min_site_size
from lipfed_flwr.data.survey import Survey
from lipfed_flwr.data.tables.finding import is_to_be_dealt


class UserImages(SitesOfRecords):
    """The files of all sites that are open here are decoded together, and are the records' `rows`."""

    def __init__(self, settings: DataSettings, console: Console, node: str | None = None) -> None:
        console.say(f"Data: {settings.data}")
        self._open(settings, console, node)

    def _open(self, settings: DataSettings, console: Console, node: str | None) -> None:
        super().__init__(settings, console, Problems(), [])
        media, self._files = media_of(settings), sources.Files()
        self._noun, self._needed = f"{media.item}s", f"people with different usable {media.item}s"
        sites = self._find(node)
        check_sites(len(sites))
        self._check_labels(sites, least=1 if node else 2)
        if media is not CLIPS and self._files[0].suffix.lower() in CLIPS.suffixes:
            raise InputError("The table lists clips, and not images. Set dataset to audio.")

        self._decoded = decode_files(self._files, settings, console, scale.given_range(settings))
        self._pixels = {scale.given_range(settings): self._decoded.pixels}
        self._decoded.sound_rows(self._files, self._problems, media.item)
        identity = self._decoded.identity
        sites = [site.take(identity[site.rows] > 0) for site in sites]
        for site in sites:
            site.copies = site.contents(site.rows) if settings.is_private else identity[site.rows]
        if self._rules.is_dealt:
            sites = dealt_out(sites[0], settings)
        self._sites = {site.name: site for site in sites}
        self._names = sorted(self._sites, key=natural_order)
        self._split_all()

    def _find(self, node: str | None) -> list[Records]:
        settings, files, problems = self._settings, self._files, self._problems
        if settings.path_column:
            self._rules = ImageRules.of(settings, not node and is_to_be_dealt(settings))
            return [*sources.sites_in_list(settings, node, files, problems, self._console)]
        may_be_dealt = not node and asks_for_dealing(settings)
        is_dealt = may_be_dealt and sources.lacks_site_folders(Path(str(settings.data)))
        if not is_dealt:
            refuse_dealing(settings)
        self._rules = ImageRules.of(settings, is_dealt)
        only_site = "all" if is_dealt else node
        return [*sources.sites_in_folders(settings, only_site, files, problems, self._console)]

    def _check_labels(self, sites: list[Records], least: int) -> None:
        """A wrong layout or column shows before any file is decoded."""
        settings, count = self._settings, len({key_of(n) for site in sites for n in site.labels})
        is_fixed = settings.is_private and settings.schema_file and count
        if not (is_fixed or least <= count <= MAX_CLASSES):
            advice = "Check label" if settings.path_column else "Lay it out as SITE/LABEL/*"
            raise InputError(
                f"{settings.data} has {count:,} labels with {self._noun} to train on, and there must "
                f"be from 2 to {MAX_CLASSES:,}. {advice}."
            )

    def _split_all(self) -> None:
        """Where chance alone decides, an image that an earlier site has keeps its side."""
        known: dict[int, int] = {}
        sites = map(self._site, self._console.progress(self._names, "Splitting sites"))
        for site in filter(self._is_large_enough, sites):
            sides = choose_sides(site, self._settings, self._problems)
            is_scored = Side[self._settings.evaluate_on.upper()] in sides
            if site.ids is None and site.sides is None and is_scored:
                pairs = zip(np.asarray(site.copies), sides, strict=True)
                sides = np.array([known.setdefault(image, side) for image, side in pairs])
            self._keep_split(site, sides)

    def _is_large_enough(self, site: Records) -> bool:
        different = len(np.unique(np.asarray(site.copies)))
        return different >= min_site_size(self._settings) and super()._is_large_enough(site)

    def _follow(self, task: Task) -> None:
        if self._rules.is_dealt and not task.is_dealt:
            # A run that took train and test for two sites has num-clients filled in, and keeps them.
            self._open(self._settings.changed(num_clients=None), self._console, None)
        # Images of over 8 bits are decoded again, once the sites have agreed on their scale.
        if task.pixel_range not in self._pixels and scale.joint_range(self._decoded.ranges):
            again = decode_files(self._files, self._settings, self._console, task.pixel_range)
            self._pixels[task.pixel_range] = again.pixels

    def task(self) -> Task:
        task = self._rules.task(self.surveys(), self._console.warn)
        self.check(task)
        return task

    def _survey(self, site: Records) -> Survey:
        survey, settings = super()._survey(site), self._settings
        if not settings.is_private:
            train, _ = self._split(site.name)
            ranges = self._decoded.ranges[train.rows]
            few = Fewest(settings.hide_below, train.people)
            survey.is_grey = bool(self._decoded.is_grey[train.rows].all())
            survey.pixel_range = scale.shared_range(ranges, few)
            survey.has_8_bit_images = bool(np.isnan(ranges).any())
        elif not settings.pixel_range and scale.joint_range(self._decoded.ranges[site.rows]):
            raise RefusalError(
                "With privacy on, images of over 8 bits need their scale in advance. Set "
                "pixel-range, as in 0,4095."
            )
        return survey

    def unlike_training(self, task: Task) -> Iterable[Problem]:
        return scale.compare_new_images(self._decoded.ranges, task.pixel_range)

    def _examples(
        self, task: Task, client: int, split: Split, site: Records, labels: Indices, groups: Indices
    ) -> Examples:
        pixels, rows = self._pixels.get(task.pixel_range, self._decoded.pixels), site.rows
        channels = task.input_shape[0]
        if client >= len(task.clients) and channels == 1 and not self._decoded.is_grey[rows].all():
            pixels = np.stack([with_channels(pixels[row], 1) for row in rows])
            rows = np.arange(len(rows))
        shift = Shift.of(self._settings, task.place_of(client), split)
        return ImageExamples(labels, groups, pixels[:, :channels], rows, shift, people=site.people)


class ImageRules(Rules):
    def _form(
        self, labels: list[str], values: Values, training: list[Survey], problems: list[Problem]
    ) -> dict[str, Any]:
        is_grey = media_of(self.settings) is CLIPS or all(survey.is_grey for survey in training)
        side = side_of(self.settings)
        return {
            "attributes": values,
            "input_shape": (1 if is_grey else 3, side, side),
            "pixel_range": scale.given_range(self.settings) or scale.agree_on_range(training),
        }

    def _checked(
        self, task: Task, surveys: Sequence[Survey], found: list[Problem]
    ) -> list[Problem]:
        if self.settings.is_private and all(survey.labels for survey in surveys):
            found += check_labels(surveys)  # the names of the folders, but not a list's labels
        grey = [survey.site for survey in surveys if survey.is_grey]
        if 0 < len(grey) < len(surveys):
            found.append(Problem("grey-images", facts={"sites": listing(grey)}))
        return [*found, *scale.compare_ranges(surveys)]
