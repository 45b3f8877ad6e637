"""How a client's error reaches the server."""

import pytest
import torch

from lipfed_flwr.client.failures import fault_for
from lipfed_flwr.core.messages import Cause
from lipfed_flwr.engines.flower.link import error_from, fault_from


@pytest.mark.parametrize("is_simulated", [True, False])
def test_a_traceback_travels_with_the_reply_in_a_simulation_alone(
    is_simulated, monkeypatch, caplog
):
    with pytest.raises(KeyError) as raised:
        {}["absent"]
    reply = error_from(fault_for(raised.value, is_simulated))
    on_the_client, sent = caplog.text, reply.reason
    caplog.clear()
    (fault := fault_from(reply)).log()
    assert fault.cause is Cause.RAISED and "KeyError" in fault.reason
    assert ("absent" in sent) == is_simulated
    found = ['{}["absent"]' in text for text in (on_the_client, sent, caplog.text)]
    assert found == [not is_simulated, is_simulated, is_simulated]


def test_running_out_of_gpu_memory_names_the_settings():
    reason = fault_for(
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), True
    ).reason
    assert "parallel-clients" in reason and "batch-size" in reason
