"""Planning a deployed run, where the server has no data and learns the task from the sites."""

import secrets

from lipfed_flwr.config import catalog
from lipfed_flwr.config.run_description import RunDescription
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.config.split import require_fold
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.messages import Hello
from lipfed_flwr.core.requests import SurveyData
from lipfed_flwr.core.task import Task
from lipfed_flwr.data.agreement import sites_to_hold_out
from lipfed_flwr.data.loading import agree_on_task, check_data_can_be_deployed
from lipfed_flwr.data.tables.rules import TableRules
from lipfed_flwr.engines.flower.deployed import (
    DeployedEngine,
    NodeRegistry,
    check_nodes,
    gather_sites,
)
from lipfed_flwr.methods.composition import (
    check_can_be_deployed,
    check_can_be_summed,
    sharing_of,
    why_not_summed,
)
from lipfed_flwr.privacy.replies import Surveyed
from lipfed_flwr.server.attendance import Attendance
from lipfed_flwr.server.plan import Plan, plan_run, without_paths
from lipfed_flwr.storage.resuming import relocated
from lipfed_flwr.storage.run_folder import SETTINGS, stored_task
from lipfed_flwr.storage.settings_file import read_settings_file


def plan_deployment(
    registry: NodeRegistry, settings: Settings, resumes: bool, console: Console
) -> tuple[DeployedEngine, Plan]:
    check_can_be_deployed(settings.method)
    require_fold(settings)
    check_data_can_be_deployed(settings)
    is_public = catalog.DATASETS[settings.dataset].is_public
    if settings.data:
        console.warn("data in the run config has no effect: each node names its own.")
        settings = settings.changed(data=None)
    if resumes and (task := stored_task(settings.folder)):
        _check_schema_is_the_same(settings, task, console)
        # Whether a site may be absent is for the quorum to decide.
        check_nodes(registry.wait_for(1, settings.node_wait, allows_broken=True), is_public)
        sites = [task.sites[k] for k in sorted(range(len(task.sites)), key=task.place_of)]
        settings = _with_secure_sum_settled(settings, registry, sites, console)
        engine = DeployedEngine(registry, sites, is_public)
    else:
        sites = gather_sites(registry, settings, settings.node_wait, console)
        settings = settings.changed(num_clients=len(sites))
        settings = _with_secure_sum_settled(settings, registry, sites, console)
        engine = DeployedEngine(registry, sites, is_public)
        console.say(f"Checking the data at {len(sites)} sites")
        run = RunDescription(run=secrets.token_hex(8), settings=without_paths(settings))
        request = SurveyData(description=run.model_dump_json())
        replies = Attendance(engine, settings, sites, console).ask_all(request, Surveyed.read)
        task = agree_on_task(settings, [reply.survey for reply in replies], console.warn)
    return engine, plan_run(settings, task, console, resumes)


def _with_secure_sum_settled(
    settings: Settings, registry: NodeRegistry, sites: list[str], console: Console
) -> Settings:
    """On own data `auto` is on, unless it cannot work and every site has consented to go without."""
    method, is_on = settings.method, settings.secure_aggregation
    is_public = catalog.DATASETS[settings.dataset].is_public
    if sharing_of(method) == "nothing":
        return settings
    answers = registry.refresh().values()
    hellos = [h for h in answers if isinstance(h, Hello) and (is_public or h.site in sites)]
    if is_on is None:
        held = 0 if is_public else len(sites_to_hold_out(settings, sites)) + settings.holds_out_each
        can_work = (
            len(sites) - held > 2 and all(h.roster for h in hellos) and not why_not_summed(method)
        )
        is_on = not is_public and (can_work or not all(h.allows_plain for h in hellos))
    if not is_on:
        console.say("No secure aggregation: the server gets each site's own update.")
        return settings.changed(secure_aggregation=False)
    check_can_be_summed(method)
    if len(rosters := {h.roster: h.site for h in hellos if h.roster}) > 1:
        raise InputError(
            f"The sites {listing(rosters.values())} have pinned different rosters. Give all the same "
            "file, for `lipfed setup SITE_DIR --roster FILE`."
        )
    console.say("Secure aggregation: the server gets only the sum of the sites' updates.")
    return settings.changed(secure_aggregation=True)


def _check_schema_is_the_same(settings: Settings, task: Task, console: Console) -> None:
    """The stored task holds the schema, so only a newly named file has to be there, and to match."""
    if not (path := settings.schema_file):
        return
    stored = relocated(read_settings_file(settings.folder / SETTINGS), settings.folder)
    try:
        schema = TableRules.of(settings).fixed_schema()
        assert schema is not None
        names = schema.labels, schema.groups
        if not (schema == task.table if task.table else names == (task.labels, task.attributes)):
            raise InputError(f"{path} is not the schema with which the run began.")
    except InputError as error:
        if path != stored["schema_file"]:
            raise InputError(f"{error} Leave out schema-file, or start a new run.") from None
        console.say(f"{error} The run goes on with its own copy.")
