"""Draw the report of a run or a sweep again."""

import sys
from pathlib import Path

import lipfed_flwr
from lipfed_flwr.config.flags import Parser
from lipfed_flwr.core.console import print_line
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.storage.run_folder import REPORT

USAGE = "DIR"


def add_arguments(parser: Parser, words: list[str]) -> None:
    parser.add_argument("folder", metavar="DIR")


def main(folder: str) -> None:
    from lipfed_flwr.reporting.report import write_report  # slow to import

    result = lipfed_flwr.load(folder)
    if isinstance(result, lipfed_flwr.Audit):
        raise InputError(f"An audit keeps no scores to draw from. Open {Path(folder, REPORT)}.")
    if isinstance(result, lipfed_flwr.SavedSiteModel):
        raise InputError("A site's model file has no report. Name its run's folder.")
    try:
        for notice in write_report(result):
            print_line(f"Warning: {notice}", sys.stderr)
    except OSError as error:
        raise InputError(f"Cannot write in {result.path}: {error.strerror}.") from None
    print_line(str(result.path / REPORT))
