"""Writing `report.html`, and a sweep's tables and figures, from what the folder holds."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.text import frame_text
from lipfed_flwr.reporting.charts import CHARTS, DPI, VARIED, Chart
from lipfed_flwr.reporting.comparison import AnySweep, are_crowds, distinct
from lipfed_flwr.reporting.joining import joining_frame, joining_table, site_gains
from lipfed_flwr.reporting.page import run_html, sweep_html
from lipfed_flwr.reporting.run_overview import terms_of
from lipfed_flwr.reporting.sites.plots import convergence, heat_map
from lipfed_flwr.reporting.tables import (
    differences_table,
    fairness_table,
    subgroups_table,
    summary_table,
)
from lipfed_flwr.reporting.tuning import trials_frame, trials_table
from lipfed_flwr.storage.run_folder import REPORT
from lipfed_flwr.storage.stored_run import JoinedFolds, StoredRun
from lipfed_flwr.storage.sweep_layout import COMPARISON, FIGURES, TABLES

_SCREEN_DPI = 105


def write_report(result: StoredRun | AnySweep) -> list[str]:
    """Return any notices about the figures, which are in the page too."""
    if isinstance(result, StoredRun):
        write_atomically(result.path / REPORT, _run_page(result))
        return []
    from lipfed_flwr.reporting.figures import font_notices  # a run's report needs no Matplotlib

    _write_tables(result)
    notices, figures = font_notices(result.tested), _write_figures(result)
    judged = [variant for variant in distinct(result.tested) if not variant.is_crowd]
    maps = [(v.name, heat_map(v.subgroups, terms_of(v.first))) for v in judged]
    page = sweep_html(result, *notices, settings=_settings(result), figures=figures, heat_maps=maps)
    write_atomically(result.path / REPORT, page)
    return notices


def _run_page(run: StoredRun) -> str:
    settings = run.settings | {"trained on": run.summary["device"]} | run.summary["versions"]
    return run_html(run, settings=settings, convergence=convergence(run.rounds))


def _settings(sweep: AnySweep) -> dict[str, Any]:
    layout = sweep.layout
    settings = {"methods": ", ".join(layout.methods), "seeds": ", ".join(map(str, layout.seeds))}
    for name in next(iter(layout.settings.values())):
        values = dict.fromkeys(str(table.get(name)) for table in layout.settings.values())
        settings[name] = " | ".join(values)
        for method, tables_by_key in layout.overrides.items():
            if own := dict.fromkeys(str(t[name]) for t in tables_by_key.values() if name in t):
                settings[name] += f"; for {method} {' | '.join(own)}"
    return settings | (sweep.variants[0].first.summary["versions"] if sweep.variants else {})


def _write_tables(sweep: AnySweep) -> None:
    write_atomically(sweep.path / COMPARISON, frame_text(sweep.comparison))
    gains = site_gains(sweep.tested)
    for name, frame, table in (
        ("summary", sweep.summary, summary_table(sweep.tested)),
        ("differences", sweep.differences, differences_table(sweep.paired)),
        ("subgroups", sweep.subgroups, subgroups_table(sweep.tested)),
        ("fairness", sweep.fairness, fairness_table(sweep.tested)),
        ("joining", joining_frame(gains), joining_table(gains)),
        ("trials", trials_frame(sweep.tuning), trials_table(sweep.tuning)),
    ):
        files: dict[str, str] = {}
        if table.rows:
            files = {"csv": frame_text(frame), "md": table.markdown(), "tex": table.latex()}
        _replace(sweep.path / TABLES / name, ["csv", "md", "tex"], files)
    for run in (run for variant in distinct(sweep.variants) for run in variant.runs.values()):
        if isinstance(run, JoinedFolds):
            run.write_tables()


def _write_figures(sweep: AnySweep) -> list[tuple[Chart, str, int]]:
    figures, kinds, variants = [], ["png", "pdf"], sweep.tested
    has_course = any(
        v.first.rounds.dropna(subset="accuracy")["round"].nunique() > 1 for v in variants
    )
    applies = {VARIED: bool(sweep.layout.vary), "convergence": has_course}
    applies |= dict.fromkeys(("discrepancy", "trade-off", "heat-map"), not are_crowds(variants))
    for name, chart in CHARTS.items():
        files = {}
        if variants and applies.get(name, True):
            files = chart.render(variants if name == VARIED else distinct(variants), kinds)
            figures.append(_embedded(chart, files["png"]))
        _replace(sweep.path / FIGURES / name, kinds, files)
    return figures


def _replace(stem: Path, kinds: list[str], files: Mapping[str, str | bytes]) -> None:
    """Write a file of each kind, or remove the outdated one if there is nothing to show."""
    for kind in kinds:
        if kind in files:
            stem.parent.mkdir(exist_ok=True)
            write_atomically(stem.with_suffix(f".{kind}"), files[kind])
        else:
            stem.with_suffix(f".{kind}").unlink(missing_ok=True)


def _embedded(chart: Chart, png: bytes) -> tuple[Chart, str, int]:
    pixels = int.from_bytes(png[16:20])  # the width, in a PNG's header
    return chart, base64.b64encode(png).decode(), pixels * _SCREEN_DPI // DPI
