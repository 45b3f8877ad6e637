"""MNIST and Fashion-MNIST, with torchvision's addresses, checksums and layout."""

import gzip
import struct
from functools import partial
from pathlib import Path

import numpy as np

from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.data.images.examples import DealtImages, Images
from lipfed_flwr.data.images.shifts import Pixels

GARMENTS = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
]
_PARTS = [(f"{part}-images-idx3-ubyte", f"{part}-labels-idx1-ubyte") for part in ("train", "t10k")]


def open_mnist(settings: Settings, console: Console) -> DealtImages:
    return _open("MNIST", [str(digit) for digit in range(10)], settings, console)


def open_fashion_mnist(settings: Settings, console: Console) -> DealtImages:
    return _open("FashionMNIST", GARMENTS, settings, console)


def _open(name: str, labels: list[str], settings: Settings, console: Console) -> DealtImages:
    folder = Path(str(settings.data_dir), name, "raw")
    console.say(f"Data folder: {folder}")
    if not all((folder / file).exists() for files in _PARTS for file in files):
        _fetch(name, folder, console)
    parts = []
    try:
        for images_file, labels_file in _PARTS:
            pixels, targets = _mapped(folder / images_file, 3), _mapped(folder / labels_file, 1)
            if len(pixels) != len(targets) or targets.max() >= len(labels):
                raise ValueError("the images and labels do not match")
            parts.append(Images.whole(pixels[:, None], targets))
    except (OSError, ValueError, struct.error) as error:
        raise InputError(
            f"A file in {folder} is damaged ({error}). Delete the folder to download it again."
        ) from error
    return DealtImages(settings, parts[0], parts[1], labels)


def _mapped(path: Path, dimensions: int) -> Pixels:
    """Map an IDX file. torchvision's reader takes seconds to import, and copies it per process."""
    content = np.asarray(np.memmap(path, np.uint8, "r"))
    magic, *shape = struct.unpack_from(f">{1 + dimensions}I", content.data)
    if magic != 0x800 + dimensions:
        raise ValueError(f"{path.name} is not an IDX file")
    return content[4 + 4 * dimensions :].reshape(shape)


def _fetch(dataset: str, folder: Path, console: Console) -> None:
    """Unpack the archives that the user put in `folder`, and download those that are missing."""
    from torchvision import datasets

    from lipfed_flwr.core.files import writing_to
    from lipfed_flwr.data.datasets.download import DownloadError, download

    kind = getattr(datasets, dataset)

    def missing() -> dict[str, str]:
        return {
            name: md5 for name, md5 in kind.resources if not (folder / Path(name).stem).exists()
        }

    try:
        with writing_to(folder):
            for name, md5 in missing().items():
                archive, is_intact = folder / name, partial(datasets.utils.check_integrity, md5=md5)
                if not archive.exists():
                    download(
                        [mirror + name for mirror in kind.mirrors], archive, is_intact, console
                    )
                elif not is_intact(archive):
                    raise InputError(f"{archive} is damaged. Delete it to download it again.")
                write_atomically(archive.with_suffix(""), gzip.decompress(archive.read_bytes()))
    except DownloadError as error:
        urls = [kind.mirrors[0] + name for name in missing()]
        raise error.explained(dataset, folder, urls) from None
