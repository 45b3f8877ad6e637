"""The SuperNodes of a deployment: who is there, and finding a site again after it was lost."""

import math
import os
import time
import tomllib
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from lipfed_flwr.client.node_config import package_version
from lipfed_flwr.config import catalog
from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.config.settings import AuditSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.engine import Answers, Engine
from lipfed_flwr.core.errors import InputError, RunError, clients_named, listing
from lipfed_flwr.core.messages import Cause, Fault, Hello, Response
from lipfed_flwr.core.problems import Problem, confirmed
from lipfed_flwr.core.requests import (
    AuditCounts,
    AuditNames,
    ClosingStep,
    Greet,
    ModelRequest,
    Request,
    Train,
)
from lipfed_flwr.data.layouts import agree_on_layout, problems_in
from lipfed_flwr.data.names import key_of, natural_order
from lipfed_flwr.engines.flower.link import Address, Link
from lipfed_flwr.metrics.checking import one_clients_tally
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.tally import Tally
from lipfed_flwr.privacy.replies import Named, scores_in
from lipfed_flwr.server.attendance import Attendance

_SERVER_FOLDER = "LIPFED_SERVER_FOLDER"  # `lipfed start` sets it
_SECONDS_FOR_A_HELLO = 90  # a little more than Flower takes to notice that a node is dead
_SECONDS_BEFORE_ASKING_AGAIN = 600
_SECONDS_BETWEEN_LOOKS = 0.5
_LEAST_SECONDS, _TIMES_THE_LONGEST, _MOST_DOUBLINGS = 600, 10, 2


class NodeRegistry:
    """Each online node's hello, or why it gave none. A node that restarts is asked again."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._answers: dict[Address, Hello | Fault] = {}
        self._next_try: dict[Address, float] = {}
        self.greeted: set[int] = set()
        """The nodes that had answered when the last wait ended."""

    def refresh(self) -> dict[Address, Hello | Fault]:
        due = [a for a in self.link.online() if self._next_try.get(a, -math.inf) < time.monotonic()]
        hellos, seconds = dict.fromkeys(due, Greet()), dict.fromkeys(due, _SECONDS_FOR_A_HELLO)
        for address, reply in self.link.exchange(hellos, seconds):
            answer = reply if isinstance(reply, Fault) else Hello.model_validate(reply.metrics)
            if isinstance(answer, Fault) and answer.cause is Cause.LATE:
                answer = Fault(Cause.LATE, f"it gave no sign of life in {_SECONDS_FOR_A_HELLO} s.")
            may_change = isinstance(answer, Fault) and answer.may_pass
            pause = _SECONDS_BEFORE_ASKING_AGAIN if may_change else math.inf
            self._answers[address], self._next_try[address] = answer, time.monotonic() + pause
        return {a: self._answers[a] for a in self.link.online() if a in self._answers}

    def wait_for(
        self, number: int, seconds: float, allows_broken: bool = False, nodes: Collection[int] = ()
    ) -> list[Hello]:
        """Return the hellos once there are this many, those of `nodes` too, or the time is up."""
        deadline = time.monotonic() + seconds
        while True:
            answers = self.refresh()
            hellos = [answer for answer in answers.values() if isinstance(answer, Hello)]
            for address, answer in answers.items():
                if isinstance(answer, Fault) and not (allows_broken and hellos):
                    name = self.expected().get(address.node_id, address.node_id)
                    raise InputError(f"Node {name} cannot take part: {answer.reason} See its log.")
            self.greeted = {address.node_id for address in answers}
            if (len(hellos) >= number and self.greeted >= {*nodes}) or time.monotonic() > deadline:
                return hellos
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def expected(self) -> dict[int, str]:
        """Return the names of the nodes that an operator has registered, by their ids.

        Without authentication, nodes come and go from the list by themselves, and have no names.
        """
        nodes = [node for node in self.link.registered() if not node.has_left]
        is_kept = _SERVER_FOLDER in os.environ or any(node.name for node in nodes)
        return {node.node_id: node.name or str(node.node_id) for node in nodes if is_kept}


def gather_sites(
    registry: NodeRegistry, settings: DataSettings, wait: float, console: Console
) -> list[str]:
    """Wait for all the nodes, check them against each other, and name them in the clients' order."""
    is_public = catalog.DATASETS[settings.dataset].is_public
    hellos = registry.wait_for(1, wait)
    announced = max((hello.num_partitions or 0 for hello in hellos), default=0) if is_public else 0
    expected, seconds = settings.num_clients or announced, f"{wait:g}"
    if_absent = {
        node: Problem("absent-site", name, facts={"seconds": seconds, "node": str(node)})
        for node, name in ({} if is_public else registry.expected()).items()
    }
    needed = [
        node for node, absence in if_absent.items() if not absence.is_among(settings.accepted)
    ]
    if len(hellos) < (number := max(expected, len(needed))):
        console.say(f"Waiting up to {seconds} s for {number} nodes")
    hellos = registry.wait_for(expected, wait, nodes=needed)
    absent = [absence for node, absence in if_absent.items() if node not in registry.greeted]
    console.warn(*confirmed(absent, settings.accepted))
    check_nodes(hellos, is_public)
    names = clients_named(sites := sorted((hello.site for hello in hellos), key=natural_order))
    if not (expected or if_absent or is_public):
        raise InputError(
            f"The SuperLink has no list of registered sites, so it is unknown whether {names} are "
            "all. Set num-clients to the number of sites."
        )
    if len(hellos) < expected:
        raise RunError(
            f"Only {len(hellos)} of {expected} nodes connected within {wait:g} s "
            f"(node-wait): {names}. Start the others, and see their logs if they are running."
        )
    if 0 < expected < len(hellos):
        raise InputError(f"The run is for {expected} clients, but {len(hellos)} are here: {names}.")
    if not is_public:
        known = set(map(key_of, [*sites, *(node.name for node in registry.link.registered())]))
        never = (site for site in _sites_set_up() if key_of(site) not in known)
        console.warn(*(Problem("unregistered-site", site) for site in never))
        return sites
    if hello := next((h for h in hellos if h.num_partitions != len(hellos)), None):
        raise InputError(
            f"The run has {len(hellos)} nodes on the public data set {settings.dataset}, so site "
            f"{hello.site} needs partition-id and num-partitions={len(hellos)} in its --node-config."
        )
    return [hello.site for hello in sorted(hellos, key=lambda hello: hello.partition or 0)]


def _sites_set_up() -> list[str]:
    server = os.environ.get(_SERVER_FOLDER)
    files = sorted(Path(server).parent.glob("site-*/link.toml")) if server else []
    return [tomllib.loads(file.read_text("utf-8"))["site"] for file in files]


def check_nodes(hellos: list[Hello], is_public: bool) -> None:
    if hello := next((h for h in hellos if h.version != package_version()), None):
        raise InputError(
            f"Site {hello.site} has lipfed-flwr {hello.version}, but the server has "
            f"{package_version()}. Install the same release everywhere."
        )
    partitions = Counter(hello.partition for hello in hellos if hello.partition is not None)
    if is_public and (twice := [p for p, times in partitions.items() if times > 1]):
        raise InputError(f"Two nodes have partition-id {twice[0]}. Give each its own.")
    names = Counter(key_of(hello.site) for hello in hellos)
    if hello := next((h for h in hellos if names[key_of(h.site)] > 1), None):
        raise InputError(
            f"Two nodes have the site name '{hello.site}'. Give each its own in --node-config."
        )


def gather_counts(
    engine: Engine, sites: list[str], settings: AuditSettings, console: Console
) -> tuple[Layout, Tally]:
    """Every site has to answer, since one that is missing may be the one that is served worst."""
    attendance = Attendance(engine, settings, sites, console, first_step="in the audit")
    sent = settings.changed(out=None, data_dir=None).model_dump_json()
    found = attendance.ask_all(AuditNames(description=sent), Named.read)
    names = [reply.names for reply in found]
    own = [replace(p, site=site) for site, r in zip(sites, found, strict=True) for p in r.problems]
    console.warn(*confirmed([*own, *problems_in(sites, names, settings)], settings.accepted))
    layout = agree_on_layout(sites, names, settings)
    request = AuditCounts(description=sent, layout=TypeAdapter(Layout).dump_json(layout).decode())
    tallies = attendance.ask_all(request, lambda reply: one_clients_tally(scores_in(reply), layout))
    silent = [site for site, each in zip(sites, tallies, strict=True) if each.bins is None]
    if settings.score and silent:
        console.warn(Problem("no-score-bins", facts={"sites": listing(silent)}))
    return layout, Tally.of_clients(dict(enumerate(tallies)), len(sites))


class DeployedEngine:
    """Flower's node ids are random, so a client is known by its site name or its partition-id."""

    is_simulated, has_workers = False, False

    def __init__(self, registry: NodeRegistry, sites: list[str], is_public: bool) -> None:
        self._registry, self._is_public = registry, is_public
        self._clients = {site: client for client, site in enumerate(sites)}
        self._addresses: dict[int, Address] = {}
        self._deadlines = _Deadlines()

    def ask(self, requests: Mapping[int, Request], seconds: float | None) -> Answers:
        self._find(requests)
        for client in requests.keys() - self._addresses.keys():
            yield client, Fault(Cause.LOST, "no node of that name and release is connected.")
        clients = {self._addresses[k]: k for k in requests if k in self._addresses}
        sent, start = {node: requests[k] for node, k in clients.items()}, time.monotonic()
        limits = {node: seconds or self._deadlines.seconds(node, sent[node]) for node in sent}
        for node, answer in self._registry.link.exchange(sent, limits):
            self._deadlines.note(node, sent[node], answer, time.monotonic() - start)
            yield clients[node], answer

    def wait_for(self, clients: Collection[int], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._find(clients) and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _find(self, clients: Collection[int]) -> bool:
        """A node keeps its client for as long as it is online. Only then can another take over."""
        online = set(self._registry.link.online())
        self._addresses = {k: node for k, node in self._addresses.items() if node in online}
        if not self._addresses.keys() >= set(clients):
            for address, hello in self._registry.refresh().items():
                if isinstance(hello, Hello) and hello.version == package_version():
                    client = hello.partition if self._is_public else self._clients.get(hello.site)
                    if client is not None:
                        self._addresses.setdefault(client, address)
        return self._addresses.keys() >= set(clients)


class _Deadlines:
    """Where `round-deadline` is unset, a request's is
    max(10 minutes, 10 x the longest that this node took for the same work) x 2^misses.

    Work that a node has not yet done since its last start has no deadline. A missed one is doubled,
    since the next try may have to wait for the late one to end.
    """

    def __init__(self) -> None:
        self._longest: dict[Hashable, float] = {}
        self._misses: Counter[Address] = Counter()
        self._tries: dict[int, tuple[str, float]] = {}

    def seconds(self, node: Address, request: Request) -> float:
        if (longest := self._longest.get((node, _work(request)))) is None:
            return math.inf
        factor: int = 2 ** min(self._misses[node], _MOST_DOUBLINGS)
        return max(_LEAST_SECONDS, _TIMES_THE_LONGEST * longest) * factor

    def note(self, node: Address, request: Request, answer: Response | Fault, took: float) -> None:
        if isinstance(request, Train) and request.secure:
            # A retry may get the stored reply at once, so the time of all the tries counts.
            terms, before = self._tries.get(request.client, ("", 0))
            took += before if terms == request.secure else 0
            self._tries[request.client] = request.secure, took
        if isinstance(answer, Fault):
            self._misses[node] += answer.cause is Cause.LATE
        elif isinstance(request, ModelRequest):
            key = node, _work(request)
            self._longest[key], self._misses[node] = max(took, self._longest.get(key, 0)), 0


def _work(request: Request) -> Hashable:
    """Requests with other entries, other switches or another closing step ask for other work."""
    config = request.config
    switches = frozenset(name for name, value in config.items() if value is True)
    step = (request.part, request.step) if isinstance(request, ClosingStep) else None
    return type(request), frozenset(config), switches, step
