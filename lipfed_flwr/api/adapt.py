"""`lipfed_flwr.adapt`: a new site adapts a finished model to its data, without a federation."""

import os
import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from lipfed_flwr.api.results import Run, SavedSiteModel, load_run
from lipfed_flwr.config.catalog import OWN_DATA
from lipfed_flwr.config.resolve import core_settings
from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.formats import MEDIA
from lipfed_flwr.core.problems import Problem, Problems, confirmed
from lipfed_flwr.core.site_model import SiteModel, softmax
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.text import percent
from lipfed_flwr.core.types import Weights
from lipfed_flwr.data.checks.labels import auc_if_reversed
from lipfed_flwr.data.examples import Examples, FederatedData, Split
from lipfed_flwr.data.images.user_images import UserImages
from lipfed_flwr.data.names import tidy
from lipfed_flwr.data.tables.finding import (
    Given,
    Source,
    as_found,
    as_source,
    find_sites,
    is_folder,
    one_site,
)
from lipfed_flwr.data.tables.rules import TableRules
from lipfed_flwr.data.tables.user_table import FederatedTable
from lipfed_flwr.methods.adapt.method import Adapt
from lipfed_flwr.methods.adapt.offsets import Target
from lipfed_flwr.methods.composition import trains_on_features
from lipfed_flwr.methods.exact.sums import VARIANCES, SiteFit
from lipfed_flwr.methods.recipe import balanced_weights
from lipfed_flwr.storage.site_models import SiteModelFile
from lipfed_flwr.training.hooks import Turn
from lipfed_flwr.training.weights import Linear, get_weights

_LEAST_INTERCEPT_SD = 0.3
# What describes the run's own sites, files or machine, and not the model.
_NOT_INHERITED = {"dp-epsilon", "dp-total-epsilon", "evaluate-on", "device", "noise-std"}
_NOT_INHERITED |= {"blur-std", "contrast", "resolution", "data-dir", "schema-file"}
_NOT_INHERITED |= {"partition", "divide-test", "dp-model-epsilon", "dp-delta", "hold-out-sites"}
_NOT_INHERITED |= {"split-column", "test-after", "test-fraction", "folds", "fold"}


def adapt(
    run: Run | str | os.PathLike[str],
    /,
    data: Given,
    *,
    out: str | os.PathLike[str],
    site: str | None = None,
    columns: str | list[str] | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    accept: str | list[str] | None = None,
    quiet: bool = False,
) -> SavedSiteModel:
    """Adapt a run's global model to one site, as the method `adapt` does after its last round.

    After `regression` or `mixed` it fits the site's own part, and moves the threshold only if the run
    had `adapt`. A fifth of the data is kept back, to print how the model does before and after.

    Args:
        run: A completed run on your own data, of any method, or its folder.
        data: The site's labelled table, or its images or clips in the run's form: LABEL/* or a list.
        out: A new file for the site's model. Its name ends in .safetensors.
        site: The site's name. Unset: that in client-column, or else that of the file or folder.
        columns, decimal, date_order, sheet, encoding: For a file that is saved differently from the run's.
        accept: Confirms a problem that would stop it, such as a column in other units.
        quiet: Print nothing.

    Returns:
        The site's model. Its `notes` say what the site took.

    Raises:
        InputError: The run, the data or `out` cannot be used. Nothing was written.
        RunError: Training diverged.

    Example:
        lipfed_flwr.adapt("runs/heart", "oslo.csv", out="oslo.safetensors").predict("new.csv")
    """
    run, path = load_run(run), Path(out).expanduser()
    if path.suffix != ".safetensors" or path.exists():
        raise InputError(f"Cannot write {path}. Set out to a new file that ends in .safetensors.")
    if run.settings["dataset"] not in OWN_DATA:
        raise InputError(
            f"The run is on the data set {run.settings['dataset']}. Only a run with "
            "dataset = table, images or audio can be adapted to a new site."
        )
    if run.status != "completed" or not run.summary.get("has_global_model", True):
        raise InputError(f"The run in {run.path} has no global model to adapt. Name another.")
    console = Console.for_user(quiet)
    given = {"columns": columns, "decimal": decimal, "date-order": date_order, "encoding": encoding}
    changes = dict.fromkeys(_NOT_INHERITED) | {k: v for k, v in given.items() if v}
    changes |= {"method": "adapt", "sheet": sheet, "accept": accept}
    settings = core_settings(run.settings | changes)
    options = {k.replace("-", "_"): v for k, v in run.settings.items() if k.startswith("adapt-")}
    settings = settings.changed(**options)

    source, site = _open(as_source(data), site, settings, console)
    source.check(task := run.task.at_new_site(site))
    console.warn(*confirmed(source.unlike_training(task), settings.accepted))
    sides = [source.examples(task, 0, split) for split in get_args(Split)]
    model = Run(run.path)._global_model()  # a copy of its own
    whole, fit = get_weights(model), run.summary.get("fit")
    if not fit:
        model, sides = _as_trained(model, whole, sides, settings, task)
    turn = Turn(settings, task, 0, settings.rounds + 1, model, sides[0])
    turn.site.threshold = _threshold_for_a_site(run)
    if settings.class_weight == "balanced":
        turn.class_weights = balanced_weights(turn.group_sizes[None], len(task.labels))

    console.warn(*confirmed(_reversal(turn), settings.accepted))
    method = Adapt(turn)
    if fit:
        _fit_own_part(turn, model, fit)
    else:
        method.finish()
    moves_threshold = not fit or "adapt" in run.settings["method"].split("+")
    if len(task.labels) == 2 and method.options.thresholds and moves_threshold:
        _move_threshold(method, run)
    file = SiteModelFile(site, turn.site, str(run.summary.get("run_id", "")), settings.rounds)
    file.standing_alone(whole, run.settings, run.task).write(path)
    _describe(turn, SiteModel(threshold=run.summary.get("threshold")), sides[1], console.say)
    console.say(f"\nTo use it: lipfed predict {shlex.quote(str(path.absolute()))} INPUT")
    return SavedSiteModel(path)


def _as_trained(
    model: Any, whole: Weights, sides: list[Examples], settings: Settings, task: Task
) -> tuple[Any, list[Examples]]:
    from lipfed_flwr.training.backbone import HEAD, Backbone, head_with
    from lipfed_flwr.training.device import choose_device  # these import PyTorch

    device = choose_device(settings.device)
    if trains_on_features(settings):
        model = head_with(*(whole[name] for name in HEAD))
        sides = [*map(Backbone(whole, settings, task, device).encoded, sides)]
    return model.to(device), sides


def _threshold_for_a_site(run: Run) -> float | None:
    """After `mixed`, a sensitivity has one threshold for the shared model, and one for the sites'."""
    threshold: float | None = run.summary.get("threshold")
    if "fit" in run.summary and (sites := run.summary.get("site_models")):
        threshold = next(iter(sites.values())).get("threshold")  # all sites have the same
    return threshold


def _fit_own_part(turn: Turn, model: Linear, fit: dict[str, Any]) -> None:
    """A new site may differ in its intercept even if the run's sites did not, or it did not ask."""
    variances = np.square(
        [max(fit["site_intercept_sd"], _LEAST_INTERCEPT_SD), fit["site_slope_sd"]]
    )
    own = SiteFit(Linear(model.weights | {VARIANCES: variances}), turn.examples).own
    turn.site.weights = own.state_dict
    turn.site.notes["own part"] = "intercept and slopes" if variances[1] else "intercept"


def _open(
    data: Source, name: str | None, settings: DataSettings, console: Console
) -> tuple[FederatedData, str]:
    """Return the data and the site's name."""
    if settings.dataset in MEDIA:
        if not isinstance(data, Path):
            raise InputError(f"This model takes {settings.dataset}. Give a folder of LABEL/*.")
        name = tidy(name or data.resolve().name)
        return UserImages(settings.changed(data=str(data.absolute())), console, name), name
    if is_folder(data):
        raise InputError(f"{data} is a folder. Set data to one site's table.")
    found = find_sites(data, settings, problems := Problems(), may_lack_column=True)
    site = one_site(found, tidy(name or found[0].name)) if name or len(found) == 1 else None
    if site is None:
        choice = listing((each.name for each in found), most=20)
        raise InputError(f"The data holds several sites. Set site to one of: {choice}.")
    table = FederatedTable(TableRules.of(settings), dict([as_found(site)]), problems, console)
    return table, site.name


def _reversal(turn: Turn) -> Iterator[Problem]:
    """Finishing would learn reversed labels, and report that as a gain."""
    examples, task = turn.examples, turn.task
    if len(task.labels) == 2:
        scores = SiteModel().scores(turn.logits(turn.model, examples), 1)
        people = len(examples) if examples.people is None else len(set(examples.people))
        if auc_if_reversed(scores, examples.labels == 1, people, sites=1) is not None:
            facts = {"where": "in the training data", "label": turn.settings.label or "label"}
            yield Problem("reversed-labels", task.clients[0], facts=facts)


def _move_threshold(method: Adapt, run: Run) -> None:
    """Aim at the TPRs that the run reports, in which the new site had no part, and at its sensitivity."""
    turn = method.turn
    order, tally = [1 - turn.positive, turn.positive], run.evidence.by_label
    counts, correct = (each.sum(axis=0)[None, order] for each in (tally.count, tally.correct))
    sensitivity = turn.settings.sensitivity or 0
    if target := Target.of(counts, correct, turn.settings):
        method.shift(replace(target, least_sensitivity=sensitivity))
    elif sensitivity:  # as after test-fraction = 0, no rates are known
        method.shift(Target(np.full(2, 0.5), variances=np.inf, least_sensitivity=sensitivity))
    else:
        turn.site.notes["offset"] = "the run tested too few cases to aim at"


def _describe(
    turn: Turn, unadapted: SiteModel, kept_back: Examples, say: Callable[[str], None]
) -> None:
    logits = [turn.logits(model, kept_back) for model in (turn.model, turn.site_model())]
    before, after = (
        site.decide(own, turn.positive) == kept_back.labels
        for site, own in zip((unadapted, turn.site), logits, strict=True)
    )
    took = ", ".join(f"{name}: {value}" for name, value in turn.site.notes.items())
    say(f"Site {turn.task.clients[0]} adapted the model on {len(turn.examples):,} cases ({took}).")
    say(
        f"On {len(kept_back):,} other cases, accuracy was {percent(before.mean())} before and is "
        f"{percent(after.mean())} now."
    )
    if len(turn.task.labels) == 2 and turn.site.weights:
        risks = [percent(softmax(own)[:, turn.positive].mean()) for own in logits]
        say(
            f"The mean risk of '{turn.task.labels[turn.positive]}' was {risks[0]} and is {risks[1]}, "
            f"where {percent((kept_back.labels == turn.positive).mean())} had it."
        )
    for index in np.unique(kept_back.labels):
        was, now = (each[kept_back.labels == index] for each in (before, after))
        say(
            f"  '{turn.task.labels[index]}': {now.sum():,} of {len(now):,} right, with "
            f"{(now & ~was).sum():,} gained and {(was & ~now).sum():,} missed"
        )
