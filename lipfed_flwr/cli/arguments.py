"""The parser, and a flag for every setting."""

import argparse
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic.fields import FieldInfo

from lipfed_flwr.config.fields import choices_of, is_switch, spelled, split_list
from lipfed_flwr.config.flags import Parser
from lipfed_flwr.config.settings import FIELDS


def add_settings(parser: Parser, words: Sequence[str], hidden: Sequence[str] = ()) -> None:
    """Add these last. A user's method is imported only for the help, since that takes seconds."""
    parser.add_argument(
        "file", nargs="?", metavar="FILE.toml", help="A file of settings. Flags override them."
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
    if {"-h", "--help"} & set(words):
        from lipfed_flwr.cli.reference import default_text, sections  # late: it is a script too

        methods = re.findall(r"--methods?[= ]([^-\s]\S*)", " ".join(words))
        for title, fields in sections(split_list(",".join(methods))).items():
            group = parser.add_argument_group(title)
            for name, field in fields.items():
                default = default_text(name, field)
                text = (field.description or "") + (f" Default: {default}." if default else "")
                add_flag(
                    group,
                    name,
                    field,
                    argparse.SUPPRESS if name in hidden else text.replace("%", "%%"),
                )
        return
    for name, field in FIELDS.items():
        add_flag(parser, name, field)
    # Any other flag may be a method's. Resolving the settings checks that.
    for flag in {word.partition("=")[0] for word in words if re.match(r"--\w", word)}:
        with suppress(argparse.ArgumentError):  # it is there already
            parser.add_argument(flag, nargs="?", const=True)


def add_flag(parser: Any, name: str, field: FieldInfo, text: str = "") -> None:
    form: dict[str, Any] = {"metavar": "|".join(choices_of(field)) or "VALUE"}
    if is_switch(field):
        form = {"metavar": "true|false", "nargs": "?", "const": True}
    parser.add_argument(f"--{spelled(name)}", help=text, **form)
