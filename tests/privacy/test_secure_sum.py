"""Secure aggregation: the arithmetic, every method against its plain run, and a dishonest server."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from flwr.server import strategy as stock
from lab import Lab, pin_rosters
from made_up import patients
from safetensors.numpy import load_file
from scipy import stats
from support import RecordingEngine, distance, final_model, plan_for
from torch import nn

from baselines.afl import AFL
from lipfed_flwr import InputError, Method, RunError
from lipfed_flwr.client.node_config import NodeConfig
from lipfed_flwr.client.site import Site
from lipfed_flwr.config import catalog
from lipfed_flwr.config.run_description import RunDescription
from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.payload import pack, view_of
from lipfed_flwr.core.requests import ClosingStep, Train
from lipfed_flwr.methods.composition import why_not_summed
from lipfed_flwr.privacy import masks
from lipfed_flwr.privacy.masks import Terms, digest_of
from lipfed_flwr.privacy.roster import (
    PRIVATE_KEY,
    ROSTER,
    Roster,
    new_key,
    public_key,
    simulated_key,
)
from lipfed_flwr.server.first_model import first_model

pytestmark = pytest.mark.usefixtures("no_engine", "no_reports", "no_waiting")
TABLE = {"dataset": "table", "label": "outcome", "method": "fedavg", "rounds": 1}
EACH_UPDATE = {"fedfv", "fedmgda", "fcfl", "fjord", "pooled"}
NAMES = ["a", "b", "c"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("sites"), patients(360)[["age", "sex", "outcome"]]
    for name, (start, end) in zip(NAMES, [(0, 70), (70, 190), (190, 360)], strict=True):
        rows[start:end].to_csv(folder / f"{name}.csv", index=False)
    return folder


def normalised(shape, labels):
    return nn.Sequential(nn.Linear(shape[0], 4), nn.BatchNorm1d(4), nn.Linear(4, labels))


def masked_sum(models, start, weights):
    keys = [simulated_key(k) for k in range(len(models))]
    vectors = [
        masks.encoded(m, start, dict.fromkeys(m, w)) for m, w in zip(models, weights, strict=True)
    ]
    for key, vector in zip(keys, vectors, strict=True):
        masks.add_masks(vector, key, [public_key(k) for k in keys if k is not key], b"one")
    return masks.decoded(sum(vectors), start)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e8])
def test_the_sum_is_the_weighted_mean_for_sites_of_fifty_to_a_million_rows(scale):
    random, sizes = np.random.default_rng(0), np.array([50, 6000, 10**6, 10**6])
    start = {"w": random.normal(size=(300, 200)), "n": np.array([2**60, 7]), "on": np.array(True)}
    models = [
        start | {"w": start["w"] + scale * random.normal(size=(300, 200)), "n": start["n"] + [0, 3]}
        for _ in sizes
    ]
    mean = masked_sum(models, start, sizes / sizes.sum())
    wanted = np.average([model["w"] for model in models], axis=0, weights=sizes)
    assert np.abs(mean["w"] - wanted).max() < 1e-9 + 1e-15 * scale
    assert mean["n"].tolist() == [2**60, 10] and mean["on"]


@pytest.mark.parametrize("value", [np.nan, -np.inf, 2.0**30 + 1])
def test_overflow_is_an_error_even_under_a_small_weight(value):
    with pytest.raises(RunError, match="bias"):
        masks.encoded({"bias": np.array([0, value])}, {"bias": np.zeros(2)}, {"bias": 1e-6})


def test_the_largest_changes_do_not_wrap_around():
    models = [{"w": np.array([masks.LIMIT, -masks.LIMIT])}] * 3
    assert masked_sum(models, {"w": np.zeros(2)}, [1 / 3] * 3)["w"] == pytest.approx(models[0]["w"])


JOINED = [
    "fedavg",
    "lipfed+adapt",
    "scaffold+lipfed",
    "afl+lipfed",
    "term+fedprox",
    "gifair+fedntd",
]
JOINED += ["qfedavg+fedbn", "fairfed+levelup", "fedminmax+fedavgm", "drfa+ditto", "mwr", "local"]


@pytest.mark.parametrize("method", JOINED[:-1])
def test_every_method_that_needs_only_sums_gives_its_plain_model(method, data, tmp_path):
    settings = TABLE | {"method": method, "data": data, "group_by": "sex", "rounds": 3}
    settings |= {"model": f"{__name__}:normalised", "local_steps": 0, "local_epochs": 1}
    settings |= {"site_weights": "size", "lipfed_warmup_rounds": 1, "mwr_warmup_rounds": 0}
    plain, engine = final_model(tmp_path / "a", **settings), RecordingEngine()
    secure = final_model(tmp_path / "b", nodes=engine, secure_aggregation=True, **settings)
    assert distance(plain, secure) < 1e-6
    for _, request, response in engine.traffic:
        assert [view_of(t).dtype for t in response.tensors] == [np.int64] * isinstance(
            request, Train
        )
        assert not any(name in key for name in plain for key in response.metrics)


class Unweighted(AFL):
    def aggregate(self, updates):
        return self.average(updates, [1] * len(updates))


class Telling(Method):
    def closing_step(self, step):
        return {"model": self.turn.site.weights["weight"]}


ADAM, MEDIAN = partial(stock.FedAdam, eta=0.1), stock.FedMedian()


def test_a_class_is_summed_only_if_it_says_so_itself(data):
    tested = {part for method in JOINED for part in method.split("+")}
    assert (
        set(filter(why_not_summed, catalog.METHODS))
        == EACH_UPDATE
        == catalog.METHODS.keys() - tested - catalog.EXACT
    )
    own = ["Unweighted", "Telling", "MEDIAN", "ADAM"]
    assert [bool(why_not_summed(f"{__name__}:{name}")) for name in own] == [True, True, True, False]
    with pytest.raises(InputError, match=r"FedFV.*secure-aggregation"):
        plan_for(**TABLE | {"method": "fedfv", "data": data, "secure_aggregation": True})


class StandIn:
    """A server that makes its own requests, to three nodes that have pinned their roster."""

    def __init__(self, data, folder, consent=None, **settings):
        own = {"state-dir": folder, "label": "outcome", "hide-below": 0}
        own |= {"secure-consent": consent} if consent else {}
        self.nodes = [NodeConfig.parse(own | {"data": data / f"{name}.csv"}) for name in NAMES]
        pin_rosters(folder, NAMES)
        self.plan = plan_for(
            **TABLE | {"data": data, "secure_aggregation": True, "rounds": 9} | settings
        )
        self.model = first_model(self.plan.settings, self.plan.task)
        self._sites = {}

    def description(self, **settings):
        changed = self.plan.settings.changed(**settings)
        return RunDescription(run="a" * 8, settings=changed, task=self.plan.task).model_dump_json()

    def ask(self, client, settings=(), terms=(), model=None, told=(), **fields):
        usual = {"nonce": "0", "members": [0, 1, 2], "weights": [[0.3] * 3] * 3}
        usual |= {"instructions": [digest_of({})] * 3, "same_history": True}
        fields = {"round": 1, "secure": Terms(**usual | dict(terms)).model_dump_json()} | fields
        payload = pack({"recipe.steps": 2} | dict(told))
        description = self.description(**dict(settings))
        request = Train(description=description, client=client, payload=payload, **fields)
        site = self._sites.setdefault(client, Site(self.nodes[client]))
        return site.answer(request, list((model or self.model).values()))

    def opens(self, replies):
        """Tell whether the sum of these replies is a model's change, and not noise."""
        total = sum(reply.model[0] for reply in replies)
        is_small = np.abs(total * masks.UNIT) < 1000
        assert is_small.all() or is_small.mean() < 0.1
        return is_small.all()


@pytest.fixture
def server(data, tmp_path):
    return StandIn(data, tmp_path)


def test_one_message_looks_uniform_and_so_does_the_sum_of_two(data, tmp_path):
    server = StandIn(data, tmp_path, model="mlp")
    replies = [server.ask(k) for k in range(3)]
    one, two, _ = (reply.model[0] for reply in replies)
    again = server.ask(0, terms={"nonce": "1"}).model[0]
    for vector in (one, one + two, one - again):
        for place in vector.view(np.uint8).reshape(-1, 8).T:
            assert stats.chisquare(np.bincount(place // 16, minlength=16)).pvalue > 1e-8
    assert len(one) > 200 and server.opens(replies)


@pytest.mark.parametrize(
    "change",
    [
        {"settings": {"learning_rate": 1e-9}},
        {"told": {"recipe.steps": 1}},
        {"terms": {"weights": [[0.7, 0.2, 0.1]] * 3}},
        {"class_weights": np.zeros(2)},
        {"round": 2},
        "model",
    ],
)
def test_a_site_that_is_told_something_else_turns_the_sum_into_noise(change, server):
    if change == "model":
        change = {"model": {name: array + 1e-3 for name, array in server.model.items()}}
    replies = [server.ask(0, **change), server.ask(1), server.ask(2)]
    assert not server.opens(replies)
    with pytest.raises(RunError, match="do not cancel"):
        masks.decoded(sum(reply.model[0] for reply in replies), server.model)


def test_state_from_an_exchange_that_differed_turns_later_sums_into_noise(data, tmp_path):
    server = StandIn(data, tmp_path, method="ditto")
    for nonces, opens in (("111", True), ("223", False)):
        for client, nonce in enumerate(nonces):
            server.ask(client, terms={"nonce": nonce})
        later = [server.ask(k, round=2, last_turn=1, terms={"nonce": nonces}) for k in range(3)]
        assert server.opens(later) == opens


PAIR = {"members": [0, 1], "weights": [[1, 1]] * 3, "instructions": [digest_of({})] * 2}
PLAIN = "secure-aggregation = false"
HUGE = {"lipfed.margins": np.full(2, 99.0)}


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"secure": None}, PLAIN),
        ({"settings": {"secure_aggregation": False}}, PLAIN),
        ({"settings": {"method": "fcfl"}}, PLAIN),
        ({"settings": {"method": "scaffold"}, "told": {"recipe.steps": 0}}, PLAIN),
        (
            {
                "settings": {"method": "scaffold"},
                "terms": {"weights": [[1, 1, 0.5], [1, 1, 1], [1, 1, 1]]},
            },
            PLAIN,
        ),
        ({"terms": PAIR}, "part-of-roster"),
        ({"terms": {"weights": [[1, 1, 1e-12]] * 3}}, "part-of-roster"),
        ({"terms": {"same_history": False}}, "part-of-roster"),
        ({"settings": {"fraction_fit": 0.9}}, "part-of-roster"),
        ({"settings": {"quorum": 0.9}}, "part-of-roster"),
        ({"terms": {"weights": [[1, 1, 1], [0.1, 0.81, 0.09], [1, 1, 1]]}}, "dominant-site"),
        ({"settings": {"noise_std": "0,100,100"}}, "dominant-site"),
        (
            {
                "settings": {"method": "lipfed"},
                "told": HUGE,
                "terms": {"instructions": [digest_of(HUGE)] * 3},
            },
            "dominant-site",
        ),
        ({"settings": {"method": "lipfed"}, "told": HUGE}, "instructions"),
    ],
)
def test_a_node_refuses_whatever_weakens_the_sum_and_names_the_line(change, line, server):
    with pytest.raises(RefusalError, match=line):
        server.ask(0, **change)


@pytest.mark.parametrize(
    ("sites", "cause"), [("abcb", "twice"), ("abcd", "lacks d"), ("ab", "part-of-roster")]
)
def test_a_node_refuses_a_run_whose_sites_are_not_its_roster(sites, cause, server):
    server.plan = replace(
        server.plan, task=server.plan.task.model_copy(update={"clients": [*sites]})
    )
    with pytest.raises(RefusalError, match=cause):
        server.ask(0)


def test_a_closing_step_that_could_carry_a_model_is_refused(server):
    description = server.description(method=f"{__name__}:Telling")
    step = ClosingStep(description=description, client=0, round=2, part=0, step="tell")
    with pytest.raises(RefusalError, match=PLAIN):
        Site(server.nodes[0]).answer(step, list(server.model.values()))


def test_each_consent_allows_its_own_weakening_alone(data, tmp_path):
    with pytest.raises(RefusalError, match='"part-of-roster,two-sites"'):
        StandIn(data, tmp_path / "a", "part-of-roster").ask(0, terms=PAIR)
    server = StandIn(data, tmp_path / "b", "part-of-roster,two-sites")
    assert server.opens([server.ask(k, terms=PAIR) for k in range(2)])
    with pytest.raises(RefusalError, match="dominant-site"):
        server.ask(0, terms=PAIR | {"weights": [[1, 0.1]] * 3})


def test_a_swapped_key_gets_noise_or_a_refusal(server):
    first, second, _ = (node.folder for node in server.nodes)
    swapped = Roster.pinned_in(first).keys | {"c": public_key(simulated_key(0))}
    (first / ROSTER).write_text(Roster(swapped).text)
    assert not server.opens([server.ask(k) for k in range(3)])
    (second / PRIVATE_KEY).write_bytes(new_key())
    with pytest.raises(RefusalError, match="another key"):
        server.ask(1, terms={"nonce": "1"})


def test_a_retry_gets_the_stored_reply_and_no_mask_serves_twice(data, tmp_path):
    server = StandIn(data, tmp_path, method="afl", batch_size=8)
    ask = partial(server.ask, 0, told={"ask.cross-entropy": True})
    first = ask()
    server._sites.clear()  # as after a restart
    again = ask()
    assert np.array_equal(first.model[0], again.model[0])
    assert first.metrics == again.metrics and "loss" in first.payload
    ask(terms={"nonce": "1"})  # it takes the stored reply's place
    with pytest.raises(RefusalError, match="has answered"):
        ask()


@pytest.mark.parametrize("consent", [None, "repeatable"])
def test_a_round_cannot_be_repeated_without_consent(consent, data, tmp_path):
    server = StandIn(data, tmp_path, consent, batch_size=8)
    sums = [sum(server.ask(k, terms={"nonce": n}).model[0] for k in range(3)) for n in "12"]
    assert np.array_equal(*sums) == bool(consent)


def secure_lab(data, folder, **config):
    pin_rosters(folder, NAMES)
    own = {"secure_aggregation": "auto"} | config
    return Lab(folder, *(own | {"data": data / f"{name}.csv"} for name in NAMES))


def test_a_deployment_is_secure_by_default_and_a_killed_node_rejoins(data, tmp_path):
    settings = TABLE | {"method": "lipfed+adapt", "rounds": 2, "lipfed_warmup_rounds": 1}
    lab, trainings = secure_lab(data, tmp_path, secure_consent="repeatable"), []
    pull = lab.pull_messages

    def lose_a_reply(node, message):
        if message.metadata.message_type == "train":
            trainings.append(node)
            if len(trainings) == 4:  # it answers, and is killed before the reply arrives
                lost = message.metadata.message_id
                lab.pull_messages = lambda ids: pull([each for each in ids if each != lost])
                lab.nodes[node] = lab.nodes[node][0], "restarted"
        return True

    lab.on_request = lose_a_reply
    run = lab.flwr_run(out=tmp_path / "out", **settings)
    assert run.settings["secure-aggregation"] and len(trainings) == 7
    plain = final_model(tmp_path / "plain", data=data, **settings)
    assert distance(load_file(run.path / "model.safetensors"), plain) < 1e-6
    assert not any("float32" in reply for reply in lab.replies)


def test_with_consent_a_quorum_sums_the_sites_that_are_left(data, tmp_path):
    lab = secure_lab(data, tmp_path, secure_consent="part-of-roster,two-sites,repeatable")
    plain = Lab(tmp_path / "plain", *({"data": data / f"{name}.csv"} for name in NAMES))
    models = []
    for each in (lab, plain):
        each.on_request = partial(_lose_node, each, min(each.nodes))
        run = each.flwr_run(out=tmp_path / str(len(models)), quorum=0.6, retries=0, **TABLE)
        models.append(load_file(run.path / "model.safetensors"))
        assert run.settings["secure-aggregation"] == (each is lab)
    assert distance(*models) < 1e-6


def _lose_node(lab, lost, node, message):
    if node == lost and message.metadata.message_type == "train":
        del lab.nodes[node]
    return node in lab.nodes


def test_a_run_stops_before_any_data_is_read_if_the_sites_are_not_ready(data, tmp_path):
    lab = secure_lab(data, tmp_path)
    with pytest.raises(InputError, match=PLAIN):
        lab.flwr_run(out=tmp_path / "out", **TABLE | {"method": "fedmgda"})
    file = tmp_path / "site-a" / ROSTER
    file.write_text(file.read_text().replace("c =", "d ="))
    with pytest.raises(InputError, match="different rosters"):
        lab.flwr_run(out=tmp_path / "out", **TABLE)
    assert not any("survey" in reply for reply in lab.replies)
    file.unlink()
    with pytest.raises(RunError, match="--roster"):
        lab.flwr_run(out=tmp_path / "out", **TABLE)


def test_a_run_that_stopped_without_secure_aggregation_goes_on_with_it(data, tmp_path):
    before = Lab(tmp_path, *({"data": data / f"{name}.csv"} for name in NAMES))
    out = before.flwr_run(out=tmp_path / "out", **TABLE | {"method": "ditto"}).path
    lines = (out / "settings.toml").read_text().splitlines()  # as an earlier release wrote it
    (out / "settings.toml").write_text("\n".join(x for x in lines if not x.startswith("secure-")))
    run = secure_lab(data, tmp_path).flwr_run(resume=out, rounds=3)
    assert run.settings["secure-aggregation"] and run.summary["rounds_completed"] == 3
