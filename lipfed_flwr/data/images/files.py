"""Finding image files, and noting the ones that cannot be used."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lipfed_flwr.core.files import visible_entries
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.images.decoding import IMAGE_SUFFIXES, Decoded
from lipfed_flwr.data.left_out import LeftOut


def find_images(folder: Path, left_out: LeftOut, _above: tuple[Path, ...] = ()) -> list[Path]:
    """Return the image files in a folder and all below it, in a fixed order."""
    found = []
    for path in visible_entries(folder):
        if path.is_dir():
            if path.resolve() not in _above:  # a link may lead back up
                found += find_images(path, left_out, (*_above, folder.resolve()))
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            found.append(path)
        else:
            left_out.add("files that are not in a known image format", path)
    return found


def sound_rows(decoded: Decoded, places: Sequence[object], left_out: LeftOut) -> Indices:
    for row in np.flatnonzero(decoded.identity == 0):
        left_out.add("broken images", places[int(row)])
    return np.flatnonzero(decoded.identity)
