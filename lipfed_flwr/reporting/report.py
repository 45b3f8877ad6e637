"""Writing `report.html`, and a sweep's tables and figures, from what the folder holds."""

import base64
from pathlib import Path
from typing import Any

import pandas as pd

from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.text import csv_text
from lipfed_flwr.reporting import html, tables
from lipfed_flwr.reporting.comparison import AnySweep, Variant, distinct
from lipfed_flwr.reporting.figures import CHARTS, DPI, VARIED, Chart, font_notices
from lipfed_flwr.reporting.joining import joining_frame, site_gains
from lipfed_flwr.reporting.model_page import run_context
from lipfed_flwr.reporting.tuning import trials_frame
from lipfed_flwr.reporting.verdict import terms_of
from lipfed_flwr.storage.joined_folds import JoinedFolds
from lipfed_flwr.storage.run_folder import REPORT
from lipfed_flwr.storage.stored_run import StoredRun
from lipfed_flwr.storage.sweep_layout import COMPARISON, FIGURES, TABLES

_SCREEN_DPI = 105


def write_report(result: StoredRun | AnySweep) -> list[str]:
    """Return any notices about the figures, which are in the page too."""
    if isinstance(result, StoredRun):
        _write_run_report(result)
        return []
    notices = font_notices(result.variants)
    _write_sweep_report(result, notices)
    return notices


def _write_run_report(run: StoredRun) -> None:
    figures = []
    if run.rounds["accuracy"].notna().any():
        chart, alone = CHARTS["convergence"], Variant(run.settings["method"], {}, {0: run})
        figures.append(_embedded(chart, chart.render([alone], ["png"])["png"]))
    settings = run.settings | {"trained on": run.summary["device"]} | run.summary["versions"]
    page = html.render("page", top="model", settings=settings, figures=figures, **run_context(run))
    write_atomically(run.path / REPORT, page)


def _write_sweep_report(sweep: AnySweep, notices: list[str]) -> None:
    context = html.sweep_context(sweep)
    _write_csv(sweep.path / COMPARISON, sweep.comparison)
    _write_tables(sweep, context)
    variants = distinct(sweep.variants)
    for run in (run for variant in variants for run in variant.runs.values()):
        if isinstance(run, JoinedFolds):
            run.write_tables()
    figures = []
    for name, chart in CHARTS.items():
        if not variants or (name == VARIED and not sweep.layout.vary):
            _remove_outdated(sweep.path / FIGURES / name, "png", "pdf")
            continue
        files = chart.render(sweep.variants if name == VARIED else variants, ["png", "pdf"])
        (sweep.path / FIGURES).mkdir(exist_ok=True)
        for kind, content in files.items():
            write_atomically(sweep.path / FIGURES / f"{name}.{kind}", content)
        figures.append(_embedded(chart, files["png"]))

    layout = sweep.layout
    settings = {"methods": ", ".join(layout.methods), "seeds": ", ".join(map(str, layout.seeds))}
    for name in next(iter(layout.settings.values())):
        values = dict.fromkeys(str(table.get(name)) for table in layout.settings.values())
        settings[name] = " | ".join(values)
        for method, tables_by_key in layout.overrides.items():
            if own := dict.fromkeys(str(t[name]) for t in tables_by_key.values() if name in t):
                settings[name] += f"; for {method} {' | '.join(own)}"
    settings |= sweep.variants[0].first.summary["versions"] if sweep.variants else {}
    heat_maps = {v.name: html.heat_map(v.subgroups, terms_of(v.first)) for v in variants}
    context["warnings"] += notices
    context |= {"settings": settings, "figures": figures, "heat_maps": heat_maps}
    write_atomically(sweep.path / REPORT, html.render("page", top="sweep_top", **context))


def _write_tables(sweep: AnySweep, context: dict[str, Any]) -> None:
    for name, frame, table in (
        ("summary", sweep.summary, context["summary"]),
        ("differences", sweep.differences, context["differences"]),
        ("subgroups", sweep.subgroups, tables.subgroups_table(sweep.variants)),
        ("joining", joining_frame(site_gains(sweep.variants)), context["joining"]),
        ("trials", trials_frame(sweep.tuning), context["trials"]),
    ):
        if table.rows:
            (sweep.path / TABLES).mkdir(exist_ok=True)
            _write_csv(sweep.path / TABLES / f"{name}.csv", frame)
            write_atomically(sweep.path / TABLES / f"{name}.md", table.markdown())
            write_atomically(sweep.path / TABLES / f"{name}.tex", table.latex())
        else:
            _remove_outdated(sweep.path / TABLES / name, "csv", "md", "tex")


def _remove_outdated(stem: Path, *kinds: str) -> None:
    for kind in kinds:
        stem.with_suffix(f".{kind}").unlink(missing_ok=True)


def _write_csv(path: Path, frame: pd.DataFrame) -> None:
    rows: Any = frame.to_dict("records")
    write_atomically(path, csv_text(rows, list(frame.columns)))


def _embedded(chart: Chart, png: bytes) -> dict[str, Any]:
    pixels = int.from_bytes(png[16:20])  # the width, in a PNG's header
    return {
        "title": chart.title,
        "caption": chart.caption,
        "png": base64.b64encode(png).decode(),
        "width": pixels * _SCREEN_DPI // DPI,
    }
