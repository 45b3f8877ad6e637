"""What a client remembers between its turns."""

import numpy as np
import pytest

from lipfed_flwr.core.errors import InputError
from lipfed_flwr.storage.checkpoints import ClientState


def test_a_client_starts_from_the_turn_that_the_server_accepted(tmp_path):
    store = ClientState(tmp_path)
    assert store.after(0) == {}
    # The replies of rounds 5 and 9 never arrived.
    for round, last_turn in ((2, 0), (3, 2), (5, 3), (7, 3), (9, 7), (10, 7)):
        store.save(round, {"c": np.array([round])}, last_turn)
    assert [store.after(round)["c"] for round in (3, 7, 10)] == [3, 7, 10]
    assert len(list(tmp_path.iterdir())) == 3
    with pytest.raises(InputError, match=r"9\.safetensors is missing"):
        store.after(9)
