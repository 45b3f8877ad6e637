"""UTKFace (Zhang, Song and Qi 2017). The label is the gender that the file's name gives."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.problems import Problems
from lipfed_flwr.core.randomness import stream
from lipfed_flwr.data.grouping import group_indices, group_names, parse_group_by
from lipfed_flwr.data.images.decoding import decode_files
from lipfed_flwr.data.images.examples import DealtImages, Images
from lipfed_flwr.data.images.pictures import find_images
from lipfed_flwr.data.names import positions
from lipfed_flwr.data.partition import hold_out

GENDERS = ["male", "female"]
RACES = ["White", "Black", "Asian", "Indian", "other"]
AGE_CUTS = (20.0, 40.0, 60.0)
_NAME = re.compile(r"(\d{1,3})_([01])_([0-4])_\d")


def open_utkface(settings: DataSettings, console: Console) -> DealtImages:
    attributes = parse_group_by(settings.group_by)
    for attribute in attributes:
        if attribute.name.lower() != "age" and (attribute.name.lower() != "race" or attribute.cuts):
            raise InputError(
                f"Cannot group UTKFace by '{attribute.name}'. It offers race and age, as in "
                "race,age:30:60. Gender is the label, so every group has it already."
            )
    folder, problems = Path(settings.data or Path(str(settings.data_dir), "UTKFace")), Problems()
    console.say(f"Data: {folder}")
    fields = {}
    for file in find_images(folder, problems) if folder.is_dir() else ():
        if match := _NAME.match(file.name):
            fields[file] = [int(number) for number in match.groups()]
        else:  # with a field missing, nothing tells whether it was the gender
            problems.add("misnamed-image", file)
    if len(fields) < 5:
        raise InputError(
            f"UTKFace is not in {folder}. Get the 'Aligned & Cropped Faces' from "
            "https://susanqq.github.io/UTKFace/. They are for non-commercial research only, and may "
            f"not be republished. Put the .jpg files in {folder}."
        )
    decoded = decode_files(list(fields), settings, console)
    sound = decoded.sound_rows(list(fields), problems)
    problems.tell(console.warn)

    ages, genders, races = np.array(list(fields.values())).T
    values, indices = {}, []
    for attribute in attributes:
        if attribute.name.lower() == "race":
            values["race"] = RACES
            indices.append((races, len(RACES)))
        else:
            banded = replace(attribute, cuts=attribute.cuts or AGE_CUTS)
            values["age"] = banded.bands
            indices.append((positions(banded.bands_of(ages), banded.bands), len(banded.bands)))
    images = Images.whole(decoded.pixels, genders, decoded.identity)
    images = replace(images, groups=group_indices(genders, indices)).take(sound)
    train, test = hold_out(
        images.labels, settings.test_fraction, stream(settings.split_by, "test"), images.identity
    )
    groups = group_names(GENDERS, values)
    return DealtImages(settings, images.take(train), images.take(test), GENDERS, groups)
