"""How results look in a terminal and in a notebook."""

import io
import re
import shutil
import textwrap
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from lipfed_flwr.reporting import html
from lipfed_flwr.reporting.comparison import AnySweep
from lipfed_flwr.reporting.decisions import site_models_table
from lipfed_flwr.reporting.model_page import run_context
from lipfed_flwr.reporting.sites.next_step import NextStep, after_run
from lipfed_flwr.reporting.tables import Table
from lipfed_flwr.reporting.verdict import answer_of, run_verdict
from lipfed_flwr.storage import run_folder as folder
from lipfed_flwr.storage.stored_audit import StoredAudit
from lipfed_flwr.storage.stored_run import StoredRun

_MAX_CLIENTS_PRINTED = 60


def audit_text(audit: StoredAudit) -> str:
    summary = audit.summary
    step = NextStep(**summary["next_step"])
    return _with_ending([], summary["answer"], summary["warnings"], audit.path, step)


def run_text(run: StoredRun) -> str:
    if run.status != "completed":
        return _with_ending([], run_verdict(run), run.summary["warnings"], run.path)
    answer = answer_of(run)
    lines, step = run_verdict(run) + answer.limits(), after_run(answer, run.path, run.settings)
    blocks = [_tpr_text(run), *_if_short(site_models_table(run))]
    return _with_ending(blocks, lines, run.summary["warnings"], run.path, step)


def sweep_text(sweep: AnySweep) -> str:
    context = html.sweep_context(sweep)
    blocks = [
        table_text(context[name]) for name in ("summary", "differences") if context[name].rows
    ]
    blocks += _if_short(context["joining"])
    return _with_ending(blocks, context["verdict"], context["warnings"], sweep.path)


def _if_short(table: Table) -> list[str]:
    """A long table is left to the report."""
    return [table_text(table)] if 0 < len(table.rows) <= _MAX_CLIENTS_PRINTED else []


def run_html(run: StoredRun) -> str:
    return html.render("model", **run_context(run))


def sweep_html(sweep: AnySweep) -> str:
    return html.render("sweep_top", **html.sweep_context(sweep))


def _with_ending(
    blocks: list[str],
    verdict: list[str],
    warnings: list[str],
    path: Path | None,
    step: NextStep | None = None,
) -> str:
    blocks = [*blocks, *map(_wrapped, [*verdict, *(f"Warning: {text}" for text in warnings)])]
    if step:
        blocks.append(f"{_wrapped(f'Next step: {step.text}')}\n  {step.command}")
    if path:
        blocks.append(f"Folder: {path}\nReport: {path / folder.REPORT}")
    return "\n\n".join(blocks)


def _width() -> int:
    return max(80, shutil.get_terminal_size((120, 24)).columns)


def _wrapped(text: str) -> str:
    return textwrap.fill(text, min(_width(), 100), break_long_words=False, break_on_hyphens=False)


def _tpr_text(run: StoredRun) -> str:
    counts, clients, groups = run.counts, run.task.clients, run.task.groups
    shown = sorted(counts.client_accuracy.argsort()[:_MAX_CLIENTS_PRINTED])
    hidden = run.evidence.hidden.reshape(counts.count.shape)
    caption = "Share of each subgroup that the model gets right (TPR, %)."
    if not counts.judged.all():
        caption += " (n) is too small to judge, and - is empty or hidden."
    if len(shown) < len(clients):
        caption += f" These are the worst {len(shown)} of {len(clients)} clients."

    def cell(k: int, g: int) -> str:
        if not counts.count[k, g] or hidden[k, g]:
            return "-"
        text = f"{100 * counts.correct[k, g] / counts.count[k, g]:.0f}"
        return text if counts.judged[k, g] else f"({text})"

    def overall(k: int) -> str:
        if hidden[k].any():
            return "-"
        return f"{100 * counts.client_accuracy[k]:.0f}" if counts.count[k].any() else "missing"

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
