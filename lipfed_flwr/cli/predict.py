"""Apply a run's model, and print CSV."""

from typing import Any

from lipfed_flwr.config.flags import Parser, add_prediction_flags
from lipfed_flwr.core.console import print_line
from lipfed_flwr.core.text import frame_text

USAGE = "DIR INPUT"


def add_arguments(parser: Parser, words: list[str]) -> None:
    parser.add_argument("folder", metavar="DIR", help="A run's folder, or a site's model file.")
    add_prediction_flags(parser)


def main(folder: str, source: str, **options: Any) -> None:
    from lipfed_flwr.api.results import load_model  # slow to import

    table = load_model(folder).predict(source, **options).round(6)
    print_line(frame_text(table).removesuffix("\n"))
