"""MNIST and Fashion-MNIST, with torchvision's addresses, checksums and layout."""

import struct
from pathlib import Path

import numpy as np

from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.data.datasets.download import Archive, fetch
from lipfed_flwr.data.images.examples import DealtImages, Images, Pixels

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


def open_mnist(settings: DataSettings, console: Console) -> DealtImages:
    return _open("MNIST", [str(digit) for digit in range(10)], settings, console)


def open_fashion_mnist(settings: DataSettings, console: Console) -> DealtImages:
    return _open("FashionMNIST", GARMENTS, settings, console)


def _open(name: str, labels: list[str], settings: DataSettings, console: Console) -> DealtImages:
    folder = Path(str(settings.data_dir), name, "raw")
    console.say(f"Data folder: {folder}")
    if not all((folder / file).exists() for files in _PARTS for file in files):
        from torchvision import datasets  # slow to import

        kind = getattr(datasets, name)
        archives = [Archive(n, Path(n).stem, kind.mirrors, md5) for n, md5 in kind.resources]
        fetch(name, archives, folder, console)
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
