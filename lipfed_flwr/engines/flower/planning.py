"""Planning a deployed run, where the server has no data and learns the task from the sites."""

import secrets
from pathlib import Path

from flwr.common import GetPropertiesIns, GetPropertiesRes
from pydantic import TypeAdapter

from lipfed_flwr.config import catalog
from lipfed_flwr.config.run_description import DESCRIPTION, RunDescription
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.data.sites import agree_on_task
from lipfed_flwr.data.survey import Survey
from lipfed_flwr.engines.flower.deployed import (
    DeployedNodes,
    NodeRegistry,
    check_nodes,
    gather_sites,
)
from lipfed_flwr.methods.composition import load_parts
from lipfed_flwr.server.attendance import Attendance
from lipfed_flwr.server.plan import Plan, plan_run, without_paths
from lipfed_flwr.storage.run_folder import stored_task


def plan_deployment(
    roll: NodeRegistry, settings: Settings, resumes: bool, console: Console
) -> tuple[DeployedNodes, Plan]:
    load_parts(settings.method)
    is_public = catalog.DATASETS[settings.dataset].is_public
    if settings.data:
        console.warn("data in the run config has no effect: each node names its own.")
        settings = settings.model_copy(update={"data": None})
    if resumes and (task := stored_task(Path(str(settings.out)))):
        # Whether a site may be absent is for the quorum to decide.
        check_nodes(roll.wait_for(1, settings.node_wait, allows_broken=True), is_public)
        nodes = DeployedNodes(roll, task.clients, is_public)
    else:
        sites = [hello.site for hello in gather_sites(roll, settings, console)]
        settings = settings.model_copy(update={"num_clients": len(sites)})
        nodes = DeployedNodes(roll, sites, is_public)
        task = agree_on_task(settings, _surveys(nodes, sites, settings, console), console.warn)
    return nodes, plan_run(settings, task, console, resumes)


def _surveys(
    nodes: DeployedNodes, sites: list[str], settings: Settings, console: Console
) -> list[Survey]:
    console.say(f"Checking the data at {len(sites)} sites")
    brief = RunDescription(run=secrets.token_hex(8), settings=without_paths(settings))
    request = GetPropertiesIns({DESCRIPTION: brief.model_dump_json()})

    def opened(client: int, reply: GetPropertiesRes) -> Survey:
        return TypeAdapter(Survey).validate_json(str(reply.properties["survey"]))

    attendance = Attendance(nodes, settings, sites, console)
    requests = dict.fromkeys(range(len(sites)), request)
    return list(attendance.ask(requests, opened, None, needs_all=True).values())
