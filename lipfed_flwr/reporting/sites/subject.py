"""One model's analysis, with the user's words for it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from lipfed_flwr.data.layouts import is_positive_clear
from lipfed_flwr.metrics.analysis import Analysis
from lipfed_flwr.metrics.findings import Comparison
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.reporting.sites.pictures import sites_with_reversed_data
from lipfed_flwr.reporting.words import Names, joined
from lipfed_flwr.storage.stored_run import StoredRun


@dataclass(frozen=True)
class Subject:
    analysis: Analysis
    summary: Mapping[str, Any]
    names: Names
    positive: str | None
    """The setting."""

    @classmethod
    def of_run(cls, run: StoredRun, held_out: Analysis | None = None) -> Self:
        """The findings are made anew, since the rules may have changed since the run."""
        analysis = held_out or run.analysis
        summary = run.summary | (run.summary["held_out"] if held_out else {})
        summary |= analysis.finding_rows() | (analysis.crowd.summary() if analysis.crowd else {})
        summary |= {"new_site": {}} if analysis.evidence.shares_test else {}
        return cls(analysis, summary, Names.of_run(run), run.setting("positive"))

    @property
    def layout(self) -> Layout:
        return self.analysis.layout

    @property
    def is_positive_doubtful(self) -> bool:
        """Whether the second label counts as positive only because none was named."""
        return not is_positive_clear(self.layout.labels, self.positive)

    @cached_property
    def reversed(self) -> list[int]:
        named, clients = sites_with_reversed_data(self.summary), enumerate(self.layout.clients)
        return [k for k, name in clients if name in named or k in self.analysis.reversed]

    @property
    def is_all_case_mix(self) -> bool:
        return {cause.name for cause in self.analysis.causes.values()} == {"case-mix"}

    def site(self, client: Any) -> str:
        return self.names.site(self.layout.clients[client])

    def sites(self, clients: Iterable[Any]) -> str:
        return joined([self.site(client) for client in clients])

    def label(self, label: int) -> str:
        return self.names.group(self.layout.labels[label])

    def cases(self, label: int, stratum: int | None = None) -> str:
        if stratum is None:
            return self.names.cases(self.layout.labels[label])
        return self.names.cases(self.layout.groups[label * self.layout.shape[2] + stratum])

    def compared(self, found: Comparison) -> str:
        """Name the cases that a comparison is about."""
        if found.category:
            return f"{self.cases(found.label)} and {' = '.join(found.category)}"
        return f"{self.cases(found.label, found.stratum)} at {self.site(found.client)}"

    def score(self, value: float, digits: int = 6) -> str:
        unit = {"percent": "%", "points": " points", "logit": " (logit)"}
        digits = digits if self.layout.scale.gives_probabilities else 6
        return f"{value:.{digits}g}{unit.get(self.layout.scale.name, '')}"
