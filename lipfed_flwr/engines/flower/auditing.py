"""Gathering a deployed audit's counts: first each site's names, then its counts under all of them."""

from collections.abc import Callable
from typing import TypeVar

from lipfed_flwr.client.auditing import AuditRequest
from lipfed_flwr.config.settings import AuditSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.messages import DESCRIPTION, Engine, Kind, Request, Response
from lipfed_flwr.core.payload import unpack
from lipfed_flwr.data.layouts import NamesFound, agree_on_layout
from lipfed_flwr.metrics.checking import one_clients_tally
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.tally import Tally
from lipfed_flwr.server.attendance import Attendance

Checked = TypeVar("Checked")


def gather_counts(
    engine: Engine, sites: list[str], settings: AuditSettings, console: Console
) -> tuple[Layout, Tally]:
    """Every site has to answer, since one that is missing may be the one that is served worst."""
    attendance = Attendance(engine, settings, sites, console, first_step="in the audit")
    sent = settings.model_copy(update={"out": None, "data_dir": None})

    def ask(layout: Layout | None, read: Callable[[int, Response], Checked]) -> dict[int, Checked]:
        config = AuditRequest(settings=sent, layout=layout).model_dump_json()
        requests = dict.fromkeys(range(len(sites)), Request(Kind.AUDIT, {DESCRIPTION: config}))
        return attendance.ask(requests, read, None, needs_all=True)

    def read_names(client: int, reply: Response) -> NamesFound:
        for line in str(reply.metrics["warnings"]).splitlines():
            console.warn(f"Site {sites[client]}: {line}")
        return NamesFound.model_validate_json(str(reply.metrics["names"]))

    layout = agree_on_layout(sites, list(ask(None, read_names).values()), settings)
    tallies = ask(layout, lambda _, reply: one_clients_tally(unpack(reply.metrics), layout))
    if settings.score and (
        silent := [sites[k] for k, each in tallies.items() if each.bins is None]
    ):
        console.warn(f"There is no AUC or calibration: {', '.join(silent)} sent no score bins.")
    return layout, Tally.of_clients(tallies, len(sites))
