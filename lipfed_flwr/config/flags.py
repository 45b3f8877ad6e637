"""The command line's parser, and the flags that `lipfed predict` shares with an exported script."""

import argparse
from typing import Any, NoReturn

from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.sections import TableSettings
from lipfed_flwr.core.errors import InputError

HOW_IT_IS_SAVED = ("columns", "decimal", "date_order", "sheet", "encoding")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def add_table_flags(parser: argparse.ArgumentParser, *names: str) -> None:
    for name in names:
        parser.add_argument(f"--{spelled(name)}", help=TableSettings.model_fields[name].description)


def add_prediction_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="INPUT", help="A table, an image or clip, or a folder of them."
    )
    parser.add_argument("--site", metavar="NAME", help="Use this site's model for every row.")
    parser.add_argument("--keep", metavar="COLUMNS", help="Columns to pass on, such as an ID.")
    add_table_flags(parser, "path_column", "accept", *HOW_IT_IS_SAVED)
