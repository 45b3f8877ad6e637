"""The commands that train: run, compare and tune."""

import argparse
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import lipfed_flwr
from lipfed_flwr.cli.command import HEADINGS, Command
from lipfed_flwr.config import catalog
from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.options import declarations
from lipfed_flwr.config.search import OBJECTIVES
from lipfed_flwr.config.settings import FIELDS
from lipfed_flwr.core.errors import InputError, RunError

TABLE = "--data patients.csv --label died --client-column hospital"
_FIRST = ("data", "label", "client_column", "group_by", "id_column", "drop_columns", "out")


class _Training(Command):
    forms = ("[FILE.toml] [--SETTING X]...",)
    advice = f"{catalog.RULE} All other methods are baselines, such as `fedavg` and `local`."
    first: Sequence[str] = _FIRST
    """The settings in the short help."""
    without: Sequence[str] = ()

    def add_arguments(self) -> None:
        """A subclass adds its own first."""
        text = "A file of settings. Flags override them."
        self.add_argument("file", nargs="?", metavar="FILE.toml", help=text)
        text = "Continue what DIR holds. Without DIR, continue or start in --out."
        self.add_argument("--resume", nargs="?", const=True, metavar="DIR", help=text)
        self.add_quiet()

        texts = {} if self.shows_all else {"method": "See the rule above. Default: lipfed."}
        self.add_settings("main settings", {k: FIELDS[k] for k in self.first}, True, **texts)
        for title, names in HEADINGS.items():
            others = names - {*self.first, *self.without}
            self.add_settings(title, {k: f for k, f in FIELDS.items() if k in others}, False)
        named = re.findall(r"--methods?[= ]([^-\s]\S*)", " ".join(self.words))
        if self.shows_all or (named and {"-h", "--help"} & set(self.words)):
            self._add_options_of(split_list(",".join(named)))
        # Any other flag may be a method's. Resolving the settings checks that.
        for flag in {word.partition("=")[0] for word in self.words if re.match(r"--\w", word)}:
            with suppress(argparse.ArgumentError):  # it is there already
                self.add_argument(flag, nargs="?", const=True, help=argparse.SUPPRESS)

    def _add_options_of(self, methods: list[str]) -> None:
        """Only the help has them, since a user's own method takes seconds to import."""
        taken = set(FIELDS)
        for each in declarations(methods):
            fields = {name: field for name, field in each.fields.items() if name not in taken}
            self.add_settings(each.owner, fields, is_shown=each not in declarations())
            taken |= fields.keys()


class Run(_Training):
    """Train one model in a simulated federation.

    Without data, it trains on an embedded sample of MNIST, with noise added to the images.
    """

    examples = ("lipfed run", f"lipfed run {TABLE} --method mixed+adapt --out runs/first")
    first = (*_FIRST, "method", "model", "rounds", "seed")

    def add_arguments(self) -> None:
        text = "Print what was understood of the data, and stop."
        self.add_argument("--dry-run", action="store_true", help=text)
        text = "Make a dry run, and save a table's preprocessing."
        self.add_argument("--save-schema", metavar="FILE", help=text)
        super().add_arguments()

    def main(self, file: str | None = None, dry_run: bool = False, **options: Any) -> None:
        if not (dry_run or "save_schema" in options):
            lipfed_flwr.run(file, **options)
        elif "resume" in options:
            raise InputError("A dry run cannot resume. Leave out one of the two.")
        else:
            options.pop("quiet", None)
            lipfed_flwr.dry_run(file, **options)


class _Sweep(_Training):
    without = ("method", "seed")

    def add_arguments(self) -> None:
        from lipfed_flwr.api.sweeps.layout import DEFAULT_METHODS, DEFAULT_SEEDS  # slow to import

        text = f"The methods to compare. Default: {DEFAULT_METHODS}."
        self.add_argument("--methods", metavar="A,B", help=text)
        self.add_argument("--seeds", metavar="0,1", help=f"One run each. Default: {DEFAULT_SEEDS}.")
        text, form = "Settings that hold for one method alone.", "METHOD.SETTING=X"
        self.add_argument("--method-settings", action="extend", nargs="+", metavar=form, help=text)
        super().add_arguments()

    def main(self, file: str | None = None, **options: Any) -> None:
        sweep = getattr(lipfed_flwr, type(self).__name__.lower())(file, **options)
        if sweep.failures:
            raise RunError(
                f"{len(sweep.failures)} of the runs failed. To try them again: "
                f"lipfed compare --resume {shlex.quote(str(sweep.path))}"
            )


class Compare(_Sweep):
    """Compare methods over several seeds.

    The first example needs no data. It gives one of ten sites faint images of MNIST's digits.
    """

    examples = (
        catalog.DEMONSTRATION,
        f"lipfed compare {TABLE} --methods local,fedavg,mixed+adapt",
    )
    first = (*_FIRST, "model", "folds")

    def add_arguments(self) -> None:
        text = "Repeat it all for each value of a setting. Put ; between values that are lists. "
        text += "Give it again for a grid."
        self.add_argument("--vary", action="append", metavar="SETTING=X,Y", help=text)
        super().add_arguments()


class Tune(_Sweep):
    """Tune each method alike on validation data, and compare the winners.

    It searches the learning rate and each method's own settings, except those that you give.
    """

    examples = (f"lipfed tune {TABLE} --methods fedavg,lipfed --trials 10",)
    advice = ""

    def add_arguments(self) -> None:
        from lipfed_flwr.api.sweeps.tune import DEFAULT_TRIALS  # slow to import

        text = f"How many each method gets. Default: {DEFAULT_TRIALS}."
        self.add_argument("--trials", metavar="N", help=text)
        text = f"What to choose by: {', '.join(OBJECTIVES)}. Default: {OBJECTIVES[0]}."
        self.add_argument("--objective", metavar="NAME", help=text)
        text = "A trial's score is the mean over these. Default: 100."
        self.add_argument("--tuning-seeds", metavar="100,101", help=text)
        super().add_arguments()
