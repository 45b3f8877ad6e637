"""The one NumPyClient. It sends models, sums and counts, never an example."""

from functools import lru_cache
from pathlib import Path

import torch
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar
from torch import nn

from lipfed_flwr.data.loading import RunData
from lipfed_flwr.errors import RunError
from lipfed_flwr.fairness.statistics import GroupLosses
from lipfed_flwr.federation.client_state import ClientState
from lipfed_flwr.methods.composition import load_parts
from lipfed_flwr.randomness import derive_seed
from lipfed_flwr.results.folder import CLIENT_STATE
from lipfed_flwr.settings import Settings
from lipfed_flwr.strategies.fedavg import SEND_LOSSES
from lipfed_flwr.strategies.wire import pack, unpack
from lipfed_flwr.task import Task
from lipfed_flwr.training import device as devices
from lipfed_flwr.training.evaluation import count_outcomes
from lipfed_flwr.training.hooks import Payload, Turn
from lipfed_flwr.training.loop import train
from lipfed_flwr.training.models import build_model
from lipfed_flwr.training.weights import all_finite, get_weights, set_weights

# Every request names its run in full, so one set of nodes can serve many runs.
SETTINGS, TASK, ROUND = "run.settings", "run.task", "run.round"


class _Workspace:
    """What a process keeps for the run that it is serving."""

    def __init__(self, settings_json: str, task_json: str) -> None:
        self.settings = Settings.model_validate_json(settings_json)
        self.task = Task.model_validate_json(task_json)
        devices.make_repeatable(self.settings.threads)
        self.device = devices.choose_device(self.settings.device)
        self.data = RunData(self.settings, self.task)

    def model(self, arrays: NDArrays) -> nn.Module:
        # Built anew, so that nothing one client leaves in a model can reach another.
        model = build_model(self.settings, self.task)
        set_weights(model, arrays)
        return model.to(self.device)


_cached_workspace = lru_cache(maxsize=1)(_Workspace)


def _workspace(config: dict[str, Scalar]) -> _Workspace:
    return _cached_workspace(config[SETTINGS], config[TASK])


class SubgroupClient(NumPyClient):
    """Trains and scores the model for one client, whatever the method."""

    def __init__(self, client: int, num_nodes: int) -> None:
        self._client, self._num_nodes = client, num_nodes

    def get_properties(self, config: dict[str, Scalar]) -> dict[str, Scalar]:
        """Say which client this node is or, if a run is named, how it will train in that run."""
        if SETTINGS not in config:
            return {"client": self._client, "num-nodes": self._num_nodes}
        run = _workspace(config)
        is_unused = run.device.type == "cpu" and devices.gpu_is_present()
        cause = "device is cpu" if run.settings.device == "cpu" else devices.why_no_cuda()
        examples = run.data.examples(self._client, "train")
        return pack(
            {
                "device": devices.describe_device(run.device),
                "gpu-unused-because": cause if is_unused else "",
                "group-sizes": examples.group_sizes(len(run.task.groups)),
            }
        )

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        run, received = _workspace(config), unpack(config)
        store = ClientState(Path(str(run.settings.out), CLIENT_STATE), self._client)
        turn = Turn(
            run.settings,
            run.task,
            self._client,
            received[ROUND],
            run.model(parameters),
            run.data.examples(self._client, "train"),
            received,
            store.before(received[ROUND]),
        )
        # For dropout, and whatever else a model or a hook draws from PyTorch's global generator.
        torch.manual_seed(derive_seed(run.settings.seed, "torch", self._client, turn.round))
        reply = _loss_report(turn.received_model_losses()) if received.get(SEND_LOSSES) else {}
        hooks = [part(turn) for part in load_parts(run.settings.method)]
        loss = train(turn, hooks)

        trained = list(get_weights(turn.model).values())
        if not (loss.isfinite() and all_finite(trained)):
            raise RunError("the training loss is not finite. Lower learning-rate.")
        for hook in hooks:
            reply |= hook.reply()
        store.save(turn.round, turn.state)
        return trained, len(turn.examples), pack(reply)

    def evaluate(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[float, int, dict[str, Scalar]]:
        run = _workspace(config)
        examples = run.data.examples(self._client, "evaluate")
        counts = count_outcomes(run.model(parameters), examples, run.task)
        # Flower asks for a loss. The error rate reveals nothing beyond the counts.
        return 1 - int(counts["correct"].sum()) / len(examples), len(examples), pack(counts)


def _loss_report(losses: GroupLosses) -> Payload:
    """Return what `Update` offers to a server rule with `needs_losses`."""
    return {
        "loss": losses.client_mean(losses.loss_sum),
        "group-sizes": losses.size * losses.shared,
        "group-counts": losses.measured * losses.shared,
        "group-loss-sums": losses.loss_sum * losses.shared,
        "group-correct": losses.correct * losses.shared,
    }
