"""The Flower ServerApp that `flwr run` starts, for a simulation or on a SuperLink."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from lipfed_flwr.api.run_result import Run
from lipfed_flwr.cli.reference import run_config_defaults
from lipfed_flwr.config.resolve import by_setting_name, resolve_settings, with_run_folder
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RunError
from lipfed_flwr.core.messages import Nodes
from lipfed_flwr.engines.flower.deployed import NodeRegistry
from lipfed_flwr.engines.flower.link import Link
from lipfed_flwr.engines.flower.planning import plan_deployment
from lipfed_flwr.engines.flower.simulated import SimulatedNodes
from lipfed_flwr.server.plan import Plan, make_plans
from lipfed_flwr.server.serve import serve
from lipfed_flwr.storage import run_folder as folder
from lipfed_flwr.storage.resuming import (
    check_launcher,
    folder_to_resume,
    is_complete,
    resumed_settings,
)
from lipfed_flwr.training.device import choose_device

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    console = Console()
    try:
        console.say(f"\n{run_on(grid, context.run_config, console)}")
    except (InputError, RunError) as error:
        console.say(f"Error: {error}")
        raise


def run_on(grid: Grid, run_config: Mapping[str, Any], console: Console) -> Run:
    # Flower fills in every key, and a resume must not take those for the user's wishes.
    defaults, typed = run_config_defaults(), grid.run.override_config
    changed = {k: v for k, v in run_config.items() if k in typed or v != defaults.get(k)}
    resume = changed.pop("resume", False)
    given = by_setting_name(changed)
    if resumed := folder_to_resume(resume, given, folder.SUMMARY):
        settings = resumed_settings(resumed, given, is_deployed=None)
    else:
        settings = with_run_folder(resolve_settings(given))
        folder.check_free(Path(str(settings.out)))
    # A relative path starts in the SuperLink's working folder, which may surprise.
    console.say(f"Run folder: {(path := Path(str(settings.out)))}")
    if is_complete(settings):
        return Run(path)
    if settings.ray_address:
        raise InputError("ray-address goes with `lipfed run`. Leave it out here.")

    roll = NodeRegistry(Link(grid))
    if not (hellos := roll.wait_for(1, settings.node_wait, allows_broken=True)):
        raise RunError(
            f"No node connected within {settings.node_wait:g} s (node-wait). Start the SuperNodes, "
            "and see their logs if they are running."
        )
    is_simulated = all(hello.is_simulated for hello in hellos)
    if folder.stored_task(path):
        check_launcher(path, is_deployed=not is_simulated)
    elif given.get("num_clients", "auto") == "auto" and settings.num_clients:
        settings = _one_client_per_node(settings, roll, is_simulated, console)
    nodes: Nodes
    if is_simulated:
        nodes, plan = SimulatedNodes(grid), _plan_simulation(settings, bool(resumed), console)
    else:
        nodes, plan = plan_deployment(roll, settings, bool(resumed), console)
    try:
        return serve(nodes, plan, console)
    except RunError as error:
        raise RunError(f'{error}\nIf the settings can stay, set resume="{path}"') from error


def _one_client_per_node(
    settings: Settings, roll: NodeRegistry, is_simulated: bool, console: Console
) -> Settings:
    """In a deployment the nodes' own num-partitions decides."""
    nodes = len(roll.link.online()) if is_simulated else None
    if nodes and nodes < (usual := settings.num_clients or 0):
        console.say(f"Flower started {nodes} nodes. For {usual} clients, set num-clients={usual}.")
    return settings.model_copy(update={"num_clients": nodes})


def _plan_simulation(settings: Settings, resumes: bool, console: Console) -> Plan:
    choose_device(settings.device)
    return make_plans([settings], console, resumes)[0]
