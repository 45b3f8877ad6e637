"""A run or an audit under `flwr run`, in a simulation or on a SuperLink."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lipfed_flwr.api.audit import finish
from lipfed_flwr.api.results import Audit, Run
from lipfed_flwr.config.audit import DEPLOYED, audit_settings, check_columns
from lipfed_flwr.config.resolve import (
    by_setting_name,
    core_settings,
    is_unset,
    run_config_defaults,
    with_run_folder,
)
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.engine import Engine
from lipfed_flwr.core.errors import InputError, RunError, listing
from lipfed_flwr.core.messages import Hello
from lipfed_flwr.engines.flower.deployed import (
    DeployedEngine,
    NodeRegistry,
    gather_counts,
    gather_sites,
)
from lipfed_flwr.engines.flower.link import Link, SimulatedEngine
from lipfed_flwr.engines.ray.resources import advise_on_share, gpus_for
from lipfed_flwr.storage import run_folder as folder
from lipfed_flwr.storage.resuming import (
    Resume,
    check_launcher,
    folder_to_resume,
    is_complete,
    settings_for_run,
)

if TYPE_CHECKING:
    from lipfed_flwr.server.plan import Plan


def run_on(link: Link, run_config: Mapping[str, Any], console: Console) -> Run | Audit:
    typed = link.grid.run.override_config
    if any(not is_unset(run_config.get(name)) for name in ("score", "prediction")):
        given = {
            k: v for k, v in run_config.items() if k in typed or k.replace("-", "_") in DEPLOYED
        }
        return _audit_on(link, given | {"dataset": typed.get("dataset", "table")}, console)
    # Flower fills in every key, and a resume must not take those for the user's wishes.
    defaults = run_config_defaults()
    changed = {k: v for k, v in run_config.items() if k in typed or v != defaults.get(k, "auto")}
    resume = changed.pop("resume", False)
    return _train_on(link, by_setting_name(changed), resume, console)


def _audit_on(link: Link, given: dict[str, Any], console: Console) -> Audit:
    if given["dataset"] != "table":
        raise InputError("An audit reads each node's table of scores. Leave out dataset.")
    settings = with_run_folder(audit_settings(given, DEPLOYED))
    check_columns(settings)
    console.say(f"Audit folder: {settings.folder}")
    folder.check_free(settings.folder)
    registry = NodeRegistry(link)
    _wait_for_a_node(registry, settings)
    sites = gather_sites(registry, settings, settings.node_wait, console)
    layout, tally = gather_counts(DeployedEngine(registry, sites, False), sites, settings, console)
    return finish(layout, tally, settings, console.problems, {"data": None, "deployed": True})


def _wait_for_a_node(registry: NodeRegistry, settings: Settings) -> list[Hello]:
    if not (hellos := registry.wait_for(1, settings.node_wait, allows_broken=True)):
        names = listing(registry.expected().values(), most=20) or "the SuperNodes"
        raise RunError(
            f"No node connected within {settings.node_wait:g} s (node-wait). Start {names}, "
            "and see their logs if they are running."
        )
    return hellos


def _train_on(link: Link, given: dict[str, Any], resume: Resume, console: Console) -> Run:
    # These import PyTorch, which an audit does without.
    from lipfed_flwr.api.simulate import report_on
    from lipfed_flwr.engines.flower.planning import plan_deployment
    from lipfed_flwr.server.plan import make_plans
    from lipfed_flwr.server.serve import serve

    registry = NodeRegistry(link)
    settings = settings_for_run(_with_dataset(given, resume, registry), resume, is_deployed=None)
    # A relative path starts in the SuperLink's working folder, which may surprise.
    console.say(f"Run folder: {(path := settings.folder)}")
    if is_complete(settings):
        return Run(path)
    if settings.ray_address or given.get("engine") == "local":
        raise InputError(
            "ray-address and engine = local go with `lipfed run`. Leave them out here."
        )

    hellos = _wait_for_a_node(registry, settings)
    is_simulated = all(hello.is_simulated for hello in hellos)
    if folder.stored_task(path):
        check_launcher(path, is_deployed=not is_simulated)
    elif given.get("num_clients", "auto") == "auto" and settings.num_clients:
        settings = _one_client_per_node(settings, registry, is_simulated, console)
    engine: Engine
    if is_simulated:
        engine, plan = SimulatedEngine(link), make_plans([settings], console, bool(resume))[0]
        _check_gpu_share(hellos[0], len(link.online()), plan, console)
    else:
        engine, plan = plan_deployment(registry, settings, bool(resume), console)
    try:
        serve(engine, plan, console)
    except RunError as error:
        report_on(path, console)
        raise RunError(f'{error}\nIf the settings can stay, set resume="{path}"') from error
    report_on(path, console)
    return Run(path)


def _with_dataset(given: dict[str, Any], resume: Resume, registry: NodeRegistry) -> dict[str, Any]:
    """A deployment's server has no data to look at, so the nodes say what they hold."""
    is_said = any(not is_unset(given.get(name)) for name in ("dataset", "label", "data"))
    path = folder_to_resume(resume, given, folder.SUMMARY)
    if is_said or (path and folder.stored_task(path)):
        return given
    hellos = _wait_for_a_node(registry, core_settings(given))
    return given | {"dataset": hellos[0].dataset} if hellos[0].dataset else given


def _check_gpu_share(hello: Hello, nodes: int, plan: "Plan", console: Console) -> None:
    """Without a share, the clients themselves say that the GPU is unused."""
    if hello.gpu_share and (gpus := gpus_for([plan])):
        most, own = min(hello.workers_by_cpus, nodes, len(plan.task.clients)), console.for_one_run()
        advise_on_share(hello.gpu_share, most, gpus, plan.training_bytes, own)
        plan.problems.extend(own.problems)


def _one_client_per_node(
    settings: Settings, registry: NodeRegistry, is_simulated: bool, console: Console
) -> Settings:
    """In a deployment the nodes' own num-partitions decides."""
    nodes = len(registry.link.online()) if is_simulated else None
    if nodes and nodes < (usual := settings.num_clients or 0):
        console.say(f"Flower started {nodes} nodes. For {usual} clients, set num-clients={usual}.")
    return settings.changed(num_clients=nodes)
