"""Find where any model serves the same kind of people worse, and why."""

from typing import Any

import lipfed_flwr
from lipfed_flwr.cli.arguments import add_flag
from lipfed_flwr.config.audit import LOCAL
from lipfed_flwr.config.flags import Parser
from lipfed_flwr.config.resolve import fresh_folder
from lipfed_flwr.config.settings import AuditSettings

USAGE = """FILE --label C --client-column C (--score C | --prediction C) [--SETTING VALUE]...
       lipfed audit RUN --data FILE_OR_FOLDER [--SETTING VALUE]..."""
_TEXTS = {
    "label": "The column with the true outcome.",
    "out": "The audit's folder. Unset: a fresh one under ./runs.",
}


def add_arguments(parser: Parser, words: list[str]) -> None:
    text = "A table of a model's outputs, a folder with one per site, or a run's folder."
    parser.add_argument("source", metavar="FILE", help=text)
    parser.add_argument("--data", metavar="PATH", help="With a run: labelled rows or images.")
    parser.add_argument("--site", metavar="NAME", help="With a run: use this site's model.")
    for name in LOCAL:
        field = AuditSettings.model_fields[name]
        default = "" if field.default is None else f" Default: {field.default}."
        add_flag(parser, name, field, _TEXTS.get(name, f"{field.description}{default}"))
    parser.add_argument("--quiet", action="store_true", help="Print nothing but errors.")


def main(source: str, **options: Any) -> None:
    options.setdefault("out", fresh_folder("audit"))
    lipfed_flwr.audit(source, **options)
