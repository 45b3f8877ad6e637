"""The server's side of a table: from the settings and the sites' surveys to one task."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lipfed_flwr.config.catalog import is_exact
from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.errors import InputError, suggestion
from lipfed_flwr.core.problems import Problem, Warn, confirmed
from lipfed_flwr.core.schema import MAX_FEATURES, Schema, read_schema
from lipfed_flwr.core.task import Task
from lipfed_flwr.data.checks.columns import respelled_survey
from lipfed_flwr.data.checks.surveys import check_features, check_names, unlike_sites
from lipfed_flwr.data.grouping import group_names, values_of
from lipfed_flwr.data.holding_out import training_surveys, unseen_labels, with_sites_held_out
from lipfed_flwr.data.names import key_of
from lipfed_flwr.data.survey import Survey
from lipfed_flwr.data.tables.agreement import agree_on_columns, agree_on_labels
from lipfed_flwr.data.tables.site import Roles
from lipfed_flwr.data.text.examples import text_form


@dataclass(frozen=True)
class TableRules:
    settings: DataSettings
    roles: Roles
    public_schema: Schema | None = None
    """A built-in data set's own schema, which a private run takes if it is given no other."""
    is_dealt: bool = False

    @property
    def makes_schema(self) -> bool:
        return not (self.settings.schema_file or self.settings.is_private)

    @property
    def _clips(self) -> bool:
        """An exact fit's coefficients must hold for the values as they are."""
        return not is_exact(getattr(self.settings, "method", None))

    def task(self, surveys: Sequence[Survey], warn: Warn, is_deployed: bool = False) -> Task:
        # A private node names no columns, and checks its own against the schema.
        naming = [survey for survey in surveys if survey.column_names]
        schema, problems = self.fixed_schema(), list[Problem]()
        if naming:
            self._check_named_columns(naming, schema)
        training = training_surveys(self.settings, surveys)
        profiles = {survey.site: survey.profile for survey in training if survey.profile}
        if schema is None:
            labels = agree_on_labels([*profiles.values()], self.roles)
            columns, problems = agree_on_columns([*profiles.values()], self.roles)
            groups = values_of(self.roles.attributes, [survey.attributes for survey in surveys])
            schema = Schema(labels=labels, groups=groups, columns=columns, clips=self._clips)
            problems += unseen_labels({survey.site: survey.labels for survey in surveys}, labels)
        _check_has_columns(naming, schema)
        if is_deployed:
            surveys = [respelled_survey(survey, self.roles.label, schema) for survey in surveys]
        is_text = bool(self.settings.text_column)
        if not is_text and not 0 < schema.width <= MAX_FEATURES:
            raise InputError(
                f"The columns make {schema.width:,} features, and there must be from 1 to "
                f"{MAX_FEATURES:,}. Check drop-columns and categorical."
            )
        if not self.settings.is_private:
            label, are_real = self.roles.label, not self.is_dealt
            problems += check_names(surveys, label, self.roles.attributes, are_real)
            if all(problem.code != "measurement" for problem in problems):
                problems += check_features(surveys, schema, label, are_real)
        elif schema.looks_measured:
            problems.append(Problem("measured-schema"))
        unused = {key_of(name) for name, rule in schema.columns.items() if not rule.width}
        problems = [
            p for p in problems if p.code != "missing-code" or key_of(p.column or "") not in unused
        ]
        warn(*confirmed(problems, self.settings.accepted))
        task = Task(
            clients=[survey.site for survey in surveys],
            labels=schema.labels,
            groups=group_names(schema.labels, schema.groups),
            table=schema,
            is_dealt=self.is_dealt,
            unlike=dict(unlike_sites(problems)),
            **text_form(self.settings) if is_text else {"input_shape": (schema.width,)},
        )

        def without(site: str) -> dict[str, Any]:
            if is_text or not self.makes_schema:
                return {}
            others = [profile for name, profile in profiles.items() if name != site]
            table = schema.model_copy(update={"columns": agree_on_columns(others, self.roles)[0]})
            return {"table": table, "input_shape": (table.width,)}

        return with_sites_held_out(task, self.settings, without)

    def fixed_schema(self) -> Schema | None:
        if self.settings.schema_file is None:
            return self.public_schema if self.settings.is_private else None
        path = Path(self.settings.schema_file)
        schema, roles = read_schema(path), self.roles
        listed = {key_of(name): values for name, values in schema.groups.items()}
        for attribute in roles.attributes:
            if not listed.get(key_of(attribute.name)):
                raise InputError(f"List the values of '{attribute.name}' under [groups] in {path}.")
        groups = {attribute.name: listed[key_of(attribute.name)] for attribute in roles.attributes}
        columns = {
            name: rule
            for name, rule in schema.columns.items()
            if not (self.settings.text_column or key_of(name) in roles.not_features)
        }
        return schema.model_copy(
            update={"groups": groups, "columns": columns, "clips": self._clips}
        )

    def _check_named_columns(self, surveys: Sequence[Survey], schema: Schema | None) -> None:
        """These settings may name a column that only some sites have, but not a misspelt one."""
        names = {key_of(name): name for survey in surveys for name in survey.column_names}
        settings = self.settings
        scopes = [entry.rpartition("=")[0] for entry in split_list(settings.missing_values)]
        for setting, listed in (
            ("drop-columns", split_list(settings.drop_columns)),
            ("categorical", split_list(settings.categorical)),
            ("missing-values", scopes),
            ("[spellings] in the schema", list(schema.spellings) if schema else []),
        ):
            if unknown := [name for name in listed if name and key_of(name) not in names]:
                name = unknown[0]
                raise InputError(
                    f"{setting} names '{name}', but {settings.data or 'the data'} has no such "
                    f"column. {suggestion(name, names.values())}"
                )


def _check_has_columns(surveys: Sequence[Survey], schema: Schema) -> None:
    for survey in surveys:
        keys = set(map(key_of, survey.column_names))
        if lacking := [
            name for name in (*schema.used_columns, *schema.groups) if key_of(name) not in keys
        ]:
            name = lacking[0]
            raise InputError(
                f"Site {survey.site} has no column '{name}', which the schema lists. "
                f"{suggestion(name, survey.column_names)}"
            )
