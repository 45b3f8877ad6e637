"""`dataset = images`: a folder laid out as SITE/LABEL/*."""

from collections import Counter
from pathlib import Path

import numpy as np

from lipfed_flwr.console import Console
from lipfed_flwr.data.decoding import decode_files
from lipfed_flwr.data.examples import Examples, FederatedData, Indices, Split
from lipfed_flwr.data.image_files import find_images, sound_rows
from lipfed_flwr.data.images import ImageExamples, Images, Noise
from lipfed_flwr.data.left_out import LeftOut
from lipfed_flwr.data.names import key_of, numbered, positions, tidy, vocabulary, warn_about_labels
from lipfed_flwr.data.partition import check_sites, min_site_size, split_site
from lipfed_flwr.errors import InputError
from lipfed_flwr.files import visible_entries
from lipfed_flwr.schema import MAX_CLASSES
from lipfed_flwr.settings import Settings
from lipfed_flwr.task import Task


def _list_images(root: Path, left_out: LeftOut) -> list[tuple[str, str, Path]]:
    """Return (site, label, file), in an order that the spelling of the folders does not change."""
    found = []
    for site in visible_entries(root) if root.is_dir() else ():
        for label in visible_entries(site) if site.is_dir() else [site]:
            if label.is_dir():
                files = find_images(label, left_out)
                found += [(tidy(site.name), tidy(label.name), file) for file in files]
            else:
                left_out.add("files outside a SITE/LABEL folder", label)
    if not found:
        raise InputError(
            f"Found no images laid out as {root}/SITE/LABEL/picture.jpg. Give each site a folder, "
            "and in it each label."
        )
    return sorted(found, key=lambda item: (key_of(item[0]), key_of(item[1]), item[2].name))


class UserImages(FederatedData):
    """Each site keeps a fifth of its images for testing. Copies stay on one side of that split."""

    def __init__(self, settings: Settings, console: Console) -> None:
        self._settings, self._console, left_out = settings, console, LeftOut()
        console.say(f"Data: {settings.data}")
        sites, labels, files = zip(*_list_images(Path(str(settings.data)), left_out), strict=True)
        site_names, label_array = vocabulary([Counter(sites)]), np.array(labels, dtype=object)
        check_sites(len(site_names))
        _check_classes(vocabulary([Counter(labels)]), settings)

        decoded = decode_files(files, settings, console)
        sound = sound_rows(decoded, files, left_out)
        site_of = positions(np.array(sites, dtype=object), site_names)
        strata = numbered(label_array)
        splits = {}
        sides: dict[int, int] = {}
        for index, name in enumerate(site_names):
            rows = sound[site_of[sound] == index]
            if len(set(decoded.identity[rows])) < (least := min_site_size(settings)):
                left_out.add(f"sites with fewer than {least} different usable images", name)
                continue
            parts = split_site(strata[rows], settings, key_of(name), decoded.identity[rows])
            splits[name] = _following_other_sites(rows, parts, decoded.identity, sides)

        self._labels = vocabulary(Counter(label_array[train]) for train, _ in splits.values())
        _check_classes(self._labels, settings)
        indices = positions(label_array, self._labels)
        is_grey = all(decoded.is_grey[train].all() for train, _ in splits.values())
        images = Images.whole(decoded.pixels[:, :1] if is_grey else decoded.pixels, indices)
        self._sites = {}
        for name, (train, held) in splits.items():
            for row in held[indices[held] < 0]:
                left_out.add("images with a label that no training image has", files[row])
            if not (len(train) and (indices[held] >= 0).any()):
                raise InputError(
                    f"Site {name} has too few images of its own to both train and test. Add images."
                )
            self._sites[name] = images.take(train), images.take(held[indices[held] >= 0])
        trained_on = {name: label_array[train] for name, (train, _) in splits.items()}
        warn_about_labels(trained_on, console.warn)
        left_out.warn(console)

    def task(self) -> Task:
        train, _ = next(iter(self._sites.values()))
        return Task(
            clients=list(self._sites),
            labels=self._labels,
            groups=self._labels,
            input_shape=train.pixels.shape[1:],
        )

    def examples(self, task: Task, client: int, split: Split) -> Examples:
        train, held = self._sites[task.clients[client]]
        images = train if split == "train" else held
        return ImageExamples.of(images, Noise.of(self._settings, client, split))


def _following_other_sites(
    rows: Indices, parts: tuple[Indices, Indices], identity: Indices, sides: dict[int, int]
) -> list[Indices]:
    """Return a site's training and held-out rows. An image that an earlier site has keeps its side."""
    own = np.full(len(rows), -1)
    own[parts[0]], own[parts[1]] = 0, 1
    pairs = zip(identity[rows].tolist(), own.tolist(), strict=True)
    agreed = np.array([sides.setdefault(image, side) for image, side in pairs])
    return [rows[agreed == side] for side in (0, 1)]


def _check_classes(labels: list[str], settings: Settings) -> None:
    if not 2 <= len(labels) <= MAX_CLASSES:
        raise InputError(
            f"{settings.data} has {len(labels):,} labels with images to train on, and there must be "
            f"from 2 to {MAX_CLASSES:,}. Lay it out as SITE/LABEL/*, with at least "
            f"{min_site_size(settings)} images a site."
        )
