"""A Flower Strategy as the server rule: a class, a function or partial that makes one, or an instance."""

import inspect
from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

from flwr.common import Parameters, ndarrays_to_parameters
from flwr.server import strategy as stock
from flwr.server.strategy import Strategy
from flwr.serverapp.strategy import Strategy as MessageStrategy

from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.methods.fedavg import FedAvg, Setup
from lipfed_flwr.methods.method import Method
from lipfed_flwr.methods.wrapper import StrategyWrapper
from lipfed_flwr.training.hooks import Turn

PROXIMAL_MU = "proximal_mu"
AVERAGING: tuple[type, ...] = (stock.FedAvg, stock.FaultTolerantFedAvg, stock.FedAvgM)
AVERAGING += (stock.FedAdam, stock.FedAdagrad, stock.FedYogi)
_UNWEIGHTED = (stock.FedMedian, stock.FedTrimmedAvg, stock.Krum, stock.Bulyan, stock.QFedAvg)
_WITHOUT_MEMORY = (stock.FedAvg, stock.FaultTolerantFedAvg, *_UNWEIGHTED[:-1])


class Alone(Method):
    """The clients of a server rule that has no method. They add the term that `FedProx` asks for."""

    @classmethod
    def _acts_on_steps(cls, settings: Settings) -> set[str]:
        """Another rule may ask for the term too. That shows in its requests, which then go in turn."""
        is_proximal = issubclass(class_of(cls.server_rule), stock.FedProx)
        return {"correct_gradients"} if is_proximal else set()

    def __init__(self, turn: Turn) -> None:
        super().__init__(turn)
        pulled = turn.parameters.values() if turn.received.get(PROXIMAL_MU) else ()
        self._anchors = [(parameter, parameter.detach().clone()) for parameter in pulled]

    def correct_gradients(self) -> None:
        for parameter, anchor in self._anchors:
            assert parameter.grad is not None
            parameter.grad.add_(parameter.detach() - anchor, alpha=self.turn.received[PROXIMAL_MU])


def class_of(rule: Any) -> type:
    rule = getattr(rule, "func", rule)  # as of a partial
    return rule if isinstance(rule, type) else type(rule)


def as_method(name: str, found: Any) -> type[Method]:
    """Return a method as it is, and for a server rule a method that has it."""
    if isinstance(found, type) and issubclass(found, Method):
        return found
    _check_is_rule(name, found)
    return type(name.partition(":")[2] or found.__name__, (Alone,), {"server_rule": found})


def _check_is_rule(name: str, found: Any) -> None:
    kind = found if isinstance(found, type) else type(found)
    if issubclass(kind, StrategyWrapper):
        raise InputError(
            f"{name} is a wrapper for an app of your own. Name the Strategy inside it, and join "
            'the two: "lipfed+my_module:Mine", or in Python ("lipfed", strategy).'
        )
    if issubclass(kind, MessageStrategy):
        raise InputError(
            f"{name} is a Strategy of flwr.serverapp.strategy, which cannot drive a NumPyClient. Take "
            "or subclass the one of that name in flwr.server.strategy, or add LipFed to your own app."
        )
    if not issubclass(kind, Strategy) and (kind is found or not callable(found)):
        raise InputError(
            f"{name} is not a method. It must be a subclass of lipfed_flwr.Method or of "
            "lipfed_flwr.FedAvg, a flwr.server.strategy.Strategy, or a function that returns one."
        )


def build(maker: Any, setup: Setup) -> Strategy:
    """Return a Strategy that no other run shares. It gets the first model if it needs one."""
    if isinstance(maker, Strategy):
        return deepcopy(maker)
    first = ndarrays_to_parameters(list(setup.initial_model.values()))
    offered = {"initial_parameters": first, PROXIMAL_MU: setup.settings.fedprox_mu}
    taken = dict(inspect.signature(maker).parameters)
    if any(each.kind is each.VAR_KEYWORD for each in taken.values()):  # passed on to its bases
        for base in getattr(getattr(maker, "func", maker), "__mro__", ())[1:-1]:
            taken = dict(inspect.signature(base).parameters) | taken
    unset = [
        n for n in offered if n in taken and taken[n].default in (None, inspect.Parameter.empty)
    ]
    made = maker(**{name: offered[name] for name in unset})
    _check_is_rule(f"What {setup.settings.method} returns", type(made))
    return deepcopy(made) if inspect.isfunction(maker) else made  # type: ignore[no-any-return]


def takes_momentum(rule: Any) -> bool:
    """A Strategy that aggregates in a way of its own may have momentum, so it has to say."""
    is_plain = any(type(rule).aggregate_fit is kind.aggregate_fit for kind in _WITHOUT_MEMORY)
    return bool(getattr(rule, "takes_server_momentum", is_plain))


def takes_weights(rule: Any) -> bool:
    return bool(getattr(rule, "takes_site_weights", not isinstance(rule, _UNWEIGHTED)))


def check(rule: Any, setup: Setup, sent: Iterable[str], warn: Callable[[str], None]) -> None:
    """Tell what a Strategy would do in an app of its own, and cannot here. `sent` is its config."""
    name, clients = type(rule).__name__, setup.clients_per_round
    for key in ("min_fit_clients", "min_available_clients"):
        if getattr(rule, key, 0) > max(clients, 2):  # 2 is Flower's default
            raise InputError(
                f"{name} has {key} = {getattr(rule, key)}, and a round has {clients} clients. "
                "Lower it, or raise fraction-fit."
            )
    if isinstance(rule, stock.QFedAvg) and rule.evaluate_fn is None:
        raise InputError(f"{name} needs an evaluate_fn on the server. Take the method qfedavg.")
    if isinstance(rule, stock.FedAvgM) and not rule.server_opt:
        warn(f"{name} has server_momentum = 0, so it is FedAvg. Set that, or take fedavgm.")
    if getattr(rule, "evaluate_fn", None) and not isinstance(rule, stock.QFedAvg):
        warn(f"The evaluate_fn of {name} is not called: the sites score the model.")
    if unread := sorted(set(sent) - {PROXIMAL_MU}):
        warn(
            f"{name} sends {', '.join(unread)}, which the clients do not read. They train by the "
            "run's settings, such as learning-rate and local-epochs."
        )


def sparing_buffers(rule: Strategy, setup: Setup) -> Strategy:
    steps = isinstance(rule, stock.FedOpt | stock.FedAvgM)
    has_buffers = len(setup.trainable) < len(setup.initial_model)
    return _AveragedBuffers(rule, setup) if steps and has_buffers else rule


class _AveragedBuffers(StrategyWrapper):
    """Flower's optimisers also step BatchNorm's statistics, and can make a variance negative."""

    def __init__(self, strategy: Strategy, setup: Setup) -> None:
        super().__init__(strategy)
        self._average = FedAvg(setup)

    def aggregated(self, model: Parameters, results: list[Any]) -> Parameters:
        mean, setup = self._average.aggregate_fit(0, results, [])[0], self._average.setup
        pairs = zip(setup.initial_model, model.tensors, mean.tensors, strict=True)
        tensors = [own if name in setup.trainable else usual for name, own, usual in pairs]
        return Parameters(tensors, model.tensor_type)
