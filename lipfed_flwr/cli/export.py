"""Write a run's model as ONNX, with a script that predicts without this package."""

from typing import Any

import lipfed_flwr
from lipfed_flwr.config.flags import Parser

USAGE = "RUN --out DIR"


def add_arguments(parser: Parser, words: list[str]) -> None:
    parser.add_argument("run", metavar="RUN", help="A run's folder, or a site's model file.")
    parser.add_argument("--out", metavar="DIR", required=True, help="A new or empty folder.")
    parser.add_argument("--quiet", action="store_true", help="Print nothing but errors.")


def main(run: str, **options: Any) -> None:
    lipfed_flwr.export(run, **options)
