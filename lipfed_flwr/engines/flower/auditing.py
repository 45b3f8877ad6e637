"""Gathering a deployed audit's counts: first each site's names, then its counts under all of them."""

from dataclasses import replace

from pydantic import TypeAdapter

from lipfed_flwr.config.settings import AuditSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.engine import Engine
from lipfed_flwr.core.errors import listing
from lipfed_flwr.core.problems import Problem, confirmed
from lipfed_flwr.core.requests import AuditCounts, AuditNames
from lipfed_flwr.data.layouts import agree_on_layout, problems_in
from lipfed_flwr.metrics.checking import one_clients_tally
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.tally import Tally
from lipfed_flwr.privacy.replies import Named, scores_in
from lipfed_flwr.server.attendance import Attendance


def gather_counts(
    engine: Engine, sites: list[str], settings: AuditSettings, console: Console
) -> tuple[Layout, Tally]:
    """Every site has to answer, since one that is missing may be the one that is served worst."""
    attendance = Attendance(engine, settings, sites, console, first_step="in the audit")
    sent = settings.changed(out=None, data_dir=None).model_dump_json()
    found = attendance.ask_all(AuditNames(description=sent), Named.read)
    names = [reply.names for reply in found]
    own = [replace(p, site=site) for site, r in zip(sites, found, strict=True) for p in r.problems]
    console.warn(*confirmed([*own, *problems_in(sites, names, settings)], settings.accepted))
    layout = agree_on_layout(sites, names, settings)
    request = AuditCounts(description=sent, layout=TypeAdapter(Layout).dump_json(layout).decode())
    tallies = attendance.ask_all(request, lambda reply: one_clients_tally(scores_in(reply), layout))
    silent = [site for site, each in zip(sites, tallies, strict=True) if each.bins is None]
    if settings.score and silent:
        console.warn(Problem("no-score-bins", facts={"sites": listing(silent)}))
    return layout, Tally.of_clients(dict(enumerate(tallies)), len(sites))
