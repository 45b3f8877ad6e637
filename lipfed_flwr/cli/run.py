"""Train one model in a simulated federation."""

from typing import Any

import lipfed_flwr
from lipfed_flwr.cli.arguments import add_settings
from lipfed_flwr.config.flags import Parser
from lipfed_flwr.core.errors import InputError

USAGE = "[FILE.toml] [--SETTING VALUE]..."


def add_arguments(parser: Parser, words: list[str]) -> None:
    text = "Print what was understood of the data, and train nothing."
    parser.add_argument("--dry-run", action="store_true", help=text)
    parser.add_argument(
        "--save-schema", metavar="FILE", help="A dry run that saves a table's preprocessing."
    )
    add_settings(parser, words)


def main(file: str | None = None, dry_run: bool = False, **options: Any) -> None:
    if not (dry_run or "save_schema" in options):
        lipfed_flwr.run(file, **options)
    elif "resume" in options:
        raise InputError("A dry run cannot resume. Leave out one of the two.")
    else:
        options.pop("quiet", None)
        lipfed_flwr.dry_run(file, **options)
