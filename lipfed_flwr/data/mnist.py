"""MNIST and Fashion-MNIST, with torchvision's addresses, checksums, layout and reader."""

import gzip
from functools import partial
from pathlib import Path

from torchvision.datasets import MNIST, FashionMNIST
from torchvision.datasets.utils import check_integrity

from lipfed_flwr.console import Console
from lipfed_flwr.data.download import DownloadError, download, writing_to
from lipfed_flwr.data.images import DealtImages, Images
from lipfed_flwr.errors import InputError
from lipfed_flwr.files import write_atomically
from lipfed_flwr.settings import Settings


def open_mnist(settings: Settings, console: Console) -> DealtImages:
    return _open(MNIST, [str(digit) for digit in range(10)], settings, console)


def open_fashion_mnist(settings: Settings, console: Console) -> DealtImages:
    return _open(FashionMNIST, FashionMNIST.classes, settings, console)


def _open(
    kind: type[MNIST], labels: list[str], settings: Settings, console: Console
) -> DealtImages:
    folder = Path(str(settings.data_dir), kind.__name__, "raw")
    console.say(f"Data folder: {folder}")
    ensure_files(kind, folder, console)
    try:
        parts = [kind(settings.data_dir, train=train) for train in (True, False)]
        if any(len(part.data) != len(part.targets) for part in parts):
            raise ValueError("the images and labels differ in number")
    except (AssertionError, KeyError, RuntimeError, ValueError) as error:
        raise InputError(
            f"A file in {folder} is damaged ({error}). Delete the folder to download it again."
        ) from error
    train, test = (Images.whole(part.data.numpy()[:, None], part.targets.numpy()) for part in parts)
    return DealtImages(settings, train, test, labels)


def ensure_files(kind: type[MNIST], folder: Path, console: Console) -> None:
    """Unpack the archives that the user put in `folder`, and download those that are missing."""

    def missing() -> dict[str, str]:
        return {
            name: md5 for name, md5 in kind.resources if not (folder / Path(name).stem).exists()
        }

    if not missing():
        return
    try:
        with writing_to(folder):
            for name, md5 in missing().items():
                archive, is_sound = folder / name, partial(check_integrity, md5=md5)
                if not archive.exists():
                    download([mirror + name for mirror in kind.mirrors], archive, is_sound, console)
                elif not is_sound(archive):
                    raise InputError(f"{archive} is damaged. Delete it to download it again.")
                write_atomically(archive.with_suffix(""), gzip.decompress(archive.read_bytes()))
    except DownloadError as error:
        urls = [kind.mirrors[0] + name for name in missing()]
        raise error.explained(kind.__name__, folder, urls) from None
