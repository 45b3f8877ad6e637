"""Compare methods over several seeds."""

import shlex
from typing import TYPE_CHECKING, Any

from lipfed_flwr.api.sweeps.compare import compare
from lipfed_flwr.api.sweeps.layout import DEFAULT_METHODS, DEFAULT_SEEDS
from lipfed_flwr.cli.arguments import add_settings
from lipfed_flwr.config.flags import Parser
from lipfed_flwr.core.errors import RunError

if TYPE_CHECKING:
    from lipfed_flwr.api.results import Sweep

USAGE = "[FILE.toml] [--SETTING VALUE]..."


def add_arguments(parser: Parser, words: list[str]) -> None:
    text = (
        "Repeat it all for each value of a setting. Separate values that are lists with ';'. "
        "Give it again for a grid."
    )
    parser.add_argument("--vary", action="append", metavar="SETTING=X,Y", help=text)
    add_sweep_arguments(parser, words)


def add_sweep_arguments(parser: Parser, words: list[str]) -> None:
    parser.add_argument("--methods", metavar="A,B", help=f"Default: {DEFAULT_METHODS}.")
    parser.add_argument("--seeds", metavar="0,1", help=f"Default: {DEFAULT_SEEDS}.")
    parser.add_argument(
        "--method-settings",
        action="extend",
        nargs="+",
        metavar="METHOD.SETTING=X",
        help="The settings that hold for one method alone.",
    )
    add_settings(parser, words, hidden=("method", "seed"))


def main(file: str | None = None, **options: Any) -> None:
    raise_failures(compare(file, **options))


def raise_failures(sweep: "Sweep") -> None:
    if sweep.failures:
        raise RunError(
            f"{len(sweep.failures)} of the runs failed. To try them again: "
            f"lipfed compare --resume {shlex.quote(str(sweep.path))}"
        )
