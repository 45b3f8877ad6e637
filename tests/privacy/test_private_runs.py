"""Runs with `dp-model-epsilon`: what is refused, what is charged, and what a node enforces."""

import json
from functools import partial

import numpy as np
import pytest
from lab import Lab, pin_rosters
from made_up import patients
from support import distance, final_model, plan_for, same_bits

import lipfed_flwr
from baselines.fedprox import FedProx
from lipfed_flwr import InputError, Method, RunError
from lipfed_flwr.client.failures import fault_for
from lipfed_flwr.client.node_config import NodeConfig
from lipfed_flwr.client.site import Site
from lipfed_flwr.config.private_training import PRIVATE_METHODS
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.config.run_description import RunDescription
from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.payload import CROSS_ENTROPY, asking_for, pack
from lipfed_flwr.core.requests import ClosingStep, Train
from lipfed_flwr.methods.recipe import STEPS
from lipfed_flwr.privacy.budget import Budget
from lipfed_flwr.privacy.ledger import Ledger, Limit
from lipfed_flwr.privacy.masks import Terms, digest_of
from lipfed_flwr.server.first_model import first_model
from lipfed_flwr.storage import migrations

pytestmark = pytest.mark.usefixtures("no_engine", "no_reports", "no_waiting", "ten_people")
NAMES = ["a", "b", "c"]
SCHEMA = """labels = ["ill", "well"]
[groups]
sex = ["F", "M"]
[columns]
age = { type = "number", range = [0, 100] }
"""


class Heir(FedProx):
    pass


class Declared(FedProx):
    trains_privately = True


class HoldingOut(Method):
    trains_privately = True

    @classmethod
    def held_out_rows(cls, examples, settings, random):
        return [0]


@pytest.fixture(autouse=True)
def quick_accountant(monkeypatch):
    """The real one takes a second for each site, and `test_private_steps.py` tests it."""
    monkeypatch.setattr("lipfed_flwr.privacy.accounting.noise_multiplier", lambda e, *_: 2 / e)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("sites"), patients(450)[["age", "sex", "outcome"]]
    for k, name in enumerate(NAMES):
        rows[k::3].to_csv(folder / f"{name}.csv", index=False)
    return folder


@pytest.fixture
def private(tmp_path):
    (schema := tmp_path / "schema.toml").write_text(SCHEMA)
    table = {"dataset": "table", "label": "outcome", "group_by": "sex", "schema_file": schema}
    return table | {"dp_model_epsilon": 2, "dp_total_epsilon": 8, "rounds": 2, "batch_size": 40}


def releases(file):
    [entries] = json.loads(file.read_text())["runs"].values()
    return entries


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"dp_total_epsilon": None}, "dp-total-epsilon"),
        ({"dp_model_epsilon": 0.01}, "0.1"),
        ({"max_gradient_norm": 0}, "max-gradient-norm"),
        ({"precision": "bfloat16"}, "precision"),
        ({"lipfed_preset": "tuned"}, "lipfed-barrier"),
        ({"method": "afl+levelup"}, "levelup"),
        ({"method": "mwr"}, "mwr"),
        ({"method": "local", "class_weight": "balanced"}, "class-weight"),
        ({"method": f"{__name__}:Heir"}, "trains_privately"),
        ({"method": f"{__name__}:HoldingOut"}, "held_out_rows"),
        ({"model": "resnet18"}, "BatchNorm"),
    ],
)
def test_what_cannot_be_private_is_refused_before_any_work(settings, named):
    with pytest.raises(InputError, match=named):
        plan_for(**{"dp_model_epsilon": 2, "dp_total_epsilon": 1} | settings)


@pytest.mark.parametrize(
    "method", [*sorted(PRIVATE_METHODS), f"{__name__}:Declared", "flwr.server.strategy:FedMedian"]
)
def test_every_allowed_method_trains_by_the_private_steps_alone(
    method, private, data, tmp_path, monkeypatch
):
    """With the sums taken out, nothing of the rows may reach a model: it stays at its start, 0."""
    monkeypatch.setattr("lipfed_flwr.training.private.steps.PrivateSteps.bounded_sum", lambda *_: 0)
    monkeypatch.setattr("lipfed_flwr.privacy.accounting.noise_multiplier", lambda *_: 0)
    model = final_model(tmp_path / "run", **private, data=data, method=method)
    assert not any(array.any() for array in model.values())
    ledger = releases(tmp_path / "run/client-state/0/ledger.json")
    assert ledger["model"]["epsilon"] == 2 and sum(r["epsilon"] for r in ledger.values()) <= 10
    assert method != "fedavg" or ledger["counts"]["epsilon"] == 8


def test_a_simulation_repeats_from_its_seed_and_stores_one_total(private, data, tmp_path):
    settings = private | {"data": data, "dp_delta": 1e-6}
    one, same = (final_model(tmp_path / name, **settings) for name in "ab")
    assert same_bits(one, same)
    assert distance(one, final_model(tmp_path / "c", **settings, seed=1)) > 1e-3

    run = lipfed_flwr.run(**settings, method="lipfed+adapt", out=tmp_path / "d", quiet=True)
    assert (run.summary["dp_epsilon_spent"], run.summary["dp_delta"]) == (10, 1e-6)
    assert run.summary["privacy"]["noise"] == "seeded"
    ledger = releases(run.path / "client-state/0/ledger.json")
    noisy_size = np.clip(ledger["counts"]["values"]["counts"], 0, None).sum()
    assert ledger["model"]["values"]["sample_rate"] == 40 / noisy_size

    by_round = settings | {"dp_total_epsilon": None, "dp_epsilon": 1, "out": tmp_path / "e"}
    lipfed_flwr.run(**by_round, quiet=True)
    with pytest.raises(InputError, match="dp-model-epsilon"):
        lipfed_flwr.run(resume=tmp_path / "e", rounds=3, quiet=True)


def test_a_deployment_with_secure_sums_charges_the_model_to_the_limit(private, data, tmp_path):
    pin_rosters(tmp_path, NAMES)

    def deploy(out, node=(), **settings):
        keys = {"dp_limit": 15, "secure_aggregation": "auto"} | dict(node)
        lab = Lab(tmp_path, *({"data": data / f"{name}.csv"} | keys for name in NAMES))
        return lab.flwr_run(**private | settings, out=tmp_path / out)

    run = deploy("first", method="lipfed+adapt")
    assert (run.summary["dp_epsilon_spent"], run.summary["dp_delta"]) == (10, 1e-5)
    before = (ledger := tmp_path / "site-a/ledger.json").read_bytes()
    for settings, named in (
        ({"dp_total_epsilon": 4}, "spent 10 of its dp-limit of 15"),
        ({"dp_total_epsilon": 1, "dp_delta": 1e-4}, "dp-delta-limit"),
        ({"dp_total_epsilon": 1, "dp_model_epsilon": "auto"}, "dp-limit-covers"),
    ):
        with pytest.raises(RunError, match=named):
            deploy("refused", **settings)
    assert ledger.read_bytes() == before
    alone = {"dp_limit_covers": "statistics"}
    assert deploy("second", alone, dp_total_epsilon=7, rounds=1).status == "completed"


class Server:
    """Asks one node for turns of its own choosing, as a real server need not."""

    def __init__(self, folder, data, settings, **keys):
        self.plan = plan_for(**settings, data=data, method="fedavg")
        keys = {"data": data / "a.csv", "state-dir": folder, "secure-aggregation": False} | keys
        self.node = NodeConfig.parse(keys | {"label": "outcome", "group-by": "sex"})

    def ask(self, kind=Train, start=0.0, steps=3, changes=(), run="0" * 8, **fields):
        settings, task = self.plan.settings.changed(**dict(changes)), self.plan.task
        description = RunDescription(run=run, settings=settings, task=task).model_dump_json()
        fields = {"round": 1, "payload": pack({STEPS: steps})} | fields
        model = [array + start for array in first_model(settings, task).values()]
        reply = Site(self.node).answer(kind(description=description, client=0, **fields), model)
        return np.concatenate([array.ravel() for array in getattr(reply, "model", [np.zeros(0)])])


def test_a_node_trains_each_round_once_with_noise_that_the_seed_does_not_give(
    private, data, tmp_path
):
    ask = Server(tmp_path, data, private | {"rounds": 5, "schedule": "constant"}).ask
    first, ledger = ask(), tmp_path / "site-a/ledger.json"
    before = ledger.read_bytes()
    assert (ask() == first).all() and (ask(start=1.0) == first).all()
    assert (
        ask(changes={"dp_model_epsilon": 1000}) == first
    ).all() and ledger.read_bytes() == before
    assert (ask(run="1" * 8) != first).any()

    for fields in ({"round": 6}, {"round": 0}, {"steps": 30}, {"changes": {"method": "fedbn"}}):
        with pytest.raises(RefusalError, match="dp-model-epsilon"):
            ask(**{"round": 2} | fields)
    for round in (2, 3, 4):
        ask(round=round)
    with pytest.raises(RefusalError, match=r"1\.safetensors"):  # it keeps three
        ask()


def test_a_node_lets_nothing_leave_that_was_trained_outside_the_steps(private, data, tmp_path):
    ask = Server(tmp_path, data, private).ask
    ask(ClosingStep, changes={"method": "adapt"}, round=3, part=0, step="finish")
    with pytest.raises(RefusalError, match="closing step"):
        ask(steps_done=1)
    with pytest.raises(RefusalError, match="levelup"):
        ask(changes={"method": "levelup"})
    with pytest.raises(RefusalError):  # fedavg's budget has no room for a risk
        ask(payload=pack(asking_for(CROSS_ENTROPY)))
    with pytest.raises(RefusalError, match="minibatch"):
        ask(changes={"method": "lipfed"}, payload=pack({"lipfed.references": np.ones(4)}))


def test_a_turn_that_diverges_is_not_trained_again(private, data, tmp_path):
    ask = Server(tmp_path, data, private).ask
    for start in (np.inf, 0.0):
        with pytest.raises(RunError, match="learning-rate"):
            ask(start=start)


def test_a_turn_that_the_gpu_broke_off_is_asked_again_at_no_cost(
    private, data, tmp_path, monkeypatch
):
    def fail(steps):
        raise RuntimeError("CUDA error at Jane Doe")

    ask, ledger = Server(tmp_path, data, private).ask, tmp_path / "site-a/ledger.json"
    with monkeypatch.context() as patch, pytest.raises(RuntimeError) as raised:
        patch.setattr("lipfed_flwr.client.turns.PrivateSteps.take_steps", fail)
        ask()
    fault, charged = fault_for(raised.value, is_simulated=False), releases(ledger)
    assert fault.may_pass and "Jane" not in fault.reason
    assert (ask() == ask()).all()
    assert [e["epsilon"] for n, e in releases(ledger).items() if n not in charged] == [0]


def test_a_stored_update_goes_into_no_sum_of_other_weights(private, data, tmp_path):
    pin_rosters(tmp_path, NAMES)
    server = Server(tmp_path, data, private, **{"secure-aggregation": True})
    terms = partial(Terms, members=[0, 1, 2], instructions=[digest_of({})] * 3, same_history=True)

    def ask(nonce, weights):
        return server.ask(secure=terms(nonce=nonce, weights=[weights] * 3).model_dump_json())

    assert (ask("first", [1, 1, 1]) != ask("resumed", [1, 1, 1])).any()  # under new masks
    with pytest.raises(RefusalError, match="part-of-roster"):
        ask("other", [1, 0.5, 1])


def test_a_ledger_of_format_1_gains_delta_and_keeps_its_charges(tmp_path):
    old = {"counts": {"epsilon": 4.0, "values": {"counts": [7]}}}
    (file := tmp_path / "ledger.json").write_text(
        json.dumps({"format_version": 1, "runs": {"old": old}})
    )
    budget = Budget.of(resolve_settings({"dp_model_epsilon": 2, "dp_total_epsilon": 1}))
    with pytest.raises(RefusalError, match="dp-limit"):
        Ledger(file, "new", budget, Limit(6.9, 1e-4), migrations.ledger).check_whole_run_fits()
    Ledger(file, "new", budget, Limit(7, 1e-4), migrations.ledger).release("model", 2, dict, 1e-5)
    new = {"model": {"epsilon": 2, "delta": 1e-5, "values": {}}}
    assert json.loads(file.read_text()) == {"format_version": 2, "runs": {"old": old, "new": new}}
