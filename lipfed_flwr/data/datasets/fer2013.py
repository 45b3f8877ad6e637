"""FER2013 (Goodfellow et al. 2013), from folders of images or from either original CSV."""

import csv
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, suggestion
from lipfed_flwr.core.files import visible_entries
from lipfed_flwr.core.problems import Problems
from lipfed_flwr.data.images.decoding import Decoded, decode, decode_files, side_of
from lipfed_flwr.data.images.examples import DealtImages, Images
from lipfed_flwr.data.images.pictures import Picture, find_images, to_picture

# The order of the CSV's codes. Folders are matched by name, since they sort differently.
EMOTIONS = ["angry", "disgust", "fear", "happy", "sad", "surprise", "neutral"]
_SIDE = 48
_TABLES = ("fer2013.csv", "icml_face_data.csv")  # the same faces, with the columns in another order
_IS_TRAIN = {"Training": True, "PublicTest": False, "PrivateTest": False}
Entry = tuple[object, int, bool]
"""Where an image is, its label, and whether it is for training."""


def open_fer2013(settings: DataSettings, console: Console) -> DealtImages:
    folder, problems = Path(settings.data or Path(str(settings.data_dir), "fer2013")), Problems()
    table = next(filter(Path.is_file, [folder, *(folder / name for name in _TABLES)]), None)
    console.say(f"Data: {folder}")
    if (folder / "train").is_dir() and (folder / "test").is_dir():
        entries, decoded = _from_folders(folder, settings, console, problems)
    elif table:
        entries, decoded = _from_csv(table, settings, console)
    else:
        raise InputError(
            f"FER2013 is not in {folder}, and cannot be downloaded without an account. Get it from "
            "Kaggle's competition 'Challenges in Representation Learning: Facial Expression "
            "Recognition Challenge'. It states no licence: accept the competition's rules, use it for "
            f"research, and do not republish the faces. Put {' or '.join(_TABLES)} in {folder}, "
            "or the folders train/EMOTION/ and test/EMOTION/."
        )
    places, labels, is_train = (np.array(column) for column in zip(*entries, strict=True))
    sound = decoded.sound_rows(list(places), problems)
    train, test = sound[is_train[sound]], sound[~is_train[sound]]
    # The official test set stays whole, and the model never trains on any of it.
    is_copy = np.isin(decoded.identity[train], decoded.identity[test])
    for row in train[is_copy]:
        problems.add("copy-of-test-image", places[row])
    if is_copy.all() or not len(test):
        raise InputError(f"{folder} lacks training or test images. Unpack FER2013 there again.")
    problems.tell(console.warn)
    images = Images.whole(decoded.pixels[:, :1], labels, decoded.identity)
    return DealtImages(settings, images.take(train[~is_copy]), images.take(test), EMOTIONS)


def _from_folders(
    root: Path, settings: DataSettings, console: Console, problems: Problems
) -> tuple[list[Entry], Decoded]:
    entries = []
    for part in ("train", "test"):
        for folder in filter(Path.is_dir, visible_entries(root / part)):
            if (name := folder.name.strip().lower()) not in EMOTIONS:
                raise InputError(f"{folder} is not an emotion. {suggestion(name, EMOTIONS)}")
            label = EMOTIONS.index(name)
            entries += [(file, label, part == "train") for file in find_images(folder, problems)]
    if not entries:
        raise InputError(f"{root} holds no images in train/EMOTION/. Unpack FER2013 there again.")
    return list(entries), decode_files([file for file, *_ in entries], settings, console)


def _from_csv(path: Path, settings: DataSettings, console: Console) -> tuple[list[Entry], Decoded]:
    def rows() -> Iterator[dict[str, str]]:
        with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            names = [name.strip(' "\r\n').lower() for name in file.readline().split(",")]
            yield from csv.DictReader(file, names, restval="")

    def images() -> Iterator[Picture | None]:
        for row in rows():
            try:
                grey = np.array(row["pixels"].split(), dtype=np.uint8).reshape(_SIDE, _SIDE)
                yield to_picture(Image.fromarray(grey), side_of(settings))
            except (ValueError, OverflowError):
                yield None

    entries: list[Entry] = []
    try:
        for line, row in enumerate(rows(), start=2):
            is_train = _IS_TRAIN[row["usage"].strip()]
            if not row["pixels"] or (label := int(row["emotion"])) not in range(len(EMOTIONS)):
                raise ValueError
            entries.append((f"{path}, line {line}", label, is_train))
        if not entries:
            raise ValueError
    except (KeyError, ValueError, csv.Error):
        raise InputError(
            f"{path}, line {len(entries) + 2}: expected the columns emotion (0 to 6), pixels and Usage "
            f"of the original {' or '.join(_TABLES)}. Download it again."
        ) from None
    return entries, decode([path], len(entries), images, settings, console)
