"""What the server and all clients agree on before the first round."""

from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict

from lipfed_flwr.core.schema import Schema

NGRAMS = "n-grams"


class Input(NamedTuple):
    """One value of a dataset function's input. `key` is None unless that is a dict."""

    key: str | None
    shape: tuple[int, ...]
    type: Literal["float32", "int64", "bool"]


class Task(BaseModel):
    """The learning problem. It holds names and aggregates, never an example."""

    model_config = ConfigDict(frozen=True)

    clients: list[str]
    """The sites that train."""
    labels: list[str]
    groups: list[str]
    input_shape: tuple[int, ...]
    attributes: dict[str, list[str]] = {}
    """For a list of images, the values of each `group-by` column. A table's are in its schema."""
    has_split_folders: bool = False
    """Whether folders such as `train` fix a site's test images, whatever the seed."""
    table: Schema | None = None
    """The preprocessing, if the data is a table."""
    text: str | None = None
    """With `text-column`: `NGRAMS`, or a checksum of the files that make the model's tokens."""
    pixel_range: tuple[float, float] | None = None
    """The values that become black and white in images of over 8 bits, if the data has any."""
    is_dealt: bool = False
    """Whether the user's data has no sites, so that the clients are made up."""
    shares_test: bool = False
    """Whether a dataset function gave all sites the same examples to score."""
    checksum: str | None = None
    """Of all that a dataset function gave."""
    inputs: list[Input] = []
    """If a model's input is a dict or whole numbers: what lies side by side in the features."""
    unlike: dict[str, list[str]] = {}
    """By column, the sites whose training rows differed from the others'. "" stands for any site."""
    held_out: list[str] = []
    """The sites that are only scored. They are numbered after the clients."""
    places: list[int] = []
    """If there are any: the number that each of `sites` has when all of them train."""
    turns: list["Task"] = []
    """With `hold-out-sites = each`: for each client, the task in which it is held out."""

    @property
    def sites(self) -> list[str]:
        return self.clients + self.held_out

    @property
    def is_dict(self) -> bool:
        return any(each.key is not None for each in self.inputs)

    @property
    def shape_for_model(self) -> Any:
        return {each.key: each.shape for each in self.inputs} if self.is_dict else self.input_shape

    def place_of(self, client: int) -> int:
        return self.places[client] if self.places else client

    def holding_out(self, held: list[str]) -> Self:
        clients = [name for name in self.clients if name not in held]
        places = [*map(self.clients.index, clients + held)] if held else []
        return self.model_copy(update={"clients": clients, "held_out": held, "places": places})

    def at_new_site(self, name: str) -> Self:
        return self.model_copy(update={"clients": [name], "turns": []}).holding_out([])

    def at_sites(self, names: list[str]) -> Self:
        """Return the task for data that has these sites. It is the same one unless they have changed."""
        held = [name for name in names if name in self.held_out]
        return self.model_copy(update={"clients": names}).holding_out(held)
