"""`dataset = images`: a folder laid out as SITE/LABEL/*, or on a node as LABEL/*."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RefusalError, listing
from lipfed_flwr.core.files import visible_entries
from lipfed_flwr.core.schema import MAX_CLASSES
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.examples import Examples, FederatedData, Split
from lipfed_flwr.data.images.decoding import decode_files
from lipfed_flwr.data.images.examples import ImageExamples, Images
from lipfed_flwr.data.images.files import find_images, sound_rows
from lipfed_flwr.data.images.scale import agree_on_range, given_range, joint_range
from lipfed_flwr.data.images.shifts import Pixels, Shift
from lipfed_flwr.data.left_out import LeftOut
from lipfed_flwr.data.names import key_of, numbered, positions, tidy, vocabulary, warn_about_labels
from lipfed_flwr.data.partition import check_sites, min_site_size, split_by_content, split_site
from lipfed_flwr.data.survey import Survey


def _label_folders(
    root: Path, only_site: str | None, left_out: LeftOut
) -> list[tuple[str, str, Path]]:
    """Return (site, label, folder)."""
    found = []
    for site in ([root] if only_site else visible_entries(root)) if root.is_dir() else ():
        for label in visible_entries(site) if site.is_dir() else [site]:
            if label.is_dir():
                found.append((only_site or tidy(site.name), tidy(label.name), label))
            else:
                left_out.add("files outside a SITE/LABEL folder", label)
    return found


class UserImages(FederatedData):
    """Each site keeps a fifth of its images for testing. Copies stay on one side of that split."""

    def __init__(self, settings: Settings, console: Console, only_site: str | None = None) -> None:
        self._settings, self._console, self._left_out = settings, console, LeftOut()
        root = Path(str(settings.data))
        console.say(f"Data: {root}")
        self._folders = _label_folders(root, only_site, self._left_out)
        found = [
            (site, label, file)
            for site, label, folder in self._folders
            for file in find_images(folder, self._left_out)
        ]
        if not found:
            layout = f"{root}/LABEL" if only_site else f"{root}/SITE/LABEL"
            raise InputError(
                f"Found no images laid out as {layout}/picture.jpg. Give each site a folder, "
                "and in it each label."
            )
        # An order that the spelling of the folders does not change.
        found.sort(key=lambda item: (key_of(item[0]), key_of(item[1]), item[2].name))
        sites, labels, self._files = zip(*found, strict=True)
        self._label_names = np.array(labels, dtype=object)
        site_names = vocabulary([Counter(sites)])
        check_sites(len(site_names))
        _check_classes(vocabulary([Counter(labels)]), settings, least=1 if only_site else 2)
        self._decoded = decode_files(self._files, settings, console, given_range(settings))
        self._scaled = {given_range(settings): self._decoded}
        self._splits = self._split(site_names, positions(np.array(sites, dtype=object), site_names))

    def _split(self, names: list[str], site_of: Indices) -> dict[str, list[Indices]]:
        settings, identity = self._settings, self._decoded.identity
        if settings.is_private:  # pixels would give each image-size a split of its own
            identity = np.array([_checksum(file) for file in self._files])
        sound = sound_rows(self._decoded, self._files, self._left_out)
        strata = numbered(self._label_names)
        splits = {}
        sides: dict[int, int] = {}
        for index, name in enumerate(names):
            rows = sound[site_of[sound] == index]
            if len(set(identity[rows])) < (least := min_site_size(settings)):
                self._left_out.add(f"sites with fewer than {least} different usable images", name)
                continue
            if settings.is_private:
                parts = split_by_content(identity[rows].astype(np.uint64), settings)
            else:
                parts = split_site(strata[rows], settings, key_of(name), identity[rows])
            splits[name] = _following_other_sites(rows, parts, identity, sides)
        if not splits:
            _check_classes([], settings)
        return splits

    def task(self) -> Task:
        task = images_task(self._settings, self.surveys(), self._console.warn)
        self.check(task)
        return task

    def resumed_task(self, stored: Task) -> Task:
        """The first release gave each image of over 8 bits its own scale, and its runs keep that."""
        if stored.pixel_range or not joint_range(self._decoded.ranges):
            return self.task()
        self.check(stored)
        return stored.model_copy(update={"clients": list(self._splits)})

    def surveys(self) -> list[Survey]:
        if self._settings.is_private:
            if joint_range(self._decoded.ranges) and not self._settings.pixel_range:
                raise RefusalError(
                    "With privacy on, images of over 8 bits need their scale in advance. Set "
                    "pixel-range, as in 0,4095."
                )
            return [
                Survey(name, Counter({n for s, n, _ in self._folders if key_of(s) == key_of(name)}))
                for name in self._splits
            ]
        return [
            Survey(
                name,
                Counter(self._label_names[train]),
                is_grey=bool(self._decoded.is_grey[train].all()),
                pixel_range=joint_range(self._decoded.ranges[train]),
                has_8_bit_images=bool(np.isnan(self._decoded.ranges[train]).any()),
            )
            for name, (train, _) in self._splits.items()
        ]

    def check(self, task: Task) -> None:
        self._pixels(task)
        is_known = positions(self._label_names, task.labels) >= 0
        for name, (train, held) in self._splits.items():
            for row in held[~is_known[held]]:
                reason = "images with a label that no training image has"
                self._left_out.add(reason, self._files[row])
            if not (is_known[train].any() and is_known[held].any()):
                raise InputError(
                    f"Site {name} has too few images of its own to both train and test. Add images."
                )
        self._left_out.warn(self._console)

    def examples(self, task: Task, client: int, split: Split) -> Examples:
        rows = self._splits[task.clients[client]][split != "train"]
        labels = positions(self._label_names[rows], task.labels)
        pixels = self._pixels(task)[:, : task.input_shape[0]]
        images = Images(pixels, rows, labels, labels, rows).take(np.flatnonzero(labels >= 0))
        return ImageExamples.of(images, Shift.of(self._settings, client, split))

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


def images_task(settings: Settings, surveys: Sequence[Survey], warn: Callable[[str], None]) -> Task:
    labels = vocabulary(survey.labels for survey in surveys)
    _check_classes(labels, settings)
    warn_about_labels(surveys, warn)
    grey = [survey.site for survey in surveys if survey.is_grey]
    if 0 < len(grey) < len(surveys):
        warn(f"These sites have grey images, while the others have colour: {listing(grey)}.")
    measured = agree_on_range(surveys, warn)
    side = int(settings.image_size or 0)
    return Task(
        clients=[survey.site for survey in surveys],
        labels=labels,
        groups=labels,
        input_shape=(1 if len(grey) == len(surveys) else 3, side, side),
        pixel_range=given_range(settings) or measured,
    )


def _checksum(file: Path) -> int:
    with suppress(OSError):  # such a file is left out as broken
        return int.from_bytes(hashlib.blake2b(file.read_bytes(), digest_size=7).digest())
    return 0


def _following_other_sites(
    rows: Indices, parts: tuple[Indices, Indices], identity: Indices, sides: dict[int, int]
) -> list[Indices]:
    """Return a site's training and held-out rows. An image that an earlier site has keeps its side."""
    own = np.full(len(rows), -1)
    own[parts[0]], own[parts[1]] = 0, 1
    pairs = zip(identity[rows].tolist(), own.tolist(), strict=True)
    agreed = np.array([sides.setdefault(image, side) for image, side in pairs])
    return [rows[agreed == side] for side in (0, 1)]


def _check_classes(labels: list[str], settings: Settings, least: int = 2) -> None:
    if not least <= len(labels) <= MAX_CLASSES:
        raise InputError(
            f"{settings.data or 'The data'} has {len(labels):,} labels with images to train on, and "
            f"there must be from 2 to {MAX_CLASSES:,}. Lay it out as SITE/LABEL/*, with at least "
            f"{min_site_size(settings)} images a site."
        )
