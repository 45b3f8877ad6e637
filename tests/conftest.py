import os
from pathlib import Path

# Flower reads these as it is imported.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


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
    """Let `lipfed` run in this process, on the real client, loop and folder, but without Ray."""
    from support import launch_here

    monkeypatch.setattr("lipfed_flwr.simulation.launch", launch_here)
    monkeypatch.setattr("lipfed_flwr.sweeps.launch", launch_here)
