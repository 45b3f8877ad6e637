"""The command line's parser, with the flags that `lipfed predict` shares with an exported script."""

import argparse
import re
from typing import Any, NoReturn

from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.sections import TableSettings
from lipfed_flwr.core.errors import InputError

HOW_IT_IS_SAVED = ("columns", "decimal", "date_order", "sheet", "encoding")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)
        # Before Python 3.14, argparse takes the values -1e-3 and -999,-99 for flags.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def add_table_flags(self, *names: str) -> None:
        for name in names:
            text = TableSettings.model_fields[name].description
            self.add_argument(f"--{spelled(name)}", metavar="X", help=text)

    def add_prediction_flags(self) -> None:
        text = "A table, an image or clip, or a folder of them."
        self.add_argument("source", metavar="INPUT", help=text)
        self.add_argument("--site", metavar="NAME", help="Use this site's model for every row.")
        self.add_argument("--keep", metavar="COLUMNS", help="Columns to pass on, such as an ID.")
        self.add_table_flags("path_column", "accept", *HOW_IT_IS_SAVED)
