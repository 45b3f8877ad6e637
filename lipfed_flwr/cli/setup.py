"""Write what the server, or a site, needs for a deployment. Only a roster is ever replaced."""

from pathlib import Path

from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.flags import Parser
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError

USAGE = """DIR --address HOST:PORT --sites NAMES [--local-port PORT]
       lipfed setup SITE_DIR --data PATH [--run-config CONFIG] [--label COLUMN] [--group-by COLUMNS]
       lipfed setup SITE_DIR --roster FILE"""


def add_arguments(parser: Parser, words: list[str]) -> None:
    parser.add_argument("folder", metavar="DIR")
    server = parser.add_argument_group("On the server")
    server.add_argument("--address", metavar="HOST:PORT", help="Where the sites reach it.")
    server.add_argument("--sites", metavar="NAMES", help="The sites' names, with commas between.")
    text = "The SuperLink's port on loopback. Default: 8000."
    server.add_argument("--local-port", metavar="PORT", type=int, help=text)
    site = parser.add_argument_group("At a site, on the folder that it was given")
    site.add_argument("--data", metavar="PATH", help="Its table, or its folder of images.")
    text = "Agree to the label, groups and reading of the planned run or audit, as for `flwr run`."
    site.add_argument("--run-config", metavar="CONFIG", help=text)
    site.add_argument("--label", metavar="COLUMN", help="The column that a run may predict.")
    site.add_argument("--label-threshold", metavar="NUMBER", help="Where a run must cut it in two.")
    text = "The columns and cuts that a run may group by, as in sex,age:40:60."
    site.add_argument("--group-by", metavar="COLUMNS", help=text)
    text = "Pin all sites' keys for secure aggregation: their sum.pub files, joined."
    site.add_argument("--roster", metavar="FILE", help=text)


def main(
    folder: str,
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

    path = Path(folder).expanduser().resolve()
    study = {name: value for name, value in named.items() if value}
    if run_config:
        from lipfed_flwr.engines.flower.supernode import read_run_config

        study = read_run_config(run_config) | study
    if not (data or roster or study or (path / LINK).exists()):
        set_up_server(path, address, split_list(sites), local_port, Console())
    elif address or sites or local_port:
        raise InputError(
            "--address, --sites and --local-port go with the folder that holds `server`, and --data "
            "with a site's own. See `lipfed setup --help`."
        )
    elif roster:
        if data or study:
            raise InputError(
                "Give --data and the study first, and --roster once all sites have done that."
            )
        pin_roster(path, Path(roster).expanduser(), Console())
    else:
        set_up_site(path, data, study, Console())
