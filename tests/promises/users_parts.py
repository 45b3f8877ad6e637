"""A user's methods and model, written against release 0.1.0. They check all that they are given."""

import numpy as np
import torch
from flwr.server.strategy import Strategy
from torch import nn
from torch.nn.functional import cross_entropy

from lipfed_flwr import (
    Batch,
    FedAvg,
    InputError,
    Method,
    Payload,
    Settings,
    Setup,
    Step,
    Task,
    Turn,
    Update,
    Weights,
)

# The tests run in one process, so a method can leave here what it saw.
SEEN = {}


def linear(input_shape, num_classes):
    (features,) = input_shape
    return nn.Sequential(nn.BatchNorm1d(features), nn.Linear(features, num_classes))


class Watcher(Method):
    @classmethod
    def check(cls, settings, task, warn):
        SEEN["check"] = settings

    @classmethod
    def wrap(cls, strategy, setup):
        SEEN["setup"] = setup.settings
        return strategy

    def __init__(self, turn):
        super().__init__(turn)
        SEEN["turn"] = SEEN[turn.task.clients[turn.client]] = turn.settings
        SEEN["released"] = turn.released


class Rule(FedAvg):
    """FedAvg, written as a step."""

    needs_losses = True
    needs_accuracies = True

    def __init__(self, setup: Setup):
        super().__init__(setup)
        self.state["total"] = np.zeros(1)

    def instruct(self, client: int) -> Payload:
        return {"number": self.round, "text": f"to {client}", "array": self.model["1.bias"]}

    def aggregate(self, updates: list[Update]) -> Weights:
        setup = self.setup
        assert isinstance(setup, Setup) and isinstance(setup.task, Task)
        assert self.settings.method == setup.settings.method
        assert setup.trainable == ["0.weight", "0.bias", "1.weight", "1.bias"]
        assert "0.running_mean" in setup.initial_model
        is_first = np.array_equal(self.model["1.bias"], setup.initial_model["1.bias"])
        assert is_first == (self.round == 1)
        assert [update.client for update in updates] == [0, 1, 2]
        for update in updates:
            self.check_update(update)

        sizes = [update.size for update in updates]
        assert np.allclose(self.shares, np.divide(sizes, sum(sizes)))
        stepped = self.descend(self.shares @ np.stack([self.delta(u) for u in updates]), updates)
        for name, array in self.average(updates, sizes).items():
            assert np.allclose(stepped[name], array, atol=1e-6)
        self.state["total"] = self.state["total"] + self.round
        self.logged["total"] = float(self.state["total"][0])
        self.logged["turns"] = updates[0].reply["turns"]
        return stepped

    def check_update(self, update):
        assert isinstance(update, Update)
        assert update.size == self.setup.group_sizes[update.client].sum()
        assert np.array_equal(update.group_sizes, update.reply["sizes"])
        assert np.isclose(update.loss, np.average(update.group_losses, weights=update.group_sizes))
        right = update.group_accuracies * update.group_sizes
        assert np.allclose(right, right.round()) and 0 < right.sum() <= update.size
        assert np.array_equal(update.weights["1.bias"], update.reply["bias"])
        assert not update.weights["1.bias"].flags.writeable
        assert np.allclose(self.delta(update)[-2:], self.model["1.bias"] - update.reply["bias"])


class Everything(Method):
    """Reads every hook's arguments, and trains as FedAvg does."""

    server_rule = Rule

    @classmethod
    def check(cls, settings: Settings, task: Task, warn):
        assert isinstance(settings, Settings) and isinstance(task, Task)
        if settings.seed == 13:
            raise InputError("Choose another seed.")
        warn(f"Checked {task.clients}, {task.labels}, {task.groups} and {task.input_shape}.")

    @classmethod
    def check_reply(cls, reply: Payload, client: int, setup: Setup):
        assert np.array_equal(reply["sizes"], setup.group_sizes[client])
        if setup.settings.seed == 14:
            raise ValueError("the seed is unlucky")

    def __init__(self, turn: Turn):
        super().__init__(turn)
        assert isinstance(self.turn, Turn) and isinstance(turn.model, nn.Module)
        assert turn.steps == 0 and turn.released is None and turn.device == torch.device("cpu")
        assert turn.parameters.keys() == dict(turn.model.named_parameters()).keys()
        assert turn.received["number"] == turn.round
        assert turn.received["text"] == f"to {turn.client}"
        assert np.array_equal(turn.received["array"], turn.parameters["1.bias"].detach())
        turn.state["turns"] = turn.state.get("turns", np.zeros(1)) + 1
        SEEN[turn.client, turn.round] = turn.random("mine").random()
        self.calls, self.groups = [], []

    def transform_batch(self, batch: Batch) -> Batch:
        assert isinstance(batch, Batch) and batch.features.shape[1:] == self.turn.task.input_shape
        self.calls.append("batch")
        self.groups += batch.groups.tolist()
        return Batch(features=batch.features, labels=batch.labels, groups=batch.groups)

    def loss_term(self, step: Step):
        expected = cross_entropy(step.logits, step.batch.labels, reduction="none")
        assert isinstance(step, Step) and torch.allclose(step.losses, expected)
        self.calls.append("loss")
        return None

    def correct_gradients(self):
        gradient = torch.cat([p.grad.ravel() for p in self.turn.parameters.values()])
        assert 0 < gradient.norm() <= 1.001 * self.turn.settings.max_gradient_norm
        self.calls.append("gradients")

    def reply(self) -> Payload:
        turn = self.turn
        assert turn.steps and self.calls == ["batch", "loss", "gradients"] * turn.steps
        assert np.array_equal(np.bincount(self.groups), turn.group_sizes)
        return {
            "turns": int(turn.state["turns"][0]),
            "sizes": turn.group_sizes,
            "bias": turn.parameters["1.bias"].detach().numpy(),
        }


class SwappedLabels(Method):
    def transform_batch(self, batch):
        return batch._replace(labels=1 - batch.labels)


class DoubledLoss(Method):
    def loss_term(self, step):
        return step.losses.mean()


class DoubledGradients(Method):
    def correct_gradients(self):
        for parameter in self.turn.parameters.values():
            parameter.grad *= 2


class FirstClient(FedAvg):
    def aggregate(self, updates):
        return self.average(updates, [1, 0, 0])


class WrapsFirstClient(Method):
    @classmethod
    def wrap(cls, strategy, setup):
        assert isinstance(strategy, FedAvg) and isinstance(strategy, Strategy)
        return FirstClient(setup)


class Talker(Method):
    def reply(self):
        return {"count": int(self.turn.released.counts.sum())}


class PrivateTalker(Talker):
    replies_under_privacy = True
