"""A real SuperLink behind nginx and two nodes, set up by the commands of the guide.

With root's rights each has a network namespace. Otherwise all are on loopback.
"""

import pytest
import tomli_w
from safetensors.numpy import load_file
from support import CHECKOUT, TINY, final_model, same_bits

import lipfed_flwr
from experiments.common.local_deployment import STEPS, LocalDeployment, has_nginx

pytestmark = [pytest.mark.engine, pytest.mark.timeout(500)]
ANNOUNCE_A_BODY = """
import http.client, os, ssl, sys
trusted = ssl.create_default_context(cafile='site/ca.crt')
for call, size in zip(sys.argv[1::2], sys.argv[2::2]):
    proxy = http.client.HTTPSConnection(os.environ['ADDRESS'], context=trusted, timeout=30)
    proxy.request('POST', '/v1/fleet/' + call, headers={'Content-Length': size})
    print(proxy.getresponse().status)
"""
# What a run learns of the registered nodes while none is online.
LIST_NODES = """
import sys
from flwr.superlink.grid import HttpGrid
from lipfed_flwr.engines.flower.link import Link

grid = HttpGrid(f"127.0.0.1:{sys.argv[1]}", False, open(sys.argv[2], "rb").read(), token="unused")
print(sorted(node.name for node in Link(grid).registered()))
"""


def test_through_the_proxy_sites_control_nothing_and_train_the_simulated_model(tmp_path):
    if not has_nginx():
        pytest.skip("needs nginx")
    settings = TINY | {"method": "scaffold+lipfed", "rounds": 1, "num_clients": 2}
    settings |= {
        "lipfed_warmup_rounds": 0,
        "local_steps": 2,
        "noise_std": "0",
        "secure_aggregation": True,
    }
    own = {
        "num_partitions": 2,
        "secure_aggregation": True,
        "secure_consent": "two-sites,dominant-site,repeatable",
    }
    with LocalDeployment(tmp_path, ["0", "1", "stranger"]) as lab:
        site = lab.add_site("0", partition_id=0, **own)
        lab.add_site("1", partition_id=1, **own)
        lab.pin_roster("01")
        lab.add_site("stranger", partition_id=0, num_partitions=2)
        stranger = lab.start_node("stranger", runs_bundles=True)

        # A site gives the server's own commands, which work further down.
        link = {"address": lab.address, "root-certificates": str(site / "ca.crt")}
        (site / "config.toml").write_text(tomli_w.dumps({"superlink": {"default": "a", "a": link}}))
        variables = {"FLWR_HOME": str(site), "PUBLIC_KEY": str(site / "node.pub"), "NAME": "0"}
        for step in (STEPS["register"], f'cd "{CHECKOUT}"; {STEPS["run"]}'):
            code, output = lab.shell("0", step, RUN_CONFIG="rounds=0", **variables)
            assert code != 0 and "403" in output, output
        for path in ("register-node", "start-run"):
            assert f'"POST /v1/control/{path} HTTP/1.1", host' in lab.log("server")  # nginx's line
        announce = f'python -c "{ANNOUNCE_A_BODY}" pull-messages 300000 push-object 17000000'
        assert lab.must("0", announce).split() == ["413", "413"]
        if lab.is_isolated:
            connect = "exec 3<>/dev/tcp/{}/{}".format
            assert lab.shell("0", connect(*lab.address.split(":")))[0] == 0
            assert lab.shell("0", connect(lab.host, lab.local_port))[0] != 0
            assert lab.shell("server", connect("127.0.0.1", lab.local_port))[0] == 0
        code, output = lab.shell("0", 'lipfed check "$SITE"')
        assert code == 1 and output.count("FAILED") == 1 and "Key: Not registered" in output, output

        for name in "01":
            lab.register(name)
        variables = {
            "CODE": LIST_NODES,
            "PORT": str(lab.local_port),
            "CA": str(lab.server / "ca.crt"),
        }
        assert "['0', '1']" in lab.must("server", 'python -c "$CODE" "$PORT" "$CA"', **variables)
        for name in "01":
            lab.start_node(name, runs_bundles=name == "1")
        run = lab.start_run(settings | {"out": tmp_path / "out"})
        assert stranger.wait(120) != 0
        assert "Failed to activate" in lab.log("stranger"), lab.log("stranger")
        run.wait(360)

    assert "The worst subgroup" in lab.log("run"), lab.log("run")
    assert lipfed_flwr.load(tmp_path / "out").summary["deployed"]
    deployed = load_file(tmp_path / "out/model.safetensors")
    assert same_bits(deployed, final_model(tmp_path / "simulated", **settings))
    for k in "01":
        assert list(tmp_path.glob(f"{k}/.local/state/lipfed-flwr/site-{k}/runs/*/1.safetensors"))
        assert list(tmp_path.glob(f"{k}/.local/state/lipfed-flwr/site-{k}/runs/*/masked-reply.*"))
    # Only Flower's own node unpacks the code that a run brings.
    assert [bool(list((tmp_path / k).rglob("client_app.py"))) for k in "01"] == [False, True]
