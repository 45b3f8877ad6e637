import numpy as np
import pytest
from sklearn.utils.class_weight import compute_class_weight
from support import examples, final_model, round_loop

from lipfed_flwr.core.messages import Kind
from lipfed_flwr.methods.recipe import balanced_weights


def test_the_weights_are_scikit_learns_for_all_clients_together():
    sizes = np.array([[50, 30, 1, 2], [5, 5, 4, 3]])  # two labels, by two values of group-by
    labels = np.repeat([0, 1], [90, 10])
    wanted = compute_class_weight("balanced", classes=np.arange(2), y=labels)
    assert balanced_weights(sizes, 2) == pytest.approx(wanted)


def test_a_label_that_does_not_occur_changes_no_other_weight():
    assert balanced_weights(np.array([[90, 0, 10]]), 3)[[0, 2]] == pytest.approx([100 / 180, 5])


def test_one_step_by_hand(table, tmp_path):
    plain = {"rounds": 1, "batch_size": 999, "weight_decay": 0, "max_gradient_norm": 0}
    settings = table | plain | {"method": "fedavg", "class_weight": "balanced"}
    weight, bias = round_loop(tmp_path / "a", **settings).model.values()
    parts = [examples(client, "train", **settings) for client in range(3)]
    x = np.concatenate([part.features(np.arange(len(part)), None) for part in parts])
    y = np.concatenate([part.labels for part in parts])
    odds = np.exp(x @ weight.T + bias)
    errors = odds / odds.sum(axis=1, keepdims=True) - np.eye(2)[y]
    gradient = (errors[y == 0].mean(axis=0) + errors[y == 1].mean(axis=0)) / 2
    _, trained = final_model(tmp_path / "b", **settings).values()
    assert trained == pytest.approx(bias - 0.05 * gradient, abs=1e-6)


def test_with_privacy_on_the_weights_come_from_the_noisy_counts(tmp_path):
    settings = {"model": "logistic", "num_clients": 2, "rounds": 1, "local_epochs": 1}
    loop = round_loop(tmp_path, class_weight="balanced", dp_epsilon=1, **settings)
    list(loop)
    fit = next(r for _, r, _ in loop._attendance._engine.traffic if r.kind is Kind.FIT)
    exact = np.stack([examples(k, "train", **settings).group_sizes(10) for k in range(2)])
    sent = fit.class_weights
    assert sent == pytest.approx(balanced_weights(loop.setup.group_sizes, 10))
    assert sent != pytest.approx(balanced_weights(exact, 10))
