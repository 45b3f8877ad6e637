"""What a client's process keeps for the run that it is serving: its data, device and folders."""

import logging
import zlib
from functools import lru_cache
from pathlib import Path

import numpy as np
from flwr.common import NDArrays
from torch import nn

from lipfed_flwr import catalog
from lipfed_flwr.console import Console
from lipfed_flwr.data.examples import Examples, FederatedData
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.data.prepared import PreparedData
from lipfed_flwr.data.sites import open_site
from lipfed_flwr.errors import InputError, RefusalError
from lipfed_flwr.federation.brief import Brief
from lipfed_flwr.federation.client_state import ClientState
from lipfed_flwr.federation.node_config import Node
from lipfed_flwr.methods.composition import check_can_be_private
from lipfed_flwr.privacy.budget import Budget
from lipfed_flwr.privacy.laplace import SecureNoise, SeededNoise
from lipfed_flwr.privacy.ledger import Ledger
from lipfed_flwr.privacy.release import PrivateStatistics
from lipfed_flwr.results.folder import CLIENT_STATE, SUMMARY
from lipfed_flwr.task import Task
from lipfed_flwr.training import device as devices
from lipfed_flwr.training.fused import use_kernels
from lipfed_flwr.training.models import build_model
from lipfed_flwr.training.weights import set_weights

LEDGER = "ledger.json"
_ROWS_IN_A_FINGERPRINT = 256


class Workspace:
    """Building one makes every check that needs no data."""

    def __init__(self, node: Node, brief_json: str) -> None:
        self._config, self._brief = node.config, Brief.model_validate_json(brief_json)
        settings = self._brief.settings
        self.settings = node.config.applied_to(settings) if node.config else settings
        self.console = Console(logging.getLogger("flwr").info if node.config else lambda _: None)
        try:
            self.device = devices.choose_device(self.settings.device)
        except InputError as error:
            raise RefusalError(str(error)) from None
        devices.make_repeatable(self.settings.threads)
        use_kernels(self.settings.cpu_kernels)

        self.budget = Budget.of(self.settings)
        if self.budget:
            check_can_be_private(settings.method)
        self._secure_noise = SecureNoise() if self.budget and node.config else None
        if self.budget and node.config:
            self.ledger(0).check_whole_run_fits()
        if settings.ray_address and not (node.config or Path(str(settings.out), SUMMARY).exists()):
            raise RefusalError(
                f"a machine of the Ray cluster cannot see {settings.out}. Choose an out, and data, "
                "on a file system that all its machines share."
            )
        if task := self._brief.task:
            shared = Path(self._brief.shared) if self._brief.shared and not node.config else None
            self.data = PreparedData(self.open_source, task, self.device, shared)

    @property
    def has_task(self) -> bool:
        return self._brief.task is not None

    @property
    def task(self) -> Task:
        assert self._brief.task is not None
        return self._brief.task

    def open_source(self) -> FederatedData:
        if config := self._config:
            is_public = catalog.DATASETS[self.settings.dataset].is_public
            partition = config.partition_id if is_public else None
            return open_site(self.settings, config.name, partition, self.console)
        return open_data(self.settings, self.console)

    def model(self, arrays: NDArrays) -> nn.Module:
        # Built anew, so that nothing one client leaves in a model can reach another.
        model = build_model(self.settings, self.task)
        set_weights(model, arrays)
        return model.to(self.device)

    def state(self, client: int) -> ClientState:
        if self._config:
            return ClientState(self._config.folder / "runs" / self._brief.run)
        return ClientState(Path(str(self.settings.out), CLIENT_STATE, str(client)))

    def ledger(self, client: int) -> Ledger:
        """A node has one ledger for all its runs. A simulated client's ends with the run."""
        assert self.budget is not None
        folder = self._config.folder if self._config else self.state(client).folder
        limit = self._config.dp_limit if self._config else None
        return Ledger(folder / LEDGER, self._brief.run, self.budget.total, limit)

    def private_statistics(self, client: int) -> PrivateStatistics | None:
        if self.budget is None:
            return None
        noise = self._secure_noise or SeededNoise(self.settings.seed, client)
        examples = self.data.examples(client, "train")
        return PrivateStatistics(
            self.settings, self.task, examples, self.budget, self.ledger(client), noise
        )

    def check_data_is_unchanged(self, client: int) -> None:
        parts = (self.data.examples(client, "train"), self.data.examples(client, "evaluate"))
        self.state(client).check_fingerprint(" ".join(map(_fingerprint, parts)))


workspace_for = lru_cache(maxsize=1)(Workspace)


def _fingerprint(examples: Examples) -> str:
    """A checksum, which stays with the client. Features too many for memory are sampled."""
    step = 1 if examples.nbytes else max(1, len(examples) // _ROWS_IN_A_FINGERPRINT)
    checksum = zlib.crc32(examples.groups.tobytes())
    for batch in examples.in_order(_ROWS_IN_A_FINGERPRINT, np.arange(0, len(examples), step)):
        checksum = zlib.crc32(batch.features.cpu().numpy().tobytes(), checksum)
    return f"{checksum:08x}"
