"""Apply a run's model, and print CSV."""

from typing import Any

from lipfed_flwr.cli.arguments import Parser
from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import print_line
from lipfed_flwr.core.text import csv_text

USAGE = "DIR INPUT"


def add_arguments(parser: Parser, words: list[str]) -> None:
    parser.add_argument("folder", metavar="DIR", help="A run's folder, or a site's model file.")
    parser.add_argument("source", metavar="INPUT", help="A table, an image or a folder of images.")
    parser.add_argument("--site", metavar="NAME", help="Use this site's model for every row.")
    for name in ("columns", "decimal", "date_order", "sheet"):
        parser.add_argument(f"--{spelled(name)}", help=Settings.model_fields[name].description)


def main(folder: str, source: str, **options: Any) -> None:
    from lipfed_flwr.api.results import load_model  # slow to import

    table = load_model(folder).predict(source, **options).round(6)
    rows: Any = (dict(zip(table, row, strict=True)) for row in table.itertuples(index=False))
    print_line(csv_text(rows, list(table.columns)).removesuffix("\n"))
