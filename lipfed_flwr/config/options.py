"""The settings that a method declares itself, in a nested pydantic class `Options`.

The field `strength` of the class `Mine` is the setting `mine-strength`, unless the field's `alias`
gives the whole name. Only a user's own method has to be imported to find its options.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from lipfed_flwr.config import catalog
from lipfed_flwr.config.fields import explain, literals_of, refuse_misplaced_bools, spelled
from lipfed_flwr.config.importing import import_object, import_string
from lipfed_flwr.core.errors import InputError


@dataclass(frozen=True)
class Declaration:
    """An `Options` class, and the name of the class that declares it."""

    owner: str
    model: type[BaseModel]

    @classmethod
    def of(cls, method: Any) -> "Declaration":
        """A subclass that inherits its `Options` keeps their names too."""
        for owner in getattr(method, "__mro__", ()):
            model = vars(owner).get("Options")
            if isinstance(model, type) and issubclass(model, BaseModel):
                return cls(owner.__name__, model)
        return cls("", NoOptions)

    @cached_property
    def keys(self) -> dict[str, str]:
        """Each setting's name, by the key under which the model takes it."""
        return {
            field.alias or name: (field.alias or f"{self.owner.lower()}_{name}").replace("-", "_")
            for name, field in self.model.model_fields.items()
        }

    @cached_property
    def fields(self) -> dict[str, FieldInfo]:
        return dict(zip(self.keys.values(), self.model.model_fields.values(), strict=True))

    def derived(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults that follow from other settings, such as from a preset."""
        return dict(getattr(self.model, "derived_defaults", lambda values: {})(values))

    def build(self, values: Mapping[str, Any]) -> Any:
        """Return the `Options`, given settings by name."""
        values = {name: value for name, value in values.items() if value is not None}
        values = self.derived(values) | values
        refuse_misplaced_bools(values, self.fields)
        for name in self.fields.keys() & values.keys():  # a flag gives Literal[2] as text
            literals = {str(v): v for v in literals_of(self.fields[name])}
            values[name] = literals.get(str(values[name]), values[name])
        try:
            return self.model(
                **{k: values[name] for k, name in self.keys.items() if name in values}
            )
        except ValidationError as error:
            raise InputError(explain(error, self.fields, self.keys)) from None

    def checked(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return these settings with their defaults, as a TOML file can hold them."""
        options = self.build(values)
        found = dict(zip(self.fields, options.model_dump(mode="json").values(), strict=True))
        for name, (_, value) in zip(self.fields, options, strict=True):
            if isinstance(value, float) and not math.isfinite(value):
                raise InputError(f"Bad value for {spelled(name)}: {value}. It should be finite.")
            if isinstance(found[name], list | dict):
                raise InputError(
                    f"{spelled(name)} must be a number, a bool or text, so that a flag can give it. "
                    f"Change its type in {self.owner}.Options."
                )
        return found


class NoOptions(BaseModel):
    """For a method without settings."""


def method_classes(method: str, built_in: dict[str, str] = catalog.METHODS) -> dict[str, Any]:
    """Import the parts of a method such as `afl+lipfed`, by their names."""
    return {
        name: import_object(import_string(name, built_in, "method")) for name in method.split("+")
    }


def declared_classes(method: str) -> dict[str, Any]:
    """The same, with a built-in part's declaration in its place."""
    return method_classes(method, catalog.DECLARATIONS)


@cache
def is_built_in(method: str) -> bool:
    return set(method.split("+")) <= catalog.METHODS.keys()


def declarations(methods: Iterable[str] = ()) -> list[Declaration]:
    """Return the options of all built-in methods, and then of these."""
    return list(dict.fromkeys([*_built_in(), *_declared_by(methods)]))


@cache
def _built_in() -> list[Declaration]:
    return _declared_by(catalog.METHODS)


def _declared_by(methods: Iterable[str]) -> list[Declaration]:
    parts = (part for method in methods for part in declared_classes(method).values())
    each = (Declaration.of(c) for part in parts for c in (part, getattr(part, "server_rule", None)))
    return [declaration for declaration in each if declaration.keys]


def option_fields(methods: Iterable[str] = ()) -> dict[str, FieldInfo]:
    """Return the fields of `declarations` by setting name."""
    return {name: field for each in declarations(methods) for name, field in each.fields.items()}


def own_fields(method: str) -> dict[str, FieldInfo]:
    """Return the fields that the parts of one method declare, by setting name."""
    return {name: field for each in _declared_by([method]) for name, field in each.fields.items()}


def readable_options(method: str) -> set[str]:
    """Return the options that can change a method's result. A user's may read any built-in one's."""
    return set(own_fields(method) if is_built_in(method) else option_fields([method]))


def checked_options(methods: Sequence[str], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of all `declarations`. No two of these methods may declare one name.

    One of them may take a name from a built-in method that is not in use. Otherwise each new
    built-in method could break a user's.
    """
    in_use, fields = _declared_by(methods), dict[str, FieldInfo]()
    for name, field in (item for declaration in in_use for item in declaration.fields.items()):
        if (other := fields.setdefault(name, field)) is not field and repr(other) != repr(field):
            raise name_is_taken(name)
    options: dict[str, Any] = {}
    for declaration in declarations():
        if declaration not in in_use:
            options |= declaration.checked({k: v for k, v in values.items() if k not in fields})
    for declaration in in_use:
        options |= declaration.checked(values)
    return {name: options[name] for name in option_fields(methods)}


def name_is_taken(name: str) -> InputError:
    return InputError(
        f"A method declares the setting {spelled(name)}, which exists already. Rename its class or "
        "that field of its Options."
    )


def options_of(method: type, settings: BaseModel) -> Any:
    """Return a method's `Options`, with the values that a run's settings give them."""
    return Declaration.of(method).build(dict(settings))
