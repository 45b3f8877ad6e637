"""The description of its run that every request carries."""

from pydantic import BaseModel, Field

from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.task import Task


class RunDescription(BaseModel):
    """Every request names its run in full, so that a node can serve many runs, and can restart."""

    run: str = Field(pattern=r"^[0-9a-f]{8,64}$")  # it becomes a folder's name on each node
    settings: Settings
    task: Task | None = None
    """None until the sites' surveys have settled it."""
    shared: str | None = None
    """A temporary folder through which the workers of a simulation share their examples."""
