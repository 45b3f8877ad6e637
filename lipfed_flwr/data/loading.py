"""Opening the data set that the settings name, and keeping clients' examples between rounds."""

from pathlib import Path

from lipfed_flwr import catalog
from lipfed_flwr.console import Console
from lipfed_flwr.data.examples import Examples, FederatedData, Split
from lipfed_flwr.errors import InputError
from lipfed_flwr.settings import Settings
from lipfed_flwr.task import Task

_MAX_CACHED_BYTES = 2**30


def open_data(settings: Settings, console: Console) -> FederatedData:
    if settings.data and not Path(settings.data).exists():
        raise InputError(f"data is {settings.data}, which does not exist. Check the path.")
    opener = catalog.import_object(catalog.DATASETS[settings.dataset].opener)
    data: FederatedData = opener(settings, console)
    return data


class RunData:
    """One run's data in a process that serves any of its clients, as a Ray worker does."""

    def __init__(self, settings: Settings, task: Task) -> None:
        # The server has opened the same data, and said all that there is to say about it.
        self._data = open_data(settings, Console.for_user(quiet=True))
        self._task = task
        self._cache: dict[tuple[int, Split], Examples] = {}
        self._cached_bytes = 0

    def examples(self, client: int, split: Split) -> Examples:
        if (client, split) in self._cache:
            return self._cache[client, split]
        examples = self._data.examples(self._task, client, split)
        # Clients come round in a cycle, where evicting the oldest would miss every time.
        if self._cached_bytes + examples.nbytes <= _MAX_CACHED_BYTES:
            self._cache[client, split] = examples
            self._cached_bytes += examples.nbytes
        return examples
