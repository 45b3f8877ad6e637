"""The two promises: documented programs keep working, and what a release stored opens whole.

These tests go through the public interface wherever they can.
"""

import pytest
import torch
from flwr.supercore.task_identity import TaskIdentity


@pytest.fixture(autouse=True)
def as_a_user(no_engine, no_charts, tmp_path, monkeypatch):
    """Work in an empty folder, and undo what a run sets in this process."""
    monkeypatch.chdir(tmp_path)
    for name in ("_run_id", "_node_id", "_task_id"):  # a ServerApp's process has these
        monkeypatch.setattr(TaskIdentity, name, 1)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
