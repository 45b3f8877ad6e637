"""Getting a public data set's files, from archives that are downloaded or were put there by hand."""

import gzip
import shutil
import textwrap
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.files import replacing, writing_to

_TIMEOUT_SECONDS = (10, 30)


class Archive(NamedTuple):
    """A .gz or .zip file `name`, which holds the file `member`, and lies at each of the `mirrors`."""

    name: str
    member: str
    mirrors: Sequence[str]
    md5: str | None = None


def fetch(what: str, archives: Sequence[Archive], folder: Path, console: Console) -> None:
    """Put each archive's member in `folder`, whole or not at all."""

    def missing() -> list[Archive]:
        return [archive for archive in archives if not (folder / archive.member).exists()]

    if not missing():  # the folder may be read-only
        return
    with writing_to(folder):
        for archive in missing():
            if (file := folder / archive.name).exists():
                if not _unpacked(file, archive):
                    raise InputError(f"{file} is damaged. Delete it to download it again.")
            elif cause := _download(archive, folder, console):
                urls = "".join(f"\n  {each.mirrors[0]}{each.name}" for each in missing())
                raise InputError(
                    f"Could not download {what} ({cause}). Run again, or fetch these files on "
                    f"another machine and put them in {folder}:{urls}"
                )


def _download(archive: Archive, folder: Path, console: Console) -> str | None:
    """Unpack from the first mirror that works. If none does, return why the last one did not."""
    import pooch  # slow to import

    get = pooch.HTTPDownloader(timeout=_TIMEOUT_SECONDS, chunk_size=2**16)
    for mirror in archive.mirrors:
        console.say(f"Downloading {mirror}{archive.name}")
        partial = folder / f".part-{archive.name}"
        try:
            get(mirror + archive.name, str(partial), None)
            if _unpacked(partial, archive):
                return None
            cause = "the file arrived damaged"
        except (OSError, ValueError) as error:  # a network's errors are OSErrors
            cause = textwrap.shorten(str(error), 150)
        finally:
            partial.unlink(missing_ok=True)
    return cause


def _unpacked(file: Path, archive: Archive) -> bool:
    """Unpack the file, unless it has another checksum or fails its format's own."""
    import pooch

    if archive.md5 and pooch.file_hash(str(file), "md5") != archive.md5:
        return False
    is_zip, member = file.suffix == ".zip", file.with_name(archive.member)
    with (
        suppress(
            zipfile.BadZipFile, zlib.error, EOFError, KeyError, NotImplementedError, ValueError
        ),
        zipfile.ZipFile(file).open(archive.member) if is_zip else gzip.open(file) as packed,
        replacing(member, 0o666) as temporary,
        temporary.open("wb") as unpacked,
    ):
        shutil.copyfileobj(packed, unpacked)
    return member.exists()
