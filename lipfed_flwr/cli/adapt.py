"""Adapt a run's model to a new site, without a new federation."""

from typing import Any

import lipfed_flwr
from lipfed_flwr.cli.arguments import Parser
from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.settings import Settings

USAGE = "RUN --data FILE_OR_FOLDER --out FILE.safetensors"


def add_arguments(parser: Parser, words: list[str]) -> None:
    parser.add_argument("run", metavar="RUN", help="A run's folder.")
    text = "The site's labelled table, or its folder of LABEL/* images."
    parser.add_argument("--data", metavar="PATH", required=True, help=text)
    parser.add_argument("--out", metavar="FILE", required=True, help="A new file for its model.")
    parser.add_argument("--site", metavar="NAME", help="Its name. Unset: taken from the data.")
    for name in ("columns", "decimal", "date_order", "sheet"):
        parser.add_argument(f"--{spelled(name)}", help=Settings.model_fields[name].description)
    parser.add_argument("--quiet", action="store_true", help="Print nothing but errors.")


def main(run: str, **options: Any) -> None:
    lipfed_flwr.adapt(run, **options)
