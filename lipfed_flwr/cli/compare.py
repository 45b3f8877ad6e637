"""Compare methods over several seeds."""

import shlex
from collections.abc import Sequence
from typing import Any

from lipfed_flwr.api.compare import DEFAULT_METHODS, DEFAULT_SEEDS, compare
from lipfed_flwr.cli.arguments import Parser, add_settings
from lipfed_flwr.core.errors import InputError, RunError

USAGE = "[FILE.toml] [--SETTING VALUE]..."


def add_arguments(parser: Parser, words: list[str]) -> None:
    parser.add_argument("--methods", metavar="A,B", help=f"Default: {DEFAULT_METHODS}.")
    parser.add_argument("--seeds", metavar="0,1", help=f"Default: {DEFAULT_SEEDS}.")
    text = "Repeat it all for each value of one setting. Separate values that are lists with ';'."
    parser.add_argument("--vary", action="append", metavar="SETTING=X,Y", help=text)
    add_settings(parser, words, hidden=("method", "seed"))


def main(file: str | None = None, vary: Sequence[str] = (), **options: Any) -> None:
    if len(vary) > 1:
        raise InputError("Only one setting can be varied. Give --vary once.")
    sweep = compare(file, vary=vary[0] if vary else None, **options)
    if sweep.failures:
        raise RunError(
            f"{len(sweep.failures)} of the runs failed. To try them again: "
            f"lipfed compare --resume {shlex.quote(str(sweep.path))}"
        )
