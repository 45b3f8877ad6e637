"""The `lipfed` command."""

import argparse
import atexit
import gc
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lipfed_flwr.cli.command import Command, page
from lipfed_flwr.cli.deployment import Check, Setup, Start
from lipfed_flwr.cli.results import Adapt, Audit, Export, Predict, Report
from lipfed_flwr.cli.training import Compare, Run, Tune
from lipfed_flwr.config.flags import Parser
from lipfed_flwr.core.console import print_line
from lipfed_flwr.core.errors import InputError, RunError, file_trouble, suggestion
from lipfed_flwr.core.version import __version__

COMMANDS: dict[str, type[Command]] = {
    command.__name__.lower(): command
    for command in (Audit, Run, Compare, Tune, Report, Predict, Export, Adapt, Setup, Check, Start)
}
_ABOUT = (
    "Does a model work equally well for the same kind of people at every site? Measure it, and "
    "narrow the gap.\n\n`lipfed run` needs no data, so start there. Each command has its own --help."
)
FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    atexit.register(gc.freeze)  # or Python spends a second on PyTorch's objects as it ends
    gc.set_threshold(100_000)  # by default it goes through them many times as they are imported
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with _own_matplotlib_folder():
            command, options = parse(list(sys.argv[1:] if argv is None else argv) or ["--help"])
            command.main(**options)
        return 0
    except (InputError, RunError) as error:
        print_line(f"Error: {error}", sys.stderr)
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except KeyboardInterrupt as interrupt:
        print_line(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", [])]), sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except OSError as error:
        print_line(f"Error: lipfed {file_trouble(error)}", sys.stderr)
        return FAILED
    finally:
        signal.signal(signal.SIGTERM, previous)


def parse(argv: Sequence[str]) -> tuple[Command, dict[str, Any]]:
    """Return a command and its arguments. A request for help or for the version exits."""
    name, *words = argv
    if name.startswith("-"):
        _overview().parse_args([name])
    if name not in COMMANDS:
        raise InputError(f"Unknown command '{name}'. {suggestion(name, COMMANDS)}")
    parsed, unknown = (command := COMMANDS[name](words)).parse_known_args(words)
    if flag := next((word for word in unknown if word.startswith("-")), None):
        command.error(f"there is no flag {flag} here")
    if unknown:
        command.error(f"cannot use '{' '.join(unknown)}'. Write lists with commas and no spaces")
    return command, vars(parsed)


def _overview() -> Parser:
    about = page(_ABOUT, [*Run.examples, Audit.examples[0]])
    parser = Parser(prog="lipfed", formatter_class=argparse.RawDescriptionHelpFormatter, **about)
    parser.add_argument("--help-all", action="help", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"lipfed-flwr {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, command in COMMANDS.items():
        commands.add_parser(name, help=(command.__doc__ or "").partition("\n")[0])
    return parser


@contextmanager
def _own_matplotlib_folder() -> Iterator[None]:
    """Keep Matplotlib from writing to the home folder."""
    with tempfile.TemporaryDirectory(prefix="lipfed-", ignore_cleanup_errors=True) as folder:
        os.environ.setdefault("MPLCONFIGDIR", folder)
        try:
            yield
        finally:
            if os.environ["MPLCONFIGDIR"] == folder:
                del os.environ["MPLCONFIGDIR"]
