"""Which ways to split go together."""

from collections.abc import Mapping
from typing import Any

from lipfed_flwr.config import catalog
from lipfed_flwr.config.fields import level_of
from lipfed_flwr.config.sections import SplitSettings
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.task import Task

VALIDATION_FRACTION = 0.2
USUAL_CLIENTS = 10
_USUAL_TEST_FRACTION = SplitSettings.model_fields["test_fraction"].default
_SHIFTS = ("noise-std", "blur-std", "contrast", "resolution")


def ways_to_split(settings: SplitSettings) -> list[str]:
    """Return the settings in use that each say which rows are the test rows."""
    ways = {
        "split-column": settings.split_column,
        "test-after": settings.test_after,
        "folds": settings.folds,
        "test-fraction": settings.test_fraction not in (0, _USUAL_TEST_FRACTION),
    }
    return [name for name, is_set in ways.items() if is_set]


def check_split(settings: SplitSettings) -> None:
    if len(ways := ways_to_split(settings)) > 1:
        raise InputError(f"{ways[0]} and {ways[1]} would both choose the test rows. Leave out one.")
    _check_rows_that_are_all_used(settings, ways)
    if (settings.fold or 0) > (settings.folds or 0):
        raise InputError(f"fold is {settings.fold}, so set folds to at least that.")
    if settings.folds and settings.evaluate_on == "validation":
        raise InputError(
            "With folds every row is a test row, so none is left for validation. Leave out folds or "
            "evaluate-on."
        )
    if settings.is_private and settings.folds:
        raise InputError(
            "folds cannot be used with privacy on: it gives exact counts on every row, also on those "
            "that the noise protects. Leave it out."
        )
    if settings.is_private and settings.id_column and settings.test_after:
        raise InputError(
            "With privacy on, id-column and test-after cannot be combined, since a person's earlier "
            "rows would decide about the later ones. Write the split into a split-column."
        )


def _check_rows_that_are_all_used(settings: SplitSettings, ways: list[str]) -> None:
    cause = "hold-out-sites = each" if settings.holds_out_each else "test-fraction = 0"
    if settings.holds_out_each and settings.test_fraction:
        ways = ways or ["test-fraction"]
    if ways and (settings.holds_out_each or not settings.test_fraction):
        raise InputError(f"With {cause} all rows train, so leave out {ways[0]}.")
    if settings.hold_out_sites and settings.folds:
        raise InputError("folds and hold-out-sites do not go together. Leave out one.")
    if settings.holds_out_each and settings.evaluate_on == "validation":
        raise InputError(
            f"With {cause} every row is a test row, so none is left for validation or tuning. Name "
            "the sites to hold out, or give a share."
        )
    if settings.holds_out_each and settings.is_private:
        raise InputError(
            f"{cause} cannot be used with privacy on: it gives exact counts on the rows that the "
            "noise protects in the other turns. Name the sites to hold out, or give a share."
        )


def asks_for_dealing(settings: SplitSettings) -> bool:
    """Files without sites are dealt out only on request, since the sites may have been forgotten."""
    return bool(settings.num_clients) or settings.partition != "equal"


def refuse_dealing(settings: SplitSettings) -> None:
    """Call this for data that has sites."""
    if settings.partition != "equal" or settings.divide_test:
        name = "divide-test" if settings.divide_test else "partition"
        raise InputError(
            f"{name} goes with data that has no sites, and here each site is one client. Leave it out."
        )


def shares_test(table: Mapping[str, Any], task: Task) -> bool:
    """Tell whether all clients score the same examples. `table` is as in `settings.toml`."""
    if not table["test-fraction"] and table["evaluate-on"] == "test":
        return False
    if "dirichlet_test" not in catalog.DATASETS[table["dataset"]].takes:
        return task.shares_test
    follows_mix = table["partition"] == "dirichlet" and table["dirichlet-test"]
    return not (follows_mix or table["divide-test"])


def can_show_no_gap(table: Mapping[str, Any], task: Task) -> bool:
    """Tell whether they also have the same shifts, so that only the draws of their noise differ."""
    lists = [table[name] for name in _SHIFTS if table[name] != "auto"]
    shifts = {
        tuple(level_of(each, task.place_of(k)) for each in lists) for k in range(len(task.clients))
    }
    return len(task.clients) > 1 and len(shifts) == 1 and shares_test(table, task)


def require_fold(settings: SplitSettings) -> None:
    """A sweep's settings have no fold, so resolving does not ask for one."""
    if settings.folds and not settings.fold:
        raise InputError(
            "folds goes with `lipfed compare`, which runs every fold and adds up their counts. For "
            "one of them alone, set fold too."
        )
