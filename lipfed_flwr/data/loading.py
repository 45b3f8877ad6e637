"""Opening the data that the settings name: all of it, or in a deployment one node's site."""

from collections.abc import Sequence
from pathlib import Path

from lipfed_flwr.config import catalog
from lipfed_flwr.config.importing import import_object
from lipfed_flwr.config.resolve import require_data
from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.config.split import refuse_dealing, require_fold
from lipfed_flwr.config.values import is_frame
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RefusalError
from lipfed_flwr.core.formats import MEDIA
from lipfed_flwr.core.problems import Warn
from lipfed_flwr.core.task import Task
from lipfed_flwr.data.agreement import with_sites_held_out
from lipfed_flwr.data.examples import FederatedData
from lipfed_flwr.data.survey import Survey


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


def check_data_can_be_deployed(settings: DataSettings) -> None:
    dataset = catalog.DATASETS[settings.dataset]
    if dataset.is_function:
        raise RefusalError(
            "A dataset function works only in a simulation: a node reads the data that its operator "
            "names, and no other. Set dataset to table, images or audio."
        )
    if not dataset.is_public:
        refuse_dealing(settings)


def open_site(
    settings: DataSettings, site: str, partition: int | None, console: Console
) -> FederatedData:
    check_data_can_be_deployed(settings)
    if settings.data and not Path(settings.data).exists():
        raise RefusalError(f"its data, {settings.data}, does not exist. Check its --node-config.")
    if not (dataset := catalog.DATASETS[settings.dataset]).is_public:
        data: FederatedData = import_object(dataset.opener)(settings, console, site)
        return data
    if states := settings.state_codes:
        if len(states) != settings.num_clients:
            raise RefusalError(
                f"num-partitions is {settings.num_clients}, but states names {len(states)}. "
                "Each node holds one state."
            )
        settings = settings.changed(states=states[partition or 0])
    return open_data(settings, console)


def agree_on_task(settings: DataSettings, surveys: Sequence[Survey], warn: Warn) -> Task:
    """Check the nodes' sites against each other, and return the task that they all can work on."""
    if surveys[0].task:
        return with_sites_held_out(_common_task(surveys), settings)
    # These imports are late because a node starts a process for every message.
    if settings.dataset in MEDIA:
        from lipfed_flwr.data.images.user_images import ImageRules

        return ImageRules.of(settings).task(surveys, warn)
    if settings.dataset == "table":
        from lipfed_flwr.data.tables.rules import TableRules

        rules = TableRules.of(settings)
        rules.respell(surveys)
        return rules.task(surveys, warn)
    from lipfed_flwr.data.datasets.acs import acs_rules

    return acs_rules(settings).task(surveys, warn)


def _common_task(surveys: Sequence[Survey]) -> Task:
    first = surveys[0]
    assert first.task
    for other in surveys:
        for name, what in (("labels", "labels"), ("input_shape", "the image shape")):
            ours, theirs = getattr(first.task, name), getattr(other.task, name, None)
            if ours != theirs:
                raise InputError(
                    f"Site {other.site} has {what} {theirs}, but site {first.site} has {ours}. "
                    "Give all nodes the same data set."
                )
    return first.task.at_sites([survey.site for survey in surveys])
