"""The Flower ServerApp that `flwr run` starts."""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from lipfed_flwr.console import Console
from lipfed_flwr.errors import InputError, RunError
from lipfed_flwr.federation.nodes import GridNodes
from lipfed_flwr.federation.plan import make_plans
from lipfed_flwr.federation.server import serve
from lipfed_flwr.resolve import resolve_settings, with_run_folder
from lipfed_flwr.results.folder import check_free
from lipfed_flwr.training.device import choose_device

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    console = Console()
    try:
        _run(grid, context, console)
    except (InputError, RunError) as error:
        console.say(f"Error: {error}")
        raise


def _run(grid: Grid, context: Context, console: Console) -> None:
    settings = with_run_folder(resolve_settings(context.run_config))
    # A relative path starts in the folder of whichever `flwr run` started the SuperLink.
    console.say(f"Run folder: {settings.out}")
    check_free(Path(str(settings.out)))
    choose_device(settings.device)

    nodes = GridNodes(grid)
    paper_clients = settings.num_clients
    if paper_clients and context.run_config.get("num-clients", "auto") == "auto":
        settings = settings.model_copy(update={"num_clients": len(nodes)})
        if len(nodes) < paper_clients:
            console.say(f"Flower started {len(nodes)} nodes. {_how_to_get(paper_clients)}")
    [plan] = make_plans([settings], console)
    if (needed := len(plan.task.clients)) > len(nodes):
        raise InputError(
            f"The run has {needed} clients, but Flower started {len(nodes)} nodes. "
            f"{_how_to_get(needed)}"
        )
    console.say(f"\n{serve(nodes, plan, console)}")


def _how_to_get(nodes: int) -> str:
    options = f"num-supernodes={nodes} client-resources-num-cpus=1"
    return f"For {nodes} clients, add: --federation-config '{options}'"
