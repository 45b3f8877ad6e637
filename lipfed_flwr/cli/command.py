"""What all commands share: the form of their help, and a flag for each of their settings."""

import argparse
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence

from pydantic.fields import FieldInfo

from lipfed_flwr.config import catalog, sections
from lipfed_flwr.config.fields import choices_of, is_switch, plain, spelled
from lipfed_flwr.config.flags import Parser
from lipfed_flwr.config.resolve import defaults_for
from lipfed_flwr.config.search import checked_range, search_of
from lipfed_flwr.config.settings import FIELDS, Settings, names_in

Fields = Mapping[str, FieldInfo]
HEADINGS = {
    "Data": names_in(sections.DataSettings),
    "Columns and files": names_in(sections.TableSettings),
    "Sites and the split": names_in(sections.SplitSettings),
    "Training": names_in(Settings, sections.SeedSettings, sections.TrainingSettings),
    "Results": names_in(sections.ReportSettings),
    "Privacy": names_in(sections.PrivacySettings),
    "The machine": names_in(sections.EngineSettings),
    "Faults": names_in(sections.FaultSettings),
}
_BUILT_IN: dict[str, Iterable[str]] = {
    "dataset": catalog.DATASETS,
    "model": catalog.MODELS,
    "method": catalog.METHODS,
}


def page(text: str, examples: Sequence[str]) -> dict[str, str]:
    """Return the start and the end of a help."""
    return {
        "description": "\n\n".join(textwrap.fill(part, 78) for part in text.split("\n\n")),
        "epilog": "\n  ".join(["for example:", *map(_broken, examples)]),
    }


def _broken(example: str) -> str:
    """Break a long command before a flag, as a shell takes it."""
    unbreakable = re.sub(r" (?!--)", "\xa0", example)
    lines = textwrap.wrap(unbreakable, 74, break_on_hyphens=False, break_long_words=False)
    return " \\\n    ".join(lines).replace("\xa0", " ")


class Command(Parser):
    """A subclass is the command of its name. Its docstring starts its help."""

    forms: Sequence[str]
    examples: Sequence[str]
    advice = ""
    add_arguments: Callable[..., None]
    main: Callable[..., None]

    def __init__(self, words: Sequence[str]) -> None:
        prog, text = f"lipfed {type(self).__name__.lower()}", inspect.getdoc(self) or ""
        super().__init__(
            prog=prog,
            usage="\n       ".join(f"{prog} {form}" for form in self.forms),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            **page(f"{text}\n\n{self.advice}".strip(), self.examples),
        )
        self.words, self.shows_all = words, "--help-all" in words
        self._help_all = self.add_argument("--help-all", action="help", help=argparse.SUPPRESS)
        self.add_arguments()

    def add_quiet(self) -> None:
        self.add_argument("--quiet", action="store_true", help="Print nothing but errors.")

    def add_settings(self, title: str, fields: Fields, is_shown: bool, **texts: str) -> None:
        """Add a flag for each. `texts` take the place of their descriptions."""
        group = self.add_argument_group(title)
        for name, field in fields.items():
            text = argparse.SUPPRESS
            if is_shown or self.shows_all:
                text = (texts.get(name) or _help_of(name, field)).replace("%", "%%")
            else:
                self._help_all.help = "show this with all the other settings"
            if is_switch(field):
                group.add_argument(
                    f"--{spelled(name)}", help=text, metavar="true|false", nargs="?", const=True
                )
            else:
                metavar = "|".join(choices_of(field)) or "X"
                group.add_argument(f"--{spelled(name)}", help=text, metavar=metavar)


def description_of(name: str, field: FieldInfo) -> str:
    text = " ".join((field.description or "").split())
    return f"{text} Built in: {', '.join(_BUILT_IN[name])}." if name in _BUILT_IN else text


def default_of(name: str, field: FieldInfo) -> str:
    """Return a setting's default for people to read. It is empty if the setting is unset."""
    if not field.is_required():
        return plain(field.default)
    return "by data set" if name in FIELDS else plain(defaults_for({}).get(name))


def _help_of(name: str, field: FieldInfo) -> str:
    text = description_of(name, field)
    if default := default_of(name, field):
        text += f" Default: {default}."
    if search := search_of(field):
        text += f" tune tries {checked_range(name, field, search)}."
    return text
