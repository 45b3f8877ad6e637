"""The `lipfed` command. Each of `COMMANDS` is a module with `add_arguments` and `main`."""

import atexit
import gc
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lipfed_flwr.cli import (
    adapt,
    audit,
    check,
    compare,
    export,
    predict,
    report,
    run,
    setup,
    start,
    tune,
)
from lipfed_flwr.config.flags import Parser
from lipfed_flwr.core.console import print_line
from lipfed_flwr.core.errors import InputError, RunError, file_trouble, suggestion
from lipfed_flwr.core.version import __version__

COMMANDS = {
    "audit": audit,
    "run": run,
    "compare": compare,
    "tune": tune,
    "report": report,
    "predict": predict,
    "export": export,
    "adapt": adapt,
    "setup": setup,
    "check": check,
    "start": start,
}
FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    atexit.register(gc.freeze)  # or Python spends a second on PyTorch's objects as it ends
    gc.set_threshold(100_000)  # by default it goes through them many times as they are imported
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with _own_matplotlib_folder():
            _dispatch(list(sys.argv[1:] if argv is None else argv) or ["--help"])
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


def _dispatch(argv: list[str]) -> None:
    parser = Parser(
        prog="lipfed",
        description="Does a model work equally well for the same kind of people at every "
        "site? Measure it, and narrow the gap.",
    )
    parser.add_argument("--version", action="version", version=f"lipfed-flwr {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        text, usage = module.__doc__, f"lipfed {name} {module.USAGE}"
        command = commands.add_parser(name, help=text, description=text, usage=usage)
        if name == argv[0]:
            module.add_arguments(command, argv[1:])
    if not argv[0].startswith("-") and argv[0] not in COMMANDS:
        raise InputError(f"Unknown command '{argv[0]}'. {suggestion(argv[0], COMMANDS)}")
    parsed, unknown = parser.parse_known_args(argv)
    if unknown:
        raise InputError(
            f"Cannot use '{' '.join(unknown)}' here. Write lists with commas and no spaces, "
            f"and see `lipfed {argv[0]} --help`."
        )
    COMMANDS[argv[0]].main(**vars(parsed))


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
