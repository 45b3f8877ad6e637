"""A run as one client process sees it: its policy, examples, models and folders."""

from __future__ import annotations

import logging
import math
import zlib
from collections.abc import Callable, Iterable
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np

from lipfed_flwr.client.node_config import NodeConfig
from lipfed_flwr.client.policy import Policy
from lipfed_flwr.client.sum_rules import SumRules
from lipfed_flwr.config import catalog
from lipfed_flwr.config.run_description import RunDescription
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.payload import asked_in, unpack
from lipfed_flwr.core.randomness import stream
from lipfed_flwr.core.requests import ClosingStep, Measure, ModelRequest, Train
from lipfed_flwr.core.site_model import SiteModel
from lipfed_flwr.core.task import NGRAMS, Task
from lipfed_flwr.core.types import Arrays, Floats, Weights
from lipfed_flwr.data.examples import Examples, FederatedData, Split
from lipfed_flwr.data.fewest import Fewest, rounded
from lipfed_flwr.data.layouts import layout_of
from lipfed_flwr.data.loading import open_data, open_site
from lipfed_flwr.data.views import Joined, Subset
from lipfed_flwr.methods.composition import check_can_be_deployed, check_can_be_private, load_parts
from lipfed_flwr.methods.declarations import Regression
from lipfed_flwr.methods.exact.sums import ENTRIES
from lipfed_flwr.methods.recipe import STEPS, TO_SCORE, balanced_weights, drawn_equally
from lipfed_flwr.privacy.ledger import Ledger
from lipfed_flwr.storage.checkpoints import FIRST_MODEL, ClientState
from lipfed_flwr.storage.checksummed_file import read_checksummed
from lipfed_flwr.storage.run_folder import CHECKPOINTS, CLIENT_STATE, SUMMARY
from lipfed_flwr.storage.site_models import split_state
from lipfed_flwr.training.hooks import Turn
from lipfed_flwr.training.schedule import scheduled
from lipfed_flwr.training.weights import Linear

if TYPE_CHECKING:
    from torch import nn

    from lipfed_flwr.privacy.release import PrivateStatistics

Source = Callable[[], FederatedData]
Rows = Callable[[int, Split], Examples]
Side = Literal["train", "validation", "evaluate"]
_VALUES_IN_A_FINGERPRINT, _VALUES_IN_A_BATCH, _NGRAMS_IN_A_TEXT = 2**26, 2**18, 2**10


class Workspace:
    """Building one makes every check that needs no data. Before the surveys it has no task.

    It serves an exact method, without PyTorch. `TorchWorkspace` adds what the others need.
    """

    def __init__(
        self, node: NodeConfig | None, run: RunDescription, opened: FederatedData | None
    ) -> None:
        self.node, self.run_id = node, run.run
        self.policy = Policy.for_run(node, run.settings, run.run)
        self.settings = settings = node.applied_to(run.settings) if node else run.settings
        self.is_exact = catalog.is_exact(settings.method)
        self._parts = load_parts(settings.method)
        self.federates = self._parts[0].shares != "nothing"
        if self.is_exact:
            Regression.check_settings(settings)
        if node:
            check_can_be_deployed(settings.method)
        self.sum_rules = SumRules(node, settings) if node and self.federates else None
        if self.sum_rules:
            self.sum_rules.check_run(run.task.clients if run.task else None)
        if self.policy.budget:
            check_can_be_private(settings.method)
        if settings.ray_address and not (node or (settings.folder / SUMMARY).exists()):
            raise RefusalError(
                f"a machine of the Ray cluster cannot see {settings.out}. Choose an out, and data, "
                "on a file system that all its machines share."
            )

        self.console = Console(logging.getLogger("flwr").info if node else lambda _: None)
        # No bound methods, whose cycle of references would keep an ended run's data alive.
        self.source: Source = cache(partial(_open_source, node, settings, self.console, opened))
        self._settings_in = lru_cache(maxsize=1)(partial(scheduled, settings))
        self._shared = Path(run.shared) if run.shared and not node else None
        self._holding_out = [part for part in self._parts if part._overrides("held_out_rows")]
        self._sizes: dict[int, tuple[list[int], int]] = {}
        self._unchanged: set[int] = set()
        if run.task:
            self.task, self.layout = run.task, layout_of(run.task, settings.positive)

    def is_held_out(self, client: int) -> bool:
        """Held-out sites are numbered after those that train."""
        return client >= len(self.task.clients)

    def state(self, client: int) -> ClientState:
        if self.node:
            return ClientState(self.node.folder / "runs" / self.run_id)
        return ClientState(self.settings.folder / CLIENT_STATE / str(client))

    def ledger(self, client: int) -> Ledger:
        return self.policy.ledger(self.run_id, self.state(client).folder)

    # The examples

    @cached_property
    def rows(self) -> Rows:
        """A client's examples as the data has them."""
        return self._kept(self.source, self._shared)

    @cached_property
    def _rows_with_validation(self) -> Rows:
        """With `patience`, the training and validation rows are those of evaluate-on = validation."""
        if not (self.settings.patience and self.settings.evaluate_on == "test"):
            return self.rows
        other, quiet = self.settings.changed(evaluate_on="validation"), Console(lambda _: None)
        source = cache(partial(_open_source, self.node, other, quiet, None))
        return self._kept(source, self._shared and self._shared / "validation")

    def _kept(self, source: Source, shared: Path | None) -> Rows:
        task = self.task
        return cache(lambda client, split: source().examples(task, client, split))

    def examples(self, client: int, side: Side) -> Examples:
        """Return a client's examples as its model gets them."""
        rows = self.rows if side == "evaluate" else self._rows_with_validation
        return rows(client, "train" if side == "train" else "evaluate")

    def _for_training(self, client: int) -> tuple[Examples, Examples | None]:
        """Return the examples to train on, and those that the method's parts hold out."""
        examples, settings = self.examples(client, "train"), self.settings
        is_held = np.zeros(len(examples), dtype=bool)
        for part in self._holding_out:
            rows = part.held_out_rows(examples, settings, stream(settings.seed, "held out", client))
            is_held[np.asarray(rows, dtype=np.int64)] = True
        if not is_held.any():
            return examples, None
        if is_held.all():
            raise RefusalError("the method holds out all its training examples.")
        return Subset(examples, np.flatnonzero(~is_held)), Subset(examples, np.flatnonzero(is_held))

    def _pooled(self, round: int) -> Examples:
        sites = [self.examples(client, "train") for client in range(len(self.task.clients))]
        if self.settings.site_weights != "equal":
            return Joined(sites)
        random = stream(self.settings.seed, "pooled", round)
        return Subset(Joined(sites), drawn_equally([*map(len, sites)], random))

    def check_data_is_unchanged(self, client: int) -> None:
        if client not in self._unchanged:  # a process reads its data once
            parts = self.rows(client, "train"), self.rows(client, "evaluate")
            self.state(client).check_fingerprint(fingerprint(parts, self.task))
            self._unchanged.add(client)

    def private_statistics(self, client: int) -> PrivateStatistics | None:
        """Return None if the policy lets exact statistics leave."""
        if not (budget := self.policy.budget):
            return None
        from lipfed_flwr.privacy.release import PrivateStatistics  # it imports PyTorch

        examples, ledger = self.examples(client, "train"), self.ledger(client)
        noise = self.policy.noise(self.settings.seed, client)
        return PrivateStatistics(self.settings, self.task, examples, budget, ledger, noise)

    def sizes(self, client: int) -> tuple[list[int], int]:
        """Return the training examples by group and in all, as the server may know them."""
        if client not in self._sizes:
            least = self.policy.hide_below
            if private := self.private_statistics(client):
                groups, total = rounded(private.sizes, least), int(private.sizes.sum())
            else:
                examples, _ = self._for_training(client)
                few, total = Fewest(least, examples.people), len(examples)
                groups = few.counts(examples.groups, len(self.task.groups))
            self._sizes[client] = groups.tolist(), max(rounded(total, least), least)
        return self._sizes[client]

    # The model

    @cached_property
    def described_device(self) -> tuple[str, str]:
        """Its name, and why it trains more slowly than this machine could."""
        return "cpu", ""

    def model(self, arrays: Arrays) -> nn.Module:
        """Return a new one each time, so that nothing a client leaves in it can reach another."""
        return cast("nn.Module", Linear(dict(zip(ENTRIES, arrays, strict=True))))

    def _task_of(self, model: nn.Module) -> Task:
        """Return the task as methods see it."""
        return self.task

    @property
    def _first_model_file(self) -> Path:
        folder = self.state(0).folder if self.node else self.settings.folder / CHECKPOINTS
        return folder / FIRST_MODEL

    def store_first_model(self, content: bytes) -> None:
        self._first_model_file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._first_model_file, content, durable=True)

    @cached_property
    def frozen(self) -> Weights:
        """The entries of the state dict that no request brings."""
        if not (self._first_model_file.exists() or self.settings.freeze_backbone):
            return {}
        way_out = "Resume the run, which sends it again."
        weights, facts = read_checksummed(self._first_model_file, way_out)
        return {name: weights[name] for name in facts.get("frozen", ())}

    # What a request starts from

    def stored(self, request: ModelRequest) -> tuple[Weights, SiteModel]:
        """Return the methods' state and the site's model, from the point that the request names."""
        state, site = Weights(), SiteModel()
        if steps := request.steps_done:
            state, site = split_state(self.state(request.client).closing.after(steps))
        elif request.last_turn:
            state, site = split_state(self.state(request.client).after(request.last_turn))
        if site.threshold is None:
            is_sent = request.threshold is not None
            site.threshold = request.threshold if is_sent else self.settings.fixed_threshold
        return state, site

    def class_weights(self, request: ModelRequest) -> Floats | None:
        """Return the federation's or, if the site trains alone, its own."""
        if self.federates or self.settings.class_weight != "balanced":
            return request.class_weights
        sizes = self._for_training(request.client)[0].group_sizes(len(self.task.groups))
        return balanced_weights(sizes[None], len(self.task.labels))

    def begin_turn(self, request: Train | Measure | ClosingStep, model: nn.Module) -> Turn:
        """`model` is the global one, and all that a private client releases is measured on that."""
        client, round, settings = request.client, request.round, self.settings
        received = unpack({k: v for k, v in request.payload.items() if not k.startswith(TO_SCORE)})
        examples, held_out = self._for_training(client)
        if self._parts[0].shares == "rows":
            examples = self._pooled(round)
        if not isinstance(request, ClosingStep):  # a closing step has the full learning rate
            settings = self._settings_in(round)
        turn = Turn(settings, self._task_of(model), client, round, model, examples, received)
        turn.planned_steps, turn.held_out = received.pop(STEPS, None), held_out
        turn.state, turn.site = self.stored(request)
        turn.class_weights = self.class_weights(request)
        if private := self.private_statistics(client):
            due = min(round, settings.rounds)  # a closing step has no budget of its own
            turn.released = private.of_round(due, model, asked_in(received))
        return turn


def _open_source(
    node: NodeConfig | None, settings: Settings, console: Console, opened: FederatedData | None
) -> FederatedData:
    if node is None:
        return opened or open_data(settings, console)
    partition = node.partition_id if catalog.DATASETS[settings.dataset].is_public else None
    return open_site(settings, node.name, partition, console)


def fingerprint(parts: Iterable[Examples], task: Task) -> str:
    return " ".join(_checksum(examples, task) for examples in parts)


def _checksum(examples: Examples, task: Task) -> str:
    """A checksum, which stays with the client. Of very many features it takes a sample."""
    is_sparse = task.text == NGRAMS
    width = _NGRAMS_IN_A_TEXT if is_sparse else math.prod(task.input_shape)
    rows = np.arange(
        0, len(examples), math.ceil(len(examples) * width / _VALUES_IN_A_FINGERPRINT) or 1
    )
    checksum = zlib.crc32(examples.groups.tobytes())
    if examples.people is not None:
        checksum = zlib.crc32(examples.people.tobytes(), checksum)
    for start in range(0, len(rows), size := max(_VALUES_IN_A_BATCH // width, 256)):
        features: Any = examples.features(rows[start : start + size], None)
        values = features.indices.astype(np.int32) if is_sparse else features
        checksum = zlib.crc32(values.tobytes(), checksum)
    return f"{checksum:08x}"
