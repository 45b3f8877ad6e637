"""Where a client's prepared examples are kept."""

import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from support import QUIET, TINY, plan_for

from lipfed_flwr.data.examples import Batch
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.training import prepared
from lipfed_flwr.training.prepared import DenseExamples, PreparedData

GB = 2**30


@pytest.mark.parametrize(("free_gb", "stays"), [(20, "meta"), (12, "cpu")])
def test_data_stays_on_the_device_while_half_of_it_is_free(free_gb, stays, monkeypatch):
    plan = plan_for(**TINY)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_gb * GB, 24 * GB))
    on = DenseExamples.on
    monkeypatch.setattr(DenseExamples, "on", lambda self, device: on(self, torch.device("meta")))
    data = PreparedData(
        lambda: open_data(plan.settings, QUIET), plan.task, torch.device("cuda"), None
    )
    assert data.examples(0, "train").batch(np.arange(4)).features.device.type == stays


@pytest.mark.parametrize(("is_worker", "uploads"), [(True, 4), (False, 3)])
def test_a_worker_keeps_only_its_current_client_on_the_device(
    is_worker, uploads, tmp_path, monkeypatch
):
    plan, on, copies = plan_for(**TINY), DenseExamples.on, []
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (20 * GB, 24 * GB))
    monkeypatch.setattr(
        DenseExamples, "on", lambda self, _: copies.append(1) or on(self, torch.device("meta"))
    )
    source, shared = open_data(plan.settings, QUIET), tmp_path if is_worker else None
    data = PreparedData(lambda: source, plan.task, torch.device("cuda"), shared)
    asked = [(0, "train"), (1, "evaluate"), (1, "train"), (1, "evaluate")]
    given = [data.examples(*each) for each in asked]
    assert all(e.whole.features.is_meta for e in given) and len(copies) == 3
    first, *others = map(weakref.ref, given)
    del given
    assert (first() is None) == is_worker and all(other() is not None for other in others)
    assert data.examples(0, "train").whole.features.is_meta and len(copies) == uploads


def test_a_copy_on_the_device_remembers_the_variances():
    groups = torch.tensor([0, 0, 1, 1])
    examples = DenseExamples.of(Batch(torch.tensor([[0.0], [2], [0], [4]]), groups, groups))
    examples.on(torch.device("cpu")).group_variances(2)
    assert examples.on(torch.device("meta")).group_variances(2).tolist() == [1, 4]


def test_a_second_worker_maps_the_first_ones_examples_and_never_opens_the_data(
    tmp_path, monkeypatch
):
    plan, cpu = plan_for(**TINY), torch.device("cpu")
    first = PreparedData(lambda: open_data(plan.settings, QUIET), plan.task, cpu, tmp_path)
    made = first.examples(1, "train")
    mapped = PreparedData(lambda: 1 / 0, plan.task, cpu, tmp_path).examples(1, "train")
    assert torch.equal(made.whole.features, mapped.whole.features)
    monkeypatch.setattr(prepared, "_MAX_DENSE_BYTES", 0)
    streamed = PreparedData(lambda: first.source, plan.task, cpu, None).examples(1, "train")
    assert torch.equal(streamed.batch(np.arange(len(made))).features, made.whole.features)


def test_a_table_of_many_codes_is_never_held_as_indicators(table):
    rows = [f"{n % 2},{n // 2 % 2},c{n // 4 % 30}" for n in range(600)]
    Path("p.csv").write_text("\n".join(["site,outcome,code", *rows]))
    plan = plan_for(**table)
    examples = PreparedData(lambda: plan.data, plan.task, torch.device("cpu"), None).examples(
        0, "train"
    )
    features = examples.batch(np.arange(len(examples))).features
    assert features.shape[1] == 30 and (features > 0).sum(dim=1).eq(1).all()
    assert examples.nbytes < features.nbytes / 10
