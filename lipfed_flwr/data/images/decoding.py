"""Decoded images, kept on disk so that any number of them fit."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from shutil import disk_usage, rmtree

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.files import writing_to
from lipfed_flwr.core.problems import Problems
from lipfed_flwr.core.types import Floats, Indices
from lipfed_flwr.data.features import cache_root
from lipfed_flwr.data.images.pictures import Picture, Pixels, check_size, read_image
from lipfed_flwr.data.images.scale import Range

_CACHE_VERSION = 2


@dataclass(frozen=True)
class Decoded:
    pixels: Pixels
    """Mapped from disk, and so shared between processes."""
    identity: NDArray[np.int64]
    """Equal for identical images, and 0 for a broken one."""
    is_grey: NDArray[np.bool_]
    ranges: Floats
    """Each image's `Picture.values`."""


def sound_rows(
    decoded: Decoded, places: Sequence[object], problems: Problems, item: str = "image"
) -> Indices:
    for row in np.flatnonzero(decoded.identity == 0):
        problems.add(f"broken-{item}", places[int(row)])
    return np.flatnonzero(decoded.identity)


def decode_files(
    files: Sequence[Path],
    settings: DataSettings,
    console: Console,
    pixel_range: Range | None = None,
) -> Decoded:
    size = int(settings.image_size or 0)

    def images() -> Iterator[Picture | None]:
        for file in console.progress(files, "Checking images"):  # refuses a huge one early
            check_size(file)
        yield from (read_image(file, size, pixel_range) for file in files)

    return decode(files, len(files), images, settings, console, pixel_range)


def decode(
    sources: Sequence[Path],
    count: int,
    images: Callable[[], Iterable[Picture | None]],
    settings: DataSettings,
    console: Console,
    pixel_range: Range | None = None,
) -> Decoded:
    """Return the decoded images, from the cache unless a source file has changed."""
    size = int(settings.image_size or 0)
    place = _digest([_CACHE_VERSION, os.path.commonpath(sources), size, pixel_range])
    folder = cache_root(settings) / place / _digest(map(fingerprint, sources))
    if not (folder / "identity.npy").exists():
        with writing_to(folder.parent):
            if not (folder / "identity.npy").exists():
                for outdated in (path for path in folder.parent.iterdir() if path.is_dir()):
                    rmtree(outdated)
                _fill(folder, (count, 3, size, size), images(), console)
    pixels = np.memmap(folder / "pixels", np.uint8, "r", shape=(count, 3, size, size))
    identity, is_grey = np.load(folder / "identity.npy", allow_pickle=False)
    return Decoded(pixels, identity, is_grey.astype(bool), np.load(folder / "ranges.npy"))


def _fill(
    folder: Path, shape: tuple[int, ...], images: Iterable[Picture | None], console: Console
) -> None:
    folder.mkdir(mode=0o700)  # the images may be confidential
    if (needed := int(np.prod(shape))) > disk_usage(folder).free:
        raise InputError(
            f"The decoded images need {needed / 1e9:.1f} GB in {folder.parent}, which has less free. "
            "Lower image-size, or choose another data-dir."
        )
    console.say(f"Decoding {shape[0]:,} images, once, into {folder}")
    facts, ranges = np.zeros((2, shape[0]), dtype=np.int64), np.full((shape[0], 2), np.nan)
    with (folder / "pixels").open("wb") as file:
        for index, picture in enumerate(console.progress(images, "Decoding images", shape[0])):
            file.write(picture.pixels.tobytes() if picture else bytes(needed // shape[0]))
            if picture:
                pixels, content, ranges[index] = picture
                identity = int.from_bytes(hashlib.blake2b(content, digest_size=7).digest()) + 1
                facts[:, index] = identity, (pixels == pixels[0]).all()
    np.save(folder / "ranges.npy", ranges)
    np.save(folder / "unfinished.npy", facts)
    (folder / "unfinished.npy").replace(folder / "identity.npy")


def fingerprint(path: Path) -> tuple[str, int, int]:
    try:
        status = path.stat()
    except OSError:  # a dead link counts as a broken image
        return str(path), 0, 0
    return str(path), status.st_size, status.st_mtime_ns


def _digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:16]
