"""Which model serves a row: that of its own site, or else the global one."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.config import catalog
from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.site_model import SiteModel, softmax
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Floats, Indices
from lipfed_flwr.data.names import Names, key_of, tidy
from lipfed_flwr.data.tables.finding import Source, site_name
from lipfed_flwr.data.tables.reading.sheet import Sheet

Served = tuple[Any, SiteModel]


@dataclass
class Serving(ABC):
    """All the models that one prediction can choose from. A subclass loads and runs them."""

    settings: DataSettings
    task: Task
    positive: int
    shared: Served | None
    """The global model, if there is one."""
    own: Mapping[str, Any] = field(default_factory=dict)
    """What `load` makes each site's own model from, by the site's name."""
    at_nodes: Iterable[str] = ()
    """The sites whose models are not here."""
    site: str | None = None
    """The site of every row, whatever the input says."""
    usual_site: str = ""
    """The site of a row that names none."""

    def __post_init__(self) -> None:
        self._own = {key_of(name): stored for name, stored in self.own.items()}
        self._at_nodes = set(map(key_of, self.at_nodes))
        self._has_sites = bool(self._own or self._at_nodes)
        self._loaded: dict[str, Served] = {}
        self._without: Counter[str] = Counter()

    @abstractmethod
    def load(self, stored: Any) -> Served: ...

    @abstractmethod
    def logits(self, model: Any, features: NDArray[np.float32]) -> NDArray[Any]: ...

    def sites_in_table(self, sheet: Sheet, source: Source) -> Names:
        """Return each row's site, from its column or else from the name of a site's own file."""
        rows = np.arange(len(sheet.lines))
        for name in (self.settings.client_column, sheet.settings.client_column):
            if name and sheet.has(name):
                return sheet.column(name, "client-column").names(rows)
        return np.full(len(rows), self._first_site([site_name(source)]), dtype=object)

    def sites_of_images(self, files: list[Path], source: object) -> list[str]:
        """Return the sites that folders name, looking as far up as in SITE/LABEL/FILE."""
        is_public = catalog.DATASETS[self.settings.dataset].is_public  # its sites are only numbers
        if is_public or self.task.is_dealt or not (self._has_sites and isinstance(source, Path)):
            return [""] * len(files)
        return [self._site_of_image(file, source) for file in files]

    def _site_of_image(self, file: Path, source: Path) -> str:
        below = file.relative_to(source).parts[:-1]
        labels = set(map(key_of, self.task.labels))
        if len(below) >= 2 and key_of(below[1]) in labels:
            return tidy(below[0])
        folders = [*below, *reversed(file.absolute().parts[-3:-1])]
        return self._first_site(name for name in folders if key_of(name) not in labels)

    def _first_site(self, names: Iterable[str]) -> str:
        known = set(map(key_of, self.task.clients))
        return next((tidy(name) for name in names if key_of(name) in known), "")

    def apply(self, features: NDArray[np.float32], sites: Names) -> tuple[Floats, Indices]:
        """Return a batch's probabilities and decisions."""
        probabilities = np.empty((len(sites), len(self.task.labels)))
        decisions = np.empty(len(sites), dtype=np.int64)
        for name in dict.fromkeys(sites):
            rows = np.flatnonzero(sites == name)
            model, rule = self._serving(self.site or name or self.usual_site, len(rows))
            logits = self.logits(model, features[rows])
            probabilities[rows], decisions[rows] = (
                softmax(logits),
                rule.decide(logits, self.positive),
            )
        return probabilities, decisions

    def _serving(self, name: str, rows: int) -> Served:
        if (key := key_of(name)) in self._own:
            if key not in self._loaded:
                self._loaded[key] = self.load(self._own[key])
            return self._loaded[key]
        if self.shared is None:
            raise InputError(f"{self._lacking([name])} There is no global model to use instead.")
        self._without[name] += rows
        return self.shared

    def warn(self, console: Console) -> None:
        """Say which rows got the global model, in a run that has site models."""
        if self.site and not self._has_sites:
            console.warn("site has no effect: in this run all sites use the same model.")
        elif self._has_sites:
            kinds: dict[tuple[bool, bool], list[str]] = {}
            for name in self._without:
                kinds.setdefault((not name, key_of(name) in self._at_nodes), []).append(name)
            for names in kinds.values():
                rows = sum(self._without[name] for name in names)
                used = f"The global model was used for {rows:,} {'row' if rows == 1 else 'rows'}."
                console.warn(f"{used} {self._lacking(names)}")

    def _lacking(self, names: list[str]) -> str:
        if key_of(names[0]) in self._at_nodes:
            return (
                f"The model of {listing(names)} is at its node: predict there, with the "
                "file site-model.safetensors."
            )
        what = f"There is no model for the site {listing(names)}."
        choice = f" To use a site's model, set site to one of: {listing(self.own, most=20)}."
        return (what if names[0] else "The input names no site.") + (choice if self.own else "")
