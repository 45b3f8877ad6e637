"""Draw the report of a run or a sweep again."""

import lipfed_flwr
from lipfed_flwr.cli.arguments import Parser
from lipfed_flwr.core.console import print_line
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.storage.run_folder import REPORT

USAGE = "DIR"


def add_arguments(parser: Parser, words: list[str]) -> None:
    parser.add_argument("folder", metavar="DIR")


def main(folder: str) -> None:
    from lipfed_flwr.reporting.report import write_report  # slow to import

    result = lipfed_flwr.load(folder)
    try:
        write_report(result)
    except OSError as error:
        raise InputError(f"Cannot write in {result.path}: {error.strerror}.") from None
    print_line(str(result.path / REPORT))
