"""How many of Ray's workers fit on the cores and GPUs."""

import re
from types import SimpleNamespace

import pytest
from lab import Lab

from lipfed_flwr import InputError
from lipfed_flwr.api import flower_run
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.gpu_memory import Gpu
from lipfed_flwr.engines.ray.resources import advise_on_share, gpu_share, nodes_for, worker_count

GB = 2**30


@pytest.mark.parametrize(
    ("clients", "cores", "threads", "at_once", "free_gb", "expected"),
    [
        (10, 2, 1, None, [], (2, 0, 10)),
        (1000, 16, 4, None, [], (4, 0, 32)),
        (1000, 128, 1, None, [], (32, 0, 64)),
        (3, 16, 1, None, [], (3, 0, 3)),
        (10, 2, 1, 5, [], (5, 0, 10)),
        # Half of each 24 GB card is for training, and a worker takes 2.3 GB and its context.
        (10, 16, 1, None, [24], (4, 0.25, 10)),
        (10, 16, 1, None, [9], (3, 0.3333, 10)),
        (10, 16, 1, None, [1], (1, 1.0, 8)),
        (10, 16, 1, 10, [1], (10, 0.1, 10)),
        (10, 16, 1, None, [24, 7], (4, 0.5, 10)),
        (5, 16, 1, None, [24] * 4, (4, 1.0, 5)),
        (10, 2, 1, None, [24] * 4, (4, 1.0, 10)),
    ],
)
def test_workers_fit_on_the_machine(clients, cores, threads, at_once, free_gb, expected):
    gpus = [Gpu(free * GB, 24 * GB) for free in free_gb]
    workers = worker_count(clients, cores, threads, at_once, gpus, int(2.3 * GB))
    assert (workers, gpu_share(workers, len(gpus)), nodes_for(clients, workers)) == expected


def test_a_full_gpu_among_free_ones_is_named():
    with pytest.raises(InputError, match=r"GPU 1 has too little.*CUDA_VISIBLE_DEVICES"):
        worker_count(10, 16, 1, None, [Gpu(24 * GB, 24 * GB), Gpu(GB // 2, 24 * GB)], 0)


@pytest.mark.parametrize(
    ("share", "most", "cards", "expected"),
    [
        # Half of an 8 GB card holds five workers of 0.1 GB and their contexts.
        (0.1, 10, 1, r"Warning: .* puts 10 workers on .* room for 5.*gpus=0.2 "),
        (0.1, 7, 2, r"Warning: .* puts 7 workers on .*gpus=0.25 "),
        (0.1, 4, 1, "$"),
        (0.2, 10, 1, "$"),
        (1.0, 10, 1, "A GPU has room for 5 .*gpus=0.2 "),
        (1.0, 3, 1, "A GPU has room for 3 .*gpus=0.3333 "),
        (1.0, 2, 2, "$"),
    ],
)
def test_a_users_share_is_held_against_the_memory(share, most, cards, expected):
    said = []
    advise_on_share(share, most, [Gpu(8 * GB, 8 * GB)] * cards, GB // 10, Console(said.append))
    assert re.match(expected, "".join(said))


def test_flwr_run_warns_of_too_small_a_share_before_it_trains(
    tmp_path, monkeypatch, no_waiting, no_run_reports, small_sample
):
    ray = pytest.importorskip("ray")
    worker = SimpleNamespace(get_assigned_resources=lambda: {"CPU": 2.0, "GPU": 0.1})
    monkeypatch.setattr(ray, "get_runtime_context", lambda: worker)
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"CPU": 6.0, "GPU": 1.0})
    for module in ("client.node_config", "engines.flower.client_app"):
        monkeypatch.setattr(f"lipfed_flwr.{module}.is_simulated", lambda: True)
    monkeypatch.setattr(flower_run, "gpus_for", lambda plans: [Gpu(4 * GB, 4 * GB)])
    lab = Lab(tmp_path, *({"partition_id": k, "num_partitions": 4} for k in range(4)))
    run = lab.flwr_run(out=tmp_path / "run", model="logistic", rounds=1, device="cpu")
    [warning] = [text for text in run.summary["warnings"] if "num-gpus" in text]
    assert "puts 3 workers" in warning and "num-gpus=0.5 " in warning
    assert lab.said[lab.said.index(f"Warning: {warning}") + 1].startswith("Training")
