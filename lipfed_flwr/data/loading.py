"""Opening the data set that the settings name."""

from pathlib import Path

from lipfed_flwr import catalog
from lipfed_flwr.console import Console
from lipfed_flwr.data.examples import FederatedData
from lipfed_flwr.errors import InputError
from lipfed_flwr.resolve import require_data
from lipfed_flwr.settings import Settings


def open_data(settings: Settings, console: Console) -> FederatedData:
    require_data(settings)
    if settings.data and not Path(settings.data).exists():
        raise InputError(f"data is {settings.data}, which does not exist. Check the path.")
    opener = catalog.import_object(catalog.DATASETS[settings.dataset].opener)
    data: FederatedData = opener(settings, console)
    return data
