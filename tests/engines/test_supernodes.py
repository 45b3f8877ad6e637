"""A real SuperLink and two SuperNodes on loopback, set up by the commands of the guide."""

import shutil

import pytest
from safetensors.numpy import load_file
from support import TINY, final_model, same_bits

import lipfed_flwr
from experiments.common.local_deployment import LocalDeployment

pytestmark = [pytest.mark.engine, pytest.mark.timeout(500)]


def test_with_tls_and_authentication_the_deployed_model_equals_the_simulated_one(tmp_path):
    if not all(map(shutil.which, ("openssl", "ssh-keygen"))):
        pytest.skip("needs openssl and ssh-keygen")
    settings = TINY | {"method": "scaffold+lipfed", "rounds": 2, "num_clients": 2}
    with LocalDeployment(tmp_path) as lab:
        for k in range(2):
            lab.add_site(f"site{k}")
            lab.start_node(f"site{k}", {"partition_id": k, "num_partitions": 2})
        lab.add_site("stranger", is_registered=False)
        stranger = lab.start_node("stranger", {"partition_id": 0, "num_partitions": 2})
        run = lab.start_run(settings | {"out": tmp_path / "out"})
        assert stranger.wait(120) != 0
        assert "Failed to activate" in lab.log("stranger"), lab.log("stranger")
        run.wait(360)

    assert "The worst subgroup" in lab.log("run"), lab.log("run")
    assert lipfed_flwr.load(tmp_path / "out").summary["deployed"]
    deployed = load_file(tmp_path / "out/model.safetensors")
    assert same_bits(deployed, final_model(tmp_path / "simulated", **settings))
    assert list(tmp_path.glob("site1/.local/state/lipfed-flwr/site-1/runs/*/2.safetensors"))
