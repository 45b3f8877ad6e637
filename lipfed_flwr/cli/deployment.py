"""The commands of a deployment: setup, check and start. They import Flower only once they run."""

import os
from pathlib import Path

from lipfed_flwr.cli.command import Command
from lipfed_flwr.config.fields import split_list
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RunError

_OFFLINE = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}


def _folder(text: str) -> Path:
    return Path(text).expanduser().resolve()


class Setup(Command):
    """Write what the server, or a site, needs for a deployment.

    It is safe to repeat, since only a roster is ever replaced.
    """

    forms = (
        "DIR --address HOST:PORT --sites NAMES [--local-port PORT]",
        "SITE_DIR --data PATH [--run-config CONFIG] [--label COLUMN]",
        "SITE_DIR --roster FILE",
    )
    examples = (
        "lipfed setup lab --address fl.example.org:443 --sites Bern,Zurich",
        "lipfed setup lab/site-Bern --data new-site.csv --label died",
    )

    def add_arguments(self) -> None:
        self.add_argument("folder", metavar="DIR", type=_folder, help="A new folder, or a site's.")
        server = self.add_argument_group("on the server")
        server.add_argument("--address", metavar="HOST:PORT", help="Where the sites reach it.")
        server.add_argument("--sites", metavar="NAMES", help="The sites, with commas between.")
        text = "The SuperLink's port on loopback. Default: 8000."
        server.add_argument("--local-port", metavar="PORT", type=int, help=text)
        site = self.add_argument_group("at a site, on the folder that it was given")
        site.add_argument("--data", metavar="PATH", help="Its table, or its folder of images.")
        text = (
            "Agree to the label, groups and reading of the planned run or audit, as for `flwr run`."
        )
        site.add_argument("--run-config", metavar="CONFIG", help=text)
        site.add_argument("--label", metavar="COLUMN", help="The column that a run may predict.")
        site.add_argument("--label-threshold", metavar="X", help="Where a run must cut it in two.")
        text = "The columns and cuts that a run may group by, as in sex,age:40:60."
        site.add_argument("--group-by", metavar="COLUMNS", help=text)
        text = "Pin all sites' keys for secure aggregation: their sum.pub files, joined."
        site.add_argument("--roster", metavar="FILE", help=text)

    def main(
        self,
        folder: Path,
        address: str | None = None,
        sites: str | None = None,
        local_port: int | None = None,
        data: str | None = None,
        roster: str | None = None,
        run_config: str | None = None,
        **named: str | None,
    ) -> None:
        from lipfed_flwr.deployment.folders import LINK
        from lipfed_flwr.deployment.setup import pin_roster, set_up_server, set_up_site

        study = {name: value for name, value in named.items() if value}
        if run_config:
            from lipfed_flwr.engines.flower.supernode import read_run_config

            study = read_run_config(run_config) | study
        if not (data or roster or study or (folder / LINK).exists()):
            set_up_server(folder, address, split_list(sites), local_port, Console())
        elif address or sites or local_port:
            raise InputError(
                "--address, --sites and --local-port go with the folder that holds `server`, and --data "
                "with a site's own. See `lipfed setup --help`."
            )
        elif roster and (data or study):
            raise InputError("Give --data and the study first, and --roster once all sites have.")
        elif roster:
            pin_roster(folder, Path(roster).expanduser(), Console())
        else:
            set_up_site(folder, data, study, Console())


class Check(Command):
    """Check a site before a run: its connection, clock, key and data."""

    forms = ("SITE_DIR [--run-config CONFIG]",)
    examples = ("""lipfed check lab/site-Bern --run-config 'label="died"'""",)

    def add_arguments(self) -> None:
        self.add_argument("folder", metavar="SITE_DIR", type=_folder, help="The site's folder.")
        text = "The planned run or audit, as for `flwr run`. It shows what would leave the site."
        self.add_argument("--run-config", metavar="CONFIG", help=text)

    def main(self, folder: Path, run_config: str | None = None) -> None:
        os.environ.update(_OFFLINE)
        from lipfed_flwr.deployment.checks import check_site

        if not check_site(folder, run_config, Console()):
            raise RunError("The site is not ready. Fix what failed, and check again.")


class Start(Command):
    """Run a deployment's server, or a site's node, until it is stopped."""

    forms = ("DIR",)
    examples = ("lipfed start lab/server", "lipfed start lab/site-Bern")

    def add_arguments(self) -> None:
        text = "The folder `server`, or a site's folder."
        self.add_argument("folder", metavar="DIR", type=_folder, help=text)

    def main(self, folder: Path) -> None:
        os.environ.update(_OFFLINE)
        from lipfed_flwr.deployment.start import start

        start(folder, Console())
