"""The one NumPyClient. It sends models, sums and counts, never an example."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar
from pydantic import TypeAdapter

from lipfed_flwr.client.node_config import Node
from lipfed_flwr.client.scoring import score, validate
from lipfed_flwr.client.turns import begin_turn, state_after, take_closing_step, take_turn
from lipfed_flwr.client.workspace import Workspace, workspace_for
from lipfed_flwr.core import messages as keys
from lipfed_flwr.core.errors import RefusalError, RunError
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.payload import pack, unpack
from lipfed_flwr.core.types import Indices, Payload
from lipfed_flwr.data.survey import ColumnProfile, Kind, Survey
from lipfed_flwr.methods.composition import sharing_of
from lipfed_flwr.training import device as devices

Config = dict[str, Scalar]
_TOO_MANY_FOR_CODES = 20


class SubgroupClient(NumPyClient):
    """Trains and scores the model for one client, whatever the method."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def get_properties(self, config: Config) -> Config:
        """Describe the site's data or, once the task is agreed, how this client will train."""
        with self._serving(config) as run:
            if run.is_deployed and isinstance(backbone := config.get(keys.BACKBONE), bytes):
                run.backbone_file.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(run.backbone_file, backbone, durable=True)
            if run.has_task:
                return pack(self._properties(run, int(config[keys.CLIENT])))
            return {"survey": TypeAdapter(Survey).dump_json(self._survey(run)).decode()}

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Config]:
        with self._serving(config) as run:
            received = unpack(config)
            client = received[keys.CLIENT]
            if self._node.config:  # a node may have been restarted on other data
                run.check_data_is_unchanged(client)
            model = run.model(parameters)
            scores = score(run, model, received) if received.get(keys.SCORE) else {}
            turn = begin_turn(run, model, received)
            trained, reply = take_turn(turn)
            if state := state_after(turn):
                kept = received[keys.LAST_TURN], received.get(keys.BEST_TURN, 0)
                run.state(client).save(turn.round, state, *kept)
            sent = [] if sharing_of(run.settings.method) == "nothing" else list(trained.values())
            size = int(_group_sizes(run, client).sum())
            return sent, size, pack(reply | scores | {keys.KEEPS_STATE: bool(state)})

    def evaluate(self, parameters: NDArrays, config: Config) -> tuple[float, int, Config]:
        """Score or validate the model, or take a closing step: none of these sends a model back."""
        with self._serving(config) as run:
            received = unpack(config)
            client = received[keys.CLIENT]
            if self._node.config:
                run.check_data_is_unchanged(client)
            model = run.model(parameters)
            if keys.STEP in received:
                turn, done = begin_turn(run, model, received), received[keys.STEPS_DONE]
                reply = take_closing_step(run, turn)
                run.state(client).closing.save(done + 1, state_after(turn), done)
                return 0.0, 0, pack(reply)
            if run.settings.patience and keys.VALIDATE in received:
                return 0.0, 0, pack(validate(run, model, received))
            reply = score(run, model, received)
            if run.budget:
                reply[keys.SPENT] = run.ledger(client).spent()
            size, correct = (int(reply[keys.SCORES + name].sum()) for name in ("count", "correct"))
            # Flower asks for a loss. The error rate reveals nothing beyond the counts.
            return 1 - correct / size, size, pack(reply)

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
            for column in filter(_has_bad_cells, survey.profile.columns.values()):
                column.categories.clear()
        return survey

    def _properties(self, run: Workspace, client: int) -> Payload:
        if self._node.config:  # in a simulation the server has opened and checked the data
            run.data.source.check(run.task)
        run.check_data_is_unchanged(client)
        tells_warnings = self._node.config and not run.budget  # they hold exact counts
        return {
            "device": devices.describe_device(run.device),
            "slower-because": devices.why_slower(run.device, run.settings),
            "data-warnings": run.console.sendable_warnings() if tells_warnings else "",
            "group-sizes": _group_sizes(run, client),
        }


def _has_bad_cells(column: ColumnProfile) -> bool:
    """Tell text among measurements. It is refused later, so no category has to be named."""
    values, texts = max(column.kinds[Kind.NUMBER], column.kinds[Kind.DATE]), column.kinds[Kind.TEXT]
    are_measured = column.numbers and (not column.is_whole or column.distinct > _TOO_MANY_FOR_CODES)
    are_most = values > max(texts, _TOO_MANY_FOR_CODES)
    return bool(texts and are_most and are_measured and not column.may_be_lists)


def _group_sizes(run: Workspace, client: int) -> Indices:
    if private := run.private_statistics(client):
        return private.sizes
    return run.training_examples(client)[0].group_sizes(len(run.task.groups))
