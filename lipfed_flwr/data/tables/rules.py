"""The server's side of a table: one schema from the sites' profiles, and the checks on its columns."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lipfed_flwr.config.catalog import is_exact
from lipfed_flwr.config.fields import split_list
from lipfed_flwr.core.errors import InputError, suggestion
from lipfed_flwr.core.problems import Problem, Warn
from lipfed_flwr.core.schema import (
    MAX_CATEGORIES,
    MAX_FEATURES,
    CategoryColumn,
    ColumnSchema,
    NumberColumn,
    Schema,
)
from lipfed_flwr.core.task import Task
from lipfed_flwr.data.agreement import Rules, Values, not_classes
from lipfed_flwr.data.checks.columns import MAX_CODES, MIN_ROWS
from lipfed_flwr.data.checks.surveys import check_features
from lipfed_flwr.data.names import by_key, key_of, respelled, vocabulary
from lipfed_flwr.data.survey import ColumnProfile, Kind, Profile, Survey
from lipfed_flwr.data.text.examples import text_form

_MIN_ROWS_TO_JUDGE = 20


@dataclass(frozen=True)
class TableRules(Rules):
    public_schema: Schema | None = None
    """A built-in data set's own schema, which a private run takes if it is given no other."""

    @property
    def _clips(self) -> bool:
        """An exact fit's coefficients must hold for the values as they are."""
        return not is_exact(getattr(self.settings, "method", None))

    def fixed_schema(self) -> Schema | None:
        if not (schema := super().fixed_schema()):
            return self.public_schema if self.settings.is_private else None
        columns = {
            name: rule
            for name, rule in schema.columns.items()
            if not (self.settings.text_column or key_of(name) in self.roles.not_features)
        }
        return schema.model_copy(update={"columns": columns, "clips": self._clips})

    def respell(self, surveys: Sequence[Survey]) -> None:
        """Give surveys the schema's spellings, which a node does not know when it sends one."""
        schema, label = self.fixed_schema(), key_of(self.roles.label)
        spellings = {key_of(name): own for name, own in schema.spellings.items()} if schema else {}
        for survey in surveys if spellings else ():
            tallies = [(label, survey.labels), *survey.attributes.items()]
            if profile := survey.profile:
                [profile.linked_label] = respelled([profile.linked_label], spellings.get(label, {}))
                tallies += ((key, column.categories) for key, column in profile.columns.items())
            for name, counts in tallies:
                meant = respelled(counts, spellings.get(key_of(name), {}))
                pairs = list(zip(meant, counts.values(), strict=True))
                counts.clear()
                for new, count in pairs:
                    if new:
                        counts[new] += count

    def task(self, surveys: Sequence[Survey], warn: Warn) -> Task:
        if naming := [survey for survey in surveys if survey.column_names]:
            self._check_named_columns(naming, self.fixed_schema())
        return super().task(surveys, warn)

    def _check_named_columns(self, surveys: Sequence[Survey], schema: Schema | None) -> None:
        """Some settings may name a column that only some sites have, but not a misspelt one."""
        names = {key_of(name): name for survey in surveys for name in survey.column_names}
        settings = self.settings
        scopes = [entry.rpartition("=")[0] for entry in split_list(settings.missing_values)]
        for setting, listed in (
            ("drop-columns", split_list(settings.drop_columns)),
            ("categorical", split_list(settings.categorical)),
            ("missing-values", scopes),
            ("[spellings] in the schema", list(schema.spellings) if schema else []),
        ):
            if name := next((name for name in listed if name and key_of(name) not in names), None):
                raise InputError(
                    f"{setting} names '{name}', but {settings.data or 'the data'} has no such "
                    f"column. {suggestion(name, names.values())}"
                )

    def _form(
        self, labels: list[str], values: Values, training: list[Survey], problems: list[Problem]
    ) -> dict[str, Any]:
        if not (schema := self.fixed_schema()):
            rows = sum(survey.labels.total() for survey in training)
            if len(labels) > max(_MIN_ROWS_TO_JUDGE, rows / 2):
                raise not_classes(self.roles.label, len(labels), rows)
            profiles = [survey.profile for survey in training if survey.profile]
            columns = _columns(profiles, self.roles.categorical, problems)
            schema = Schema(labels=labels, groups=values, columns=columns, clips=self._clips)
        if self.settings.text_column:
            return {"table": schema, **text_form(self.settings)}
        return {"table": schema, "input_shape": (schema.width,)}

    def _checked(
        self, task: Task, surveys: Sequence[Survey], found: list[Problem]
    ) -> list[Problem]:
        schema = task.table
        assert schema is not None
        for survey in surveys:
            _check_has_columns(survey, schema)
        if not task.text and not 0 < schema.width <= MAX_FEATURES:
            raise InputError(
                f"The columns make {schema.width:,} features, and there must be from 1 to "
                f"{MAX_FEATURES:,}. Check drop-columns and categorical."
            )
        if self.settings.is_private:
            return [Problem("measured-schema")] if schema.looks_measured else []
        if all(problem.code != "measurement" for problem in found):
            found += check_features(surveys, schema, self.roles.label, not self.is_dealt)
        unused = {key_of(name) for name, rule in schema.columns.items() if not rule.width}
        return [
            p for p in found if p.code != "missing-code" or key_of(p.column or "") not in unused
        ]


def _check_has_columns(survey: Survey, schema: Schema) -> None:
    """A private node names no columns, and checks its own against the schema."""
    keys = set(map(key_of, survey.column_names))
    for name in (*schema.used_columns, *schema.groups):
        if keys and key_of(name) not in keys:
            raise InputError(
                f"Site {survey.site} has no column '{name}', which the schema lists. "
                f"{suggestion(name, survey.column_names)}"
            )


def _columns(
    profiles: Sequence[Profile], categorical: set[str], problems: list[Problem]
) -> dict[str, ColumnSchema]:
    columns: dict[str, ColumnSchema] = {}
    for key in sorted({key for profile in profiles for key in profile.columns}):
        having = next(profile for profile in profiles if key in profile.columns)
        name = having.columns[key].name
        if lacking := [profile for profile in profiles if key not in profile.columns]:
            raise InputError(
                f"{lacking[0].source} has no column '{name}', but {having.source} has. "
                "Give it the same name in both, or list it in drop-columns."
            )
        sites = [profile.columns[key] for profile in profiles]
        if _identifies(sites):
            columns[name] = CategoryColumn(values=[])
            problems.append(Problem("identifier", column=name))
            continue
        is_code = key in categorical
        if not is_code and (is_code := _holds_lists(sites)):
            problems.append(Problem("several-answers", column=name))
        columns[name] = column = _column(sites, is_code or _are_grades(sites))
        if not column.width:
            problems.append(Problem("unused-column", column=name))
        elif column.width == MAX_CATEGORIES:
            problems.append(Problem("many-categories", None, name, {"most": f"{MAX_CATEGORIES:,}"}))
    return columns


def _identifies(sites: Sequence[ColumnProfile]) -> bool:
    """In a small site alone, the values of a category can all differ."""
    rows = [site.kinds.total() for site in sites]
    doubting = (n for site, n in zip(sites, rows, strict=True) if site.is_identifier)
    return sum(doubting) >= sum(rows) / 2


def _holds_lists(sites: Sequence[ColumnProfile]) -> bool:
    are_codes = (s.may_be_lists or (s.is_whole and s.categories) or not s.numbers for s in sites)
    return any(site.may_be_lists for site in sites) and all(are_codes)


def _are_grades(sites: Sequence[ColumnProfile]) -> bool:
    """Tell a few values of which some are text, such as 1/2, 3 and 4."""
    names = {key_of(name) for site in sites for name in site.categories} - {""}
    are_few = all(site.distinct <= MAX_CODES for site in sites) and 0 < len(names) <= MAX_CODES
    named = sum(site.categories.total() for site in sites)
    are_named = named >= 0.9 * sum(site.kinds.total() for site in sites)
    # A site with only text has other codes. If it is too small to show that, its text is refused.
    are_mixed = all(s.kinds[Kind.NUMBER] or not 5 <= s.kinds[Kind.TEXT] < MIN_ROWS for s in sites)
    return are_few and are_named and are_mixed and sum(site.kinds[Kind.TEXT] for site in sites) > 1


def _column(sites: Sequence[ColumnProfile], is_code: bool) -> ColumnSchema:
    kinds: Counter[int] = sum((site.kinds for site in sites), Counter())
    kind = Kind.DATE if kinds[Kind.DATE] > kinds[Kind.NUMBER] else Kind.NUMBER
    # One site of numbers is enough: text at the others is then refused, not silently mixed in.
    tallies = [kinds, *(site.kinds for site in sites if site.kinds[kind] >= _MIN_ROWS_TO_JUDGE)]
    if is_code or not any(tally[kind] > tally[Kind.TEXT] for tally in tallies):
        has_values = kinds[Kind.TEXT] + kinds[Kind.BOUND] + kinds[kind] > 0
        values = vocabulary((site.categories for site in sites), MAX_CATEGORIES)
        if not (has_values and any(values)):
            return CategoryColumn(values=[])
        counts = by_key(site.categories for site in sites)
        shares = [round(counts[key_of(value)] / kinds.total(), 6) for value in values]
        return CategoryColumn(values=values, shares=shares)

    count = max(sum(site.numbers for site in sites), 1)
    mean = math.fsum(site.numbers * site.mean for site in sites) / count
    spread = math.fsum(s.squared_deviations + s.numbers * (s.mean - mean) ** 2 for s in sites)
    std = math.sqrt(spread / count)
    return NumberColumn(
        type="date" if kind == Kind.DATE else "number",
        mean=mean,
        std=std if std > 1e-12 * abs(mean) else 1,
        missing=kinds[Kind.MISSING] + kinds[Kind.GAP] > 0,
        unit=next((site.unit for site in sites if site.unit), ""),
    )
