"""The names of what is scored, from a run's task or from what sites found, and which label an output is."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from pydantic import BaseModel, FiniteFloat

from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.settings import AuditSettings, Settings
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.schema import MAX_CLASSES
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.types import Indices
from lipfed_flwr.data.agreement import not_classes
from lipfed_flwr.data.checks.surveys import check_names
from lipfed_flwr.data.grouping import check_subgroups, group_names, parse_group_by, values_of
from lipfed_flwr.data.names import Names, key_of, positions, vocabulary
from lipfed_flwr.data.survey import Survey
from lipfed_flwr.metrics.layout import Layout, Scale

Span = tuple[float, float]
_NO = ("0", "-1", "false", "no", "n", "negative", "neg", "absent")
_YES = ("1", "true", "yes", "y", "positive", "pos", "present")
_MIN_ROWS = 20


class NamesFound(BaseModel):
    """The labels and `group-by` values in some rows, with their counts, and bounds on the scores."""

    labels: dict[str, int]
    attributes: dict[str, dict[str, int]]
    span: tuple[FiniteFloat, FiniteFloat] | None = None
    fewest: int = 0
    """A name that fewer people share is left out, and the rows of small subgroups are not counted."""


def layout_of(task: Task, positive: str | None) -> Layout:
    attributes = dict(task.attributes)
    if task.table:
        attributes = task.table.groups
    elif task.groups != task.labels and not attributes:  # UTKFace, whose names hold no comma
        pairs = (part.split("=") for group in task.groups for part in group.split(", ")[1:])
        for column, value in dict.fromkeys(map(tuple, pairs)):
            attributes.setdefault(column, []).append(value)
    return _layout(task.clients, task.labels, attributes, positive)


def _layout(
    sites: list[str], labels: list[str], attributes: dict[str, list[str]], positive: str | None
) -> Layout:
    is_clear = is_positive_clear(labels, positive)
    return Layout(sites, labels, attributes, positive_index(labels, positive), is_clear)


def is_positive_clear(labels: list[str], positive: str | None) -> bool:
    """Tell whether it was named, or is plain from labels such as no and yes, or a number's cut."""
    return positive is not None or len(labels) != 2 or is_no_and_yes(labels) or ">" in labels[1]


def check_can_be_judged(task: Task, settings: Settings) -> None:
    """Refuse a new run whose figures could not be made, or would be about the wrong label."""
    check_subgroups(len(task.clients), len(task.groups))
    _check_threshold(task.labels, settings, 0.5)


def _check_threshold(labels: list[str], settings: Settings, even: float | None) -> None:
    """`even` is the threshold that treats both labels alike."""
    if settings.threshold not in (None, even) and not is_positive_clear(labels, settings.positive):
        raise InputError(
            f"threshold is about the positive label, which could be '{labels[0]}' or '{labels[1]}'. "
            "Set positive to the one that the model should detect."
        )


def problems_in(
    sites: list[str],
    found: Sequence[NamesFound],
    settings: AuditSettings,
    labels_given: bool = False,
) -> list[Problem]:
    """Check an audit's sites against each other, as a run's are."""
    attributes = parse_group_by(settings.group_by)
    labels = vocabulary(Counter(names.labels) for names in found)
    if len(labels) <= MAX_CLASSES:  # or the layout refuses them
        values = values_of(attributes, [names.attributes for names in found])
        check_subgroups(len(sites), len(group_names(labels, values)))
    everywhere = {
        a.name: sum((Counter(own.attributes[a.name]) for own in found), Counter[str]())
        for a in attributes
    }
    # Of a few labels, a site that names only others has its own spelling.
    common = sum((Counter(own.labels) for own in found if len(labels) > 4), Counter[str]())
    surveys = []
    for site, own in zip(sites, found, strict=True):
        named = {c: _with_unnamed(own.attributes[c], v, own.fewest) for c, v in everywhere.items()}
        own_labels = _with_unnamed(own.labels, common, own.fewest)
        surveys.append(Survey(site, own_labels, attributes=named))
    scores, unwanted = split_list(settings.score), {"site-column"}
    unwanted |= {"measurement"} if labels_given or len(scores) > 2 else set()
    unwanted |= {"one-label", "lone-label"} if any(own.fewest for own in found) else set()
    problems = check_names(surveys, settings.label or "label", attributes)
    if spans := {site: own.span for site, own in zip(sites, found, strict=True) if own.span}:
        rows = {survey.site: survey.labels.total() for survey in surveys}
        problems += _other_scales(spans, rows, settings.score_scale or "probability", scores[0])
    return [problem for problem in problems if problem.code not in unwanted]


def _with_unnamed(own: dict[str, int], everywhere: Counter[str], fewest: int) -> Counter[str]:
    """A site may have a name that it does not send, unless many of its rows would have that."""
    most, rows = 3 * fewest * everywhere.total(), sum(own.values())
    return Counter({name: 1 for name, n in everywhere.items() if n * rows < most} | own)


def agree_on_layout(
    sites: list[str],
    found: Sequence[NamesFound],
    settings: AuditSettings,
    labels: list[str] | None = None,
) -> Layout:
    """`labels` are a run's own. Without them, they are those that were found."""
    labels = labels or vocabulary(Counter(names.labels) for names in found)
    if len(columns := split_list(settings.score)) > 1 and len(labels) <= MAX_CLASSES:
        labels = vocabulary([Counter(classes_named(columns, labels))])
    fewest = max(names.fewest for names in found)
    shared = f"shared by {fewest} people at any site (hide-below)"
    if len(labels) < 2:
        only = f"only the label '{labels[0]}'" if labels else f"no value of '{settings.label}'"
        raise InputError(
            f"An audit needs at least two labels, but {only} is {shared if fewest else 'in the data'}. "
            "Check label and label-threshold, or gather more cases."
        )
    if len(labels) > MAX_CLASSES:
        rows = sum(count for names in found for count in names.labels.values())
        raise not_classes(str(settings.label), len(labels), rows)
    attributes = values_of(parse_group_by(settings.group_by), [names.attributes for names in found])
    if empty := [column for column, values in attributes.items() if not values]:
        raise InputError(
            f"No value of '{empty[0]}' is {shared}. Leave it out of group-by, or cut a number into "
            "bands, as in age:40:60."
        )
    check_subgroups(len(sites), len(group_names(labels, attributes)))
    if columns and len(columns) < len(labels) > 2:
        classes_named(columns, labels)  # refuses them
    scale = Scale(settings.score_scale or "probability")
    if not scale.gives_probabilities and (ends := [x for own in found for x in own.span or ()]):
        scale = replace(scale, low=min(ends), high=max(*ends, min(ends) + 2**-20))
    _check_threshold(labels, settings, scale.from_unit(0.5) if scale.gives_probabilities else None)
    return replace(_layout(sites, labels, attributes, settings.positive), scale=scale)


def positive_index(labels: list[str], positive: str | None) -> int:
    """Return the place of the positive label. Unless it is named, that is the second."""
    if positive is None:
        return 1
    if len(labels) != 2:
        raise InputError(
            f"positive goes with two labels, and there are {len(labels)}: {listing(labels)}. Leave it "
            "out, or correct the labels."
        )
    spellings = [positive]
    with suppress(ValueError):
        spellings.append(f"{float(positive):.15g}")
    if (place := max(label_places(np.array([name], object), labels)[0] for name in spellings)) < 0:
        raise InputError(
            f"positive is '{positive}', which is no label. Choose from: {listing(labels)}."
        )
    return int(place)


def is_no_and_yes(labels: Sequence[str]) -> bool:
    return len(labels) == 2 and key_of(labels[0]) in _NO and key_of(labels[1]) in _YES


def label_places(names: Names, labels: list[str]) -> Indices:
    """Return each name's place among the labels, or -1. Of no and yes, True and 1 are yes too."""
    places = positions(names, labels)
    if is_no_and_yes(labels) and (places < 0).any():
        other = positions(names, [*_NO, *_YES])
        # In a model that says -1, 0 and 1, the first two are not the same.
        if len(np.unique(other[other < len(_NO)])) <= 1:
            return np.where(other < 0, -1, other >= len(_NO))
    return places


def classes_named(columns: Sequence[str], labels: list[str]) -> list[str]:
    """Return the class of each column, as in p0,p1 or cat_prob,dog_prob. Some may have no row."""
    keys, known = [*map(key_of, columns)], {key_of(label): label for label in labels}
    spellings = [known]
    if is_no_and_yes(labels):
        spellings.append(dict(zip("01", labels, strict=True)))
    for names in spellings:
        for key in keys:
            for match in re.finditer(re.escape(next(iter(names))), key):
                pattern = f"{re.escape(key[: match.start()])}(.+){re.escape(key[match.end() :])}"
                inner = [found[1] for each in keys if (found := re.fullmatch(pattern, each))]
                if len(inner) == len(keys) and names.keys() <= set(inner):
                    return [names.get(name, name) for name in inner]
    endings = {name: re.compile(rf"(?<![^\W_]){re.escape(name)}\W?$") for name in known}
    fitting = ([name for name in known if endings[name].search(key)] for key in keys)
    ends = [known[max(names, key=len)] if names else "" for names in fitting]
    if sorted(ends) != sorted(labels):
        raise InputError(
            f"There are {len(labels)} labels: {listing(labels)}. So score needs a column for each, "
            f"whose name ends in that label, as in p_{labels[0]}. Or set prediction in its place. If "
            "there should be two labels, correct the others."
        )
    return ends


def _other_scales(
    spans: Mapping[str, Span], rows: Mapping[str, int], scale: str, column: str
) -> Iterator[Problem]:
    """Find the sites whose scores do not fit `score-scale`, or span far more or less than most."""
    sizes = {s: max(-low, high) for s, (low, high) in spans.items() if rows[s] >= _MIN_ROWS}
    ordered, factor = sorted(sizes, key=sizes.__getitem__), 8 if scale == "points" else 32
    for site, size in sizes.items():
        usual, (low, high) = ordered[len(ordered) // 2], spans[site]
        facts = {"own": f"within {low:g} to {high:g}", "where": "score-scale says", "other": scale}
        if (scale == "percent" and max(sizes.values()) <= 1) or (
            scale == "logit" and low == 0 and not 1 < high < 64
        ):
            yield Problem("other-scale", site, column, facts)
        elif scale != "logit" and max(size, sizes[usual]) >= factor * min(size, sizes[usual]) > 0:
            other = "within {:g} to {:g}".format(*spans[usual])
            facts |= {"where": f"at site {usual}", "other": other}
            yield Problem("other-scale", site, column, facts)
