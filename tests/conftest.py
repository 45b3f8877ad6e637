import gc
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import zip_longest
from pathlib import Path

# Flower and ONNX Runtime read these as they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"

import pytest
from hypothesis import settings

from lipfed_flwr.config import catalog

# Made-up sites are tiny. In this process nothing is hidden, unless a test takes `ten_people`.
USUAL = {name: catalog.DATASETS[name].defaults["hide_below"] for name in ("table", "images")}
for name in USUAL:
    catalog.DATASETS[name].defaults["hide_below"] = 0

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Start the long tests first, so that short ones fill their waits and the end of the run."""
    long = [i for i in items if i.get_closest_marker("engine") or "real_browser" in i.name]
    long.sort(key=lambda item: item.path.name != "test_supernodes.py")
    short = [item for item in items if item not in long]
    # xdist hands a worker two tests at a time, and two long ones should not wait for each other.
    pairs = zip_longest(long, short)
    items[:] = [item for pair in pairs for item in pair if item]


def pytest_collection_finish():
    """Or every full collection of garbage would go through all that PyTorch has imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def no_progress(monkeypatch):
    """Or what is printed would depend on the machine's speed."""
    monkeypatch.setattr("lipfed_flwr.core.console.monotonic", lambda: 0)


@pytest.fixture(autouse=True)
def one_core(monkeypatch):
    """Clients stay in this process, where a test can watch them, unless it sets parallel-clients."""
    monkeypatch.setattr("lipfed_flwr.engines.choice.usable_cores", lambda: 1)


@pytest.fixture
def in_turn(monkeypatch):
    """Simulated clients train one by one, with a message each, and so end with a deployment's bits."""
    monkeypatch.setattr("lipfed_flwr.server.model_trial._MOST_CLIENTS", 1)


@pytest.fixture
def ten_people(monkeypatch):
    """Give runs, audits and a `Lab`'s nodes the `hide-below` that users get."""
    for name, usual in USUAL.items():
        monkeypatch.setitem(catalog.DATASETS[name].defaults, "hide_below", usual)


@pytest.fixture
def real_data():
    """Return a function that gives the path of a real data set, or skips the test."""

    def find(name):
        folder = os.environ.get("LIPFED_DATA_DIR")
        if not folder or not Path(folder, name).exists():
            pytest.skip(f"needs {name} in LIPFED_DATA_DIR")
        return Path(folder, name)

    return find


@pytest.fixture
def no_engine(monkeypatch):
    """Let `lipfed` take the local engine, whatever the data."""
    monkeypatch.setattr("lipfed_flwr.api.simulate.uses_ray", lambda plans, console: False)


@pytest.fixture
def no_waiting(monkeypatch):
    """What a `Lab` needs."""
    from flwr.supercore.task_identity import TaskIdentity

    from lipfed_flwr.engines.flower import link

    for name in ("_run_id", "_node_id", "_task_id"):  # a ServerApp's process has these
        monkeypatch.setattr(TaskIdentity, name, 1)
    monkeypatch.setattr(link.Link.__init__, "__defaults__", (0, False))
    monkeypatch.setattr(link, "_SECONDS_BETWEEN_NODE_CHECKS", 0)


@pytest.fixture
def table(tmp_path, monkeypatch):
    """The settings of a very short run on a made-up table, in a new working folder."""
    from made_up import patients

    monkeypatch.chdir(tmp_path)
    patients(90)[["site", "age", "outcome"]].to_csv("p.csv", index=False)
    return {
        "dataset": "table",
        "data": "p.csv",
        "label": "outcome",
        "client_column": "site",
        "rounds": 2,
    }


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing is slow, and `test_results.py` tests it."""
    files = {"png": b"", "pdf": b""}
    monkeypatch.setattr("lipfed_flwr.reporting.figures.rendered", lambda draw, variants: files)


@pytest.fixture
def no_reports(monkeypatch):
    monkeypatch.setattr("lipfed_flwr.reporting.report.write_report", lambda result: [])


@pytest.fixture
def no_run_reports(monkeypatch):
    monkeypatch.setattr("lipfed_flwr.api.simulate.report_on", lambda path, console: None)


@pytest.fixture
def small_sample(monkeypatch, request):
    """Keep a fifth of the sample's images, except in a test marked `whole_sample`."""
    from lipfed_flwr.data.datasets import sample

    if request.node.get_closest_marker("whole_sample"):
        return
    whole = sample._decoded
    monkeypatch.setattr(sample, "_decoded", lambda name: whole(name).take(slice(None, None, 5)))


class Mirror(BaseHTTPRequestHandler):
    """Serves `server.files`, and hangs up after `server.cut_after` bytes of each reply."""

    def do_GET(self):
        body = self.server.files.get(self.path.rsplit("/", 1)[-1])
        if body is None:
            return self.send_error(404)
        self.server.starts.append(0)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: self.server.cut_after])

    def log_message(self, *args):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files, server.starts, server.cut_after, server.resumes = {}, [], None, True
        server.url = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
