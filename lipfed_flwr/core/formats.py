"""What kind of data a file or a folder holds, and the formats that are refused by their name."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.files import TABLE_FILE, visible_entries


class Media(NamedTuple):
    """A kind of data that has a file for each example."""

    item: str
    suffixes: tuple[str, ...]
    code_of_other_files: str


IMAGES = Media(
    "image",
    (
        ".jpg",
        ".jpeg",
        ".jfif",
        ".png",
        ".bmp",
        ".gif",
        ".tif",
        ".tiff",
        ".webp",
        ".pgm",
        ".ppm",
        ".avif",
    ),
    "not-an-image",
)
CLIPS = Media("clip", (".wav", ".flac", ".ogg", ".opus", ".mp3"), "not-a-clip")
MEDIA = {"images": IMAGES, "audio": CLIPS}
"""By the name of the data set."""
# Each format's suffixes, and how its files start.
SCANS = {
    "DICOM": ("dcm dicom ima", rb".{128}DICM"),
    "NumPy": ("npy npz", rb"\x93NUMPY"),
    "NIfTI": ("nii", rb".{344}n[+i]1\0"),
    "NRRD or MetaImage": ("nrrd mha mhd", rb"NRRD000"),
    "HEIC": ("heic heif", rb".{4}ftyphei"),
}
BUNDLES = SCANS | {
    "zip": ("zip", b""),  # a workbook starts alike
    "archive": ("tar tgz 7z rar bz2 xz zst", rb"7z\xbc\xaf|Rar!\x1a|BZh.1AY|\xfd7zXZ|\(\xb5/\xfd"),
    "HDF5": ("h5 hdf hdf5 h5ad nc", rb"\x89HDF"),
    "MATLAB": ("mat", rb"MATLAB \d\.\d MAT"),
    "pickle": ("pkl pickle joblib pt pth", rb"\x80[\x04\x05]\x95"),
}
_UNREAD = BUNDLES | {
    "SPSS": ("sav zsav por", rb"\$FL[23]@"),
    "SAS": ("sas7bdat xpt", rb"\0{12}\xc2\xea\x81|HEADER RECORD\*{7}"),
    "R": ("rds rda rdata qs fst", rb"RD[ABX][23]\n"),
    "JSON": ("json jsonl ndjson", b""),
    "XML": ("xml", b""),
    "ARFF": ("arff", b""),
    "Feather": ("feather arrow ipc", rb"ARROW1\0|FEA1\0"),
    "Avro or ORC": ("avro orc", rb"Obj\x01"),
    "SQLite": ("sqlite sqlite3", rb"SQLite format 3\0"),
    "database": ("db duckdb mdb accdb dbf", b""),
    "Apple Numbers": ("numbers", b""),
}
_PART = re.compile(r"(part[-._]\d|data_\d+\.|[0-9a-f]{32}|0{4}\d).*(parquet|pq)")


def media_of(settings: object) -> Media:
    return MEDIA.get(getattr(settings, "dataset", ""), IMAGES)


def dataset_of_file(path: Path) -> str | None:
    return next((name for name, m in MEDIA.items() if path.suffix.lower() in m.suffixes), None)


def unread_format(path: Path) -> str | None:
    """Name a file's format, if it holds data that is not read. Only its first bytes are opened."""
    suffix, start = Path(path.name.lower().removesuffix(".gz")).suffix[1:], b""
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            start = file.read(348)
    names = [name for name, (_, mark) in _UNREAD.items() if mark and re.match(mark, start, re.S)]
    names += (name for name, (suffixes, _) in _UNREAD.items() if suffix in suffixes.split())
    return names[0] if names else None


def refuse_unread(
    files: Iterable[Path], read: Collection[Path] = (), formats: Collection[str] = _UNREAD
) -> None:
    """Refuse data in another format, unless it is a namesake of something that is `read`."""
    known = {name for path in read for name in _names(path)}
    for path in files:
        if known.isdisjoint(_names(path)) and (name := unread_format(path)) in formats:
            cause = (
                f"is in the {name} format, which is not read. Save tables as CSV, Excel, Parquet or "
                "Stata files, and images as PNG or TIFF, which keep 16 bits. Unpack an archive. If "
                "it is not your data, move it away."
            )
            raise InputError(f"{path} {cause}").sent_as(f"a file of its data {cause}")


def _names(path: Path) -> tuple[str, str]:
    """Return the name with and without its suffix, in lower case."""
    name = path.name.casefold().removesuffix(".gz")
    return name, Path(name).stem


def files_below(folder: Path, depth: int = 6) -> Iterator[Path]:
    for path in visible_entries(folder) if depth else ():
        yield from files_below(path, depth - 1) if path.is_dir() else [path]


def is_parquet_folder(path: Path) -> bool:
    """Tell one table in parts, as Spark and Arrow write it, from a folder with a table per site."""
    entries = visible_entries(path) if path.is_dir() else []
    tables = [entry for entry in entries if TABLE_FILE.fullmatch(entry.name)]
    if partitions := [entry for entry in entries if "=" in entry.name and entry.is_dir()]:
        files = (file for partition in partitions for file in files_below(partition))
        return any(file.suffix in (".parquet", ".pq") for file in files)
    return bool(tables) and all(_PART.fullmatch(table.name) for table in tables)


def is_table(path: Path) -> bool:
    return is_parquet_folder(path) if path.is_dir() else bool(TABLE_FILE.fullmatch(path.name))
