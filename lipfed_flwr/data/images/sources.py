"""Where a user's images or clips are: in folders of sites and labels, or as a table lists them."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from os.path import exists
from pathlib import Path, PurePosixPath

import numpy as np

from lipfed_flwr.config.sections import DataSettings, TableSettings
from lipfed_flwr.config.split import ways_to_split
from lipfed_flwr.config.values import is_frame
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.files import visible_entries
from lipfed_flwr.core.formats import BUNDLES, media_of, refuse_unread
from lipfed_flwr.core.problems import Problem, Problems, confirmed
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.images.pictures import find_images
from lipfed_flwr.data.names import key_of, tidy, vocabulary
from lipfed_flwr.data.splitting import SIDE_NAMES, Hashes, Records, Side
from lipfed_flwr.data.tables.finding import training_sites
from lipfed_flwr.data.tables.reading.sheet import Sheet


class Files(list[Path]):
    """All sites' files, one site after the other. Their places are the records' `rows`."""

    def added(self, own: Sequence[Path]) -> Indices:
        self.extend(own)
        return np.arange(len(self) - len(own), len(self))

    def checksums(self, rows: Indices) -> Hashes:
        """A split by the pixels would change with image-size."""
        checksums = np.zeros(len(rows), np.uint64)
        for at, row in enumerate(rows):
            with suppress(OSError):  # such a file is left out as broken
                digest = hashlib.blake2b(self[row].read_bytes(), digest_size=7).digest()
                checksums[at] = int.from_bytes(digest)
        return checksums


def lacks_site_folders(root: Path) -> bool:
    """Tell LABEL/* and train/LABEL/* from SITE/LABEL/*."""
    folders = _subfolders(root, Problems()) if root.is_dir() else []
    is_flat = not any(path.is_dir() for folder in folders for path in visible_entries(folder))
    return bool(folders) and (is_flat or {key_of(f.name) for f in folders} <= SIDE_NAMES.keys())


def sites_in_folders(
    settings: DataSettings,
    only_site: str | None,
    files: Files,
    problems: Problems,
    console: Console,
) -> Iterator[Records]:
    """Folders whose names differ only in their spelling are one site."""
    root, media = Path(str(settings.data)), media_of(settings)
    if not root.is_dir():
        refuse_unread([root])
        raise InputError(
            f"{root} is not a folder. Lay the {media.item}s out as SITE/LABEL/*, or set path-column if "
            "this is a table that lists them."
        )
    spellings = defaultdict(list)
    folders: dict[str, list[tuple[str, Side | None, Path]]] = defaultdict(list)
    for path in [root] if only_site else _subfolders(root, problems):
        name = only_site or tidy(path.name)
        spellings[key_of(name)].append(name)
        folders[key_of(name)] += [(name, *found) for found in _label_folders(path, problems)]
    if folders and folders.keys() <= SIDE_NAMES.keys():
        taken = Problem("split-as-sites", facts={"folders": listing(folders)})
        console.warn(*confirmed([taken], settings.accepted))
    for key in console.progress(sorted(folders), f"Listing the sites' {media.item}s"):
        found = [
            (name, side, tidy(folder.name), file)
            for name, side, folder in folders[key]
            for file in find_images(folder, problems, media)
        ]
        # An order that the spelling of the folders does not change.
        found.sort(key=lambda item: (key_of(item[2]), item[3].name))
        names, marks, labels, own = np.array(found, object).reshape(-1, 4).T
        [name] = vocabulary([Counter(names.tolist() or spellings[key])])
        site = Records(name, files.added(own), labels, {}, files.__getitem__, files.checksums)
        if set(marks) - {None}:
            if ways := ways_to_split(settings):
                raise InputError(
                    f"{ways[0]} and the folders train and test would both choose the test files. "
                    f"Leave out {ways[0]}."
                )
            site.sides = np.array([side or Side.TRAIN for side in marks])
            site.known = {"has_split_folders": True}
        if settings.is_private:  # it tells only the names of its label folders, empty ones too
            site.known = {"labels": Counter({tidy(folder.name) for *_, folder in folders[key]})}
        yield site
    if not files:
        example = media.item + media.suffixes[0]
        layout = f"{root}/LABEL" if only_site else f"{root}/SITE/LABEL"
        raise InputError(
            f"Found no {media.item}s laid out as {layout}/{example}. Give each site a folder, "
            f"and in it each label. For LABEL/{example} without sites, set num-clients."
        )


def _subfolders(folder: Path, problems: Problems) -> list[Path]:
    entries = visible_entries(folder)
    folders, files = [p for p in entries if p.is_dir()], [p for p in entries if not p.is_dir()]
    refuse_unread(files, folders, BUNDLES)  # one of them may be a whole site, or a label
    for path in files:
        problems.add("loose-file", path)
    return folders


def _label_folders(site: Path, problems: Problems) -> list[tuple[Side | None, Path]]:
    """Return each label's folder, with its side if it lies in one such as `train`."""
    folders = _subfolders(site, problems)
    parts = {f: SIDE_NAMES[key_of(f.name)] for f in folders if key_of(f.name) in SIDE_NAMES}
    has_labels = any(path.is_dir() for part in parts for path in visible_entries(part))
    # One such name among others is a label, as in car, train and truck.
    if not has_labels or (len(parts) == 1 and len(folders) > 1):
        return [(None, folder) for folder in folders]
    if others := [folder.name for folder in folders if folder not in parts]:
        problems.add("loose-folder", f"{listing(others)} in {site}", len(others))
    return [(side, label) for part, side in parts.items() for label in _subfolders(part, problems)]


def sites_in_list(
    settings: DataSettings, node: str | None, files: Files, problems: Problems, console: Console
) -> Iterator[Records]:
    sites = training_sites(settings, node, problems, console)
    for found in console.progress(sites, "Reading sites"):
        table = found.read()
        table.keep_labelled()
        table.find_people(passed_over=[str(settings.path_column)])
        folder = Path() if is_frame(settings.data) else Path(table.sheet.source).parent
        own, table.rows = listed_files(table.sheet, table.rows, folder, settings, problems)
        site = table.records()
        site.known = {} if settings.is_private else {"problems": [*table.own_problems()]}
        site.rows, site.place, site.contents = files.added(own), files.__getitem__, files.checksums
        yield site


def listed_files(
    sheet: Sheet, rows: Indices, folder: Path, settings: TableSettings, problems: Problems
) -> tuple[list[Path], Indices]:
    """Return the files that `path-column` names, from `folder`, and the rows that name one.

    A list is often written on another system, or without the extensions. So where no file has the
    very name, the only one that differs by case, spacing, accents' encoding or extension is taken.
    """
    column, folder = sheet.column(str(settings.path_column), "path-column"), folder.absolute()
    media = media_of(settings)

    @cache
    def entries(parent: Path) -> dict[str, set[Path]]:
        found = defaultdict(set)
        for path in visible_entries(parent) if parent.is_dir() else ():
            found[key_of(path.name)].add(path)
            if path.suffix.lower() in media.suffixes:
                found[key_of(path.stem)].add(path)
        return found

    def find(text: str) -> Path | None:
        path = folder
        for part in PurePosixPath(text.replace("\\", "/")).parts:
            alike = {path / part} if exists(path / part) else entries(path).get(key_of(part), set())
            if len(alike) != 1:
                named = (path / f"{part}.{end}" for end in ("dcm", "npy", "npz", "nii", "nii.gz"))
                refuse_unread(filter(exists, named))
                return None
            [path] = alike
        return path if path.is_file() else None

    texts = column.cells(rows)
    files = [find(text) for text in texts]
    is_found = np.array([file is not None for file in files], dtype=bool)
    if len(rows) and not is_found.any():
        raise InputError(
            f"{sheet.place(rows[0])}: there is no file '{texts[0][:200]}', nor any other that "
            f"'{column.name}' names for this site. Paths start at {folder}, unless they are absolute."
        )
    if len(lost := rows[~is_found]):
        problems.add(f"lost-{media.item}", sheet.place(lost[0]), len(lost))
    return [file for file in files if file], rows[is_found]
