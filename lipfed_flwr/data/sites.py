"""Data in a deployment: each node opens its own site alone, and the server joins their surveys."""

from collections.abc import Sequence
from pathlib import Path

from lipfed_flwr.config import catalog
from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.config.split import refuse_dealing
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RefusalError
from lipfed_flwr.core.formats import MEDIA
from lipfed_flwr.core.problems import Warn
from lipfed_flwr.core.task import Task
from lipfed_flwr.data.examples import FederatedData
from lipfed_flwr.data.holding_out import with_sites_held_out
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.data.survey import Survey

# The imports below are late because a node starts a process for every message.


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
    if settings.dataset == "table":
        from lipfed_flwr.data.tables.user_table import open_table

        return open_table(settings, console, site)
    if settings.dataset in MEDIA:
        from lipfed_flwr.data.images.user_images import UserImages

        return UserImages(settings, console, only_site=site)
    if settings.states:
        states = settings.state_codes
        if len(states) != settings.num_clients:
            raise RefusalError(
                f"num-partitions is {settings.num_clients}, but states names {len(states)}. "
                "Each node holds one state."
            )
        settings = settings.changed(states=states[partition or 0])
    return open_data(settings, console)


def agree_on_task(settings: DataSettings, surveys: Sequence[Survey], warn: Warn) -> Task:
    """Check the sites against each other, and return the task that they all can work on."""
    if surveys[0].task:
        return with_sites_held_out(_common_task(surveys), settings)
    if settings.dataset in MEDIA:
        from lipfed_flwr.data.images.user_images import images_task

        return images_task(settings, surveys, warn)
    if settings.dataset == "table":
        from lipfed_flwr.data.tables.user_table import table_rules

        return table_rules(settings).task(surveys, warn, is_deployed=True)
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
