"""A run as one client process sees it: its policy, device, models, examples and folders."""

from __future__ import annotations

import logging
import math
import zlib
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lipfed_flwr.client.examples import PlainData, SiteExamples
from lipfed_flwr.client.failures import without_data
from lipfed_flwr.client.models import Models, prepared_device
from lipfed_flwr.client.node_config import NodeConfig
from lipfed_flwr.client.policy import Policy
from lipfed_flwr.client.sum_rules import SumRules
from lipfed_flwr.config import catalog
from lipfed_flwr.config.run_description import RunDescription
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.task import NGRAMS, Task
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.examples import Examples, FederatedData
from lipfed_flwr.data.fewest import Fewest, rounded
from lipfed_flwr.data.layouts import layout_of
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.data.sites import open_site
from lipfed_flwr.methods.composition import check_can_be_deployed, check_can_be_private, sharing_of
from lipfed_flwr.methods.declarations import Regression
from lipfed_flwr.methods.summing import why_not_summed
from lipfed_flwr.storage.checkpoints import FIRST_MODEL, ClientState
from lipfed_flwr.storage.run_folder import CHECKPOINTS, CLIENT_STATE, SUMMARY
from lipfed_flwr.training.schedule import scheduled

if TYPE_CHECKING:  # these import PyTorch, which an exact method does without
    from lipfed_flwr.privacy.release import PrivateStatistics
    from lipfed_flwr.training.prepared import PreparedData

_VALUES_IN_A_FINGERPRINT, _VALUES_IN_A_BATCH, _NGRAMS_IN_A_TEXT = 2**26, 2**18, 2**10


class Sizes(NamedTuple):
    groups: Indices
    total: int


class Workspace:
    """Building one makes every check that needs no data. Before the surveys it has no task."""

    @without_data()
    def __init__(
        self, node: NodeConfig | None, description: str, opened: FederatedData | None = None
    ) -> None:
        run = RunDescription.model_validate_json(description)
        self.node, self.run_id = node, run.run
        self.policy = Policy.for_run(node, run.settings, run.run)
        self.settings = settings = node.applied_to(run.settings) if node else run.settings
        self.console = Console(logging.getLogger("flwr").info if node else lambda _: None)
        # No bound method, whose cycle of references would keep an ended run's data alive.
        self.open_source = partial(_open_source, node, settings, self.console)
        self.is_exact = catalog.is_exact(settings.method)
        if self.is_exact:
            Regression.check_settings(settings)
        self.device = None if self.is_exact else prepared_device(settings)
        self.sum_rules = None
        if node:
            check_can_be_deployed(settings.method)
        if node and sharing_of(settings.method) == "models":
            self.sum_rules = SumRules(node, settings)
            if cause := why_not_summed(settings.method):
                self.sum_rules.allow_plain(cause)
            self.sum_rules.check_run(run.task.clients if run.task else None)
        if self.policy.budget:
            check_can_be_private(settings.method)
        if settings.model.startswith(catalog.TIMM):
            from lipfed_flwr.training.pretrained.timm_network import require_timm

            require_timm()
        if settings.ray_address and not (node or (settings.folder / SUMMARY).exists()):
            raise RefusalError(
                f"a machine of the Ray cluster cannot see {settings.out}. Choose an out, and data, "
                "on a file system that all its machines share."
            )
        if run.task:
            self._set_up(run.task, Path(run.shared) if run.shared and not node else None, opened)

    def _set_up(self, task: Task, shared: Path | None, opened: FederatedData | None) -> None:
        self.task, settings = task, self.settings
        self._sizes: dict[int, Sizes] = {}
        self._unchanged: set[int] = set()
        self.layout = layout_of(task, settings.positive)
        self.settings_in = lru_cache(maxsize=1)(partial(scheduled, settings))
        source = (lambda: opened) if opened else self.open_source
        self.data = with_validation = self._prepared(source, shared)
        if settings.patience and settings.evaluate_on == "test":
            other, quiet = settings.changed(evaluate_on="validation"), Console(lambda _: None)
            source = partial(_open_source, self.node, other, quiet)
            with_validation = self._prepared(source, shared and shared / "validation")
        first = self.state(0).folder if self.node else settings.folder / CHECKPOINTS
        self.models = Models(settings, task, self.device, first / FIRST_MODEL)
        self.examples = SiteExamples(self.data, with_validation, self.models)

    def _prepared(
        self, source: Callable[[], FederatedData], shared: Path | None
    ) -> PreparedData | PlainData:
        if not self.device:
            return PlainData(source, self.task)
        from lipfed_flwr.training.prepared import PreparedData

        return PreparedData(source, self.task, self.device, shared)

    def is_held_out(self, client: int) -> bool:
        """Held-out sites are numbered after those that train."""
        return client >= len(self.task.clients)

    def state(self, client: int) -> ClientState:
        if self.node:
            return ClientState(self.node.folder / "runs" / self.run_id)
        return ClientState(self.settings.folder / CLIENT_STATE / str(client))

    def private_statistics(self, client: int) -> PrivateStatistics | None:
        """Return None if the policy lets exact statistics leave."""
        if not (budget := self.policy.budget):
            return None
        from lipfed_flwr.privacy.release import PrivateStatistics

        ledger = self.policy.ledger(self.run_id, self.state(client).folder)
        examples = self.examples.of(client, "train")
        noise = self.policy.noise(self.settings.seed, client)
        return PrivateStatistics(self.settings, self.task, examples, budget, ledger, noise)

    def shared_sizes(self, client: int) -> Sizes:
        """Return the training examples, as the server may know them."""
        if client not in self._sizes:
            least = self.policy.hide_below
            if private := self.private_statistics(client):
                groups, total = rounded(private.sizes, least), int(private.sizes.sum())
            else:
                examples, _ = self.examples.for_training(client)
                few, total = Fewest(least, examples.people), len(examples)
                groups = few.counts(examples.groups, len(self.task.groups))
            self._sizes[client] = Sizes(groups, max(rounded(total, least), least))
        return self._sizes[client]

    def check_data_is_unchanged(self, client: int) -> None:
        if client not in self._unchanged:  # a process reads its data once
            parts = (self.data.examples(client, "train"), self.data.examples(client, "evaluate"))
            self.state(client).check_fingerprint(fingerprint(parts, self.task))
            self._unchanged.add(client)


def _open_source(node: NodeConfig | None, settings: Settings, console: Console) -> FederatedData:
    if node is None:
        return open_data(settings, console)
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
