"""The example of LipFed in an ordinary app, on Flower's own simulation and stock server."""

import re
import runpy

import pytest
from flwr.server.superlink.fleet.vce.backend import Backend
from flwr.supercore.task_identity import TaskIdentity
from support import CHECKOUT


class InThisProcess(Backend):
    """Takes the place of Ray, which only carries the messages."""

    num_workers = 1

    def build(self, app_fn):
        self.app = app_fn()

    def is_worker_idle(self):
        return True

    def terminate(self):
        pass

    def process_message(self, message, context):
        return self.app(message, context), context


@pytest.mark.timeout(90)
def test_lipfed_joins_an_ordinary_app_on_flowers_stock_server(monkeypatch, caplog):
    backend = "flwr.server.superlink.fleet.vce.backend.raybackend.RayBackend"
    monkeypatch.setattr(backend, InThisProcess)
    for name in ("_run_id", "_node_id", "_task_id"):  # Flower sets these for the whole process
        monkeypatch.setattr(TaskIdentity, name, getattr(TaskIdentity, name))
    example = CHECKOUT / "docs/examples/own_flower_app.py"
    assert example.read_text().count("  # LipFed\n") <= 15
    runpy.run_path(str(example), run_name="__main__")
    assert caplog.text.count("received 3 results and 0 failures") == 5
    assert re.search(r"'constraint_held': \[\(4, ", caplog.text)
