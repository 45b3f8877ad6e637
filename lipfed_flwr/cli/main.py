"""The `lipfed` command."""

import argparse
import os
import shlex
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from lipfed_flwr.api.compare import DEFAULT_METHODS, DEFAULT_SEEDS, compare
from lipfed_flwr.api.run import dry_run, run
from lipfed_flwr.cli.reference import default_text
from lipfed_flwr.config.resolve import by_setting_name
from lipfed_flwr.config.settings import Settings, choices_of, section_of, spelled
from lipfed_flwr.core.console import print_line
from lipfed_flwr.core.errors import InputError, RunError, file_trouble, suggestion
from lipfed_flwr.core.version import __version__

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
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


def _dispatch(argv: list[str]) -> int:
    parser, commands = _build_parser()
    if argv and not argv[0].startswith("-") and argv[0] not in commands:
        raise InputError(f"Unknown command '{argv[0]}'. {suggestion(argv[0], commands)}")
    parsed, unknown = parser.parse_known_args(argv or ["--help"])
    options = vars(parsed)
    action = options.pop("action")
    if unknown:
        if flags := [word[2:].partition("=")[0] for word in unknown if word.startswith("--")]:
            by_setting_name({flags[0]: None})  # suggests the nearest setting
        raise InputError(
            f"Cannot use '{' '.join(unknown)}' here. Write lists with commas and no spaces, "
            f"and see `lipfed {argv[0]} --help`."
        )
    code: int = action(**options)
    return code


def _run(file: str | None = None, is_dry: bool = False, **options: Any) -> int:
    if is_dry or "save_schema" in options:
        options.pop("quiet", None)
        if "resume" in options:
            raise InputError("A dry run cannot resume. Leave out one of the two.")
        dry_run(file, **options)
    else:
        run(file, **options)
    return 0


def _compare(file: str | None = None, vary: Sequence[str] = (), **options: Any) -> int:
    if len(vary) > 1:
        raise InputError("Only one setting can be varied. Give --vary once.")
    sweep = compare(file, vary=vary[0] if vary else None, **options)
    if sweep.failures:
        raise RunError(
            f"{len(sweep.failures)} of the runs failed. To try them again: "
            f"lipfed compare --resume {shlex.quote(str(sweep.path))}"
        )
    return 0


def _report(folder: str) -> int:
    from lipfed_flwr.api.sweep_result import load
    from lipfed_flwr.reporting.report import write_report
    from lipfed_flwr.storage.run_folder import REPORT

    result = load(folder)
    try:
        write_report(result)
    except OSError as error:
        raise InputError(f"Cannot write in {result.path}: {error.strerror}.") from None
    print_line(str(result.path / REPORT))
    return 0


def _predict(folder: str, source: str, **options: Any) -> int:
    from lipfed_flwr.api.sweep_result import Sweep, load
    from lipfed_flwr.core.text import csv_text

    result = load(folder)
    if isinstance(result, Sweep):
        example = result.path / next(result.layout.slots()).folder
        raise InputError(f"{result.path} is a sweep. Name one of its runs, such as {example}.")
    table = result.predict(source, **options).round(6)
    rows: Any = (dict(zip(table, row, strict=True)) for row in table.itertuples(index=False))
    print_line(csv_text(rows, list(table.columns)).removesuffix("\n"))
    return 0


def _build_parser() -> tuple[_Parser, list[str]]:
    parser = _Parser(
        prog="lipfed",
        description="Does a federated model work equally well for the same kind of people at every "
        "site? Measure it, and narrow the gap.",
    )
    parser.add_argument("--version", action="version", version=f"lipfed-flwr {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Any, text: str, usage: str) -> argparse.ArgumentParser:
        usage = f"lipfed {name} {usage}"
        subparser = commands.add_parser(name, help=text, description=text, usage=usage)
        subparser.set_defaults(action=action)
        return subparser

    usage = "[FILE.toml] [--SETTING VALUE]..."
    single = command("run", _run, "Train one model on Flower's Ray engine.", usage)
    single.add_argument(
        "--dry-run",
        dest="is_dry",
        action="store_true",
        help="Print what was understood of the data, and train nothing.",
    )
    single.add_argument(
        "--save-schema", metavar="FILE", help="A dry run that saves a table's preprocessing."
    )
    _add_settings(single)

    sweep = command("compare", _compare, "Compare methods over several seeds.", usage)
    sweep.add_argument("--methods", metavar="A,B", help=f"Default: {DEFAULT_METHODS}.")
    sweep.add_argument("--seeds", metavar="0,1", help=f"Default: {DEFAULT_SEEDS}.")
    sweep.add_argument(
        "--vary",
        action="append",
        metavar="SETTING=X,Y",
        help="Repeat it all for each value of one setting. Part values that are lists with ';'.",
    )
    _add_settings(sweep, hidden=("method", "seed"))

    report = command("report", _report, "Draw the report of a run or a sweep again.", "DIR")
    report.add_argument("folder", metavar="DIR")

    predict = command("predict", _predict, "Apply a run's model, and print CSV.", "DIR INPUT")
    predict.add_argument("folder", metavar="DIR")
    predict.add_argument("source", metavar="INPUT", help="A table, an image or a folder of images.")
    for name in ("columns", "decimal", "date_order", "sheet"):
        predict.add_argument(f"--{spelled(name)}", help=Settings.model_fields[name].description)
    return parser, list(commands.choices)


def _add_settings(parser: argparse.ArgumentParser, hidden: Sequence[str] = ()) -> None:
    parser.add_argument(
        "file", nargs="?", metavar="FILE.toml", help="Settings. Flags override them."
    )
    parser.add_argument("--quiet", action="store_true", help="Print nothing but errors.")
    parser.add_argument(
        "--resume",
        nargs="?",
        const=True,
        metavar="DIR",
        help="Continue what DIR holds, with its own settings and perhaps more rounds. Without DIR, "
        "continue in --out, or start there if it is empty.",
    )
    fields = Settings.model_fields
    titles = dict.fromkeys(section_of(field) for field in fields.values())
    groups = {title: parser.add_argument_group(title) for title in titles}
    for name, field in fields.items():
        default = default_text(name)
        text = f"{field.description} Default: {default}." if default else str(field.description)
        form: dict[str, Any] = {"metavar": "|".join(choices_of(field)) or "VALUE"}
        if field.annotation is bool:
            form = {"metavar": "true|false", "nargs": "?", "const": True}
        shown = argparse.SUPPRESS if name in hidden else text.replace("%", "%%")
        groups[section_of(field)].add_argument(f"--{spelled(name)}", help=shown, **form)
