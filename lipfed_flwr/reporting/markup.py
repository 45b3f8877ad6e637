"""A table as Markdown or LaTeX, for a paper."""

import re
from collections.abc import Callable

from tabulate import tabulate

from lipfed_flwr.reporting.document import Cell, Table, Text

_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\^{}", "|": r"\textbar{}"}
    | {"<": "$<$", ">": "$>$", "±": r"$\pm$", "≤": r"$\le$", "≥": r"$\ge$", "≠": r"$\ne$"}
    | {"`": r"\`{}"}
)


def markdown(table: Table) -> str:
    def escaped(cell: Text) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(str(cell).split()))

    return f"{_laid_out(table, 'pipe', escaped, '**{}**')}\n\n{escaped(table.caption)}\n"


def latex(table: Table) -> str:
    """Comments above the table have its caption, and say what its short names stand for."""
    cells = (cell for row in (table.header, *table.rows) for cell in row)
    short = {c: c.short for c in cells if isinstance(c, Cell) and c.short not in ("", c.text)}

    def escaped(cell: Text) -> str:
        text = isinstance(cell, Cell) and cell.short
        text = " ".join((text or str(cell)).translate(_LATEX).split())
        return re.sub(r"^-(?=\d)", "$-$", re.sub("-(?=-)", "-{}", text))

    comments = [table.caption, *(f"{name} is {cell}" for cell, name in short.items())]
    comments.append(
        r"Needs \usepackage{booktabs}. If too wide, use \resizebox{\linewidth}{!}{...}."
    )
    start = "".join(f"% {' '.join(comment.split())}\n" for comment in comments)
    body = _laid_out(table, "latex_raw", escaped, r"\textbf{{{}}}")
    for rule in ("top", "mid", "bottom"):  # tabulate's own booktabs would escape the bold
        body = body.replace("\n\\hline", f"\n\\{rule}rule", 1)
    return f"{start}{body}\n"


def _laid_out(table: Table, style: str, escaped: Callable[[Text], str], bold: str) -> str:
    header, *rows = (
        [bold.format(escaped(c)) if isinstance(c, Cell) and c.is_best else escaped(c) for c in row]
        for row in (table.header, *table.rows)
    )
    sides = ["left" if at < table.name_columns else "right" for at in range(len(header))]
    return tabulate(rows, header, style, disable_numparse=True, colalign=sides)
