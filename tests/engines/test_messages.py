"""Requests and replies on their way, and what a site's policy takes out of a reply."""

import io
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common import Code, EvaluateRes, Status
from flwr.compat.common.recorddict_compat import evaluateres_to_recorddict
from pydantic import ValidationError

from lipfed_flwr.client.failures import fault_for
from lipfed_flwr.client.node_config import NodeConfig
from lipfed_flwr.client.policy import Policy
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.messages import Kind, Response
from lipfed_flwr.core.payload import to_bytes, view_of
from lipfed_flwr.core.problems import Problem, notice
from lipfed_flwr.core.requests import ClosingStep, Prepare, Score, Train, read_request
from lipfed_flwr.core.site_model import SiteReport
from lipfed_flwr.engines.flower import link, prompt_supernode
from lipfed_flwr.privacy.budget import Budget
from lipfed_flwr.privacy.replies import Prepared, Scored, Validated

GRID = np.arange(12.0).reshape(3, 4)
NODE, BUDGET = NodeConfig(site="a"), Budget(once=1, per_round=1, releases=1, statistics=3, every=1)


@pytest.mark.parametrize("array", [GRID, GRID.T, GRID[:, ::2], GRID[:0], GRID > 2, np.array(3)])
def test_an_array_is_read_as_numpy_loads_it(array):
    ours, theirs = view_of(to_bytes(array)), np.load(io.BytesIO(to_bytes(array)))
    np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    "sent",
    [
        Prepare(client=1, first_model=b"\xff\x00"),
        Train(client=1, round=3, last_turn=2, score=True, payload={"round": 9, "a.npy": b"\xff"}),
        Score(client=0, threshold=0.0, in_full=True),
        ClosingStep(client=0, round=2, part=0, step="fit"),
    ],
)
def test_a_request_arrives_as_it_was_sent(sent):
    assert read_request(sent.config) == sent


@pytest.mark.parametrize("wrong", [{"run.ask": "rows"}, {"run.client": "all"}])
def test_a_site_reads_only_the_requests_that_it_knows(wrong):
    with pytest.raises(ValidationError):
        read_request(Score(client=0).config | wrong)


@pytest.mark.parametrize(
    ("policy", "are_sent"),
    [(Policy(NODE), True), (Policy(NODE, BUDGET), False), (Policy(None), False)],
)
def test_problems_leave_a_node_without_cells_and_never_under_privacy(policy, are_sent):
    found = [notice("Jane Doe"), Problem("notice", column="age", count=2, place="Jane Doe.png")]
    reply = Prepared(device="cpu", slower_because="", problems=found, group_sizes=[9])
    arrived = Prepared.read(Response(policy.passed(reply).metrics)).problems
    assert arrived == [Problem("notice"), Problem("notice", column="age", count=2)] * are_sent


@pytest.mark.parametrize("budget", [None, BUDGET])
def test_under_privacy_no_note_and_no_validation_loss_leaves(budget):
    policy = Policy(NODE, budget)
    site = policy.passed(Scored(site=SiteReport(threshold=0.3, notes={"rows": 7}))).site
    assert (site.threshold, site.notes) == (0.3, {} if budget else {"rows": 7})
    assert policy.passed(Validated(loss=0.5)).loss == (None if budget else 0.5)


@pytest.mark.parametrize("budget", [None, BUDGET])
def test_under_privacy_an_error_does_not_even_name_its_column(budget):
    with pytest.raises(InputError) as raised, Policy(NODE, budget).guarding_errors():
        raise InputError("Jane Doe is no age.").sent_as("a cell of 'weight' cannot be read.")
    told = fault_for(raised.value, is_simulated=False).reason
    assert "Jane" not in told and ("weight" in told) == (budget is None)


def test_large_metrics_travel_as_arrays_which_flower_uploads_in_pieces(no_waiting):
    metrics = {
        "variates": bytes(range(256)) * 10_000,
        "survey": "Zürich" * 50_000,
        "none": b"",
        "n": 1,
    }
    content = evaluateres_to_recorddict(EvaluateRes(Status(Code.OK, ""), 0.0, 0, dict(metrics)))
    content = link.packed(content)
    assert len(content) == len(content.array_records) == 1
    reply = Message(content, reply_to=Message(RecordDict(), 1, "evaluate"))
    assert link._decoded(reply, Kind.EVALUATE).metrics == metrics


@pytest.mark.parametrize("data", [b"", b"\xc1", b"\x01", b"\x81\xa1a\x92\xa1b\x80", "text"])
def test_a_packed_reply_that_is_damaged_is_rejected(data, no_waiting):
    content = RecordDict({"packed": ConfigRecord({"data": data})})
    reply = Message(content, reply_to=Message(RecordDict(), 1, "evaluate"))
    assert link._decoded(reply, Kind.EVALUATE).cause is link.Cause.REJECTED


def test_a_small_model_travels_to_a_node_as_one_record_and_arrives_as_its_own():
    tensors = [to_bytes(np.full(size, size)) for size in range(12)]
    content = link.packed(link._encoded(Score(client=0, tensors=tensors)))
    assert len(content) == len(content.config_records) == 1
    content = link.unpacked(content)
    assert content == link._encoded(Score(client=0, tensors=tensors))
    assert [array.data for array in next(iter(content.array_records.values())).values()] == tensors


def test_a_node_polls_often_only_just_after_it_has_worked(monkeypatch):
    slept = []
    clock = SimpleNamespace(sleep=slept.append, monotonic=lambda: 100 + sum(slept))
    monkeypatch.setattr(prompt_supernode, "time", clock)
    sleep = prompt_supernode.Sleeper()
    for seconds in (3, 0.5, *[3] * 19):
        sleep(seconds)
    assert slept == pytest.approx([3, 0.1, *[0.6] * 17, 3, 3])
