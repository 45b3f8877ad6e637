"""Flower's own Strategies, and a user's, as methods."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.common import ndarrays_to_parameters
from flwr.server import strategy as stock
from support import TINY, distance, final_model, model_bytes, plan_for, round_loop
from test_own_data_recipe import flat, trainings

import lipfed_flwr
from lipfed_flwr import InputError, LipFed, RunError
from lipfed_flwr.config.importing import method_name

pytestmark = pytest.mark.usefixtures("no_engine", "no_reports", "small_sample")
STOCK = "flwr.server.strategy:"


class Slow(stock.FedYogi):
    def __init__(self, **others):
        super().__init__(eta=0.001, **others)


class Halfway(stock.FedAvg):
    def aggregate_fit(self, *arguments):
        return super().aggregate_fit(*arguments)


def slow(initial_parameters):
    return stock.FedYogi(eta=0.001, initial_parameters=initial_parameters)


def test_fedadagrad_by_hand_from_our_first_model(table):
    method = method_name(partial(stock.FedAdagrad, eta=0.3, tau=0.01))
    loop = round_loop("out", **table, method=method)
    model, squares = np.concatenate(list(loop.model.values()), axis=None), 0
    traffic = trainings(loop)
    for turns in (traffic[:3], traffic[3:]):
        assert flat(turns[0][1].tensors) == pytest.approx(model, abs=1e-6)  # with no momentum
        step = np.average([flat(r.tensors) for *_, r in turns], 0, loop.setup.sizes) - model
        squares += step**2
        model = model + 0.3 * step / (np.sqrt(squares) + 0.01)
    assert np.concatenate(list(loop.model.values()), axis=None) == pytest.approx(model, abs=1e-5)


@pytest.mark.parametrize(("theirs", "ours"), [("FedAvg", "fedavg"), ("FedProx", "fedprox")])
def test_a_stock_rule_equals_ours_with_the_recipe_and_lipfed(table, theirs, ours):
    settings = table | {"rounds": 3, "fedprox_mu": 2, "local_steps": 4, "tolerance": 0}
    models = [final_model("out", **settings, method=f"{m}+lipfed") for m in (STOCK + theirs, ours)]
    assert distance(*models) < 1e-6


@pytest.mark.parametrize("name", ["FedAdam", "FedYogi", "FedAvgM", "FedTrimmedAvg", "Krum"])
def test_a_stock_rule_joins_lipfed_and_keeps_batch_norm_sound(tmp_path, name):
    settings = TINY | {"model": "test_baselines:batch_norm_model", "rounds": 2}
    model = final_model(tmp_path, **settings, method=f"lipfed+{STOCK}{name}")
    [variances] = (array for key, array in model.items() if key.endswith("running_var"))
    assert variances.min() > 0


def test_each_way_to_configure_one_gives_the_same_runs_in_a_comparison(table):
    first = round_loop("first", **table).model.values()
    instance = slow(ndarrays_to_parameters(list(first)))
    ways = [Slow, slow, partial(stock.FedYogi, eta=0.001), instance]
    methods = [*ways, (instance, "lipfed"), stock.FedYogi]
    sweep = lipfed_flwr.compare(methods=methods, seeds=[0], out="out", tolerance=0, **table)
    models = [model_bytes(run.path) for run in sweep.runs.values()]
    assert len(set(models[:4])) == 1 and len(models) == 6 and models[-1] != models[0]
    assert instance.m_t is None  # each run had a copy

    other = [*methods[:2], partial(stock.FedYogi, eta=0.002), *methods[3:]]
    with pytest.raises(InputError, match="FedYogi_eta_0_001"):
        lipfed_flwr.compare(methods=other, seeds=[0], out="out", tolerance=0, **table)


def test_a_name_follows_what_a_strategy_holds():
    def named(rate):
        return method_name(stock.FedAvg(on_fit_config_fn=lambda round: {"rate": rate}))

    assert named(0.1) == named(0.1) != named(0.2)


def test_a_strategy_with_state_resumes_to_the_same_bits(table):
    settings = table | {"method": ("lipfed", Slow), "lipfed_warmup_rounds": 1}
    whole = lipfed_flwr.run(**settings | {"rounds": 3, "out": "whole"})
    lipfed_flwr.run(**settings, out="short")
    assert model_bytes(lipfed_flwr.run(resume="short", rounds=3).path) == model_bytes(whole.path)


@pytest.mark.parametrize(
    ("method", "named"),
    [
        ("flwr.serverapp.strategy:FedAdam", "flwr.server.strategy"),
        (STOCK + "QFedAvg", "qfedavg"),
        (STOCK + "DPFedAvgFixed", "clip_norm"),
        (stock.FedAvg(min_available_clients=4), "min_available_clients"),
        (LipFed(stock.FedAvg(), rounds=2), "lipfed"),
        (lambda: None, "not a method"),
    ],
)
def test_what_cannot_work_is_refused_before_training(table, method, named):
    with pytest.raises(InputError, match=named):
        plan_for(**table, method=method_name(method))


@pytest.mark.parametrize(
    ("method", "named"),
    [
        (("lipfed", stock.FedMedian), "weights"),
        ("lipfed+fedfv", "weights"),
        (Halfway, "server-momentum"),
        (partial(stock.FedAvg, on_fit_config_fn=lambda round: {"epochs": 5}), "epochs"),
        (partial(stock.FedAvg, evaluate_fn=print), "evaluate_fn"),
    ],
)
def test_what_has_no_effect_is_named(table, method, named):
    [warning] = plan_for(**table, method=method_name(method)).problems
    assert named in str(warning)


def test_a_strategy_hears_of_missing_clients(table):
    loop = round_loop("out", **table, method=method_name(stock.FedAvg(accept_failures=False)))
    replies = {0: SimpleNamespace(model=trainings(loop)[0][2].tensors, payload={})}
    assert loop.runner.aggregate(3, replies)
    with pytest.raises(RunError):
        loop.runner.aggregate(3, replies, missing=[1])
