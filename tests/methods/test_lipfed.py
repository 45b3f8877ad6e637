"""The barrier, the references and the exchange, against cases worked by hand."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.common import FitRes, ndarrays_to_parameters
from flwr.server.strategy import FedAvg as StockFedAvg
from flwr.server.strategy import Strategy
from hypothesis import given
from hypothesis import strategies as st
from support import TINY, RecordingEngine, distance, final_model, round_loop, same_bits

from lipfed_flwr import FedAvg, InputError, LipFed, LipFedBarrier, RunError
from lipfed_flwr.core.messages import Kind
from lipfed_flwr.core.payload import pack, unpack
from lipfed_flwr.data.examples import feature_variances
from lipfed_flwr.methods.lipfed import strategy as keys
from lipfed_flwr.methods.lipfed.barrier import Barrier, BarrierShape, extended_log_barrier
from lipfed_flwr.methods.lipfed.references import capped_references, reference_risks
from lipfed_flwr.training.statistics import GroupLosses

NAN = math.nan


def psi(z, t, cap=math.inf):
    z = torch.tensor(z, dtype=torch.float32, requires_grad=True)
    value = extended_log_barrier(z, t, cap)
    value.backward()
    return value.item(), z.grad.item()


def test_the_barrier_by_hand():
    values = [psi(z, 5)[0] for z in (-1, -0.04, 0, 1)]
    assert values == pytest.approx([0, 0.643775, 0.843775, 5.843775], abs=1e-6)
    # With a cap of 2 the line starts at -0.1, where -ln(0.1) / 5 = 0.460517.
    assert psi(-0.1, 5, cap=2) == pytest.approx((0.460517, 2))
    assert psi(0.4, 5, cap=2) == pytest.approx((1.460517, 2))
    assert psi(-0.5, 5, cap=2) == pytest.approx((math.log(2) / 5, 0.4))


@given(
    st.floats(-1e6, 1e6) | st.sampled_from([0, -0.04, -1e-30]),
    st.sampled_from([1e-3, 5, 2229, 1e18]),
    st.sampled_from([0.01, 4, math.inf]),
)
def test_the_barriers_gradient_is_finite_everywhere(z, t, cap):
    value, slope = psi(z, t, cap)
    assert math.isfinite(value) and 0 <= slope <= min(t, cap) * 1.001


def barrier(references, **changes):
    shape = {"t": 5, "tolerance": 0.1, "weight": 1, "max_slope": math.inf, "one_sided": False}
    shape |= {"risk": "cross-entropy", "reduction": "sum"}
    return Barrier(np.array(references), BarrierShape(**shape | changes), torch.device("cpu"))


@pytest.mark.parametrize(
    ("changes", "constraint", "gradient"),
    [
        ({}, 1.5 + 0.5, [2.5, 2.5, -5, 0]),
        ({"reduction": "mean"}, 1, [1.25, 1.25, -2.5, 0]),
        ({"one_sided": True}, 1.5, [2.5, 2.5, 0, 0]),
    ],
)
def test_the_term_by_hand(changes, constraint, gradient):
    # Group 2 has no reference, and group 3 is not in the batch.
    term = barrier([0.5, 1.0, NAN, 9.0], **changes)
    losses = torch.tensor([1.0, 3.0, 0.5, 7.0], requires_grad=True)
    term(losses, torch.tensor([0, 0, 1, 2])).backward()
    assert term.last_value().item() == pytest.approx(5 * (constraint - 0.1) + 0.843775)
    assert losses.grad.tolist() == pytest.approx(gradient)
    assert term.step_counts() == (0, 1)


def test_the_bounded_risk_is_one_minus_p_and_held_steps_are_counted():
    term = barrier([0.7], risk="bounded", weight=2)
    term(-torch.tensor([0.25]).log(), torch.tensor([0]))
    assert term.last_value().item() == pytest.approx(2 * -math.log(0.05) / 5, abs=1e-5)
    assert term.step_counts() == (1, 1)


def test_a_batch_with_nothing_to_compare_adds_nothing():
    term, losses = barrier([NAN, 1.0], reduction="mean"), torch.ones(2, requires_grad=True)
    term(losses, torch.tensor([0, 0])).backward()
    value = term.last_value()
    assert (value.item(), losses.grad.tolist(), term.step_counts()) == (0, [0, 0], (0, 0))


@pytest.mark.parametrize("risk", ["bounded", "cross-entropy"])
@pytest.mark.parametrize("tolerance", [0.01, 3])
@pytest.mark.parametrize("one_sided", [False, True])
def test_the_gradient_is_that_of_the_definition(risk, tolerance, one_sided):
    losses = (3 * torch.rand(2, 4, generator=torch.manual_seed(0))).requires_grad_()
    references = torch.tensor([0.2, 0.9])
    shape = {"risk": risk, "tolerance": tolerance, "one_sided": one_sided, "max_risk": 2}
    term = barrier(references.tolist(), reduction="mean", weight=0.7, **shape)
    ours = term(losses.flatten(), torch.arange(8) // 4)
    gaps = (losses if risk == "cross-entropy" else -(-losses).expm1()).clamp(max=2).mean(
        1
    ) - references
    constraint = (gaps.relu() if one_sided else gaps.abs()).mean()
    defined = 0.7 * extended_log_barrier(constraint - tolerance, 5)
    [actual], [expected] = (torch.autograd.grad(each, losses) for each in (ours, defined))
    assert expected.any() and torch.allclose(actual, expected, rtol=1e-6, atol=0)


RISKS = np.array([[0.1, 0.5, NAN], [0.2, NAN, NAN], [0.8, 0.9, 0.3]])
VARIANCES = np.array([[1.0, 1, 0], [2, 0, 0], [4, 1, 1]])


@pytest.mark.parametrize(
    ("weighting", "first_group"),
    [
        ("inverse-variance", [0.3 / 0.75, 0.3 / 1.25, 0.2 / 1.5]),
        ("variance", [3.6 / 6, 3.3 / 5, 0.5 / 3]),
        ("uniform", [0.5, 0.45, 0.15]),
    ],
)
def test_references_by_hand(weighting, first_group):
    expected = np.array([first_group, [0.9, 0.7, 0.5], [0.3, 0.3, NAN]]).T
    assert reference_risks(RISKS, VARIANCES, weighting) == pytest.approx(expected, nan_ok=True)


def test_a_variance_of_zero_is_floored():
    references = reference_risks(RISKS[:, :1], np.array([[0.0], [1e9], [1e9]]))
    assert references.ravel() == pytest.approx([0.5, 0.1, 0.1])


def test_the_cap_lowers_only_the_reference_of_a_much_harder_group():
    capped = capped_references(np.array([[0.1, 0.2, 0.9, NAN], [NAN] * 4]), margin=0.2)
    assert capped == pytest.approx(np.array([[0.1, 0.2, 0.6, NAN], [NAN] * 4]), nan_ok=True)


def test_feature_variances_agree_with_numpy():
    features, groups = (
        torch.randn(50, 2, 3, generator=torch.manual_seed(0)) + 9,
        torch.arange(50) % 2,
    )
    variances = feature_variances(zip(features.split(16), groups.split(16), strict=True), 3)
    expected = [features[groups == group].numpy().var(axis=0).mean() for group in (0, 1)]
    assert variances == pytest.approx([*expected, 0], rel=1e-5)


def test_a_lone_examples_loss_cannot_be_worked_out_from_the_client_mean():
    losses, groups = torch.tensor([1.0] * 5 + [9.0]), torch.tensor([0] * 5 + [1])
    measured = GroupLosses.of(losses, losses < 2, groups, np.array([5, 1]))
    assert measured.shared.tolist() == [True, False]
    assert measured.client_mean(measured.loss_sum) == 1


def test_the_client_mean_weighs_groups_by_their_true_size():
    losses, groups = torch.tensor([1.0] * 5 + [3.0] * 5), torch.arange(10) // 5
    measured = GroupLosses.of(losses, losses < 2, groups, np.array([90, 10]))
    assert measured.client_mean(measured.loss_sum) == pytest.approx(1.2)


class Everyone:
    def __init__(self, *cids):
        self.proxies = [SimpleNamespace(cid=cid) for cid in cids]

    def num_available(self):
        return len(self.proxies)

    def sample(self, num_clients, min_num_clients):
        return self.proxies


def result(cid, risk, variance, **metrics):
    report = {"lipfed.counts": np.array([10]), "lipfed.risk-sums": np.array([10 * risk])}
    report |= {"lipfed.variances": np.array([variance]), keys.STEPS_HELD: 1, keys.STEPS: 4}
    model = ndarrays_to_parameters([np.zeros(1)])
    return SimpleNamespace(cid=cid), FitRes(None, model, 10, pack(report) | metrics)


def test_the_exchange_by_hand_around_flowers_own_strategy():
    seen = []
    inner = StockFedAvg(fit_metrics_aggregation_fn=lambda metrics: seen.extend(metrics) or {})
    strategy = LipFed(inner, rounds=9, lipfed_preset="tuned", lipfed_warmup_rounds=2)
    assert isinstance(strategy, Strategy) and issubclass(FedAvg, Strategy)
    results = [result("a", 0.1, 1, own=7), result("b", 0.2, 2), result("c", 0.8, 4)]
    assert strategy.aggregate_fit(1, results, [])[1] == {"constraint_held": 0.25}
    assert seen == [(10, {"own": 7}), (10, {}), (10, {})]

    def configs(round):
        requests = strategy.configure_fit(round, None, Everyone("a", "c", "new"))
        return [unpack(request.config) for _, request in requests]

    assert not any(keys.REFERENCES in config for config in configs(2))
    references = [config[keys.REFERENCES][0] for config in configs(3)]
    assert references == pytest.approx([0.3 / 0.75, 0.2 / 1.5, 0.4 / 1.75])
    assert json.loads(configs(3)[0][keys.SHAPE])["t"] == pytest.approx(5 * 1.1**2)


def test_an_absent_clients_report_expires():
    strategy = LipFed(StockFedAvg(), rounds=9)
    strategy.aggregate_fit(1, [result("gone", 0.9, 1)], [])
    for round in (2, 3, 4):
        assert "gone" in strategy.state
        strategy.aggregate_fit(round, [result("here", 0.1, 1)], [])
    assert list(strategy.state) == ["here"]


def test_half_an_integration_is_explained():
    with pytest.raises(InputError, match="Wrap its Strategy"):
        LipFedBarrier(torch.nn.Linear(1, 2), [], {}, 2)
    with pytest.raises(RunError, match=r"metrics\(\)"):
        plain = SimpleNamespace(cid="a"), FitRes(None, None, 10, {})
        LipFed(StockFedAvg(), rounds=3).aggregate_fit(1, [plain], [])
    with pytest.raises(InputError, match="not one of LipFed's settings"):
        LipFed(StockFedAvg(), rounds=3, learning_rate=0.1)


def test_the_barrier_for_a_users_own_loop_by_hand():
    model = torch.nn.Linear(1, 2)
    torch.nn.init.zeros_(model.weight), torch.nn.init.zeros_(model.bias)
    features, labels = torch.arange(6.0)[:, None], torch.tensor([0, 0, 0, 0, 0, 1])
    strategy = LipFed(StockFedAvg(), rounds=3, lipfed_preset="paper", tolerance=0)
    config = strategy.configure_fit(1, None, Everyone("a"))[0][1].config
    config |= pack({keys.REFERENCES: np.array([0.0, NAN])})
    term = LipFedBarrier(
        model, zip(features.split(4), labels.split(4), strict=True), config, num_classes=2
    )
    assert model.training
    assert term(model(features), labels).item() == pytest.approx(5 * math.log(2) + 0.843775)
    sent = unpack(term.metrics())
    assert sent["lipfed.risk-sums"] == pytest.approx([5 * math.log(2), 0])
    assert (sent["lipfed.counts"].tolist(), sent["lipfed.variances"].tolist()) == ([5, 0], [2, 0])


@pytest.mark.parametrize("model", ["logistic", "test_baselines:batch_norm_model"])
@pytest.mark.parametrize("preset", ["lift", "tuned"])
def test_with_the_barrier_off_lipfed_is_fedavg_bit_for_bit(preset, model, small_sample, tmp_path):
    settings = TINY | {"model": model, "lipfed_preset": preset, "batch_size": 128, "tolerance": 0}
    assert len(set(round_loop(tmp_path, **settings).runner.strategy.strategy.shares)) == 3
    fedavg = final_model(tmp_path, **settings, method="fedavg")
    assert same_bits(fedavg, final_model(tmp_path, **settings, lipfed_weight=0))
    assert distance(fedavg, final_model(tmp_path, **settings)) > 1e-5


def test_batch_norms_two_modes_do_not_count_as_a_gap():
    """The client's risks in eval mode equal its references, so the constraint must hold."""
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(1), torch.nn.Linear(1, 2, bias=False))
    model[1].weight.data = torch.tensor([[-1.0], [1.0]])
    labels = torch.arange(10) % 2
    features = 5.0 + labels[:, None]  # far from the running mean, so eval mode always says 1
    strategy = LipFed(StockFedAvg(), rounds=3, lipfed_preset="tuned")
    config = strategy.configure_fit(1, None, Everyone("a"))[0][1].config
    config |= pack({keys.REFERENCES: np.array([1.0, 0.0])})
    term = LipFedBarrier(model, [(features, labels)], config, num_classes=2)
    assert model[0].num_batches_tracked == 0
    assert term(model(features), labels).item() == pytest.approx(-math.log(0.1) / 5, abs=1e-3)


def test_only_the_model_and_per_group_aggregates_leave_a_client(tmp_path):
    nodes = RecordingEngine()
    list(round_loop(tmp_path, nodes, **TINY, method="afl+lipfed"))
    for _, request, reply in nodes.traffic:
        sent = unpack(reply.metrics)
        sent.pop("run.scores.edges", None)  # of the score bins, which are the same for any data
        for name, value in sent.items():
            is_score = name.startswith("run.scores.") and np.shape(value)[:2] == (1, 10)
            assert np.shape(value) in [(), (10,)] or (is_score and value.dtype.kind == "i"), name
        assert all(len(value) < 200 for value in sent.values() if isinstance(value, str | bytes))
        if request.kind is Kind.FIT:
            assert [len(t) for t in reply.tensors] == [len(t) for t in request.tensors]
    assert len(nodes.traffic) == 3 * (1 + 3)  # a greeting, and one exchange a round
