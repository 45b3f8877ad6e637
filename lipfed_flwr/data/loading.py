"""Opening the data set that the settings name."""

from pathlib import Path

from lipfed_flwr.config import catalog
from lipfed_flwr.config.importing import import_object
from lipfed_flwr.config.resolve import require_data
from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.config.split import require_fold
from lipfed_flwr.config.values import is_frame
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.data.examples import FederatedData


def open_data(settings: DataSettings, console: Console) -> FederatedData:
    require_data(settings)
    require_fold(settings)
    if settings.data and not (is_frame(settings.data) or Path(settings.data).exists()):
        raise InputError(f"data is {settings.data}, which does not exist. Check the path.")
    opener = import_object(catalog.DATASETS[settings.dataset].opener)
    data: FederatedData = opener(settings, console)
    return data


def refuse_new_inputs(dataset: str) -> None:
    """Call this before a run's model is applied to files."""
    if catalog.DATASETS[dataset].is_function:
        raise InputError(
            f"The run's data came from {dataset}, and only that code knows how to prepare an input. "
            "In Python, apply lipfed_flwr.load(RUN).model to your own tensors. `lipfed predict` and "
            "`lipfed audit` take a function."
        )
