"""What the server and all clients agree on before the first round."""

from pydantic import BaseModel, ConfigDict

from lipfed_flwr.core.schema import Schema


class Task(BaseModel):
    """The learning problem. It holds names and aggregates, never an example."""

    model_config = ConfigDict(frozen=True)

    clients: list[str]
    labels: list[str]
    groups: list[str]
    input_shape: tuple[int, ...]
    table: Schema | None = None
    """The preprocessing, if the data is a table."""
    pixel_range: tuple[float, float] | None = None
    """The values that become black and white in images of over 8 bits, if the data has any."""
