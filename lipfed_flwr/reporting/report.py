"""Writing `report.html`, and a sweep's tables and figures, from what the folder holds."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.text import frame_text
from lipfed_flwr.reporting import tables
from lipfed_flwr.reporting.comparison import AnySweep, are_crowds, distinct
from lipfed_flwr.reporting.document import Image
from lipfed_flwr.reporting.joining import joining_frame, joining_table, site_gains
from lipfed_flwr.reporting.page import as_html
from lipfed_flwr.reporting.run import run_document
from lipfed_flwr.reporting.sweep import sweep_document
from lipfed_flwr.reporting.tuning import trials_frame, trials_table
from lipfed_flwr.reporting.verdict import caveats
from lipfed_flwr.storage.run_folder import REPORT
from lipfed_flwr.storage.stored_run import JoinedFolds, StoredRun
from lipfed_flwr.storage.sweep_layout import COMPARISON, FIGURES, TABLES


def write_report(result: StoredRun | AnySweep) -> list[str]:
    """Return any notices about the figures, which are in the page too."""
    if isinstance(result, StoredRun):
        notices, document = list[str](), run_document(result)
    else:
        _write_tables(result)
        notices, figures = _write_figures(result)
        document = sweep_document(result, notices, figures)
    write_atomically(result.path / REPORT, as_html(document, is_whole=True))
    return notices


def _write_tables(sweep: AnySweep) -> None:
    from lipfed_flwr.reporting.markup import latex, markdown  # a run's report needs no tabulate

    write_atomically(sweep.path / COMPARISON, frame_text(sweep.comparison))
    gains, notes = site_gains(sweep.tested), [*caveats(sweep.tested)]
    for name, frame, table in (
        ("summary", sweep.summary, tables.summary_table(sweep)),
        ("differences", sweep.differences, tables.differences_table(sweep)),
        ("subgroups", sweep.subgroups, tables.subgroups_table(sweep)),
        ("fairness", sweep.fairness, tables.fairness_table(sweep)),
        ("joining", joining_frame(gains), joining_table(gains)),
        ("trials", trials_frame(sweep.tuning), sweep.tuning and trials_table(sweep.tuning)),
    ):
        files = {}
        if table:
            table = replace(table, caption=" ".join([table.caption, *notes * (name != "trials")]))
            files = {"csv": frame_text(frame), "md": markdown(table), "tex": latex(table)}
        _replace(sweep.path / TABLES / name, ["csv", "md", "tex"], files)
    for run in (run for variant in distinct(sweep.variants) for run in variant.runs.values()):
        if isinstance(run, JoinedFolds):
            run.write_tables()


def _write_figures(sweep: AnySweep) -> tuple[list[str], list[Image]]:
    from lipfed_flwr.reporting import figures  # nor Matplotlib, which is slow to import

    images, variants = [], sweep.tested
    scored = (variant.first.rounds.dropna(subset="accuracy")["round"] for variant in variants)
    applies = {"varied": any(variant.varied for variant in variants)}
    applies["convergence"] = any(rounds.nunique() > 1 for rounds in scored)
    applies |= dict.fromkeys(("discrepancy", "trade-off", "heat-map"), not are_crowds(variants))
    for name, (draw, caption) in figures.CHARTS.items():
        files = {}
        if variants and applies.get(name, True):
            files = figures.rendered(draw, variants if name == "varied" else distinct(variants))
            images.append(Image(caption, files["png"]))
        _replace(sweep.path / FIGURES / name, ["png", "pdf"], files)
    return figures.font_notices(variants), images


def _replace(stem: Path, kinds: list[str], files: Mapping[str, str | bytes]) -> None:
    """Write a file of each kind, or remove the outdated one if there is nothing to show."""
    for kind in kinds:
        if kind in files:
            stem.parent.mkdir(exist_ok=True)
            write_atomically(stem.with_suffix(f".{kind}"), files[kind])
        else:
            stem.with_suffix(f".{kind}").unlink(missing_ok=True)
