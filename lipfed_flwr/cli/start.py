"""Run the server of a deployment, or a site's node, until it is stopped."""

import os
from pathlib import Path

from lipfed_flwr.config.flags import Parser
from lipfed_flwr.core.console import Console

USAGE = "DIR"


def add_arguments(parser: Parser, words: list[str]) -> None:
    parser.add_argument("folder", metavar="DIR", help="The folder `server`, or a site's folder.")


def main(folder: str) -> None:
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
    from lipfed_flwr.deployment.start import start

    start(Path(folder).expanduser().resolve(), Console())
