"""Where a user's images or clips are: in folders of sites and labels, or as a table lists them."""

from collections import Counter, defaultdict
from functools import cache
from os.path import exists
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from lipfed_flwr.config.sections import DataSettings, TableSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.files import visible_entries
from lipfed_flwr.core.formats import BUNDLES, media_of, refuse_unread
from lipfed_flwr.core.problems import Problem, Problems, confirmed
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.images.pictures import find_images
from lipfed_flwr.data.names import Names, key_of, tidy, vocabulary
from lipfed_flwr.data.splitting import SIDE_NAMES, Side
from lipfed_flwr.data.tables.reading.sheet import Sheet


class SiteFolder(NamedTuple):
    name: str
    files: list[Path]
    labels: Names
    sides: Indices | None
    label_folders: set[str]
    """Empty ones too."""


def lacks_site_folders(root: Path) -> bool:
    """Tell LABEL/* and train/LABEL/* from SITE/LABEL/*."""
    folders = _subfolders(root, Problems()) if root.is_dir() else []
    is_flat = not any(path.is_dir() for folder in folders for path in visible_entries(folder))
    return bool(folders) and (is_flat or {key_of(f.name) for f in folders} <= SIDE_NAMES.keys())


def sites_in_folders(
    settings: DataSettings, only_site: str | None, problems: Problems, console: Console
) -> list[SiteFolder]:
    """Folders whose names differ only in their spelling are one site."""
    root, media = Path(str(settings.data)), media_of(settings)
    if not root.is_dir():
        refuse_unread([root])
        raise InputError(
            f"{root} is not a folder. Lay the {media.item}s out as SITE/LABEL/*, or set path-column if "
            "this is a table that lists them."
        )
    spellings, folders = defaultdict(list), defaultdict(list)
    for site in [root] if only_site else _subfolders(root, problems):
        name = only_site or tidy(site.name)
        spellings[key_of(name)].append(name)
        folders[key_of(name)] += [(name, *found) for found in _label_folders(site, problems)]
    if folders and folders.keys() <= SIDE_NAMES.keys():
        taken = Problem("split-as-sites", facts={"folders": listing(folders)})
        console.warn(*confirmed([taken], settings.accepted))
    sites = []
    for key in console.progress(sorted(folders), f"Listing the sites' {media.item}s"):
        found = [
            (name, side, tidy(folder.name), file)
            for name, side, folder in folders[key]
            for file in find_images(folder, problems, media)
        ]
        # An order that the spelling of the folders does not change.
        found.sort(key=lambda item: (key_of(item[2]), item[3].name))
        names, marks, labels, files = np.array(found, object).reshape(-1, 4).T
        [name] = vocabulary([Counter(names.tolist() or spellings[key])])
        sides = None if set(marks) <= {None} else np.array([side or Side.TRAIN for side in marks])
        label_folders = {tidy(folder.name) for _, _, folder in folders[key]}
        sites.append(SiteFolder(name, list(files), labels, sides, label_folders))
    if not any(site.files for site in sites):
        example = media.item + media.suffixes[0]
        layout = f"{root}/LABEL" if only_site else f"{root}/SITE/LABEL"
        raise InputError(
            f"Found no {media.item}s laid out as {layout}/{example}. Give each site a folder, "
            f"and in it each label. For LABEL/{example} without sites, set num-clients."
        )
    return sites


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
