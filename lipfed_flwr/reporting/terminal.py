"""How results look in a terminal."""

import io
import re
import shutil
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.reporting.comparison import AnySweep
from lipfed_flwr.reporting.overview import Overview
from lipfed_flwr.reporting.run_overview import answer_of, run_overview
from lipfed_flwr.reporting.sites.next_step import NextStep
from lipfed_flwr.reporting.sweep_overview import sweep_overview
from lipfed_flwr.reporting.tables import Table
from lipfed_flwr.storage.run_folder import REPORT
from lipfed_flwr.storage.stored_run import StoredRun

_MAX_ROWS = 60


def audit_text(summary: dict[str, Any], path: Path | None) -> str:
    step = NextStep(**summary["next_step"])
    return _text(Overview("", summary["answer"], summary["warnings"], step=step), path)


def run_text(run: StoredRun) -> str:
    text, answer = _text(run_overview(run), run.path), answer_of(run)
    if not answer or answer.analysis.crowd or not answer.analysis.evidence.tally.count.any():
        return text
    return f"{_tpr_text(answer.analysis.evidence, run.task.groups)}\n\n{text}"


def sweep_text(sweep: AnySweep) -> str:
    return _text(sweep_overview(sweep), sweep.path)


def _text(overview: Overview, path: Path | None) -> str:
    blocks = [
        table_text(table) if len(table.rows) <= _MAX_ROWS else f"{title} (see the report's table)"
        for title, table in overview.tables.items()
        if table.rows
    ]
    warnings = [f"Warning: {text}" for text in overview.warnings]
    blocks += map(_wrapped, [*overview.verdict, *overview.limits, *warnings])
    if step := overview.step:
        blocks.append(f"{_wrapped(f'Next step: {step.text}')}\n  {step.command}")
    if path:
        blocks.append(f"Folder: {path}\nReport: {path / REPORT}")
    return "\n\n".join(blocks)


def _width() -> int:
    return max(80, shutil.get_terminal_size((120, 24)).columns)


def _wrapped(text: str) -> str:
    return textwrap.fill(text, min(_width(), 100), break_long_words=False, break_on_hyphens=False)


def _tpr_text(evidence: Evidence, groups: list[str]) -> str:
    counts, clients = evidence.counts, evidence.layout.clients
    shown = sorted(counts.client_accuracy.argsort()[:_MAX_ROWS])
    caption = "Share of each subgroup that the model gets right (TPR, %)."
    if not counts.judged.all():
        caption += " (n) is too small to judge, and - is empty or hidden."
    if len(shown) < len(clients):
        caption += f" These are the worst {len(shown)} of {len(clients)} clients."

    def cell(k: int, g: int) -> str:
        if not counts.count[k, g]:
            return "-"
        text = f"{100 * counts.correct[k, g] / counts.count[k, g]:.0f}"
        return text if counts.judged[k, g] else f"({text})"

    def overall(k: int) -> str:
        if counts.sizes[k]:
            return f"{100 * counts.client_accuracy[k]:.0f}"
        return "-" if evidence.answered[k] else "missing"

    cells = [[*(cell(k, g) for g in range(len(groups))), overall(k)] for k in shown]
    return grid_text(caption, [clients[k] for k in shown], [*groups, "All"], cells)


def grid_text(caption: str, clients: list[str], groups: list[str], cells: list[list[str]]) -> str:
    """Return a clients-by-groups table, cut into as many blocks as the terminal needs."""
    names = ["Client", *clients]
    pages = [[names]]
    for column in map(list, zip(groups, *cells, strict=True)):
        if sum(_column_width(c) + 2 for c in [*pages[-1], column]) > _width() and pages[-1][1:]:
            pages.append([names])
        pages[-1].append(column)
    blocks: list[str] = []
    for page in pages:
        header, *rows = map(list, zip(*page, strict=True))
        blocks.append(table_text(Table("" if blocks else caption, header, rows)))
    return "\n\n".join(blocks)


def _column_width(column: Sequence[str]) -> int:
    """A long title breaks over lines, so that it does not widen its column of figures."""
    title, *cells = column
    pieces = re.split("(?<=,) ", title) if "," in title else title.split()
    return max(map(len, [" ", *([title] if len(title) <= 10 else pieces), *cells]))


def table_text(table: Table) -> str:
    grid = RichTable(box=None, pad_edge=False)
    for index, title in enumerate(table.header):
        width = _column_width([title, *(row[index] for row in table.rows)])
        lines = "\n".join(textwrap.wrap(title, width, break_on_hyphens=False))
        grid.add_column(Text(lines), justify="left" if index < table.name_columns else "right")
    for row in table.rows:
        grid.add_row(*map(Text, row))
    buffer = io.StringIO()
    Console(file=buffer, width=10_000, color_system=None, force_jupyter=False).print(grid)
    text = "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
    return f"{_wrapped(table.caption)}\n{text}".strip("\n")
