"""Writing `report.html`, and a sweep's tables and figures, from what the folder holds."""

import base64
from pathlib import Path
from typing import Any

import pandas as pd

from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.text import csv_text
from lipfed_flwr.reporting import html, tables
from lipfed_flwr.reporting.comparison import AnySweep, Variant
from lipfed_flwr.reporting.figures import CHARTS, DPI, Chart
from lipfed_flwr.storage.run_folder import REPORT
from lipfed_flwr.storage.stored_run import StoredRun
from lipfed_flwr.storage.sweep_layout import COMPARISON, FIGURES, TABLES

_SCREEN_DPI = 105


def write_report(result: StoredRun | AnySweep) -> None:
    if isinstance(result, StoredRun):
        _write_run_report(result)
    else:
        _write_sweep_report(result)


def _write_run_report(run: StoredRun) -> None:
    figures = []
    if run.rounds["accuracy"].notna().any():
        chart, alone = CHARTS["convergence"], Variant(run.settings["method"], {}, {0: run})
        figures.append(_embedded(chart, chart.render([alone], ["png"])["png"]))
    settings = run.settings | {"trained on": run.summary["device"]} | run.summary["versions"]
    _write_page(run.path, "run_top", html.run_context(run), figures, {}, settings)


def _write_sweep_report(sweep: AnySweep) -> None:
    _write_csv(sweep.path / COMPARISON, sweep.comparison)
    _write_tables(sweep)
    figures = []
    for name, chart in CHARTS.items():
        if not sweep.variants:
            _remove_outdated(sweep.path / FIGURES / name, "png", "pdf")
            continue
        files = chart.render(sweep.variants, ["png", "pdf"])
        (sweep.path / FIGURES).mkdir(exist_ok=True)
        for kind, content in files.items():
            write_atomically(sweep.path / FIGURES / f"{name}.{kind}", content)
        figures.append(_embedded(chart, files["png"]))

    layout = sweep.layout
    settings = {"methods": ", ".join(layout.methods), "seeds": ", ".join(map(str, layout.seeds))}
    for name in next(iter(layout.settings.values())):
        values = dict.fromkeys(str(table.get(name)) for table in layout.settings.values())
        settings[name] = " | ".join(values)
    settings |= sweep.variants[0].first.summary["versions"] if sweep.variants else {}
    heat_maps = {variant.name: html.heat_map(variant.subgroups) for variant in sweep.variants}
    _write_page(sweep.path, "sweep_top", html.sweep_context(sweep), figures, heat_maps, settings)


def _write_tables(sweep: AnySweep) -> None:
    for name, frame, table in (
        ("summary", sweep.summary, tables.summary_table(sweep.variants)),
        ("differences", sweep.differences, tables.differences_table(sweep.paired)),
        ("subgroups", sweep.subgroups, tables.subgroups_table(sweep.variants)),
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


def _write_page(
    folder: Path,
    top: str,
    context: dict[str, Any],
    figures: list[dict[str, Any]],
    heat_maps: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    page = html.render(
        "page", top=top, figures=figures, heat_maps=heat_maps, settings=settings, **context
    )
    write_atomically(folder / REPORT, page)
