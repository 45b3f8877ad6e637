"""Finding images or clips, and reading one as pixels: upright, and of one size."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.files import visible_entries
from lipfed_flwr.core.formats import BUNDLES, CLIPS, IMAGES, SCANS, Media, refuse_unread
from lipfed_flwr.core.problems import Problems
from lipfed_flwr.data.clips import read_clip
from lipfed_flwr.data.images.scale import Range, image_range

Pixels = NDArray[np.uint8]

MAX_MEGAPIXELS = 120
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_BROKEN = (OSError, SyntaxError, EOFError)


class Picture(NamedTuple):
    pixels: Pixels
    """(3, size, size) bytes."""
    content: bytes
    """What tells it from other images, whatever the scale."""
    values: Range = (np.nan, np.nan)
    """What its values span, if it has over 8 bits."""
    is_cut: bool = False
    """Whether it is only the start of a long clip."""


def find_images(
    folder: Path, problems: Problems, media: Media = IMAGES, _above: tuple[Path, ...] = ()
) -> list[Path]:
    """Return the images, or else the clips, in a folder and all below it, in a fixed order."""
    found, others = [], []
    for path in visible_entries(folder):
        if path.is_dir():
            if path.resolve() not in _above:  # a link may lead back up
                found += find_images(path, problems, media, (*_above, folder.resolve()))
        elif path.suffix.lower() in media.suffixes:
            found.append(path)
        else:
            problems.add(media.code_of_other_files, path)
            others.append(path)
    if others:
        refuse_unread(others, found, SCANS if found else BUNDLES)
    return found


def check_size(path: Path) -> None:
    with suppress(*_BROKEN), _opened(path):
        pass


def read_image(
    path: Path, size: int, pixel_range: Range | None = None, media: Media = IMAGES
) -> Picture | None:
    """Return an image or a clip's picture, or None if the file is broken."""
    if media is CLIPS:
        clip = read_clip(path)
        return clip and Picture(clip[0].repeat(3, axis=0), clip[1], is_cut=clip[2])
    with suppress(*_BROKEN), _opened(path) as image:
        image.draft(None, (4 * size, 4 * size))  # a large JPEG decodes faster when scaled
        return to_picture(ImageOps.exif_transpose(image), size, pixel_range)
    return None


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Open an image, which reads only its header."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_MEGAPIXELS * 10**6:
                raise Image.DecompressionBombError
            yield image
    except Image.UnidentifiedImageError:
        refuse_unread([path])
        raise
    except Image.DecompressionBombError:
        raise InputError(
            f"{path} has more than the limit of {MAX_MEGAPIXELS} megapixels. Shrink it, or move it away."
        ) from None
    except ValueError as error:  # kept apart from InputError, which is one too
        raise OSError(error) from error


def to_picture(image: Image.Image, size: int, pixel_range: Range | None = None) -> Picture:
    if not image.mode.startswith(("I", "F")):
        pixels = _resized(image, size)
        return Picture(pixels, pixels.tobytes())
    raw = np.asarray(image, dtype=np.float64)  # converting it directly would clip it at 255
    values = np.nan_to_num(raw)
    # Without a range: the least usual depth that holds the image.
    tops = (1, 255, 4095) if image.mode == "F" else (255, 4095)
    low, high = pixel_range or (0, next((top for top in tops if values.max() <= top), 65_535))
    grey = ((values.clip(low, high) - low) / (high - low) * 255).round().astype(np.uint8)
    return Picture(_resized(Image.fromarray(grey), size), values.tobytes(), image_range(raw))


def _resized(image: Image.Image, size: int) -> Pixels:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    resized = image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR)
    return np.asarray(resized).transpose(2, 0, 1)


def with_channels(pixels: Pixels, channels: int) -> Pixels:
    """Return RGB pixels as they are, or as their brightness."""
    if channels == 3:
        return pixels
    brightness = np.tensordot([0.299, 0.587, 0.114], pixels, axes=1)
    return np.asarray(brightness.round(), dtype=np.uint8)[None]
