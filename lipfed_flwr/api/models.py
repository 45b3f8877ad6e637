"""Which model serves a row: that of its own site, or else the global one."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from lipfed_flwr.config import catalog
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.files import TABLE_FILE
from lipfed_flwr.core.site_model import SiteModel
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Floats, Indices
from lipfed_flwr.data.layouts import positive_index
from lipfed_flwr.data.loading import refuse_new_inputs
from lipfed_flwr.data.names import Names, key_of, tidy
from lipfed_flwr.data.tables.reading.sheet import Sheet
from lipfed_flwr.storage.run_folder import reading
from lipfed_flwr.storage.site_models import SiteModelFile
from lipfed_flwr.training.models import build_model
from lipfed_flwr.training.weights import with_weights

Served = tuple[nn.Module, SiteModel]


@dataclass
class Models:
    """All the models that one call of `predict` can choose from."""

    settings: Settings
    task: Task
    shared: Served | None
    """The global model, if there is one."""
    files: Mapping[str, Path] = field(default_factory=dict)
    """Each site's own model, by the site's name."""
    at_nodes: Iterable[str] = ()
    """The sites whose models are not here."""
    site: str | None = None
    """The site of every row, whatever the input says."""
    usual_site: str = ""
    """The site of a row that names none."""

    def __post_init__(self) -> None:
        refuse_new_inputs(self.settings.dataset)
        self._files = {key_of(name): file for name, file in self.files.items()}
        self._at_nodes = set(map(key_of, self.at_nodes))
        self._has_sites = bool(self._files or self._at_nodes)
        self._loaded: dict[str, Served] = {}
        self._without: Counter[str] = Counter()

    def sites_in_table(self, sheet: Sheet, source: object, column: str | None) -> Names:
        """Return each row's site, from its column or else from the name of a site's own file."""
        rows = np.arange(len(sheet.lines))
        for name in filter(None, (self.settings.client_column, column)):
            if self._has_sites and key_of(name) in sheet.cells:
                return sheet.column(name, "client-column").names(rows)
        table = TABLE_FILE.fullmatch(source.name) if isinstance(source, Path) else None
        return np.full(len(rows), self._first_site([table[1]] if table else []), dtype=object)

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

    @torch.no_grad()
    def apply(
        self, batches: Iterable[Tensor], sites_of: Callable[[slice], Iterable[str]]
    ) -> list[tuple[Floats, Indices]]:
        """Return each batch's probabilities and decisions. `sites_of` names the rows' sites."""
        positive, start, parts = positive_index(self.task.labels, self.settings.positive), 0, []
        for features in batches:
            named = sites_of(slice(start, start := start + len(features)))
            names = np.array([self.site or name or self.usual_site for name in named], dtype=object)
            probabilities = np.empty((len(names), len(self.task.labels)))
            decisions = np.empty(len(names), dtype=np.int64)
            for name in dict.fromkeys(names):
                rows = np.flatnonzero(names == name)
                model, rule = self._serving(name, len(rows))
                logits = model(features[rows] if len(rows) < len(names) else features)
                probabilities[rows] = logits.softmax(dim=1).double().numpy()
                decisions[rows] = rule.decide(logits.numpy(), positive)
            parts.append((probabilities, decisions))
        return parts

    def of_site(self, name: str) -> Served:
        """Return the model of one of the sites in `files`."""
        if (key := key_of(name)) not in self._loaded:
            own = SiteModelFile.read(file := self._files[key]).model
            base = self.shared[0] if self.shared else build_model(self.settings, self.task)
            with reading(file):
                self._loaded[key] = with_weights(base, own.weights).eval(), own
        return self._loaded[key]

    def _serving(self, name: str, rows: int) -> Served:
        if key_of(name) in self._files:
            return self.of_site(name)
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
                f"The model of {listing(names)} is at its node: run `lipfed predict` there, on the "
                "file site-model.safetensors."
            )
        what = f"There is no model for the site {listing(names)}."
        choice = f" To use a site's model, set site to one of: {listing(self.files, most=20)}."
        return (what if names[0] else "The input names no site.") + (choice if self.files else "")
