"""The GPU path: what can be tested without one, and under the mark `gpu` what cannot."""

from unittest import mock

import numpy as np
import pytest
import torch
from support import QUIET, TINY, distance, final_model, plan_for, same_bits
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lipfed_flwr
from lipfed_flwr import Batch, InputError, Task, Turn
from lipfed_flwr.config import catalog
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.core.gpu_memory import Gpu
from lipfed_flwr.core.payload import to_bytes, unpack
from lipfed_flwr.data import prepared
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.data.prepared import DenseExamples, PreparedData
from lipfed_flwr.engines.ray.resources import share_out
from lipfed_flwr.methods.composition import load_parts
from lipfed_flwr.methods.lipfed import barrier
from lipfed_flwr.methods.method import Method
from lipfed_flwr.server.plan import Plan
from lipfed_flwr.server.strategy import StrategyRunner
from lipfed_flwr.training.loop import train
from lipfed_flwr.training.memory import training_bytes
from lipfed_flwr.training.models import build_model
from lipfed_flwr.training.statistics import GroupLosses

GB = 2**30
needs_gpu = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU"),
]


class OnlyOnMeta(TorchDispatchMode):
    """Fails on an operation that mixes devices. A host read fails by itself: meta has no values."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.ndim]
        assert len({t.device for t in tensors}) <= 1, f"{function} mixes devices"
        return function(*args, **kwargs or {})


def train_on_meta(method, device="meta", **settings):
    task = Task(clients=["a", "b"], labels=["x", "y"], groups=list("pqrs"), input_shape=(1, 16, 16))
    settings |= {"method": method, "batch_size": 8, "lipfed_warmup_rounds": 0, "num_clients": 2}
    settings = resolve_settings({"local_epochs": 1, "model": "logistic"} | settings)
    groups = torch.arange(16) % 4
    examples = DenseExamples.of(Batch(torch.ones(16, 1, 16, 16), groups // 2, groups))
    setup = Plan(settings, task, [], False, 0).setup(np.full((2, 4), 4))
    request = StrategyRunner(setup).requests(1, [*map(to_bytes, setup.initial_model.values())])[0]
    received = unpack(request.config) | {"lipfed.references": np.full(4, 0.3)}
    received |= {"levelup.noise-stds": np.ones(3), "levelup.group-weights": np.ones(4)}
    model = build_model(settings, task).to(device)
    turn = Turn(settings, task, 0, 1, model, examples.on(torch.device(device)), received)
    # Measuring the received model reads from the device, but once a turn and before any step.
    turn._losses = GroupLosses.of(torch.ones(16), torch.ones(16), groups, np.full(4, 4))
    turn.examples._variances = np.ones(4)
    with mock.patch("lipfed_flwr.methods.levelup.method._skill_ratio", return_value=1):
        hooks = [part(turn) for part in load_parts(method)]
    with OnlyOnMeta():
        return train(turn, hooks), turn


@pytest.mark.parametrize("method", catalog.METHODS)
def test_a_step_of_every_method_needs_no_host_read_and_no_stray_tensor(method):
    loss, turn = train_on_meta(method)
    assert (loss.device.type, turn.steps) == ("meta", 2)


@pytest.mark.parametrize("model", ["lenet", "vgg", "mlp"])
def test_so_does_a_step_of_each_model(model):
    assert train_on_meta("scaffold+lipfed", model=model, dp_epsilon=1)[1].steps == 2


class ReadsTheLoss(Method):
    def loss_term(self, step):
        return step.losses.mean() * (step.losses.mean().item() > 1)


class ForgetsTheDevice(Method):
    def loss_term(self, step):
        return torch.ones(4)[step.batch.groups].mean()


@pytest.mark.parametrize("fault", ["ReadsTheLoss", "ForgetsTheDevice"])
def test_that_check_catches_both_faults(fault):
    with pytest.raises((AssertionError, RuntimeError), match=r"mixes devices|meta tensors"):
        train_on_meta(f"test_gpu:{fault}")


def test_mixed_precision_changes_little_and_keeps_the_barrier_in_float32(tmp_path, monkeypatch):
    seen, psi = set(), barrier.extended_log_barrier
    monkeypatch.setattr(
        barrier, "extended_log_barrier", lambda z, *r: seen.add(z.dtype) or psi(z, *r)
    )
    full, mixed = (final_model(tmp_path / p, **TINY, precision=p) for p in ("float32", "bfloat16"))
    assert 0 < distance(full, mixed) < 0.01 and seen == {torch.float32}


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
    shares = share_out(clients, cores, threads, at_once, gpus, int(2.3 * GB))
    assert (shares.workers, shares.gpus_per_worker, shares.nodes) == expected


def test_a_full_gpu_among_free_ones_is_named():
    with pytest.raises(InputError, match=r"GPU 1 has too little.*CUDA_VISIBLE_DEVICES"):
        share_out(10, 16, 1, None, [Gpu(24 * GB, 24 * GB), Gpu(GB // 2, 24 * GB)])


def test_the_memory_estimate_of_a_linear_model_by_hand():
    model = torch.nn.Linear(100, 10)
    # It saves its input, which is also counted as the batch itself.
    assert training_bytes(model, torch.zeros(2, 100), 1000) == 6 * 4040 + 2 * 1000 * 2 * 400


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


class TestOnARealGpu:
    pytestmark = needs_gpu

    @pytest.mark.parametrize("method", sorted(catalog.METHODS.keys() - {"fairfed"}))
    def test_it_repeats_and_agrees_with_the_cpu(self, method, tmp_path):
        settings = TINY | {"model": "lenet", "method": method}
        cpu, gpu, again = (
            final_model(tmp_path / str(n), **settings | {"device": device})
            for n, device in enumerate(("cpu", "cuda", "cuda"))
        )
        assert same_bits(gpu, again) and distance(cpu, gpu) < 1e-2

    @pytest.mark.parametrize("precision", ["float32", "bfloat16"])
    def test_no_step_waits_for_the_host(self, precision, monkeypatch):
        def strictly(turn, hooks, train=train):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return train(turn, hooks)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        monkeypatch.setattr("test_gpu.train", strictly)
        monkeypatch.setattr("test_gpu.OnlyOnMeta", torch.enable_grad)
        loss, _ = train_on_meta("scaffold+lipfed", "cuda", model="lenet", precision=precision)
        assert loss.isfinite()

    @pytest.mark.engine
    def test_the_engine_puts_every_client_on_a_gpu(self, tmp_path):
        run = lipfed_flwr.run(out=tmp_path, device="cuda")
        assert run.summary["device"].startswith("cuda") and run.metrics["accuracy"] > 0.6
