"""Decoded images and clips, kept on disk so that any number of them fit."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from shutil import disk_usage, rmtree

import numpy as np

from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.files import writing_to
from lipfed_flwr.core.formats import CLIPS, media_of
from lipfed_flwr.core.problems import Problems
from lipfed_flwr.core.types import Floats, Indices, Marks
from lipfed_flwr.data.clips import MAX_SECONDS, SIDE
from lipfed_flwr.data.features import cache_root
from lipfed_flwr.data.images.pictures import Picture, Pixels, check_size, read_image
from lipfed_flwr.data.images.scale import Range

_CACHE_VERSION = 2
_IS_GREY, _IS_CUT = 1, 2


@dataclass(frozen=True)
class Decoded:
    pixels: Pixels
    """Mapped from disk, and so shared between processes."""
    identity: Indices
    """Equal for identical images, and 0 for a broken one."""
    is_grey: Marks
    is_cut: Marks
    ranges: Floats
    """Each image's `Picture.values`."""

    def sound_rows(
        self, places: Sequence[object], problems: Problems, item: str = "image"
    ) -> Indices:
        for row in np.flatnonzero(self.identity == 0).tolist():
            problems.add(f"broken-{item}", places[row])
        for row in np.flatnonzero(self.is_cut).tolist():
            problems.add("long-clip", places[row], most=str(MAX_SECONDS))
        return np.flatnonzero(self.identity)


def side_of(settings: DataSettings) -> int:
    return SIDE if media_of(settings) is CLIPS else int(settings.image_size or 0)


def decode_files(
    files: Sequence[Path],
    settings: DataSettings,
    console: Console,
    pixel_range: Range | None = None,
) -> Decoded:
    def images() -> Iterator[Picture | None]:
        if (media := media_of(settings)) is not CLIPS:
            for file in console.progress(files, "Checking images"):  # refuses a huge one early
                check_size(file)
        yield from (read_image(file, side_of(settings), pixel_range, media) for file in files)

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
    size = side_of(settings)
    place = _digest([_CACHE_VERSION, os.path.commonpath(sources), size, pixel_range])
    folder = cache_root(settings) / place / _digest(map(_fingerprint, sources))
    if not (folder / "identity.npy").exists():
        with writing_to(folder.parent):
            if not (folder / "identity.npy").exists():
                for outdated in (path for path in folder.parent.iterdir() if path.is_dir()):
                    rmtree(outdated)
                _fill(folder, (count, 3, size, size), images(), console)
    pixels = np.memmap(folder / "pixels", np.uint8, "r", shape=(count, 3, size, size))
    (identity, flags), ranges = np.load(folder / "identity.npy"), np.load(folder / "ranges.npy")
    return Decoded(pixels, identity, flags & _IS_GREY > 0, flags & _IS_CUT > 0, ranges)


def _fill(
    folder: Path, shape: tuple[int, ...], images: Iterable[Picture | None], console: Console
) -> None:
    folder.mkdir(mode=0o700)  # the images may be confidential
    if (needed := int(np.prod(shape))) > disk_usage(folder).free:
        raise InputError(
            f"The decoded images need {needed / 1e9:.1f} GB in {folder.parent}, which has less free. "
            "Lower image-size, or choose another data-dir."
        )
    console.say(f"Decoding {shape[0]:,} files, once, into {folder}")
    facts, ranges = np.zeros((2, shape[0]), dtype=np.int64), np.full((shape[0], 2), np.nan)
    with (folder / "pixels").open("wb") as file:
        for index, picture in enumerate(console.progress(images, "Decoding", shape[0])):
            file.write(picture.pixels.tobytes() if picture else bytes(needed // shape[0]))
            if picture:
                pixels, content, ranges[index], is_cut = picture
                identity = int.from_bytes(hashlib.blake2b(content, digest_size=7).digest()) + 1
                flags = _IS_GREY * (pixels == pixels[0]).all() + _IS_CUT * is_cut
                facts[:, index] = identity, flags
    np.save(folder / "ranges.npy", ranges)
    np.save(folder / "unfinished.npy", facts)
    (folder / "unfinished.npy").replace(folder / "identity.npy")


def _fingerprint(path: Path) -> tuple[str, int, int]:
    try:
        status = path.stat()
    except OSError:  # a dead link counts as a broken image
        return str(path), 0, 0
    return str(path), status.st_size, status.st_mtime_ns


def _digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:16]
