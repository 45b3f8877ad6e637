"""The GPU path: what can be tested without one, and under the mark `gpu` what cannot."""

import sys
from unittest import mock

import numpy as np
import pytest
import torch
from support import CHECKOUT, TINY, command, distance, final_model, same_bits
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lipfed_flwr
from lipfed_flwr import Batch, Task, Turn
from lipfed_flwr.config import catalog
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.core.payload import to_bytes, unpack
from lipfed_flwr.methods.composition import load_parts
from lipfed_flwr.methods.lipfed import barrier
from lipfed_flwr.methods.method import Method
from lipfed_flwr.server.plan import Plan
from lipfed_flwr.server.strategy import StrategyRunner
from lipfed_flwr.training.device import training_bytes
from lipfed_flwr.training.loop import Loop
from lipfed_flwr.training.models import build_model
from lipfed_flwr.training.prepared import DenseExamples
from lipfed_flwr.training.statistics import GroupLosses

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


def train_on_meta(method, device="meta", sent="lipfed.references", **settings):
    task = Task(clients=["a", "b"], labels=["x", "y"], groups=list("pqrs"), input_shape=(1, 16, 16))
    settings |= {"method": method, "batch_size": 8, "lipfed_warmup_rounds": 0, "num_clients": 2}
    settings = resolve_settings({"local_epochs": 1, "model": "logistic"} | settings)
    groups = torch.arange(16) % 4
    examples = DenseExamples.of(Batch(torch.ones(16, 1, 16, 16), groups // 2, groups))
    setup = Plan(settings, task, [], False, 0).setup(np.full((2, 4), 4))
    request = StrategyRunner(setup).requests(1, [*map(to_bytes, setup.initial_model.values())])[0]
    received = unpack(request.config) | {sent: np.full(4, 0.3)}
    received |= {"levelup.noise-stds": np.ones(3), "levelup.group-weights": np.ones(4)}
    received |= {"mwr.importance": np.full(2, 0.5), "fjord.cap": 0.8}
    model = build_model(settings, task).to(device)
    turn = Turn(settings, task, 0, 1, model, examples.on(torch.device(device)), received)
    # Measuring the received model reads from the device, but once a turn and before any step.
    turn._losses = GroupLosses.of(torch.ones(16), torch.ones(16), groups, np.full(4, 4))
    turn.logits = lambda model, examples: np.zeros((16, 2))
    turn.examples._variances = {4: np.ones(4)}
    with mock.patch("lipfed_flwr_baselines.levelup.method._skill_ratio", return_value=1):
        hooks = [part(turn) for part in load_parts(method)]
    with OnlyOnMeta():
        return Loop(turn, hooks).take_steps(), turn


@pytest.mark.parametrize("method", sorted(catalog.METHODS.keys() - catalog.EXACT))
def test_a_step_of_every_method_needs_no_host_read_and_no_stray_tensor(method):
    loss, turn = train_on_meta(method)
    assert (loss.device.type, turn.steps) == ("meta", 2)


@pytest.mark.parametrize("model", ["lenet", "vgg", "mlp"])
def test_so_does_a_step_of_each_model(model):
    assert train_on_meta("scaffold+lipfed", model=model, dp_epsilon=1)[1].steps == 2
    assert train_on_meta("fjord", model=model)[1].steps == 2


def test_so_does_a_step_of_lipfeds_default_barrier():
    assert train_on_meta("lipfed", sent="lipfed.factors")[1].steps == 2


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
    seen, gradient = set(), barrier.Barrier._gradient

    def watched(self, losses, groups):
        seen.add(losses.dtype)
        return gradient(self, losses, groups)

    monkeypatch.setattr(barrier.Barrier, "_gradient", watched)
    full, mixed = (
        final_model(tmp_path / p, **TINY, lipfed_preset="tuned", precision=p)
        for p in ("float32", "bfloat16")
    )
    assert 0 < distance(full, mixed) < 0.01 and seen == {torch.float32}


def test_the_memory_estimate_of_a_linear_model_by_hand():
    model = torch.nn.Linear(100, 10)
    # It saves its input, which is also counted as the batch itself.
    assert training_bytes(model, torch.zeros(2, 100), 1000) == 6 * 4040 + 2 * 1000 * 2 * 400


LOOKS_AT_THE_GPUS = """
import os, torch
from lipfed_flwr.engines.choice import can_fork
from lipfed_flwr.training.device import visible_gpus

assert not can_fork(1)
if os.fork() == 0:
    os._exit(int(torch.zeros(1, device="cuda")))
assert os.wait()[1] == 0, "a forked process cannot use the GPU"
gpus = visible_gpus()
assert gpus and all(0 < gpu.free <= 1.05 * gpu.total for gpu in gpus), gpus
assert not any(map(torch._C._cuda_hasPrimaryContext, range(len(gpus)))), "a context is open"
"""


class TestOnARealGpu:
    pytestmark = needs_gpu

    @pytest.mark.parametrize(
        "method", sorted(catalog.METHODS.keys() - {"fairfed", "fcfl", *catalog.EXACT})
    )
    def test_it_repeats_and_agrees_with_the_cpu(self, method, tmp_path):
        settings = TINY | {"model": "lenet", "method": method}
        cpu, gpu, again = (
            final_model(tmp_path / str(n), **settings | {"device": device})
            for n, device in enumerate(("cpu", "cuda", "cuda"))
        )
        assert same_bits(gpu, again) and distance(cpu, gpu) < 1e-2

    @pytest.mark.parametrize("precision", ["float32", "bfloat16"])
    def test_no_step_waits_for_the_host(self, precision, monkeypatch):
        def strictly(loop, take_steps=Loop.take_steps):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return take_steps(loop)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        monkeypatch.setattr(Loop, "take_steps", strictly)
        monkeypatch.setattr("test_gpu.OnlyOnMeta", torch.enable_grad)
        loss, _ = train_on_meta("scaffold+lipfed", "cuda", model="lenet", precision=precision)
        assert loss.isfinite()

    def test_looking_at_the_gpus_opens_no_context_and_allows_a_fork(self):
        done = command(sys.executable, "-c", LOOKS_AT_THE_GPUS, cwd=CHECKOUT, timeout=60)
        assert done.returncode == 0, done.stderr

    @pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=pytest.mark.engine)])
    def test_the_engine_puts_every_client_on_a_gpu(self, engine, tmp_path):
        if engine == "ray":
            pytest.importorskip("ray")
        run = lipfed_flwr.run(out=tmp_path, device="cuda", engine=engine)
        assert run.summary["device"].startswith("cuda") and run.metrics["accuracy"] > 0.6
