"""Each baseline's options, and what is checked before it runs. Its own class inherits them.

They lie apart so that the help and a dry run can read them without PyTorch. `has_server_rule`,
`has_exact_reply` and `asks_for` tell those what the class itself would show.
"""

from collections.abc import Callable
from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, Field

from lipfed_flwr import InputError, Search, Settings, Task


def _check_binary(method: str, task: Task) -> None:
    if len(task.labels) != 2 or len(task.groups) != 4:
        message = (
            f"{method} needs two labels, and group-by with one attribute of two values, such as sex "
            f"or age:50. Here there are {len(task.labels)} labels and {len(task.groups)} groups."
        )
        if any(group.endswith("=missing") for group in task.groups):
            message += " Some rows lack the attribute: fill it in, or remove them."
        raise InputError(message)


def positive_label(settings: Settings, task: Task) -> int:
    labels = [label.casefold() for label in task.labels]
    positive = (settings.fairfed_positive or labels[-1]).casefold()
    if positive not in labels:
        raise InputError(f"fairfed-positive must be one of the labels: {' or '.join(task.labels)}.")
    return labels.index(positive)


class AFL:
    class Options(BaseModel):
        step: Annotated[float, Search(0.001, 1, log=True)] = Field(
            0.01, ge=0, description="Step size of the client weights."
        )

    has_server_rule = True
    asks_for = ("cross-entropy",)


class TERM:
    class Options(BaseModel):
        tilt: Annotated[float, Search(0.1, 30, log=True)] = Field(
            1.0, description="Above 0 favours clients with a high loss."
        )

    has_server_rule = True
    asks_for = ("cross-entropy",)


class GIFAIR:
    class Options(BaseModel):
        fraction: Annotated[float, Search(0.05, 0.95)] = Field(
            0.5, ge=0, lt=1, description="lambda, as a share of its limit."
        )

    needs_sgd = True  # Adam would cancel a_k, as it does any factor on the gradients
    has_server_rule = True
    asks_for = ("cross-entropy",)


class FedNTD:
    class Options(BaseModel):
        beta: Annotated[float, Search(0.1, 3, log=True)] = Field(
            1.0, ge=0, description="Weight of the distillation."
        )
        tau: Annotated[float, Search(1, 4)] = Field(1.0, gt=0, description="Temperature.")

    @classmethod
    def check(cls, settings: Settings, task: Task, warn: Callable[[str], None]) -> None:
        if len(task.labels) == 2:
            warn("With two labels FedNTD has nothing to distil, so it is exactly FedAvg.")


class Scaffold:
    needs_sgd = True  # c_k reads the mean gradient from the distance that the model has moved
    has_server_rule = True


class FedBN:
    """It has no options, and only a model shows whether it has an effect."""


class FedProx:
    class Options(BaseModel):
        mu: Annotated[float, Search(0.001, 1, log=True)] = Field(
            0.01, ge=0, description="Pull towards the global model."
        )


class QFedAvg:
    class Options(BaseModel):
        q: Annotated[float, Search(0.01, 10, log=True)] = Field(
            1.0, ge=0, description="The power on the losses."
        )
        lipschitz: Annotated[float, Search(0.01, 10, log=True)] = Field(
            0.1,
            ge=0,
            description="L, where larger means shorter steps. 0 takes the published 1 / learning-rate, "
            "which hardly moves when clients train with momentum.",
        )

    needs_sgd = True  # L d_k stands for the client's gradient
    has_server_rule = True
    asks_for = ("cross-entropy",)


class FedFV:
    class Options(BaseModel):
        alpha: Annotated[float, Search(0, 0.7)] = Field(
            0.1, ge=0, le=1, description="Share of updates that are kept whole."
        )
        tau: int = Field(1, ge=0, description="Rounds for which an absent client is still spared.")

    takes_site_weights: ClassVar[bool] = False
    has_server_rule = True
    asks_for = ("cross-entropy",)


class FairFed:
    class Options(BaseModel):
        beta: Annotated[float, Search(0.1, 10, log=True)] = Field(
            1.0, ge=0, description="Step size of the client weights."
        )
        positive: str | None = Field(
            None,
            coerce_numbers_to_str=True,
            description="The label whose TPR is equalised. Unset: the last.",
        )
        reweigh: Annotated[bool, Search()] = Field(
            True, description="Also reweigh each client's examples."
        )

    has_server_rule = True
    asks_for = ("correct",)

    @classmethod
    def check(cls, settings: Settings, task: Task, warn: Callable[[str], None]) -> None:
        _check_binary("fairfed", task)
        positive = task.labels[positive_label(settings, task)]
        if not settings.fairfed_positive:
            warn(f"FairFed takes '{positive}' as the positive label. fairfed-positive sets it.")


class FedMinMax:
    class Options(BaseModel):
        step: Annotated[float, Search(0.005, 1, log=True)] = Field(
            0.05, ge=0, description="Step size of the group weights."
        )

    has_server_rule = True
    asks_for = ("cross-entropy",)


class FjORD:
    gives_logits = True

    class Options(BaseModel):
        narrowest: float = Field(
            0.2, gt=0, le=1, description="The lowest of five evenly spaced widths, which end at 1."
        )
        distil: Annotated[bool, Search()] = Field(
            True,
            description="A narrower model learns from the client's widest, not from the labels.",
        )

    has_server_rule = True

    @classmethod
    def check(cls, settings: Settings, task: Task, warn: Callable[[str], None]) -> None:
        if "fedbn" in settings.method.split("+"):
            raise InputError(
                "fedbn scores a site with its own normalisation layers, and under fjord most sites "
                "train only a part of them. Choose one."
            )


class FCFL:
    class Options(BaseModel):
        step: Annotated[float, Search(0.005, 0.3, log=True)] = Field(
            0.03, gt=0, description="The server's step size, in place of learning-rate."
        )
        budget: Annotated[float, Search(0.01, 0.2, log=True)] = Field(
            0.05, ge=0, description="The disparity that each client may have."
        )
        metric: Literal["opportunity", "parity"] = Field(
            "opportunity", description="The disparity: among the positive rows, or among all."
        )
        first_stage_rounds: int = Field(800, ge=0, description="Rounds that lower the worst loss.")
        temperature: float = Field(0.5, gt=0, description="First softness of the two maxima.")
        cooling: float = Field(
            0.01, gt=0, le=1, description="Factor on a temperature when its gradient is small."
        )

    trains_locally = False
    takes_server_momentum: ClassVar[bool] = False  # it would leave the directions that spare all
    needs_sgd = True  # the step is the direction that the linear program found, and no other
    has_server_rule = True
    has_exact_reply = True

    @classmethod
    def check(cls, settings: Settings, task: Task, warn: Callable[[str], None]) -> None:
        _check_binary("fcfl", task)
        if settings.rounds <= (first := settings.fcfl_first_stage_rounds):
            warn(
                "FCFL takes one gradient step a round, so it needs hundreds of rounds, and its second "
                f"stage starts after round {first}. Raise rounds, or lower fcfl-first-stage-rounds."
            )


class DRFA:
    class Options(BaseModel):
        step: Annotated[float, Search(0.001, 1, log=True)] = Field(
            0.01, ge=0, description="Step size of the client weights, for a whole round."
        )

    takes_site_weights: ClassVar[bool] = False
    has_server_rule = True
    has_exact_reply = True


class FedMGDA:
    class Options(BaseModel):
        radius: Annotated[float, Search(0.01, 1, log=True)] = Field(
            0.1,
            ge=0,
            le=1,
            description="How far a client's weight may be from its share of the data.",
        )
        step: Annotated[float, Search(0.5, 3, log=True)] = Field(
            1.0, gt=0, description="Factor on the server's step."
        )
        normalise: bool = Field(True, description="Give every update the median length.")

    has_server_rule = True


class MWR:
    class Options(BaseModel):
        step: Annotated[float, Search(0.01, 1, log=True)] = Field(
            0.1, ge=0, description="Step size of the label weights."
        )
        penalty: Annotated[float, Search(1e-6, 1e-3, log=True)] = Field(
            1e-5, ge=0, description="Weight of the L1 penalty on the parameters."
        )
        min_tpr: Annotated[float, Search(0, 0.95)] = Field(
            0.8,
            ge=0,
            le=1,
            description="The TPR of a client's best label below which its weights rest.",
        )
        warmup_rounds: int = Field(
            2, ge=0, description="Rounds of FedAvg before the one that measures the importances."
        )

    has_server_rule = True
    has_exact_reply = True

    @classmethod
    def check(cls, settings: Settings, task: Task, warn: Callable[[str], None]) -> None:
        if settings.rounds < (first := settings.mwr_warmup_rounds + 2):
            warn(
                f"MWR's weights start in round {first}, so this run is FedAvg. Raise rounds, or "
                "lower mwr-warmup-rounds."
            )
        if settings.class_weight != "none":
            warn("MWR balances the labels itself, so with class-weight a rare one is raised twice.")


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


class FedAvgM:
    class Options(BaseModel):
        momentum: Annotated[float, Search(0.1, 0.95)] = Field(
            0.5, ge=0, lt=1, description="Server momentum, in place of server-momentum."
        )

    takes_server_momentum: ClassVar[bool] = False


class Ditto:
    class Options(BaseModel):
        strength: Annotated[float, Search(0.01, 2, log=True)] = Field(
            0.1, ge=0, description="Pull of a site's model towards the global one. 0 trains alone."
        )

    @classmethod
    def check(cls, settings: Settings, task: Task, warn: Callable[[str], None]) -> None:
        if "fedbn" in settings.method.split("+"):
            raise InputError("ditto and fedbn would both train the site's model. Choose one.")


class Local:
    shares: ClassVar[Literal["models", "nothing", "rows"]] = "nothing"
    takes_server_momentum: ClassVar[bool] = False


class Pooled:
    shares: ClassVar[Literal["models", "nothing", "rows"]] = "rows"
    takes_server_momentum: ClassVar[bool] = False
