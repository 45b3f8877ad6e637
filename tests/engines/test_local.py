"""The local engine, and when it is chosen. `test_ray.py` shows that Ray gives the same bits."""

import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch
from support import CHECKOUT, TINY, command, flags, model_bytes, plan_for

import lipfed_flwr
from lipfed_flwr import InputError, Method, RunError
from lipfed_flwr.cli import main
from lipfed_flwr.core.console import Console
from lipfed_flwr.engines import choice, local
from lipfed_flwr.engines.choice import can_fork, uses_ray
from lipfed_flwr.training.device import fresh_torch_state

pytestmark = pytest.mark.usefixtures("no_reports")
linux_without_gpu = pytest.mark.skipif(not can_fork(1), reason="the local engine cannot fork here")


def linear(input_shape, num_classes):
    return torch.nn.Linear(input_shape[0], num_classes)


def chosen(plan, **changes):
    said = []
    plan = replace(plan, settings=plan.settings.changed(**changes))
    return "ray" if uses_ray([plan], Console(said.append)) else "local", " ".join(said)


@linux_without_gpu
def test_auto_takes_the_local_engine_wherever_it_can_fork():
    images = plan_for(**TINY)
    assert chosen(images) == chosen(images, parallel_clients=2) == ("local", "")
    assert chosen(images, round_deadline=9) == chosen(images, threads=2) == ("ray", "")


@linux_without_gpu
def test_a_card_that_pytorch_cannot_use_leaves_forking_on(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert can_fork(1)


def test_a_containers_memory_limits_the_workers(monkeypatch, tmp_path):
    plan, limit = plan_for(**TINY, stack_clients=False), tmp_path / "memory.max"
    monkeypatch.setattr(choice, "can_fork", lambda threads: True)
    monkeypatch.setattr(choice, "usable_cores", lambda: 2)
    monkeypatch.setattr(choice, "_MEMORY_LIMITS", [limit])
    limit.write_text("max\n")
    assert choice.worker_count(plan) == 2
    limit.write_text(f"{psutil.Process().memory_info().rss + 300 * 2**20}\n")
    assert choice.worker_count(plan) == 1


def test_an_interrupt_during_a_fork_is_raised_after_it():
    steps = []
    usual = signal.signal(signal.SIGINT, lambda *_: steps.append("interrupted"))
    with local._interrupts_put_off():
        signal.raise_signal(signal.SIGINT)
        steps.append("forked")
    signal.signal(signal.SIGINT, usual)
    assert steps == ["forked", "interrupted"]


def test_a_run_leaves_the_callers_precision_as_either_of_pytorchs_switches_set_it(table):
    cudnn = torch.backends.cudnn
    with fresh_torch_state():
        # From now on, reading allow_tf32 raises.
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = "ieee", "tf32"
        torch.set_float32_matmul_precision("medium")
        assert lipfed_flwr.run(**table | {"rounds": 1}).status == "completed"
        assert torch.get_float32_matmul_precision() == "medium"
        assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "tf32")
    assert torch.get_float32_matmul_precision() == "highest"


def test_beside_a_gpu_auto_takes_the_local_engine_for_small_tables_alone(table, monkeypatch):
    small, images = (plan_for(**each, stack_clients=False) for each in (table, TINY))
    stacked = replace(plan_for(**table), rows=10**8)
    monkeypatch.setattr(choice, "_has_usable_gpu", lambda: True)
    assert chosen(small) == chosen(stacked) == chosen(images, engine="local") == ("local", "")
    assert chosen(images) == chosen(replace(small, rows=10**8)) == ("ray", "")
    for name, value in {
        "engine": "ray",
        "model": "m:f",
        "parallel_clients": 2,
        "round_deadline": 9,
    }.items():
        assert chosen(small, **{name: value}) == ("ray", "")
    assert "round-deadline has no effect" in chosen(small, engine="local", round_deadline=9)[1]
    with pytest.raises(InputError, match="ray-address needs Ray"):
        chosen(small, engine="local", ray_address="127.0.0.1:1")
    with pytest.raises(InputError, match=r"cannot import __main__:M .* Or set engine to local"):
        chosen(small, engine="ray", method="__main__:M")


def test_on_windows_the_local_engine_trains_without_posix_and_ray_is_refused(
    table, monkeypatch, capsys
):
    monkeypatch.setattr("lipfed_flwr.engines.choice._IS_WINDOWS", True)
    monkeypatch.setattr("lipfed_flwr.engines.choice._IS_LINUX", False)
    for name in ("execv", "fork", "getsid", "getuid", "killpg", "sched_getaffinity", "setsid"):
        monkeypatch.delattr(f"os.{name}", raising=False)
    assert lipfed_flwr.run(model=linear, **table).status == "completed"
    printed = capsys.readouterr().out
    assert "does not run on Windows" in printed and "Using the local engine" in printed
    for settings in ({"engine": "ray"}, {"ray_address": "127.0.0.1:1"}):
        with pytest.raises(InputError, match=r"Windows.* WSL 2\. Or set engine to local"):
            lipfed_flwr.run(**table, **settings)


def test_make_run_lets_its_arguments_choose_another_engine(table):
    arguments = shlex.join(flags(table | {"engine": "local", "out": "a"}))
    make = [
        "make",
        "-n",
        "-o",
        ".venv/.installed",
        "run",
        f"ARGS={arguments}",
        "--no-print-directory",
    ]
    assert main(shlex.split(command(*make, cwd=CHECKOUT).stdout)[1:]) == 0
    assert lipfed_flwr.load("a").settings["engine"] == "local"


def test_a_refusal_comes_before_ray_starts(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("lipfed_flwr.engines.ray.launcher.simulate")
    assert main(["run", "--engine", "ray", "--num-clients", "601"]) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n"), list(tmp_path.iterdir())) == ("", 1, [])


NOTEBOOK = """
import sys
sys.modules["ray"] = None  # as if it were not installed
import pydantic, torch, lipfed_flwr

class Mine(lipfed_flwr.Method):
    class Options(pydantic.BaseModel):
        factor: float = 1

    def example_weights(self, batch):
        return torch.full((len(batch.labels),), self.options.factor)

def net(shape, labels):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, labels))

small = dict(num_clients=2, rounds=1, local_epochs=1, batch_size=512, weight_decay=0)
for factor, method in ((1, Mine), (0, "__main__:Mine+lipfed")):
    run = lipfed_flwr.run(method=method, model=net, mine_factor=factor, **small)
    print("LEARNT", run.metrics["accuracy"] > 0.3, run.settings["model"], type(run.model).__name__)
try:
    lipfed_flwr.run(engine="ray", **small)
except lipfed_flwr.InputError as error:
    print("REFUSED", error)
"""


def test_classes_of_a_script_train_on_images_without_ray(tmp_path):
    done = command(sys.executable, "-c", NOTEBOOK, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    learnt = [line for line in done.stdout.splitlines() if line.startswith("LEARNT")]
    assert learnt == [f"LEARNT {it} __main__:net Sequential" for it in (True, False)]
    assert "REFUSED Ray is not inst" in done.stdout


def test_the_callers_pytorch_state_changes_no_result_and_is_given_back(table):
    plain = lipfed_flwr.run(model=linear, engine="local", **table)
    threads, state = torch.get_num_threads(), torch.get_rng_state()
    torch.set_num_threads(3), torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            other = lipfed_flwr.run(model=linear, engine="local", **table)
        assert (torch.get_num_threads(), torch.get_default_dtype()) == (3, torch.float64)
    finally:
        torch.set_num_threads(threads), torch.set_default_dtype(torch.float32)
    assert model_bytes(other.path) == model_bytes(plain.path)
    assert torch.equal(state, torch.get_rng_state())


def test_an_error_in_a_local_class_is_one_message_with_its_traceback_in_the_log(table, monkeypatch):
    monkeypatch.setattr("lipfed_flwr.reporting.report.write_report", reported := Mock())

    class Broken(Method):
        def correct_gradients(self):
            raise KeyError("no such thing")

    with pytest.raises(RunError, match="North failed in round 1: KeyError: 'no such thing'"):
        lipfed_flwr.run(method=Broken, out="a", **table)
    assert "in correct_gradients" in Path("a/engine.log").read_text()
    assert lipfed_flwr.load("a").status == "failed" and reported.called


def test_the_next_run_sees_an_edit_to_a_users_files(table):
    rule = "import lipfed_flwr, edited_value\nclass R(lipfed_flwr.FedAvg):\n"
    rule += "    def instruct(self, client):\n"
    Path("edited.py").write_text(
        rule + "        self.logged['v'] = edited_value.V\n        return {}"
    )
    for value in (1, 22):
        Path("edited_value.py").write_text(f"V = {value}")
        assert lipfed_flwr.run(method="edited:R", **table).rounds["v"][0] == value


@linux_without_gpu
def test_forked_workers_give_the_same_bits(table, tmp_path, capsys):
    settings = table | {
        "method": "scaffold+lipfed+adapt",
        "lipfed_warmup_rounds": 1,
        "adapt_steps": 4,
    }
    one, two = (
        lipfed_flwr.run(out=tmp_path / str(n), parallel_clients=n, **settings) for n in (1, 2)
    )
    assert "2 clients at a time" in capsys.readouterr().out
    assert model_bytes(one.path) == model_bytes(two.path) and one.tpr.equals(two.tpr)
    assert multiprocessing.active_children() == []


class DiesAsToldInAFile(Method):
    def reply(self):
        lives = Path("deaths-left")
        if (self.turn.client, self.turn.round) == (1, 2) and (left := int(lives.read_text())):
            lives.write_text(str(left - 1))
            os.kill(os.getpid(), signal.SIGKILL)
        return {}


@linux_without_gpu
def test_a_dead_worker_is_replaced_until_the_retries_are_used_up(table):
    def run(deaths):
        Path("deaths-left").write_text(str(deaths))
        workers = {"parallel_clients": 2, "stack_clients": False}
        return lipfed_flwr.run(method=DiesAsToldInAFile, retries=1, **workers | table)

    assert model_bytes(run(0).path) == model_bytes(run(1).path)
    with pytest.raises(RunError, match=r"round 2.*parallel-clients"):
        run(2)
    assert multiprocessing.active_children() == []


@linux_without_gpu
def test_workers_end_with_a_killed_parent(table, tmp_path):
    words = ["run", *flags(table | {"rounds": 9999, "parallel_clients": 2, "stack_clients": False})]
    words = [sys.executable, "-m", "lipfed_flwr", *words]
    with psutil.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as parent:
        try:
            next(line for line in parent.stdout if line.startswith("Round"))
            workers = parent.children()
        finally:
            parent.kill()
        parent.communicate(timeout=30)  # which waits for all that have its output open
    assert len(workers) == 2


def test_a_model_is_copied_unless_a_closure_would_tie_the_copies_together(table):
    BUILT.clear()
    plain = lipfed_flwr.run(model=counted, **table)
    builds = len(BUILT)
    lipfed_flwr.run(model=counted, **table | {"rounds": 4})
    assert len(BUILT) == 2 * builds
    assert model_bytes(lipfed_flwr.run(model=with_closure, **table).path) == model_bytes(plain.path)


BUILT = []


def counted(input_shape, num_classes):
    BUILT.append(None)
    return linear(input_shape, num_classes)


def with_closure(input_shape, num_classes):
    layer = linear(input_shape, num_classes)
    layer.forward = lambda rows: torch.nn.functional.linear(rows, layer.weight, layer.bias)
    return layer
