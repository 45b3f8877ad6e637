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
    attributes: dict[str, list[str]] = {}
    """For a list of images, the values of each `group-by` column. A table's are in its schema."""
    has_split_folders: bool = False
    """Whether folders such as `train` fix a site's test images, whatever the seed."""
    table: Schema | None = None
    """The preprocessing, if the data is a table."""
    pixel_range: tuple[float, float] | None = None
    """The values that become black and white in images of over 8 bits, if the data has any."""
    is_dealt: bool = False
    """Whether the user's data has no sites, so that the clients are made up."""
    shares_test: bool = False
    """Whether a dataset function gave all sites the same examples to score."""
    checksum: str | None = None
    """Of all that a dataset function gave."""
    unlike: dict[str, list[str]] = {}
    """By column, the sites whose training rows differed from the others'. "" stands for any site."""
