"""What a node's operator decides in `--node-config`. No run can override it."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import quote

import tomli_w
from platformdirs import user_state_path
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
)

from lipfed_flwr.config import catalog
from lipfed_flwr.config.fields import spelled, split_list
from lipfed_flwr.config.resolve import Checked, default_data_dir, is_unset
from lipfed_flwr.config.sections import MAX_CLIENTS
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.config.split import check_split
from lipfed_flwr.config.values import ColumnAndLimit, Encoding, as_name_list, known_problems
from lipfed_flwr.core.errors import InputError, RefusalError, suggestion
from lipfed_flwr.core.files import TABLE_FILE
from lipfed_flwr.core.formats import dataset_of_file, files_below, is_parquet_folder
from lipfed_flwr.core.version import __version__
from lipfed_flwr.data.grouping import Attribute, parse_group_by
from lipfed_flwr.data.names import key_of
from lipfed_flwr.privacy.ledger import Limit

_OVERRIDES = {"device", "threads", "columns", "sheet", "decimal", "date_order", "encoding"}
SPLIT_KEYS = ("id_column", "split_column", "test_after", "test_fraction")
STUDY = ("label", "label_threshold", "group_by", "text_column")
_OWN_WINS = ("id_column", "split_column", "test_after", "columns", "sheet")
COUNTING = (*_OWN_WINS, "client_column", "missing_values", "accept")
"""With these a server could count one person as many, or single someone out."""
_LISTS = ("group_by", "missing_values", "accept")

TWO_SITES, PART_OF_ROSTER = "two-sites", "part-of-roster"
DOMINANT_SITE, REPEATABLE = "dominant-site", "repeatable"
RISKS = {
    TWO_SITES: "In a sum of two, each site can work out the other's update.",
    PART_OF_ROSTER: "Two sums that differ by one site give away that site's update.",
    DOMINANT_SITE: "A sum that one site dominates is nearly that site's update.",
    REPEATABLE: "With batches that follow from the run's seed, a round can be repeated exactly.",
}
"""The weaker forms of a secure sum, which a site can allow with `secure-consent`."""


def _known_consents(given: str | None) -> str | None:
    if unknown := set(split_list(given)) - RISKS.keys():
        raise ValueError(f"'{min(unknown)}' is none of {', '.join(RISKS)}")
    return given


def known_groups(group_by: str | None) -> str | None:
    for entry in split_list(group_by):
        _attribute(entry)
    return group_by


class NodeConfig(BaseModel):
    """`docs/deployment.md` describes each key."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=spelled,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        str_strip_whitespace=True,
        str_min_length=1,
    )

    site: str | None = Field(default=None, max_length=60)
    data: Path | None = None
    partition_id: int | None = Field(default=None, ge=0)
    num_partitions: int | None = Field(default=None, ge=1, le=MAX_CLIENTS)
    data_dir: Path | None = None
    dataset: str | None = None
    state_dir: Path | None = None
    allow_code: str | None = None
    dp_limit: float | None = Field(default=None, gt=0, strict=True)
    dp_limit_covers: Literal["all", "statistics"] = "all"
    dp_delta_limit: float = Field(default=1e-4, gt=0, lt=1, strict=True)
    secure_aggregation: StrictBool | Literal["auto"] = "auto"
    secure_consent: Annotated[str | None, AfterValidator(_known_consents)] = None
    hide_below: int = Field(default=catalog.FEWEST_PEOPLE, ge=0, strict=True)
    score_bins: int | None = Field(default=None, ge=0, strict=True)
    device: Literal["auto", "cpu", "cuda"] | None = None
    threads: int | None = Field(default=None, ge=1, le=256)
    columns: str | None = None
    sheet: str | None = None
    encoding: Encoding = None
    decimal: Literal["point", "comma"] | None = None
    date_order: Literal["day-first", "month-first"] | None = None
    label: str | None = None
    label_threshold: Annotated[
        float | None, BeforeValidator(lambda v: None if is_unset(v) else v)
    ] = None
    group_by: Annotated[str | None, AfterValidator(known_groups)] = None
    text_column: str | None = None
    model: str | None = Field(default=None, pattern=f"^{catalog.HF}.")
    client_column: str | None = None
    missing_values: str | None = None
    accept: Annotated[str | None, AfterValidator(known_problems)] = None
    id_column: str | None = None
    split_column: str | None = None
    test_after: ColumnAndLimit = None
    test_fraction: float | None = Field(default=None, ge=0, le=0.9)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            config = cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            key, reason = str(problem["loc"][0]), problem["msg"].replace("Input", "It") + "."
            if problem["type"] == "extra_forbidden":
                known = map(spelled, cls.model_fields)
                reason = f"That key does not exist. {suggestion(key, known)}"
            raise RefusalError(f"its --node-config has {key}={values[key]!r}. {reason}") from None
        if (config.partition_id is None) != (config.num_partitions is None):
            raise RefusalError("its --node-config needs both partition-id and num-partitions.")
        if config.partition_id is None and not config.data:
            raise RefusalError(
                'it names no data. Start it with --node-config \'site="NAME" data="PATH"\', or for '
                "a public data set with 'partition-id=K num-partitions=N'."
            )
        if (config.partition_id or 0) >= (config.num_partitions or 1):
            raise RefusalError("its partition-id must be below num-partitions. They count from 0.")
        return config

    @property
    def name(self) -> str:
        if self.site or self.partition_id is not None:
            return self.site or str(self.partition_id)
        assert self.data is not None
        table = TABLE_FILE.fullmatch(self.data.name)
        return table[1] if table else self.data.name

    @property
    def own_dataset(self) -> str | None:
        """What a run that names no data set is on. A table that lists images needs `path-column`."""
        if not self.data or self.partition_id is not None:
            return None
        path = self.data.expanduser()
        if not path.is_dir() or is_parquet_folder(path):
            return "table"
        return next(filter(None, map(dataset_of_file, files_below(path))), "images")

    @property
    def folder(self) -> Path:
        """Where this site's ledger and its state in each run live."""
        base = self.state_dir.expanduser() if self.state_dir else user_state_path("lipfed-flwr")
        return base.absolute() / f"site-{quote(self.name, safe='')}"

    @property
    def limit(self) -> Limit | None:
        if self.dp_limit is None:
            return None
        return Limit(self.dp_limit, self.dp_delta_limit, self.dp_limit_covers == "all")

    def fewest_people(self, run: Settings) -> int:
        """Return the `hide-below` in force. Only a public set's node does without the usual one."""
        is_own = self.data or "hide_below" in self.model_fields_set
        return max(run.hide_below, self.hide_below if is_own else 0)

    def applied_to(self, run: Checked) -> Checked:
        """Return a run's settings with this node's own paths. No path of the run's is ever opened."""
        self._check_has_data(run.dataset)
        if not catalog.DATASETS[run.dataset].is_public:
            self._check_study(run)
        if self.test_fraction and run.test_fraction == 0:
            raise RefusalError(
                "the run trains on all rows, but its --node-config has test-fraction."
            )
        data_dir = self.data_dir.expanduser() if self.data_dir else default_data_dir()
        own = self.model_dump(include={*_OVERRIDES, *SPLIT_KEYS}, exclude_none=True) | {
            "data": str(self.data.expanduser().absolute()) if self.data else None,
            "data_dir": str(Path(data_dir).absolute()),
            "out": None,
            "hide_below": self.fewest_people(run),
        }
        if self.dp_limit is not None:  # read another way, records could cross the split
            own |= {"columns": self.columns, "sheet": self.sheet, "encoding": self.encoding}
        if run.model.startswith(catalog.HF):
            own["model"] = self.model
        settings = run.changed(**own)
        if settings.split_columns and not (run.dataset == "table" or run.path_column):
            raise RefusalError(
                f"its --node-config has {min(settings.split_columns)}, but the run reads no table."
            )
        try:
            check_split(settings)
        except InputError as error:
            raise RefusalError(
                f"its --node-config and the run do not go together. {error}"
            ) from None
        return settings

    def lines_to_add(self, run: Settings, hide_below: int) -> Iterator[tuple[str, Any]]:
        """Yield the keys and values with which the node would take part. "auto" removes a key."""
        if run.model.startswith(catalog.HF) and not self.model:
            yield "model", run.model  # or the run would choose what the node downloads, or opens
        for name in (*STUDY, *(COUNTING if hide_below > 1 else ())):
            own, asked = getattr(self, name), getattr(run, name)
            if name in _LISTS:
                entries = split_list(own)
                if lacking := [e for e in split_list(asked) if not _is_allowed(name, e, entries)]:
                    yield spelled(name), as_name_list([*entries, *lacking])
            elif name == "label_threshold":
                if run.label and own != asked:
                    yield spelled(name), "auto" if asked is None else asked
            elif asked and not (own and (name in _OWN_WINS or key_of(own) == key_of(asked))):
                yield spelled(name), asked

    def _check_study(self, run: Settings) -> None:
        if lines := dict(self.lines_to_add(run, self.fewest_people(run))):
            raise RefusalError(
                f"it has not agreed to the run's {', '.join(lines)}. To agree, set in node.toml:\n"
                + tomli_w.dumps(lines).strip()
            )

    def _check_has_data(self, name: str) -> None:
        dataset, start = catalog.DATASETS[name], f"the run's dataset is {name}, but"
        if self.dataset not in (None, name):
            raise RefusalError(f"{start} its --node-config allows only {self.dataset}.")
        if self.data and "data" not in dataset.takes:
            raise RefusalError(
                f"{start} it has data of its own. Set dataset to table, images or audio."
            )
        if not (self.partition_id is not None if dataset.is_public else self.data):
            keys = "partition-id and num-partitions" if dataset.is_public else "data"
            raise RefusalError(f"{start} its --node-config lacks {keys}.")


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


def this_node(node_config: Mapping[str, Any]) -> NodeConfig | None:
    """Return None in a simulation, whose nodes serve any client."""
    return None if is_simulated() else NodeConfig.parse(node_config)


def is_simulated() -> bool:
    # A simulation's noise is no protection, so no config can make a node take itself for one.
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id())


def package_version() -> str:
    """Flower ships the code with each run, but its dependencies come from the installed release."""
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("lipfed-flwr")
    return __version__
