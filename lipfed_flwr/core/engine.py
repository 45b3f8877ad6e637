"""What carries requests to the clients, and brings their answers."""

from collections.abc import Collection, Generator, Iterator, Mapping
from typing import Protocol

from lipfed_flwr.core.errors import InputError, RunError
from lipfed_flwr.core.messages import Fault, Response
from lipfed_flwr.core.requests import Request

Answers = Iterator[tuple[int, Response | Fault]]
Outcomes = Generator[InputError | RunError | None, None, None]
"""How each of a simulation's runs ended: its error, or None."""


class Engine(Protocol):
    """The clients are numbered from 0."""

    is_simulated: bool
    has_workers: bool
    """Whether several processes serve the same clients, and so gain from sharing their examples."""

    def ask(self, requests: Mapping[int, Request], seconds: float | None) -> Answers:
        """Yield each client's response or fault as it comes. After `seconds`, the rest are late."""

    def wait_for(self, clients: Collection[int], seconds: float) -> None:
        """Return once all these clients can be reached, or the time is up."""
