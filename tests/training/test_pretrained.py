"""`model = timm:NAME` and `freeze-backbone`, on one of timm's tiny networks with made-up weights."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from lab import Lab, pin_rosters
from made_up import image_folders
from safetensors.torch import load_file, save_file
from support import distance, model_bytes, plan_for, round_loop
from torchvision.transforms.functional import normalize

import lipfed_flwr
from lipfed_flwr import InputError, Method
from lipfed_flwr.config.resolve import core_settings
from lipfed_flwr.core.messages import Kind
from lipfed_flwr.data.images.decoding import read_image
from lipfed_flwr.server.first_model import first_model
from lipfed_flwr.training import backbone
from lipfed_flwr.training import pretrained as network
from lipfed_flwr.training.models import build_model
from lipfed_flwr.training.weights import get_weights, update_weights

timm = pytest.importorskip("timm")
pytestmark = pytest.mark.usefixtures("no_engine", "no_reports")


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(network, "_from_hub", lambda model: pytest.fail("it used the hub"))
    torch.manual_seed(1)
    save_file(timm.create_model("test_resnet").state_dict(), "weights.safetensors")
    image_folders(tmp_path / "scans")
    return {
        "dataset": "images",
        "data": "scans",
        "data_dir": "cache",
        "image_size": 16,
        "model": "timm:test_resnet.r160_in1k",
        "weights_file": "weights.safetensors",
        "method": "fedavg",
        "rounds": 2,
        "local_epochs": 1,
    }


@pytest.fixture
def computed(monkeypatch):
    """The size of each batch that goes through a frozen backbone."""
    sizes, features = [], network.TimmNetwork.features

    def counting(self, pixels):
        if self.is_frozen and pixels.any() and len(pixels) > 2:  # not the trial of the model
            sizes.append(len(pixels))
        return features(self, pixels)

    monkeypatch.setattr(network.TimmNetwork, "features", counting)
    return sizes


def test_resnet18_gives_the_features_of_timms_own_pipeline(tmp_path):
    name = "resnet18.a1_in1k"
    try:
        network._from_hub(f"timm:{name}")
    except InputError:
        pytest.skip(f"needs the download of {name}")
    plan = plan_for(model=f"timm:{name}", method="fedavg", out=tmp_path)
    ours = build_model(plan.settings, plan.task).eval()
    update_weights(ours, first_model(plan.settings, plan.task))

    theirs = timm.create_model(name, num_classes=0).eval()
    theirs.load_state_dict(load_file(network._from_hub(f"timm:{name}")), strict=False)
    grey = torch.rand(2, 1, 28, 28)
    pixels = normalize(grey.repeat(1, 3, 1, 1), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    assert torch.allclose(ours.features(grey), theirs(pixels), atol=1e-4)


def _network(model, shape, labels):
    return network.TimmNetwork(core_settings({"model": model}), shape, labels)


def test_a_transformer_of_a_fixed_size_takes_other_images():
    assert _network("timm:test_vit", (1, 28, 28), 3)(torch.rand(2, 1, 28, 28)).shape == (2, 3)


def test_a_run_resumes_and_predicts_without_the_weights_file(tiny):
    settings = tiny | {"optimizer": "adamw", "augment": "flip,shift,colour"}
    whole = lipfed_flwr.run(**settings)
    lipfed_flwr.run(**settings | {"rounds": 1}, out="run")
    before = load_file("weights.safetensors")["conv1.0.weight"].clone()
    Path("weights.safetensors").unlink()
    run = lipfed_flwr.run(resume="run", rounds=2)
    assert model_bytes(run.path) == model_bytes(whole.path)
    assert 0 < (run.model.backbone.conv1[0].weight - before).abs().max() < 0.001
    assert len(run.predict("scans")) == 40


def test_a_frozen_run_sends_the_head_alone_and_computes_features_once(tiny, computed):
    loop = round_loop("run", **tiny | {"method": "lipfed+fedntd"}, freeze_backbone=True)
    list(loop)
    traffic = [t for t in loop._attendance._engine.traffic if t[1].kind is Kind.FIT]
    assert {len(message.tensors) for _, *messages in traffic for message in messages} == {2}
    assert sum(computed) == 40
    list(round_loop("again", **tiny, freeze_backbone=True))
    assert sum(computed) == 40


class Darken(Method):
    def transform_batch(self, batch):
        batch.features.mul_(0.5)
        return batch


class OnPixels(Method):
    def transform_batch(self, batch):
        assert batch.features.ndim == 4
        return batch


def test_a_head_on_features_learns_what_the_frozen_network_learns_from_pixels(tiny):
    settings = tiny | {"freeze_backbone": True, "learning_rate": 1}
    on_features, on_pixels = _last(settings), _last(settings, method="test_pretrained:OnPixels")
    assert plan_for(**settings, out="plan").stack_size == 2
    assert distance(on_features.model, on_pixels.model) < 1e-6
    assert np.abs(on_features.model["head.weight"]).max() > 1e-3


def _last(settings, **own):
    return list(round_loop(f"run-{len([*Path().iterdir()])}", **settings | own))[-1]


@pytest.mark.parametrize(
    "own",
    [
        {"augment": "shift"},
        {"noise_std": 0.3, "noise_fresh": True},
        {"method": "test_pretrained:Darken"},
    ],
)
def test_changed_pixels_reach_a_frozen_backbone(own, tiny):
    settings = tiny | {"freeze_backbone": True, "learning_rate": 1, "rounds": 1}
    changed = _last(settings, **own).model
    assert set(changed) == set(backbone.HEAD) and distance(changed, _last(settings).model) > 1e-4


@pytest.mark.parametrize("method", ["ditto", "local"])
def test_a_frozen_runs_folder_predicts_what_the_run_scored(method, tiny):
    run = lipfed_flwr.run(
        **tiny | {"method": method, "rounds": 3}, freeze_backbone=True, optimizer="adam"
    )
    Path("weights.safetensors").rename("moved")
    # Each site's probabilities, worked out from the pretrained file and the site's own head.
    reference = _network(tiny["model"], (3, 16, 16), 2).eval()
    reference.backbone.load_state_dict(load_file("moved"), strict=False)
    own = load_file(run.path / "site-models/1.safetensors")
    reference.head.load_state_dict({name: own[f"head.{name}"] for name in ("weight", "bias")})
    predicted = run.predict("scans/lab/up")

    pixels = np.stack([read_image(Path(file), 16, None).pixels for file in predicted["file"]])
    expected = reference(torch.from_numpy(pixels) / 255).softmax(1)[:, 1].detach()
    assert np.allclose(predicted["p(up)"], expected, atol=1e-6) and (expected != 0.5).all()


def test_a_new_site_adapts_only_the_head_of_a_frozen_run(tiny, monkeypatch):
    run = lipfed_flwr.run(**tiny, freeze_backbone=True, adapt_steps=4)
    image_folders(Path("more"), per_label=30)
    monkeypatch.setattr("lipfed_flwr.methods.adapt.finishing.choose_share", lambda *_: 1)
    model = lipfed_flwr.adapt(run, "more/lab", out="lab.safetensors")
    before, after = get_weights(run.model), load_file("lab.safetensors")
    assert {n for n in before if (before[n] != after[n].numpy()).any()} == set(backbone.HEAD)
    assert len(model.predict("scans/lab")) == 20


def test_nodes_get_the_backbone_from_the_server_once(tiny, tmp_path, no_waiting, computed):
    settings = tiny | {"method": "ditto", "freeze_backbone": True, "secure_aggregation": True}
    simulated = lipfed_flwr.run(**settings)
    computed.clear()
    pin_rosters(tmp_path / "state", ["clinic", "lab"])
    nodes = [{"data": tmp_path / "scans" / s, "data_dir": tmp_path / s} for s in ("clinic", "lab")]
    lab, sent = Lab(tmp_path / "state", *(n | {"secure_consent": "repeatable"} for n in nodes)), []
    lab.on_request = lambda node, message: (
        not sent.append("run.first-model" in repr(message.content))
    )
    del settings["data"]
    deployed = lab.flwr_run(**settings, num_clients=2, out=tmp_path / "deployed")
    assert model_bytes(deployed.path) == model_bytes(simulated.path)
    assert sum(sent) == 2 and sum(computed) == 40
    [file] = tmp_path.glob("state/site-lab/runs/*/site-model.safetensors")
    at_node = lipfed_flwr.load(file).predict("scans/lab")
    assert at_node.equals(simulated.predict("scans/lab"))


def test_bad_names_and_files_are_refused_before_anything_is_written(tiny, table, monkeypatch):
    torch.save({"a": torch.ones(1)}, "pickled.pt")
    save_file({}, "empty.safetensors")
    part = {n: a for n, a in load_file("weights.safetensors").items() if "layer2" not in n}
    save_file(part, "part.safetensors")
    shutil.copy("pickled.pt", "disguised.safetensors")
    for own, message in (
        ({"model": "timm:resnet18.a1_in1"}, "Did you mean 'timm:resnet18.a1_in1k'"),
        ({"model": "timm:hf-hub:someone/net"}, "one of timm's own names"),
        ({"model": "vgg"}, "weights-file goes with a pretrained model"),
        ({"model": "timm:test_vit"}, "does not hold the weights"),
        ({"weights_file": "disguised.safetensors"}, "never loaded"),
        ({"weights_file": "absent.safetensors"}, "Cannot read the weights"),
        ({"weights_file": "empty.safetensors"}, "does not hold the weights"),
        ({"weights_file": "part.safetensors"}, "does not hold the weights"),
        (table | {"image_size": None}, "needs grey or RGB images"),
    ):
        with pytest.raises(InputError, match=message):
            lipfed_flwr.run(**tiny | own, out="run")
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match=r"pip install 'timm>="):
        lipfed_flwr.run(**tiny, out="run")
    assert not Path("run").exists()


def test_private_steps_on_stored_features_are_those_on_the_pixels(tiny, monkeypatch):
    monkeypatch.setattr("lipfed_flwr.privacy.accounting.noise_multiplier", lambda *_: 0.0)
    private = tiny | {"freeze_backbone": True, "dp_model_epsilon": 1, "dp_total_epsilon": 100}
    loop = round_loop("stored", **private | {"rounds": 1, "local_steps": 2})
    start, [stored] = loop.model, loop
    monkeypatch.setattr("lipfed_flwr.client.torch_workspace.trains_on_features", lambda _: False)
    [from_pixels] = round_loop("pixels", **private | {"rounds": 1, "local_steps": 2})
    assert distance(stored.model, from_pixels.model) < 1e-6 < distance(stored.model, start) / 100
