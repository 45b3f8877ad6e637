"""The `lipfed` command."""

from lipfed_flwr.cli.main import main

__all__ = ["main"]
