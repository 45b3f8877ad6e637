"""Give each method the same search on validation data, and compare the winners."""

from typing import Any

from lipfed_flwr.api.sweeps.tune import DEFAULT_TRIALS, tune
from lipfed_flwr.cli.compare import add_sweep_arguments, raise_failures
from lipfed_flwr.config.flags import Parser
from lipfed_flwr.config.search import OBJECTIVES

USAGE = "[FILE.toml] [--SETTING VALUE]..."


def add_arguments(parser: Parser, words: list[str]) -> None:
    text = f"For each method. A setting that you give is not searched. Default: {DEFAULT_TRIALS}."
    parser.add_argument("--trials", metavar="N", help=text)
    text = f"What to choose by: {', '.join(OBJECTIVES)}. Default: {OBJECTIVES[0]}."
    parser.add_argument("--objective", metavar="NAME", help=text)
    text = "A trial's score is the mean over these. Default: 100."
    parser.add_argument("--tuning-seeds", metavar="100,101", help=text)
    add_sweep_arguments(parser, words)


def main(file: str | None = None, **options: Any) -> None:
    raise_failures(tune(file, **options))
