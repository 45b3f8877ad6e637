"""Default deadlines and lost messages, on a node that takes its messages in order, in made-up time."""

import math
from types import SimpleNamespace

import pytest
from flwr.app import Error, Message, RecordDict

from lipfed_flwr.client.node_config import package_version
from lipfed_flwr.core.messages import Cause, Hello, Response
from lipfed_flwr.core.requests import ClosingStep, Score, Train
from lipfed_flwr.engines.flower import deployed, link

TRAIN = Train(client=0, round=1)
LOST, DAY = None, 24 * 3600


class OneNode:
    """A Grid, a clock and a registry in one."""

    def __init__(self):
        self.now, self.busy_until, self.started, self.due = 0, 0, "first", []
        self.link = link.Link(self, poll_seconds=10)
        self.engine = deployed.DeployedEngine(self, ["a"], False)

    def ask(self, request, takes, deadline=None):
        """Return the fault's cause, if there is one, and how long the server waited."""
        self.takes, start = takes, self.now
        [(_, answer)] = self.engine.ask({0: request}, deadline)
        return getattr(answer, "cause", None), self.now - start

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        assert self.now < 3 * DAY, "The server waits for ever"

    def refresh(self):
        who = {"site": "a", "partition": None, "num_partitions": None, "is_simulated": False}
        return {self.link.online()[0]: Hello(**who, version=package_version())}

    def get_nodes(self):
        return [SimpleNamespace(node_id=7, last_activated_at=self.started)]

    def push_messages(self, messages):
        [message] = messages
        message.metadata.__dict__["_message_id"] = str(len(self.due))
        takes = 0 if message.metadata.message_type == "query" else self.takes
        if self.busy_until > (expiry := self.now + message.metadata.ttl):
            self.due.append((expiry, Message(Error(3, "expired"), reply_to=message)))
        else:
            self.busy_until = max(self.busy_until, self.now) + (takes or 0)
            reply = Message(RecordDict(), reply_to=message)
            self.due.append((math.inf if takes is LOST else self.busy_until, reply))
        return [message.metadata.message_id]

    def pull_messages(self, ids):
        return [reply for time, reply in (self.due[int(i)] for i in ids) if time <= self.now]


@pytest.fixture
def node(monkeypatch, no_waiting):
    node = OneNode()
    for module in (link, deployed):
        monkeypatch.setattr(module, "time", node)
    decode = link._decoded
    monkeypatch.setattr(
        link, "_decoded", lambda m, k: decode(m, k) if m.has_error() else Response({})
    )
    return node


@pytest.mark.parametrize(("first", "deadline"), [(20, 600), (500, 5000)])
def test_a_hung_node_is_given_up_after_ten_times_its_usual_time(node, first, deadline):
    assert node.ask(TRAIN, first) == (None, first)
    assert node.ask(TRAIN, math.inf) == (Cause.LATE, deadline)


def test_a_second_try_has_time_to_wait_for_the_late_first_one(node):
    node.ask(TRAIN, 100)
    assert node.ask(TRAIN, 1200)[0] is Cause.LATE
    assert node.ask(TRAIN, 1200) == (None, 1400)


@pytest.mark.parametrize(
    ("quick", "slow"),
    [
        (TRAIN, Train(client=0, round=1, score=True)),
        (TRAIN, Train(client=0, round=1, payload={"references.npy": b""})),
        (TRAIN, Score(client=0)),
        (ClosingStep(client=0, round=1, step="one"), ClosingStep(client=0, round=1, step="two")),
    ],
)
def test_other_work_than_before_is_never_cut_off(node, quick, slow):
    node.ask(quick, 10)
    assert node.ask(slow, 7200) == (None, 7200)


def test_the_first_turn_after_a_start_is_never_cut_off(node):
    assert node.ask(TRAIN, 7200) == (None, 7200)
    node.started = "again"
    assert node.ask(TRAIN, DAY) == (None, DAY)


def test_a_stored_reply_after_a_restart_does_not_shorten_the_deadline(node):
    masked = Train(client=0, round=1, secure="one")
    node.ask(masked, 7200)
    node.started = "again"
    node.ask(masked, 10)
    assert node.ask(Train(client=0, round=2, secure="two"), 7200) == (None, 7200)


def test_a_lost_message_is_noticed_even_in_the_first_round(node):
    cause, waited = node.ask(TRAIN, LOST)
    assert cause is Cause.LOST and 300 < waited < 340


def test_a_round_deadline_replaces_the_default(node):
    node.ask(TRAIN, 20)
    assert node.ask(TRAIN, 3000, deadline=4000) == (None, 3000)
    assert node.ask(TRAIN, 100, deadline=50) == (Cause.LATE, 50)
