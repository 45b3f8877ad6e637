"""The one NumPyClient. It sends models, sums and counts, never an example."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar
from pydantic import TypeAdapter
from torch import nn

from lipfed_flwr.client.node_config import Node
from lipfed_flwr.client.workspace import Workspace, workspace_for
from lipfed_flwr.core import messages as keys
from lipfed_flwr.core.errors import RefusalError, RunError
from lipfed_flwr.core.payload import asked_in, pack, unpack
from lipfed_flwr.core.randomness import derive_seed
from lipfed_flwr.core.types import Payload
from lipfed_flwr.data.survey import Survey
from lipfed_flwr.methods.composition import load_parts
from lipfed_flwr.methods.fedavg import SUMS_FOR_RULE
from lipfed_flwr.training import device as devices
from lipfed_flwr.training.evaluation import count_outcomes
from lipfed_flwr.training.hooks import Turn
from lipfed_flwr.training.loop import train
from lipfed_flwr.training.statistics import CORRECT, CROSS_ENTROPY
from lipfed_flwr.training.weights import all_finite, get_weights

Config = dict[str, Scalar]


class SubgroupClient(NumPyClient):
    """Trains and scores the model for one client, whatever the method."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def get_properties(self, config: Config) -> Config:
        """Describe the site's data or, once the task is agreed, how this client will train."""
        with self._serving(config) as run:
            if run.has_task:
                return pack(self._properties(run, int(config[keys.CLIENT])))
            return {"survey": TypeAdapter(Survey).dump_json(self._survey(run)).decode()}

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Config]:
        with self._serving(config) as run:
            received = unpack(config)
            client, round = received[keys.CLIENT], received[keys.ROUND]
            if self._node.config:  # a node may have been restarted on other data
                run.check_data_is_unchanged(client)
            model, store = run.model(parameters), run.state(client)
            examples = run.data.examples(client, "train")
            state = store.after(received[keys.LAST_TURN])
            scores = _scores(run, client, model) if received.get(keys.SCORE) else {}
            private = run.private_statistics(client)
            released = private.of_round(round, model, asked_in(received)) if private else None
            turn = Turn(
                run.settings, run.task, client, round, model, examples, received, state, released
            )
            turn.class_weights = received.get(keys.CLASS_WEIGHTS)
            trained, reply = _take_turn(turn)
            if turn.state:
                store.save(round, turn.state, received[keys.LAST_TURN])
            reply |= _as_reply(scores)
            size = int(private.sizes.sum()) if private else len(examples)
            return trained, size, pack(reply | {keys.KEEPS_STATE: bool(turn.state)})

    def evaluate(self, parameters: NDArrays, config: Config) -> tuple[float, int, Config]:
        with self._serving(config) as run:
            client = int(config[keys.CLIENT])
            if self._node.config:
                run.check_data_is_unchanged(client)
            scores = _scores(run, client, run.model(parameters))
            reply = _as_reply(scores)
            if run.budget:
                reply[keys.SPENT] = run.ledger(client).spent()
            size = int(scores["count"].sum())
            # Flower asks for a loss. The error rate reveals nothing beyond the counts.
            return 1 - int(scores["correct"].sum()) / size, size, pack(reply)

    @contextmanager
    def _serving(self, config: Config) -> Iterator[Workspace]:
        run = workspace_for(self._node, str(config[keys.DESCRIPTION]))
        try:
            yield run
        except (RefusalError, RunError, OSError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if not (run.budget and self._node.config):
                raise
            logging.getLogger("flwr").exception("The client failed")
            raise RefusalError(
                f"it hit {type(error).__name__}. The message may quote its data, so with privacy on "
                "it is only in that node's log."
            ) from None

    def _survey(self, run: Workspace) -> Survey:
        assert self._node.config is not None
        [survey] = run.open_source().surveys()
        survey.site = survey.site or self._node.config.name
        if run.budget:  # in a file without a header they would be a record
            survey.column_names = []
        if survey.profile:
            survey.profile.source = f"Site {survey.site}"
        return survey

    def _properties(self, run: Workspace, client: int) -> Payload:
        if self._node.config:  # in a simulation the server has opened and checked the data
            run.data.source.check(run.task)
        run.check_data_is_unchanged(client)
        if private := run.private_statistics(client):
            sizes = private.sizes
        else:
            sizes = run.data.examples(client, "train").group_sizes(len(run.task.groups))
        tells_warnings = self._node.config and not private  # they hold exact counts
        return {
            "device": devices.describe_device(run.device),
            "slower-because": devices.why_slower(run.device, run.settings),
            "data-warnings": "\n".join(run.console.warnings) if tells_warnings else "",
            "group-sizes": sizes,
        }


def _scores(run: Workspace, client: int, model: nn.Module) -> Payload:
    return count_outcomes(model, run.data.examples(client, "evaluate"), run.task)


def _as_reply(scores: Payload) -> Payload:
    return {keys.SCORES + name: value for name, value in scores.items()}


def _take_turn(turn: Turn) -> tuple[NDArrays, Payload]:
    # For dropout, and whatever else a model or a hook draws from PyTorch's global generator.
    seed = derive_seed(turn.settings.seed, "torch", turn.client, turn.round)
    torch.default_generator.manual_seed(seed)
    if turn.device.type == "cuda":
        torch.cuda.manual_seed(seed)
    reply = _statistics_for_rule(turn)
    hooks = [part(turn) for part in load_parts(turn.settings.method)]
    loss = train(turn, hooks)

    trained = list(get_weights(turn.model).values())
    if not (loss.isfinite() and all_finite(trained)):
        raise RunError("the training loss is not finite. Lower learning-rate.")
    for hook in hooks:
        reply |= hook.reply()
    return trained, reply


def _statistics_for_rule(turn: Turn) -> Payload:
    """Return what `Update` offers to a server rule with `needs_losses` or `needs_accuracies`."""
    asked = [name for name in SUMS_FOR_RULE if name in asked_in(turn.received)]
    if not asked:
        return {}
    if released := turn.released:
        sizes = counts = released.counts
        sums = {name: released.means[name] * counts for name in asked}
        loss = released.client_means.get(CROSS_ENTROPY)
    else:
        losses = turn.received_model_losses()
        sizes, counts = losses.size * losses.shared, losses.measured * losses.shared
        sums = {
            CROSS_ENTROPY: losses.loss_sum * losses.shared,
            CORRECT: losses.correct * losses.shared,
        }
        loss = losses.client_mean(losses.loss_sum) if CROSS_ENTROPY in asked else None
    report: Payload = {"group-sizes": sizes, "group-counts": counts}
    report |= {SUMS_FOR_RULE[name]: sums[name] for name in asked}
    return report if loss is None else report | {"loss": loss}
