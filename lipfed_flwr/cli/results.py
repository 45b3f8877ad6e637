"""The commands that take a model or a run: audit, report, predict, export and adapt."""

from typing import Any

import lipfed_flwr
from lipfed_flwr.cli.command import Command
from lipfed_flwr.config.audit import LOCAL, READING
from lipfed_flwr.config.flags import HOW_IT_IS_SAVED
from lipfed_flwr.config.resolve import fresh_folder
from lipfed_flwr.config.settings import AUDIT_FIELDS
from lipfed_flwr.core.console import print_line
from lipfed_flwr.core.text import frame_text

_MODEL = "A run's folder, or a site's model file."


class Audit(Command):
    """Find where any model serves the same kind of people worse, and why."""

    forms = (
        "FILE --label X --client-column X --score X [--SETTING X]...",
        "RUN --data PATH [--SETTING X]...",
    )
    examples = (
        "lipfed audit scores.csv --label died --client-column hospital --score risk",
        "lipfed audit runs/first --data new-patients.csv",
    )

    def add_arguments(self) -> None:
        text = "A table of a model's outputs, a folder with one per site, or a run's folder."
        self.add_argument("source", metavar="FILE", help=text)
        self.add_argument("--data", metavar="PATH", help="With a run: labelled rows or images.")
        self.add_argument("--site", metavar="NAME", help="With a run: use this site's model.")
        self.add_quiet()
        rare = (*READING, "min_gap", "min_subgroup_size", "hide_below", "label_threshold")
        first = {name: AUDIT_FIELDS[name] for name in LOCAL if name not in rare}
        self.add_settings("main settings", first, True, label="The column with the true outcome.")
        self.add_settings("other settings", {name: AUDIT_FIELDS[name] for name in rare}, False)

    def main(self, source: str, **options: Any) -> None:
        options.setdefault("out", fresh_folder("audit"))
        lipfed_flwr.audit(source, **options)


class Report(Command):
    """Draw a report again, or join separate runs into one comparison."""

    forms = ("DIR", "DIR DIR... --out NEW_DIR")
    examples = ("lipfed report runs/first", "lipfed report runs/job-1 runs/job-2 --out runs/joined")

    def add_arguments(self) -> None:
        self.add_argument("folders", metavar="DIR", nargs="+", help="A run's or a sweep's folder.")
        text = "Copy the runs into this new folder, and compare them there, seed by seed."
        self.add_argument("--out", metavar="NEW_DIR", help=text)
        self.add_quiet()

    def main(self, folders: list[str], **options: Any) -> None:
        lipfed_flwr.report(*folders, **options)


class Predict(Command):
    """Apply a run's model, and print CSV."""

    forms = ("RUN INPUT",)
    examples = ("lipfed predict runs/first new-patients.csv --keep hospital",)

    def add_arguments(self) -> None:
        self.add_argument("run", metavar="RUN", help=_MODEL)
        self.add_prediction_flags()

    def main(self, run: str, source: str, **options: Any) -> None:
        from lipfed_flwr.api.results import load_model  # slow to import

        table = load_model(run).predict(source, **options).round(6)
        print_line(frame_text(table).removesuffix("\n"))


class Export(Command):
    """Write a run's model as ONNX, to predict without this package."""

    forms = ("RUN --out DIR",)
    examples = ("lipfed export runs/first --out model",)

    def add_arguments(self) -> None:
        self.add_argument("run", metavar="RUN", help=_MODEL)
        self.add_argument("--out", metavar="DIR", required=True, help="A new or empty folder.")
        self.add_quiet()

    def main(self, run: str, **options: Any) -> None:
        lipfed_flwr.export(run, **options)


class Adapt(Command):
    """Adapt a run's model to a new site, without a new federation."""

    forms = ("RUN --data PATH --out FILE.safetensors",)
    examples = ("lipfed adapt runs/first --data new-site.csv --out new-site.safetensors",)

    def add_arguments(self) -> None:
        self.add_argument("run", metavar="RUN", help="A run's folder.")
        text = "The site's labelled table, or its folder of LABEL/* images."
        self.add_argument("--data", metavar="PATH", required=True, help=text)
        self.add_argument("--out", metavar="FILE", required=True, help="A new file for its model.")
        self.add_argument("--site", metavar="NAME", help="Its name. Unset: taken from the data.")
        self.add_table_flags("accept", *HOW_IT_IS_SAVED)
        self.add_quiet()

    def main(self, run: str, **options: Any) -> None:
        lipfed_flwr.adapt(run, **options)
