"""A document as plain text."""

import re
import shutil
import textwrap
from collections.abc import Sequence
from pathlib import Path

from rich.cells import cell_len

from lipfed_flwr.reporting.document import Document, Table
from lipfed_flwr.storage.run_folder import REPORT


def as_text(document: Document, folder: Path | None) -> str:
    blocks = [*document.answer, document.picture]
    blocks += (f"Warning: {text}" for text in document.warnings)
    blocks += (block for section in document.sections.values() for block in section)
    parts = [
        table_text(block) if isinstance(block, Table) else _wrapped(block)
        for block in blocks
        if block and isinstance(block, str | Table)
    ]
    if step := document.step:
        parts.append(f"{_wrapped(f'Next step: {step.text}')}\n  {step.command}")
    if folder:
        parts.append(f"Folder: {folder}\nReport: {folder / REPORT}")
    return "\n\n".join(parts)


def table_text(table: Table) -> str:
    """A table that is wider than the terminal is cut into blocks, each with the names."""
    rows = table.rows[: table.most_in_terminal]
    columns = [[*map(str, cells)] for cells in zip(table.header, *rows, strict=True)]
    height = max(len(_title_lines(column)) for column in columns)
    lines = [_padded(each, height, at < table.name_columns) for at, each in enumerate(columns)]
    names = lines[: table.name_columns]
    blocks = [[*names]]
    for column in lines[len(names) :]:
        needed = sum(cell_len(each[0]) + 2 for each in (*blocks[-1], column))
        if needed > _width() and blocks[-1] != names:
            blocks.append([*names])
        blocks[-1].append(column)
    texts = ("\n".join("  ".join(row).rstrip() for row in zip(*b, strict=True)) for b in blocks)
    more = f"\nThe report has all {len(table.rows):,} rows." if len(rows) < len(table.rows) else ""
    return f"{_wrapped(table.caption)}\n".lstrip() + "\n\n".join(texts) + more


def _title_lines(column: Sequence[str]) -> list[str]:
    """A long title breaks over lines, so that it does not widen its column of figures."""
    title, *cells = column
    pieces = re.split("(?<=,) ", title) if "," in title else title.split()
    width = max(12, *map(len, [*pieces, *cells, ""]))
    return textwrap.wrap(title, width, break_on_hyphens=False)


def _padded(column: Sequence[str], height: int, is_name: bool) -> list[str]:
    title = _title_lines(column)
    lines = [""] * (height - len(title)) + title + [" ".join(text.split()) for text in column[1:]]
    width = max(map(cell_len, lines))
    gaps = ((line, " " * (width - cell_len(line))) for line in lines)
    return [line + gap if is_name else gap + line for line, gap in gaps]


def _width() -> int:
    return max(80, shutil.get_terminal_size((120, 24)).columns)


def _wrapped(text: str) -> str:
    return textwrap.fill(text, min(_width(), 100), break_long_words=False, break_on_hyphens=False)
