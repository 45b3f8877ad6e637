"""Draw a report again, or join separate runs into one comparison."""

from typing import Any

import lipfed_flwr
from lipfed_flwr.config.flags import Parser

USAGE = "DIR [DIR... --out NEW_DIR]"


def add_arguments(parser: Parser, words: list[str]) -> None:
    parser.add_argument("folders", metavar="DIR", nargs="+", help="A run's or a sweep's folder.")
    text = "Copy the runs into this new folder, and compare them there, seed by seed."
    parser.add_argument("--out", metavar="NEW_DIR", help=text)
    parser.add_argument("--quiet", action="store_true", help="Print nothing but errors.")


def main(folders: list[str], **options: Any) -> None:
    lipfed_flwr.report(*folders, **options)
