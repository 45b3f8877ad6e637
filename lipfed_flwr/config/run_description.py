"""What travels beside the models: a node's hello, and the brief that names a run in each request."""

from pydantic import BaseModel, Field

from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.task import Task

# Keys in a request's config.
DESCRIPTION, CLIENT, ROUND = "run.brief", "run.client", "run.round"
LAST_TURN = "run.last-turn"
"""The round whose state the client starts from: its last turn that the server accepted."""
SCORE = "run.score"
"""Asks a training client to score the received model first, which saves an exchange."""

# Keys in a reply. The server takes them out before a Strategy sees it.
SCORES, KEEPS_STATE, SPENT = "run.scores.", "run.keeps-state", "run.spent"

# Error codes, beyond Flower's own. After these the node is fit for more work.
CLIENT_RAISED, CLIENT_REFUSED = 1000, 1001
TRACEBACK = "\n--- traceback ---\n"
"""In a simulated client's error, parts the reason from what belongs in the log."""


class Hello(BaseModel):
    """Who a node is. It answers this without opening any data."""

    site: str
    partition: int | None
    num_partitions: int | None
    is_simulated: bool
    version: str


class RunDescription(BaseModel):
    """Every request names its run in full, so that a node can serve many runs, and can restart."""

    run: str = Field(pattern=r"^[0-9a-f]{8,64}$")  # it becomes a folder's name on each node
    settings: Settings
    task: Task | None = None
    """None until the sites' surveys have settled it."""
    shared: str | None = None
    """A temporary folder through which the workers of a simulation share their examples."""
