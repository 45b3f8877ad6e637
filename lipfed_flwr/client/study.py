"""The study that a site has agreed to. A run that asks for more is refused, with the line to add."""

from collections.abc import Iterator, Mapping
from typing import Any

import tomli_w

from lipfed_flwr.config.catalog import HF
from lipfed_flwr.config.fields import spelled, split_list
from lipfed_flwr.config.sections import TableSettings
from lipfed_flwr.config.values import as_name_list
from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.data.grouping import Attribute, parse_group_by
from lipfed_flwr.data.names import key_of

STUDY = ("label", "label_threshold", "group_by", "text_column")
_OWN_WINS = ("id_column", "split_column", "test_after", "columns", "sheet")
COUNTING = (*_OWN_WINS, "client_column", "missing_values", "accept")
"""With these a server could count one person as many, or single someone out."""
_LISTS = ("group_by", "missing_values", "accept")


def known_groups(group_by: str | None) -> str | None:
    for entry in split_list(group_by):
        _attribute(entry)
    return group_by


def check_study(node: Mapping[str, Any], run: TableSettings, hide_below: int) -> None:
    if lines := dict(lines_to_add(node, run, hide_below)):
        raise RefusalError(
            f"it has not agreed to the run's {', '.join(lines)}. To agree, set in node.toml:\n"
            + tomli_w.dumps(lines).strip()
        )


def lines_to_add(
    node: Mapping[str, Any], run: TableSettings, hide_below: int
) -> Iterator[tuple[str, Any]]:
    """Yield the keys and values with which the node would take part. "auto" removes a key."""
    if (model := getattr(run, "model", "")).startswith(HF) and not node.get("model"):
        yield "model", model  # or the run would choose what the node downloads, or opens
    for name in (*STUDY, *(COUNTING if hide_below > 1 else ())):
        own, asked = node.get(name), getattr(run, name)
        if name in _LISTS:
            entries = split_list(own)
            if lacking := [e for e in split_list(asked) if not _is_allowed(name, e, entries)]:
                yield spelled(name), as_name_list([*entries, *lacking])
        elif name == "label_threshold":
            if run.label and own != asked:
                yield spelled(name), "auto" if asked is None else asked
        elif asked and not (own and (name in _OWN_WINS or key_of(own) == key_of(asked))):
            yield spelled(name), asked


def _is_allowed(name: str, entry: str, allowed: list[str]) -> bool:
    if name == "group_by":  # with fewer cuts, bands are only joined
        asked = _attribute(entry)
        return any(
            key_of(a.name) == key_of(asked.name)
            and bool(a.cuts) == bool(asked.cuts)
            and set(asked.cuts) <= set(a.cuts)
            for a in map(_attribute, allowed)
        )
    is_harmless = name == "accept" and not key_of(entry).startswith(("same-person", "identifier"))
    return is_harmless or key_of(entry) in map(key_of, allowed)


def _attribute(entry: str) -> Attribute:
    return parse_group_by(as_name_list([entry]))[0]
