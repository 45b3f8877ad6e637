"""Adapt a run's model to a new site, without a new federation."""

from typing import Any

import lipfed_flwr
from lipfed_flwr.config.flags import HOW_IT_IS_SAVED, Parser, add_table_flags

USAGE = "RUN --data FILE_OR_FOLDER --out FILE.safetensors"


def add_arguments(parser: Parser, words: list[str]) -> None:
    parser.add_argument("run", metavar="RUN", help="A run's folder.")
    text = "The site's labelled table, or its folder of LABEL/* images."
    parser.add_argument("--data", metavar="PATH", required=True, help=text)
    parser.add_argument("--out", metavar="FILE", required=True, help="A new file for its model.")
    parser.add_argument("--site", metavar="NAME", help="Its name. Unset: taken from the data.")
    add_table_flags(parser, "accept", *HOW_IT_IS_SAVED)
    parser.add_argument("--quiet", action="store_true", help="Print nothing but errors.")


def main(run: str, **options: Any) -> None:
    lipfed_flwr.adapt(run, **options)
