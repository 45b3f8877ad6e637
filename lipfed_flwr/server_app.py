"""The ServerApp that Flower configs name."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from lipfed_flwr.api.flower_run import run_on
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RunError
from lipfed_flwr.engines.flower.link import Link

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    console = Console()
    try:
        console.say(f"\n{run_on(Link(grid), context.run_config, console)}")
    except (InputError, RunError) as error:
        console.say(f"Error: {error}")
        raise
