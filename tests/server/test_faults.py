"""Clients that are lost, late or wrong, without Ray."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from flwr.common import bytes_to_ndarray, ndarray_to_bytes
from support import (
    QUIET,
    TINY,
    RecordingEngine,
    final_model,
    model_bytes,
    plan_for,
    round_loop,
    same_bits,
)

import lipfed_flwr
from lipfed_flwr import RunError
from lipfed_flwr.core.errors import MachineError
from lipfed_flwr.core.messages import Cause, Fault
from lipfed_flwr.core.payload import pack, unpack
from lipfed_flwr.engines.local import simulate
from lipfed_flwr.storage.checkpoints import ClientState

pytestmark = pytest.mark.usefixtures("no_engine", "no_charts", "small_sample")
SETTINGS = TINY | {"method": "scaffold+lipfed", "rounds": 4}
LOST = Fault(Cause.LOST, "its node went offline.")


class Unreliable(RecordingEngine):
    """Client 1 does its work, and then `spoil(round, reply)` decides what arrives."""

    def __init__(self, spoil):
        super().__init__()
        self.spoil, self.rounds_asked = spoil, []

    def answer(self, client, request):
        reply = super().answer(client, request)
        if client != 1 or not request.tensors:
            return reply
        self.rounds_asked.append(round := getattr(request, "round", "last"))
        return self.spoil(round, reply) or reply


@pytest.fixture
def use(monkeypatch):
    def use(spoil):
        nodes = Unreliable(spoil)
        monkeypatch.setattr("lipfed_flwr.engines.local.LocalEngine", lambda *_: nodes)
        return nodes

    return use


def test_a_lost_client_is_retried_and_then_stops_the_run_by_name(tmp_path, use, no_reports):
    whole = lipfed_flwr.run(out=tmp_path / "whole", **SETTINGS)
    nodes = use(lambda round, reply: round == 2 and nodes.rounds_asked.count(2) < 3 and LOST)
    assert model_bytes(lipfed_flwr.run(out=tmp_path / "a", **SETTINGS).path) == model_bytes(
        whole.path
    )
    assert nodes.rounds_asked == [1, 2, 2, 2, 3, 4, "last"]

    use(lambda round, reply: round == 2 and LOST)
    with pytest.raises(RunError, match=r"(?s)Client 1 .* round 2.*--resume"):
        lipfed_flwr.run(out=tmp_path / "b", **SETTINGS)
    assert lipfed_flwr.load(tmp_path / "b").summary["rounds_completed"] == 1
    use(lambda round, reply: None)
    assert model_bytes(lipfed_flwr.run(resume=tmp_path / "b").path) == model_bytes(whole.path)


def test_under_a_quorum_the_run_goes_on_and_the_client_rejoins(tmp_path, use, capsys, no_reports):
    nodes = use(lambda round, reply: round in (2, 3) and LOST)
    run = lipfed_flwr.run(out=tmp_path, **SETTINGS, quorum=0.6, retries=1)
    assert nodes.rounds_asked == [1, 2, 2, 3, 4, "last"]
    assert run.summary["missing_clients"] == {"1": {"training": [2, 3], "scoring": [1, 2]}}
    assert run.rounds["missing_from_training"].notna().tolist() == [False, True, True, False]
    printed = " ".join(capsys.readouterr().out.split())
    assert (
        "trained without client 1 scored without client 1" in printed
        and "1 is back in round 4" in printed
    )
    assert "1 (training in round 2 to 3; scoring in round 1 to 2)" in printed
    assert "cover only" not in printed


def test_a_turn_that_never_arrived_leaves_no_trace_in_scaffolds_invariant(tmp_path):
    nodes = Unreliable(lambda round, reply: round in (2, 4) and LOST)
    list(loop := round_loop(tmp_path, nodes, **SETTINGS, quorum=0.5))
    turns = loop.progress.last_turns.tolist()
    states = [ClientState(tmp_path / f"client-state/{k}").after(t) for k, t in enumerate(turns)]
    assert turns == [4, 3, 4]
    rule = loop.runner.strategy.strategy
    for key, control in rule.state.items():
        mean = sum(p * state[key] for p, state in zip(rule.shares, states, strict=True))
        assert np.abs(control - mean).max() < 1e-12


def test_figures_over_fewer_sites_are_marked_in_every_output(tmp_path, use, capsys):
    use(lambda round, reply: round != 1 and LOST)
    sweep = lipfed_flwr.compare(seeds=[0, 1], out=tmp_path, **TINY, quorum=0.5)
    run = sweep.runs["lipfed/seed-0"]
    assert run.summary["clients_scored"] == 2 and run.tpr.loc["1"].isna().all()
    assert run.metrics["accuracy"] == pytest.approx(run.counts.client_accuracy[[0, 2]].mean())
    assert pd.read_csv(run.path / "subgroups.csv").query("missing")["client"].tolist() == [1] * 10
    for text in (str(run), (run.path / "report.html").read_text(), run._repr_html_()):
        assert "cover only 2 of 3 clients" in text and "nan" not in text.split()
    for name in (
        "report.html",
        "tables/summary.md",
        "tables/differences.tex",
        "tables/subgroups.md",
    ):
        assert "without client 1." in (tmp_path / name).read_text()
    for name in ("comparison.csv", "tables/summary.csv", "tables/differences.csv"):
        assert set(pd.read_csv(tmp_path / name)["missing_clients"]) == {1}


def test_a_round_that_draws_only_an_absent_client_leaves_the_model_as_it_was(tmp_path):
    nodes = Unreliable(lambda round, reply: LOST)
    results = list(
        round_loop(tmp_path, nodes, **TINY | {"rounds": 8}, fraction_fit=0.3, quorum=0.6)
    )
    unchanged = [same_bits(a.model, b.model) for a, b in pairwise(results)]
    assert unchanged == [result.missing == [1] for result in results[1:]] and any(unchanged)


def test_a_quorum_that_is_not_met_stops_the_run(tmp_path, use, no_reports):
    use(lambda round, reply: LOST)
    with pytest.raises(RunError, match="Client 1 failed in round 1"):
        lipfed_flwr.run(out=tmp_path, **TINY, quorum=0.67)


@pytest.mark.parametrize(
    ("cause", "kind"),
    [(Cause.LOST, MachineError), (Cause.MACHINE, MachineError), (Cause.RAISED, RunError)],
)
def test_a_machines_trouble_is_told_from_the_runs_own(cause, kind, table, use):
    use(lambda round, reply: Fault(cause, "it stopped."))
    [error] = simulate([plan_for(**table, out="a", retries=0, stack_clients=False)], QUIET)
    assert type(error) is kind


def with_array(index, change):
    def spoil(reply):
        tensors = reply.tensors
        tensors[index] = ndarray_to_bytes(change(bytes_to_ndarray(tensors[index])))

    return spoil


def with_metric(name, change):
    def spoil(reply):
        values = unpack(reply.metrics)
        values[name] = change(values[name])
        return replace(reply, metrics=pack({n: v for n, v in values.items() if v is not None}))

    return spoil


@pytest.mark.parametrize(
    ("method", "spoil", "cause"),
    [
        ("fedavg", with_array(0, lambda a: a * np.float32("nan")), "NaN"),
        ("fedavg", with_array(1, lambda a: a[:1]), "shape"),
        ("fedavg", with_array(1, lambda a: a.astype(str)), "not float32"),
        ("fedavg", lambda reply: reply.tensors.append(b""), "3 arrays, not 2"),
        ("fedavg", lambda reply: reply.tensors.__setitem__(0, b"junk"), "impossible"),
        ("fedavg", lambda reply: replace(reply, num_examples=10**9), "1000000000 examples"),
        ("fedavg", with_metric("run.scores.correct", lambda a: a + 5000), "'correct'"),
        ("fedavg", with_metric("run.scores.count", lambda a: a + 0.5), "whole numbers"),
        ("fedavg", with_metric("run.reply", lambda text: "{}"), "keeps_state"),
        ("fedavg", with_metric("run.reply", lambda t: t.replace("[", "[0,", 1)), "'predicted'"),
        ("afl", with_metric("loss", lambda a: np.inf), "'loss' holds NaN or infinity"),
        ("afl", with_metric("loss", lambda a: None), "lacks 'loss'"),
        ("lipfed", with_metric("lipfed.counts", lambda a: -a), "'lipfed.counts' is negative"),
        ("lipfed", with_metric("lipfed.risk-sums", lambda a: a + 999), "'lipfed.risk-sums'"),
        ("lipfed", with_metric("lipfed.variances", lambda a: a[1:]), "not 10 numbers"),
        ("scaffold", with_metric("scaffold.control.1.weight", lambda a: a[0]), "another shape"),
    ],
)
def test_an_impossible_reply_is_rejected_by_name_and_never_reaches_the_model(
    method, spoil, cause, tmp_path
):
    settings = TINY | {"method": method, "rounds": 2, "batch_size": 4096}
    bad = Unreliable(lambda round, reply: round == 2 and spoil(reply))
    with pytest.raises(RunError, match=f"Client 1 was rejected in round 2: .*{cause}"):
        list(round_loop(tmp_path / "a", bad, **settings))
    if cause == "NaN":
        silent = Unreliable(lambda round, reply: round == 2 and LOST)
        one, other = (
            list(round_loop(tmp_path / name, nodes, **settings, quorum=0.5))[-1].model
            for name, nodes in (("b", bad), ("c", silent))
        )
        assert same_bits(one, other)


@pytest.mark.parametrize("method", ["fedfv", "flwr.server.strategy:FedMedian"])
def test_replies_that_wait_on_disk_give_the_same_bits(method, tmp_path, monkeypatch):
    in_memory = final_model(tmp_path / "a", **TINY, method=method)
    monkeypatch.setattr("lipfed_flwr.server.replies._MAX_BYTES_IN_MEMORY", 40_000)
    assert same_bits(in_memory, final_model(tmp_path / "b", **TINY, method=method))
