"""The checks before training that need neither PyTorch nor Flower."""

from typing import Any

from lipfed_flwr.config import catalog
from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.options import declared_classes, is_built_in
from lipfed_flwr.config.settings import FIELDS, Settings
from lipfed_flwr.config.split import can_show_no_gap
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.extras import require_extra
from lipfed_flwr.core.task import Task
from lipfed_flwr.data.layouts import check_can_be_judged, positive_index
from lipfed_flwr.methods.declarations import (
    Regression,
    Traits,
    check_can_be_joined,
    check_suits_run,
    warn_of_unused,
)
from lipfed_flwr.server.first_model import check_can_start_from
from lipfed_flwr.storage.run_folder import stored_task


def needs_a_trial(settings: Settings, task: Task) -> bool:
    """Tell whether only building the model and the method, as `plan.py` does, can check a run."""
    is_known = settings.model in catalog.TABLE_MODELS and is_built_in(settings.method)
    return (
        not (task.table and is_known)
        or settings.device == "cuda"
        or bool(settings.secure_aggregation)
    )


def check_as_declared(settings: Settings, task: Task, console: Console) -> None:
    """Check a run that needs no trial."""
    settings, parts = check_fits_data(settings, task, console), declared_classes(settings.method)
    traits = {name: Traits.of(part) for name, part in parts.items()}
    check_can_be_joined(traits)
    check_suits_run(traits.values(), settings.is_private, settings.optimizer)
    if settings.start_from:
        check_can_start_from(settings, task)
    for part in parts.values():
        check_part(part, settings, task, console)


def check_fits_data(settings: Settings, task: Task, console: Console) -> Settings:
    """Return the settings with the data's number of clients."""
    if catalog.is_exact(settings.method):  # before a model is made, which could be huge
        Regression.check_settings(settings)
        Regression.check_data(settings, task, console.warn)
    if settings.num_clients not in (None, len(task.sites)):
        raise InputError(
            f"num-clients is {settings.num_clients}, but the data has {len(task.sites)} sites, and "
            "each is one client. Leave num-clients out."
        )
    settings = settings.changed(num_clients=len(task.sites))
    if len(task.sites) == 1:
        console.warn("With one client there are no sites to compare, so no subgroup discrepancy.")
    _warn_about_made_up_sites(settings, task, console)
    positive_index(task.labels, settings.positive)
    if settings.threshold is not None and len(task.labels) != 2:
        raise InputError(
            f"threshold goes with two labels, and the data has {len(task.labels)}. Leave it out, or "
            "try class-weight = balanced."
        )
    if not (settings.out and stored_task(settings.folder)):  # a stored run must still resume
        check_can_be_judged(task, settings)
    if settings.tracker == "tensorboard":
        require_extra("tensorboard", "tracker")
    if settings.dp_model_epsilon:
        require_extra("dp", "dp-model-epsilon")
    if settings.augment and len(task.input_shape) != 3:
        raise InputError("augment changes images, and this data has none. Leave it out.")
    _warn_of_unused_settings(settings, console)
    return settings


def check_part(part: Any, settings: Settings, task: Task, console: Console) -> None:
    """Check a method's class, or a built-in one's declaration."""
    if hasattr(part, "check"):
        part.check(settings, task, console.warn)
    warn_of_unused(Traits.of(part), settings, console.warn)
    if Traits.of(part).shares == "nothing" and settings.hold_out_sites:
        raise InputError(
            f"{settings.method} has no global model to give to a site that did not train. Leave out "
            "hold-out-sites, or choose another method."
        )
    if Traits.of(part).shares == "rows" and settings.fraction_fit < 1:
        console.warn(
            f"{settings.method} ignores fraction-fit, so it makes more passes than others."
        )


def _warn_about_made_up_sites(settings: Settings, task: Task, console: Console) -> None:
    if task.is_dealt:
        console.warn(
            f"The data has no sites, so it was dealt out to {len(task.sites)} clients at random. "
            "A gap between them says nothing about real sites."
        )
    if can_show_no_gap(settings.as_table(), task):
        own = "or their own test data"
        if catalog.DATASETS[settings.dataset].is_public:
            own = "or with divide-test their own test images"
        console.warn(
            "All clients score the same data, so no gap between them can show, unless they have "
            f"models of their own. Give them different levels of noise-std, {own}."
        )


def _warn_of_unused_settings(settings: Settings, console: Console) -> None:
    """These are not errors, since a sweep may vary the setting that turns them on."""
    for name, is_on, switch in (
        ("dirichlet_alpha", settings.partition == "dirichlet", "partition = dirichlet"),
        ("dp_delta", settings.dp_model_epsilon, "dp-model-epsilon"),
        ("dp_every", settings.is_private, "dp-epsilon or dp-total-epsilon"),
        ("dp_loss_clip", settings.is_private, "dp-epsilon or dp-total-epsilon"),
    ):
        if not is_on and getattr(settings, name) != FIELDS[name].default:
            console.warn(f"{spelled(name)} has no effect without {switch}.")
    has_real_sites = "folds" in catalog.DATASETS[settings.dataset].takes
    if settings.is_private and has_real_sites and settings.split_seed is not None:
        console.warn("split-seed has no effect with privacy on, where no seed moves the split.")
