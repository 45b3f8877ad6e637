"""Check a site before a run: its connection, clock, release, key and data."""

import os
from pathlib import Path

from lipfed_flwr.config.flags import Parser
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import RunError

USAGE = "SITE_DIR [--run-config CONFIG]"


def add_arguments(parser: Parser, words: list[str]) -> None:
    parser.add_argument("folder", metavar="SITE_DIR")
    text = "That of the planned run or audit, as for `flwr run`. Shows what would leave the site."
    parser.add_argument("--run-config", metavar="CONFIG", help=text)


def main(folder: str, run_config: str | None = None) -> None:
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
    from lipfed_flwr.deployment.checks import check_site

    if not check_site(Path(folder).expanduser().resolve(), run_config, Console()):
        raise RunError("The site is not ready. Fix what failed, and check again.")
