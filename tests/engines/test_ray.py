"""The few tests that start Flower's real Ray engine. Each has a hard time limit."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from safetensors.numpy import load_file
from support import CHECKOUT, TINY, command, final_model, flags, plan_for, same_bits

import lipfed_flwr
from experiments.common.local_deployment import config_text, free_port
from experiments.common.measuring import LIPFED
from experiments.drills.kill_and_resume import kill_repeatedly, outcome
from lipfed_flwr.engines.ray.launcher import engine_environment

pytestmark = [pytest.mark.engine, pytest.mark.timeout(420)]
SMALL = TINY | {"model": "lenet", "evaluate_every": 2, "rounds": 2, "fraction_fit": 0.5}


def saved_model(folder):
    return load_file(folder / "model.safetensors")


def marked_processes(mark):
    """Return the live processes whose environment has this test's mark."""
    found = []
    for process in psutil.process_iter(["environ", "status"]):
        is_marked = (process.info["environ"] or {}).get("LIPFED_TEST_MARK") == mark
        if is_marked and process.info["status"] != psutil.STATUS_ZOMBIE:
            found.append(process)
    return found


@pytest.fixture
def marked(tmp_path):
    """An environment whose processes are all ended after the test."""
    yield os.environ | {"LIPFED_TEST_MARK": str(tmp_path), "COLUMNS": "200"}
    for process in marked_processes(str(tmp_path)):
        process.kill()


@pytest.fixture
def offline(marked):
    """An environment for starting Flower directly, in which it contacts nothing."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        env = marked | engine_environment(Path(home))
        env["HOME"] = home  # where Ray finds the file that keeps it from cloud metadata services
        del env["PYTHONPATH"]
        yield env | {"FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1"}


@pytest.fixture
def no_network():
    """The words that run a shell script in a network namespace that has only loopback."""
    unshare = ["unshare", "--net", *["--map-root-user"] * (os.geteuid() != 0)]
    has_programs = all(map(shutil.which, ("unshare", "ip", "strace", "make")))
    if not has_programs or command(*unshare, "true", cwd="/").returncode:
        pytest.skip("needs strace, ip, make, and the right to make a network namespace")
    return [*unshare, "sh", "-ec", 'ip link set lo up; eval "$0"']


def test_the_bare_command_and_make_run_learn_offline_from_a_wheel_and_leave_the_home_empty(
    tmp_path, marked, no_network
):
    site, home, work = (tmp_path / name for name in ("site", "home", "work"))
    home.mkdir(), work.mkdir()
    command(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=CHECKOUT)
    [wheel] = tmp_path.glob("*.whl")
    command(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "-t",
        site,
        wheel,
        cwd=work,
    )
    assert (site / "baselines/afl.py").exists()

    env = {
        "PATH": marked["PATH"],
        "HOME": str(home),
        "PYTHONPATH": str(site),
        "LIPFED_TEST_MARK": str(tmp_path),
    }
    # With -o, make takes the environment for built.
    make = f"make -s -f {CHECKOUT}/Makefile -o .venv/.installed run BIN={site}/bin"
    on_ray = f'{make} ARGS="--model logistic --rounds 2 --local-epochs 1 --out on-ray"'
    trace = f"strace -f --seccomp-bpf -qq -e trace=connect,sendto,sendmsg,sendmmsg -s 0 -o {tmp_path}/calls"
    done = command(
        *no_network,
        f"{trace} sh -c '{site}/bin/lipfed run && {on_ray}'",
        cwd=work,
        env=env,
        timeout=400,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert not re.search(r"DEPRECATED|INFO|WARNING|pid=", done.stdout)
    [folder] = (work / "runs").iterdir()
    run = lipfed_flwr.load(folder)
    assert run.metrics["accuracy"] >= 0.6 and run.tpr.shape == (10, 10)
    assert done.stdout.count("Flower's Ray engine") == 1 and not (work / ".venv").exists()
    made = lipfed_flwr.load(work / "on-ray")
    assert (made.settings["engine"], made.settings["method"]) == ("ray", "lipfed")
    assert made.status == "completed"
    assert str(CHECKOUT / "lipfed_flwr") not in (work / "on-ray/engine.log").read_text()

    calls = (tmp_path / "calls").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in calls
    assert list(home.iterdir()) == []
    assert marked_processes(str(tmp_path)) == []


FAULTS = """
import os
from lipfed_flwr import Method

class Raises(Method):
    def correct_gradients(self):
        raise KeyError("no such thing")

class Dies(Method):
    def correct_gradients(self):
        if (self.turn.client, self.turn.round) == (1, 2) and not os.path.exists("died"):
            open("died", "w").close()
            os._exit(1)
"""


def test_a_sweep_outlives_faults_and_equals_lone_runs_on_any_number_of_workers(
    tmp_path, marked, monkeypatch
):
    shutil.copytree(CHECKOUT / "docs/examples", tmp_path, dirs_exist_ok=True)
    (tmp_path / "faults.py").write_text(FAULTS)
    (tmp_path / "baselines.py").write_text(
        "raise SystemExit('a file of the user must not hide ours')"
    )
    settings = {"dataset": "my_data:two_clinics", "model": "my_model:residual_mlp", "device": "cpu"}
    settings |= {"rounds": 3, "local_epochs": 1, "evaluate_every": 3, "lipfed_warmup_rounds": 1}
    methods = [
        "my_method:RobustAndCalm",
        "faults:Raises",
        "scaffold+lipfed",
        "faults:Dies",
    ]
    words = [
        "--methods",
        ",".join(methods),
        "--seeds",
        "0",
        "--out",
        "sweep",
        "--engine=ray",
        "--parallel-clients",
        "2",
    ]
    done = command(
        "lipfed", "compare", *words, *flags(settings), cwd=tmp_path, env=marked, timeout=380
    )

    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stdout.count("Starting Flower's Ray engine") == 2  # again only after the death
    [raised] = lipfed_flwr.load(tmp_path / "sweep").failures.values()
    assert raised.startswith("Client north failed in round 1: KeyError: 'no such thing'. Also")
    assert "a Ray worker failed" in done.stdout and "Resuming after round 1" in done.stdout
    assert (
        "in correct_gradients" in (tmp_path / "sweep/faults~Raises/seed-0/engine.log").read_text()
    )
    monkeypatch.syspath_prepend(CHECKOUT / "docs/examples")
    for method in set(methods) - {"faults:Raises"}:
        same = method.replace("faults:Dies", "fedavg")
        alone = final_model(tmp_path / method, **settings, method=same)
        assert same_bits(
            alone, saved_model(tmp_path / "sweep" / method.replace(":", "~") / "seed-0")
        )


def test_a_run_that_is_stopped_and_killed_ends_as_one_that_never_was(
    tmp_path, marked, monkeypatch, no_engine, no_reports
):
    monkeypatch.setenv("LIPFED_TEST_MARK", str(tmp_path))
    settings = TINY | {"method": "scaffold+lipfed", "dp_epsilon": 1, "rounds": 25}
    # So that a kill hits the very process that trains and writes.
    settings |= {"engine": "local", "parallel_clients": 1}
    folder = tmp_path / "run"
    words = [*LIPFED, "run", *flags(settings), f"--out={folder}", "--resume"]
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        assert any(line.startswith("Round") for line in process.stdout)
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 130
        assert f"To continue: lipfed run --resume {folder}" in process.stderr.read()
    assert lipfed_flwr.load(folder).status == "interrupted"
    assert set(marked_processes(str(tmp_path))) <= {psutil.Process()}

    kill_repeatedly(words, folder, kills=1, longest=0.1)
    whole = lipfed_flwr.run(out=tmp_path / "whole", **settings)
    assert outcome(lipfed_flwr.run(resume=folder).path) == outcome(whole.path)


WHERE = """
import pathlib, ray
from lipfed_flwr import Method

class Where(Method):
    def reply(self):
        pathlib.Path(self.turn.settings.out, "on-" + ray.get_runtime_context().get_node_id()).touch()
        return {}
"""


def test_a_ray_cluster_of_a_head_and_a_worker_gives_the_same_bits(tmp_path, offline, no_network):
    (tmp_path / "where.py").write_text(WHERE)
    start = "ray start --num-cpus=1 --node-ip-address=127.0.0.1 --object-store-memory=99000000"
    run = f"lipfed run {' '.join(flags(TINY))} --method=where:Where --ray-address=127.0.0.1:6379"
    script = f"""
        export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1
        {start} --head --port=6379 --include-dashboard=false >ray.log 2>&1
        {start} --address=127.0.0.1:6379 >>ray.log 2>&1
        {run} --out=run
    """
    done = command(*no_network, script, cwd=tmp_path, env=offline)
    assert done.returncode == 0, done.stderr
    assert "2 machines, 2 clients at once" in done.stdout
    assert len(list(tmp_path.glob("run/on-*"))) == 2
    alone = final_model(tmp_path / "alone", **TINY, method="fedavg")
    assert same_bits(alone, saved_model(tmp_path / "run"))


def test_flwr_run_runs_the_example_on_the_message_api(tmp_path, offline):
    offline["FLWR_LOCAL_SUPERLINK_HTTP_API_PORT"] = str(free_port())
    offline["PYTHONPATH"] = str(CHECKOUT)
    config = config_text({"rounds": 2, "out": tmp_path / "audit"})
    words = ["flwr", "run", CHECKOUT / "docs/examples/message-app", "--stream", "-c", config]
    printed = command(*words, cwd=tmp_path, env=offline, timeout=240).stdout

    assert printed.count("Received 2 results and 0 failures") == 4, printed
    assert (
        "constraint_held" in printed and "'lipfed" not in printed
    )  # no metric of ours is averaged
    subgroups = lipfed_flwr.load(tmp_path / "audit").subgroups
    assert subgroups["judged"].all()  # site 0 makes under ten errors, so its counts are hidden
    assert subgroups["count"].fillna(0).tolist() == [0, 0, 200, 200]


def test_flwr_run_gives_the_same_bits(tmp_path, offline):
    offline["FLWR_LOCAL_SUPERLINK_HTTP_API_PORT"] = str(free_port())
    settings = {name: value for name, value in SMALL.items() if name != "num_clients"}
    settings |= {"method": "afl+lipfed", "model": "logistic", "batch_size": 128}
    assert plan_for(**settings, num_clients=2).stack_size == 2
    # The README's line for a GPU machine, with fewer nodes and no GPU.
    readme = (CHECKOUT / "README.md").read_text()
    [line] = re.findall(r"^flwr run .*num-gpus.*", readme, re.MULTILINE)
    for old, new in (("nodes=10", "nodes=2"), ("cpus=1", "cpus=2"), ("gpus=1.0", "gpus=0.0")):
        line = line.replace(old, new)
    config = config_text(settings | {"out": tmp_path / "run"})
    words = [*shlex.split(line), "--run-config", config]
    printed = command(*words, cwd=CHECKOUT, env=offline, timeout=180).stdout

    assert "Flower started 2 nodes. For 10 clients, set" in printed
    assert "The worst subgroup" in printed
    local = lipfed_flwr.run(out=tmp_path / "local", engine="local", num_clients=2, **settings)
    assert same_bits(saved_model(local.path), saved_model(tmp_path / "run"))
