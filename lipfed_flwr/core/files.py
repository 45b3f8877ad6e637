"""Reading small files and folders, and writing so that a crash never leaves half a file."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lipfed_flwr.core.errors import InputError

TABLE_FILE = re.compile(
    r"(?!readme|licen[cs]e)(.+?)\.([cpt]sv|tab|txt|data?|xls[xmb]?|ods|dta|parquet|parq|pq)(\.gz|\.gzip)?",
    re.IGNORECASE,
)
"""The name of a table's file. Its first group is the name of the site."""
_USUAL = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_LITTER = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir", "icon\r"}


def visible_entries(folder: Path) -> list[Path]:
    """List a folder, without what operating systems and office programs leave in it."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    return [folder / n for n in names if not n.startswith((".", "~$")) and n.lower() not in _LITTER]


def read_small_text(path: Path, what: str, megabytes: int) -> str:
    """Read a file that someone edited, in UTF-8, UTF-16 or Windows-1252, with any line ending."""
    try:
        with path.open("rb") as file:
            content = file.read(megabytes * 10**6 + 1)
    except OSError as error:
        raise InputError(f"Cannot read the {what} file {path}: {error.strerror}.") from None
    if len(content) > megabytes * 10**6:
        raise InputError(f"{path} is over {megabytes} MB, so it is not a {what} file.")
    text, _ = decode_text(content, path, advice="Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_text(
    content: bytes, path: Path, advice: str, encoding: str | None = None
) -> tuple[str, str]:
    """Return a file's text, and its encoding: the given one, else Unicode or Windows-1252."""
    import chardet  # slow to import

    name = (
        encoding or chardet.detect(content, include_encodings=_USUAL, max_bytes=2**40)["encoding"]
    )
    if name is None:
        raise InputError(f"{path} is not text. {advice}")
    try:
        return content.decode(name).removeprefix("\ufeff"), name
    except UnicodeError as error:
        raise InputError(f"{path} is not valid {name} ({error}). {advice}") from None


@contextmanager
def replacing(path: Path, mode: int = 0o600) -> Iterator[Path]:
    """Yield a temporary file that takes the place of `path` if the block succeeds."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        temporary.touch(mode)
        yield temporary
        temporary.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes, durable: bool = False) -> None:
    """Write the whole of `content` to `path`, or leave `path` as it was.

    If `durable`, that holds through a power cut too.
    """
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    if durable and os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Have a folder of the data cache to oneself, while other runs wait."""
    from filelock import FileLock  # an exported model does without it

    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            yield
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another data-dir."
        ) from None


@contextmanager
def temporary_folder(parent: str | None = None) -> Iterator[str]:
    """Yield a new private folder. First remove those of killed runs, which may hold patients' rows.

    A folder's lock ends with its process. It is marked only once it is locked.
    """
    from filelock import FileLock, Timeout

    for mark in Path(parent or tempfile.gettempdir()).glob("lf*/.lipfed"):
        with suppress(OSError, Timeout), FileLock(mark.with_name(".lock"), timeout=0):
            shutil.rmtree(mark.parent)
    with (
        tempfile.TemporaryDirectory(prefix="lf", dir=parent, ignore_cleanup_errors=True) as folder,
        FileLock(Path(folder, ".lock")),
    ):
        Path(folder, ".lipfed").touch()
        yield folder
