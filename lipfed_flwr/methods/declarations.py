"""Our methods' options, and what is checked before they run. Their own classes inherit them.

They lie apart so that the help and a dry run can read them without PyTorch. LipFed's are in
`lipfed/options.py`.
"""

from collections.abc import Callable
from typing import Annotated, ClassVar

from pydantic import BaseModel, Field

from lipfed_flwr.config.search import Search
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.task import Task


class FedAvg:
    has_server_rule = True


class LevelUp:
    class Options(BaseModel):
        power: Annotated[float, Search(1, 16, log=True)] = Field(
            8.0,
            ge=0,
            le=100,
            description="How strongly the noisiest peers are preferred. 0 is off.",
        )
        keep: Annotated[float, Search(0, 0.5)] = Field(
            0.05,
            ge=0,
            lt=1,
            description="Share of examples left as they are, to spare clean sites.",
        )
        group_power: Annotated[float, Search(0, 2)] = Field(
            0.75, ge=0, le=10, description="A group's weight is its risk to this power. 0 is off."
        )
        momentum: float = Field(
            0.5,
            ge=0,
            lt=1,
            description="Server momentum in rounds in which a client imitates, if server-momentum is 0.",
        )

    asks_for = ("bounded",)
    FIRST_ROUND = 3
    """Round 2 brings the first risks of a trained model. An untrained one serves all equally badly."""

    @classmethod
    def check(cls, settings: Settings, task: Task, warn: Callable[[str], None]) -> None:
        if settings.levelup_momentum and "fedavgm" in settings.method.split("+"):
            raise InputError(
                "levelup has server momentum of its own, and that of fedavgm would add to it. "
                "Leave fedavgm out, or set levelup-momentum to 0."
            )
        if settings.server_momentum and settings.levelup_momentum not in (0, 0.5):
            warn("levelup-momentum has no effect beside server-momentum. Set that to 0.")
        if settings.rounds < cls.FIRST_ROUND:
            warn(
                f"levelup starts in round {cls.FIRST_ROUND}, so it has no effect here. Raise rounds."
            )


class Adapt:
    class Options(BaseModel):
        steps: Annotated[int, Search(20, 1000, log=True)] = Field(
            200, ge=0, description="Training steps in which a site finishes the model. 0 is off."
        )
        thresholds: bool = Field(
            True, description="With two labels, move each site's threshold to match the TPRs."
        )


class FedAvgM:
    class Options(BaseModel):
        momentum: Annotated[float, Search(0.1, 0.95)] = Field(
            0.5, ge=0, lt=1, description="Server momentum, in place of server-momentum."
        )

    takes_server_momentum: ClassVar[bool] = False
