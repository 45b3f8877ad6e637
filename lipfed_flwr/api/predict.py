"""Applying a run's models to new rows or files, with its preprocessing. An export carries this."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from lipfed_flwr.config.catalog import DATASETS
from lipfed_flwr.config.importing import name_of
from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.files import TABLE_FILE
from lipfed_flwr.core.formats import media_of
from lipfed_flwr.core.problems import Problems, confirmed
from lipfed_flwr.core.site_model import SiteModel, softmax
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Floats, Indices
from lipfed_flwr.data.clips import MAX_SECONDS
from lipfed_flwr.data.examples import Features
from lipfed_flwr.data.images.pictures import find_images, read_image, with_channels
from lipfed_flwr.data.images.scale import compare_new_images
from lipfed_flwr.data.images.sources import listed_files
from lipfed_flwr.data.names import Names, key_of, tidy
from lipfed_flwr.data.tables.encoding import check_new_rows, encode
from lipfed_flwr.data.tables.finding import Source, as_source, is_folder, read_table, site_name
from lipfed_flwr.data.tables.reading.sheet import Sheet
from lipfed_flwr.data.tables.site import rows_with_text, texts_in
from lipfed_flwr.data.text.examples import Texts

if TYPE_CHECKING:
    from lipfed_flwr.data.datasets.items import Items

_INPUTS_IN_A_BATCH, _FEATURES_IN_A_BATCH = 128, 2**20
Served = tuple[Any, SiteModel]
"""A model, and the rule by which its logits become decisions."""
_Batches = Iterator[tuple[Indices, Features]]
"""The numbers of some inputs, and their features."""


@dataclass
class Predictor:
    """Gives each input to the model of its own site, or else to the global one.

    The methods `of_...` return a table of outputs, with a row for each input that could be read.
    """

    settings: DataSettings
    task: Task
    positive: int
    console: Console
    logits: Callable[[Any, Features], Any]
    """Runs a model on a batch."""
    shared: Served | None
    """The global model, if there is one."""
    own: Mapping[str, Callable[[], Served]]
    """What loads each site's own model, by the site's name."""
    at_nodes: Collection[str] = ()
    """The sites whose models are not here."""
    usual_site: str = ""
    """The site of an input that names none."""
    site: str | None = None
    """The site of every input, whatever it says."""
    sketch: Callable[[Features], Indices] | None = None
    """If set, the outputs also have the columns `checksum` and `gaps`."""

    def __post_init__(self) -> None:
        self.problems = Problems()
        self.score_names = [f"p({label})" for label in self.task.labels]
        self._own = {key_of(name): cache(load) for name, load in self.own.items()}
        self._rows_without_own: Counter[str] = Counter()
        self._cut_offs: dict[str, float] = {}

    def predict(self, given: Any, keep: Sequence[str]) -> pd.DataFrame:
        """Return each input's place, its columns in `keep`, the prediction and the probabilities."""
        source = self.source_of(given)
        if not isinstance(source, str) and (sheet := self._sheet(source, keep)):
            table = self._with_kept(keep, sheet, source)
        elif keep:
            what = "a function" if isinstance(source, str) else "a folder"
            raise InputError(
                f"keep passes on a table's columns, and {what} has none. Leave it out."
            )
        elif isinstance(source, str):
            table, _ = self.of_function(source, self.settings, labelled=False)
            table = table if table["site"][0] else table.drop(columns="site")
        else:
            table = self.of_files(Path(given).expanduser())
        self.warn()
        if any(cut_off != 0.5 for cut_off in self._cut_offs.values()):
            each = (
                f"{p:.3g} at {site}" if site else f"{p:.3g}" for site, p in self._cut_offs.items()
            )
            label = self.task.labels[self.positive]
            self.console.say(
                f"'{label}' is predicted from a probability of {listing(each, most=20)}."
            )
        return table

    def source_of(self, given: Any) -> Source | str:
        """Return a table or a path or, after a run on a dataset function, another function's name."""
        if not DATASETS[self.settings.dataset].is_function:
            return as_source(given)
        name = name_of(given)
        if not isinstance(name, str) or ":" not in name or Path(name).exists():
            raise InputError(
                f"The run's data came from {self.settings.dataset}, and only that code knows how to "
                "prepare an input. Give a function that returns the new items in the same form, as "
                "package.module:function."
            )
        return name

    def _sheet(self, source: Source, keep: Sequence[str]) -> Sheet | None:
        """Return the input as a table of features or of file names, or None if it is such files."""
        schema, settings = self.task.table, self.settings
        if not schema and isinstance(source, Path) and not TABLE_FILE.fullmatch(source.name):
            return None
        if not (schema or settings.path_column):
            raise InputError(
                f"This model takes {media_of(settings).item}s. Pass one or a folder of them, or set "
                "path-column to this table's column of file names."
            )
        if is_folder(source):
            raise InputError(f"{source} is a folder. This model takes one table file at a time.")
        needed = schema.used_columns if schema else [settings.path_column]
        return read_table(source, settings, [*needed, settings.text_column, *keep], self.problems)

    def _with_kept(self, keep: Sequence[str], sheet: Sheet, source: Source) -> pd.DataFrame:
        """Pass on a DataFrame's own values and index, or a file's cells as they were typed."""
        columns = [sheet.column(name, "keep") for name in keep]
        frame = source if isinstance(source, pd.DataFrame) else pd.DataFrame()
        names = [tidy(str(name)) for name in frame.columns]
        kept: dict[str, Any] = {}
        for column in columns:
            if column.name in names:
                kept[column.name] = frame.iloc[:, names.index(column.name)].array
            else:  # the reader marks the numbers of workbooks and Parquet files with e0
                texts = pd.Series(column.texts).str.replace(r"^(-?\d+\.\d+)e0$", r"\1", regex=True)
                kept[column.name] = texts.to_numpy(object)[column.codes]
        table = self.of_table(sheet, source)
        for place, (name, values) in enumerate(kept.items(), start=1):
            table.insert(place, f"input {name}" if name in table else name, values[table.index])
        return table.set_axis(frame.index[table.index]) if frame is source else table

    def of_table(self, sheet: Sheet, source: Source) -> pd.DataFrame:
        """The index has the numbers of the sheet's rows."""
        task, rows = self.task, np.arange(len(sheet.lines))
        sheet.respell(task.table.spellings if task.table else {})
        sites = self._sites_of_rows(sheet, source)
        if task.text:
            rows = rows_with_text(sheet, rows)
            texts = Texts(texts_in(sheet, rows), task, self.settings, are_cached=False)
            batches = self._by_site(texts.features, sites[rows], _INPUTS_IN_A_BATCH)
            places = {"row": sheet.lines[rows]}
        elif task.table:
            members = {str(k): rows[at] for k, at in pd.Series(rows).groupby(sites).indices.items()}
            found = check_new_rows(sheet, members, task)
            self.console.warn(*confirmed(found, self.settings.accepted))
            size = _FEATURES_IN_A_BATCH // task.table.width
            batches = self._by_site(encode(sheet, rows, task.table).features, sites, size)
            places = {"row": sheet.lines}
        else:
            base = source.parent if isinstance(source, Path) else Path()
            files, rows = listed_files(sheet, rows, base, sheet.settings, self.problems)
            batches = self._read(files)
            places = {"file": np.array([*map(str, files)], object)}
        return self._outputs(pd.DataFrame(places, rows), sites[rows], batches, sheet.source)

    def of_files(self, path: Path) -> pd.DataFrame:
        """`path` is an image or a clip, or a folder of them."""
        media = media_of(self.settings)
        files = find_images(path, self.problems, media) if path.is_dir() else [path]
        sites = np.array([self._site_of_file(file, path) for file in files], object)
        places = pd.DataFrame({"file": np.array([*map(str, files)], object)})
        return self._outputs(places, sites, self._read(files), path).reset_index(drop=True)

    def of_function(
        self, function: str, settings: DataSettings, labelled: bool
    ) -> tuple[pd.DataFrame, "Items"]:
        from lipfed_flwr.data.datasets.function import new_items  # these import PyTorch
        from lipfed_flwr.data.datasets.items import named_keys

        ignored = named_keys(self.settings)
        items, sites = new_items(function, self.task, settings, self.console, labelled, ignored)
        places = pd.DataFrame({"site": sites, "item": pd.Series(sites).groupby(sites).cumcount()})
        batches = self._by_site(lambda at: _scaled(items.features[at]), sites, _INPUTS_IN_A_BATCH)
        return self._outputs(places, sites, batches, function), items

    def _sites_of_rows(self, sheet: Sheet, source: Source) -> Names:
        """Return each row's site, from its column or else from the name of a site's own file."""
        rows = np.arange(len(sheet.lines))
        for name in (self.settings.client_column, sheet.settings.client_column):
            if name and sheet.has(name):
                return sheet.column(name, "client-column").names(rows)
        return np.full(len(rows), self._first_site([site_name(source)]) or self.usual_site, object)

    def _site_of_file(self, file: Path, source: Path) -> str:
        """Return the site that a folder names, looking as far up as in SITE/LABEL/FILE."""
        are_numbers = DATASETS[self.settings.dataset].is_public or self.task.is_dealt
        if are_numbers or not (self.own or self.at_nodes):
            return ""
        below, labels = file.relative_to(source).parts[:-1], set(map(key_of, self.task.labels))
        if len(below) >= 2 and key_of(below[1]) in labels:
            return tidy(below[0])
        folders = [*below, *reversed(file.absolute().parts[-3:-1])]
        return self._first_site(name for name in folders if key_of(name) not in labels)

    def _first_site(self, names: Iterable[str]) -> str:
        known = set(map(key_of, self.task.clients))
        return next((tidy(name) for name in names if key_of(name) in known), "")

    def _by_site(
        self, features: Callable[[Indices], Features], sites: Names, size: int
    ) -> _Batches:
        """A site's rows go together, so that few batches need several models."""
        rows = np.argsort(pd.factorize(sites)[0], kind="stable")
        for start in self.console.progress(range(0, len(rows), size), "Predicting batches"):
            at = rows[start : start + size]
            yield at, features(at)

    def _read(self, files: list[Path]) -> _Batches:
        task, media, ranges = self.task, media_of(self.settings), []
        left = enumerate(self.console.progress(files, f"Predicting {media.item}s"))
        while part := list(islice(left, _INPUTS_IN_A_BATCH)):
            pixels = {}
            for at, file in part:
                if not (picture := read_image(file, task.input_shape[1], task.pixel_range, media)):
                    self.problems.add(f"broken-{media.item}", file)
                    continue
                pixels[at] = with_channels(picture.pixels, task.input_shape[0])
                ranges.append(picture.values)
                if picture.is_cut:
                    self.problems.add("long-clip", file, most=str(MAX_SECONDS))
            if pixels:
                yield np.array([*pixels]), _scaled(np.stack([*pixels.values()]))
        found = compare_new_images(ranges, task.pixel_range)
        self.console.warn(*confirmed(found, self.settings.accepted))

    def _outputs(
        self, table: pd.DataFrame, sites: Names, batches: _Batches, source: object
    ) -> pd.DataFrame:
        """Add the outputs to a table that says where each input is from."""
        scores = np.empty((len(table), len(self.task.labels)))
        decisions = np.full(len(table), -1)  # for an input that cannot be read
        sketches = np.zeros((len(table), 2), np.int64)
        for at, features in batches:
            if self.sketch:
                sketches[at] = self.sketch(features)
            scores[at], decisions[at] = self.apply(features, sites[at])
        if (decisions < 0).all():
            item = "text" if self.task.text else media_of(self.settings).item
            raise InputError(
                f"{source} holds no {item} that can be read. This model takes {item}s."
            )
        table["prediction"] = np.array(self.task.labels, object)[decisions]
        if self.sketch:
            table[["checksum", "gaps"]] = sketches
        return table.join(pd.DataFrame(scores, table.index, self.score_names))[decisions >= 0]

    def apply(self, features: Features, sites: Names) -> tuple[Floats, Indices]:
        """Return a batch's probabilities and decisions."""
        scores = np.empty((len(sites), len(self.task.labels)))
        decisions = np.empty(len(sites), np.int64)
        for name in dict.fromkeys(sites):
            rows = np.flatnonzero(sites == name)
            model, rule = self._serving(site := self.site or name or self.usual_site, len(rows))
            if len(self.task.labels) == 2:
                self._cut_offs[site if self.own else ""] = rule.cut_off(self.positive)
            logits = self.logits(model, features[rows])
            scores[rows], decisions[rows] = softmax(logits), rule.decide(logits, self.positive)
        return scores, decisions

    def _serving(self, site: str, rows: int) -> Served:
        if load := self._own.get(key_of(site)):
            return load()
        if self.shared is None:
            raise InputError(f"{self._lacking([site])} There is no global model to use instead.")
        self._rows_without_own[site] += rows
        return self.shared

    def warn(self) -> None:
        """Tell the input's problems and, in a run with site models, what got the global one."""
        self.problems.tell(self.console.warn)
        if not (self.own or self.at_nodes):
            if self.site:
                self.console.warn("site has no effect: in this run all sites use the same model.")
            return
        kinds: dict[tuple[bool, bool], list[str]] = {}
        for name in self._rows_without_own:
            kinds.setdefault((not name, self._is_at_node(name)), []).append(name)
        for names in kinds.values():
            rows = sum(self._rows_without_own[name] for name in names)
            used = f"The global model was used for {rows:,} {'row' if rows == 1 else 'rows'}."
            self.console.warn(f"{used} {self._lacking(names)}")

    def _is_at_node(self, site: str) -> bool:
        return key_of(site) in map(key_of, self.at_nodes)

    def _lacking(self, names: list[str]) -> str:
        if self._is_at_node(names[0]):
            return (
                f"The model of {listing(names)} is at its node: predict there, with the "
                "file site-model.safetensors."
            )
        what = f"There is no model for the site {listing(names)}."
        choice = f" To use a site's model, set site to one of: {listing(self.own, most=20)}."
        return (what if names[0] else "The input names no site.") + (choice if self.own else "")


def _scaled(values: Any) -> Any:
    """Bytes are pixels."""
    return values / np.float32(255) if values.dtype == np.uint8 else values
