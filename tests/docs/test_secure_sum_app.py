"""LipFed in a user's own app under Flower's SecAgg+, whose server gets only the sum."""

import runpy

import numpy as np
import pytest
from flwr.app import Context, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.server import LegacyContext, ServerConfig
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from test_own_flower_app import FILES, Grid, serve, stock

from lipfed_flwr import InputError, LipFed

pytestmark = pytest.mark.usefixtures("no_waiting")


def last_model(tmp_path, is_secure, weights_itself, **settings):
    text, line = FILES["legacy"].read_text(), "        metrics.update(barrier.metrics())"
    if weights_itself:
        text = text.replace(line, f"        size = barrier.weighted(len(loader.dataset))\n{line}")
        text = text.replace("len(loader.dataset), metrics", "size, metrics")
    (file := tmp_path / "app.py").write_text(text)
    client_fn, states = runpy.run_path(str(file))["client_fn"], {}
    client = ClientApp(client_fn, mods=[secaggplus_mod] if is_secure else [])
    server = ServerApp()

    @server.main()
    def main(grid, context):
        strategy = LipFed(stock("legacy"), rounds=4, tolerance=0, **settings)
        fit = SecAggPlusWorkflow(3, 2) if is_secure else None
        DefaultWorkflow(fit)(grid, LegacyContext(context, ServerConfig(4), strategy))

    def node(message, context):
        state = states.setdefault(context.node_id, RecordDict())
        return client(message, Context(1, context.node_id + 10, context.node_config, state, {}))

    return serve(server, Grid(node)).last_model()


def test_clients_that_apply_their_weights_give_the_plain_model_and_others_are_refused(tmp_path):
    plain = last_model(tmp_path, is_secure=False, weights_itself=False)
    for is_secure in (False, True):
        assert last_model(tmp_path, is_secure, True) == pytest.approx(plain, abs=1e-3)
    assert np.abs(last_model(tmp_path, True, False, lipfed_weight=0) - plain).max() > 0.02
    with pytest.raises(InputError, match=r"barrier\.weighted"):
        last_model(tmp_path, is_secure=True, weights_itself=False)
