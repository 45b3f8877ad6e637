"""The settings that belong to no method, in sections. A layer is given its section alone.

Each is declared once. The command line, TOML files, Flower's run config and the settings reference
follow from these and the methods' `Options`. `python -m lipfed_flwr.cli.reference` writes the last two.
"""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator
from pydantic.fields import FieldInfo

from lipfed_flwr.config import catalog, values
from lipfed_flwr.config.fields import spelled, split_list
from lipfed_flwr.config.values import ColumnAndLimit, Encoding, NameList

MAX_CLIENTS = 2000
EACH = "each"

Part = TypeVar("Part", bound="Section")


def setting(section: str, default: Any, text: str, **limits: Any) -> Any:
    """Declare a setting. A default of `...` means that the data set supplies it."""
    return Field(default, description=text, json_schema_extra={"section": section}, **limits)


def section_of(field: FieldInfo) -> str:
    """Return the heading under which a setting is listed."""
    assert isinstance(field.json_schema_extra, dict)
    return str(field.json_schema_extra["section"])


RUN, DATA, TABLES, SPLIT, TRAINING = "Run", "Data", "Tables", "Split", "Training"
AUDIT, REPORT = "Audits only", "Report"
PRIVACY, FAULTS, MACHINE = "Privacy", "Faults", "Machine"


class Section(BaseModel):
    """Some settings, as read-only attributes. A name has underscores, and an unset value is None."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    def only(self, section: type[Part]) -> Part:
        return section.model_construct(**{n: getattr(self, n) for n in section.model_fields})

    def changed(self, **others: Any) -> Self:
        """Return a checked copy with other values."""
        return self.model_validate(dict(self) | others)

    def as_table(self) -> dict[str, Any]:
        """Return the settings as TOML spells them, where unset is "auto"."""
        return {spelled(name): "auto" if value is None else value for name, value in self}


class SeedSettings(Section):
    seed: int = setting(
        RUN, 0, "Decides the split, the noise, the first model and the batches.", ge=0, lt=2**63
    )


class PrivacySettings(Section):
    hide_below: int = setting(
        PRIVACY,
        ...,
        "Nothing that leaves a site, or is in a shareable file, names a value or describes a group "
        "that fewer people share. Unset: 10 for your own data and in audits, else 0.",
        ge=0,
    )
    dp_epsilon: float | None = setting(
        PRIVACY, None, "Laplace budget per round for the shared statistics. Unset: no noise."
    )
    dp_total_epsilon: float | None = setting(
        PRIVACY, None, "Laplace budget for the whole run, in place of dp-epsilon."
    )
    dp_every: int = setting(
        PRIVACY, 1, "Release new statistics only in every Nth round, and resend them between.", ge=1
    )
    dp_loss_clip: float = setting(
        PRIVACY, 5.0, "The most cross-entropy that one record can add to a sum.", gt=0, le=1e4
    )
    dp_model_epsilon: float | None = setting(
        PRIVACY,
        None,
        "The whole run's budget for the model, which then trains by DP-SGD. The statistics need a "
        "budget too. Unset: the model is not private.",
    )
    dp_delta: float | None = setting(
        PRIVACY, None, "The delta that goes with dp-model-epsilon. Unset: at most 1e-5.", gt=0, lt=1
    )
    secure_aggregation: bool | None = setting(
        PRIVACY,
        None,
        "Mask the sites' updates, so that the server sees only their sum. Unset: on in a "
        "deployment on the sites' own data.",
    )

    @field_validator("dp_epsilon", "dp_total_epsilon", "dp_model_epsilon")
    @classmethod
    def _usable_budget(cls, epsilon: float | None) -> float | None:
        if epsilon is not None and not 1e-4 <= epsilon <= 1e12:
            raise ValueError("it should be from 0.0001 to 1e12. For no noise, leave it out")
        return epsilon

    @property
    def is_private(self) -> bool:
        return bool(self.dp_epsilon or self.dp_total_epsilon)


class TableSettings(PrivacySettings):
    """How a table is read, and what its columns are for. Privacy has each record read alone."""

    label: str | None = setting(TABLES, None, "The column to predict.")
    label_threshold: float | None = setting(
        TABLES, None, "Turn a numeric label into two classes: up to this value, and above it."
    )
    client_column: str | None = setting(
        TABLES, None, "The column that names each row's site, if all sites are in one file."
    )
    path_column: str | None = setting(
        DATA, None, "With images or audio, and a table as data: the column that names each file."
    )
    text_column: str | None = setting(
        TABLES, None, "The column of text to learn from. The model then sees no other column."
    )
    group_by: NameList = setting(
        DATA,
        None,
        "Columns whose combinations, with the label, define the groups, as in sex,race. age:40:60 "
        "cuts a number into bands. Unset: the label alone.",
    )
    columns: NameList = setting(TABLES, None, "Column names, in order, for files without a header.")
    drop_columns: NameList = setting(
        TABLES, None, "Columns that the model must not see. group-by can still use them."
    )
    categorical: NameList = setting(TABLES, None, "Columns of numbers that are codes.")
    missing_values: NameList = setting(
        TABLES, None, "More values that mean missing: -999 in any column, or chol=0 in one."
    )
    decimal: Literal["point", "comma"] | None = setting(
        TABLES, None, "The decimal sign, for a file that leaves 1,234 open to doubt."
    )
    date_order: Literal["day-first", "month-first"] | None = setting(
        TABLES, None, "The order in dates, for a file that leaves 01/02/2024 open to doubt."
    )
    encoding: Encoding = setting(
        TABLES,
        None,
        "A text file's encoding, such as cp1251. Unset: UTF-8, UTF-16 or Windows-1252.",
    )
    sheet: str | None = setting(TABLES, None, "The sheet to read, if a workbook has several.")
    schema_file: str | None = setting(
        TABLES,
        None,
        "A file that fixes the preprocessing. Unset: from the sites' training aggregates.",
    )
    accept: Annotated[NameList, AfterValidator(values.known_problems)] = setting(
        RUN,
        None,
        "Problems in the data that really are so, by code and perhaps column or site, as in "
        "other-scale:weight. The message that stops names them.",
    )
    id_column: str | None = setting(
        SPLIT,
        None,
        "The person or device that a row belongs to. All their rows stay on one side of the split. "
        "Never a feature.",
    )
    split_column: str | None = setting(
        SPLIT, None, "The column with your own split: train, validation or test. Never a feature."
    )
    test_after: ColumnAndLimit = setting(
        SPLIT,
        None,
        "COLUMN=DATE, as in admitted=2023-12-31: later rows are the test rows. Never a feature.",
    )

    @property
    def accepted(self) -> list[str]:
        return split_list(self.accept)

    @property
    def split_columns(self) -> dict[str, str]:
        """The columns that place a row in the split, by the setting that names them."""
        named = {"id-column": self.id_column, "split-column": self.split_column}
        named["test-after"] = (self.test_after or "").rpartition("=")[0]
        return {setting: column for setting, column in named.items() if column}


class SplitSettings(TableSettings, SeedSettings):
    """Which client a row goes to, and whether it trains or is scored."""

    evaluate_on: Literal["test", "validation"] = setting(
        RUN,
        "test",
        "Use validation for tuning: it scores a held-out part of the training data, "
        "and never the test data.",
    )
    num_clients: int | None = setting(
        DATA,
        None,
        "Clients to deal out to, if the data has no sites. Unset: one per site, else 10, or for a "
        "public set under `flwr run` one per node.",
        ge=1,
        le=MAX_CLIENTS,
    )
    partition: Literal["equal", "dirichlet"] = setting(
        DATA, "equal", "How each label is dealt out to the clients, if the data has no sites."
    )
    dirichlet_alpha: float = setting(
        DATA, 0.5, "Concentration of the Dirichlet split. Smaller is more uneven.", ge=1e-3, le=1e6
    )
    dirichlet_test: bool = setting(
        DATA,
        True,
        "Under a Dirichlet split, divide a public set's test images by the clients' label mixes. "
        "If false, divide-test decides.",
    )
    divide_test: bool = setting(
        DATA,
        False,
        "Deal out a public set's test images too. Otherwise every client scores on them all. Your "
        "own are always dealt out.",
    )
    test_fraction: float = setting(
        SPLIT,
        0.2,
        "Share of each site's rows, or people, drawn for testing. 0 fits a final model on all rows, "
        "as hold-out-sites = each does.",
        ge=0,
        le=0.9,
    )
    hold_out_sites: NameList = setting(
        SPLIT,
        None,
        "Sites that do not train, and are scored apart on all their rows: their names, a share of "
        "the sites such as 0.2, or each for every site in turn.",
    )
    split_seed: int | None = setting(
        SPLIT,
        None,
        "A seed for the split alone, so that tuning and reporting can share it. Unset: seed.",
        ge=0,
        lt=2**63,
    )
    folds: int | None = setting(
        SPLIT,
        None,
        "In compare: cross-validate with this many folds, so that every row is scored once.",
        ge=2,
        le=100,
    )
    fold: int | None = setting(
        SPLIT, None, "The fold that one run scores, from 1. compare sets it.", ge=1
    )

    @property
    def split_by(self) -> int:
        """The seed that draws the split."""
        return self.seed if self.split_seed is None else self.split_seed

    @property
    def is_tested(self) -> bool:
        """Whether the sites that train keep any rows to score on."""
        return bool(self.test_fraction) or self.evaluate_on == "validation"

    @property
    def names_every_group(self) -> bool:
        """Whether the labels and groups are named from all rows, so that no split loses one."""
        return bool(self.folds or self.hold_out_sites or self.hide_below > 1)

    @property
    def holds_out_each(self) -> bool:
        return self.hold_out_sites == EACH

    @property
    def share_to_hold_out(self) -> float | None:
        text = self.hold_out_sites or ""
        return float(text) if re.fullmatch(r"0?\.\d*[1-9]\d*", text) else None

    @property
    def named_to_hold_out(self) -> list[str]:
        is_rule = self.holds_out_each or self.share_to_hold_out
        return [] if is_rule else split_list(self.hold_out_sites)


class DataSettings(SplitSettings):
    """All that decides the clients' examples."""

    dataset: Annotated[str, AfterValidator(values.known_dataset)] = setting(
        RUN,
        "sample",
        f"The data set: {', '.join(catalog.DATASETS)}, or package.module:function. "
        "With data, it follows from what is there.",
    )
    profile: Literal["authors"] | None = setting(
        DATA,
        None,
        "authors gives the paper's data sets the models, noise and averaging of its authors' code.",
    )
    data_dir: str | None = setting(
        DATA, None, "Where public data sets live. Unset: $LIPFED_DATA_DIR, else your cache folder."
    )
    data: str | None = setting(
        DATA,
        None,
        "Your table, your folder with a table per site, or your folder of SITE/LABEL/* images or clips. "
        "Also FER2013 or UTKFace, if it lies outside data-dir. In Python, also a DataFrame.",
    )
    states: NameList = setting(DATA, None, "ACS: the states, one client each. Unset: ten.")
    image_size: int | None = setting(
        DATA,
        None,
        "Side in pixels to which images are resized. Unset: 48, or 224 for your own with a timm model.",
        ge=4,
        le=1024,
    )
    pixel_range: Annotated[str | None, BeforeValidator(values.low_and_high)] = setting(
        DATA,
        None,
        "LOW,HIGH: the values that become black and white in images of over 8 bits. Unset: from "
        "the sites' training images.",
    )
    noise_std: Annotated[str | None, values.levels(0, 100)] = setting(
        DATA,
        None,
        "Standard deviations of noise on pixels or features, comma-separated, cycled over the "
        "clients. Unset: the paper's, and none on your own data.",
    )
    noise_clip: bool = setting(DATA, False, "Clip noisy pixels to [0, 1].")
    noise_fresh: bool = setting(DATA, False, "Draw the training noise anew in each epoch.")
    blur_std: Annotated[str | None, values.levels(0, 100)] = setting(
        DATA, None, "Widths of a Gaussian blur in pixels, cycled like noise-std. Unset: none."
    )
    contrast: Annotated[str | None, values.levels(0, 10)] = setting(
        DATA, None, "Factors on each image's contrast, cycled like noise-std. Unset: 1."
    )
    resolution: Annotated[str | None, values.levels(0.01, 1)] = setting(
        DATA, None, "Shares of each side that images are coarsened to, cycled likewise. Unset: 1."
    )

    @property
    def state_codes(self) -> list[str]:
        """The ACS states, in the order of their clients."""
        return sorted({state.upper() for state in split_list(self.states)})


class TrainingSettings(SeedSettings):
    """The model, and how a client trains it."""

    model: Annotated[str, AfterValidator(values.known_model)] = setting(
        RUN,
        ...,
        f"The model: {', '.join(catalog.MODELS)}, the pretrained timm:NAME or hf:NAME, or "
        "package.module:function.",
    )
    rounds: int = setting(TRAINING, ..., "Rounds of federated training.", ge=1, le=10_000)
    local_epochs: int = setting(TRAINING, ..., "Passes over the training data per round.", ge=1)
    local_steps: int | None = setting(
        TRAINING,
        None,
        "Steps a round, the same at every site. 0 has each site make local-epochs passes over its "
        "own rows. Unset: on your own data the sites share those steps equally, and on the public sets 0.",
        ge=0,
    )
    site_weights: Literal["size", "equal"] = setting(
        TRAINING, ..., "Whether a site counts in the average by its training rows, or all alike."
    )
    server_momentum: float = setting(
        TRAINING,
        ...,
        "The share of a round's step that the next starts with. 0 is off.",
        ge=0,
        lt=1,
    )
    batch_size: int = setting(TRAINING, ..., "Examples per training step.", ge=1)
    learning_rate: float = setting(TRAINING, ..., "Step size of the optimizer.", gt=0)
    momentum: float = setting(
        TRAINING, ..., "SGD's momentum or Adam's beta1, reset each round.", ge=0, lt=1
    )
    weight_decay: float = setting(TRAINING, ..., "The optimizer's weight decay.", ge=0)
    optimizer: Literal["sgd", "adam", "adamw"] = setting(
        TRAINING, "sgd", "The clients' optimizer. Adam and AdamW have other default learning rates."
    )
    schedule: Literal["constant", "falling", "cosine"] = setting(
        TRAINING,
        ...,
        "falling holds the learning rate for half of the rounds, and then lowers it evenly. cosine "
        "lowers it from the start.",
    )
    augment: Annotated[str | None, BeforeValidator(values.augmentations)] = setting(
        TRAINING, None, "Random changes to training images, from flip,shift,colour. Unset: none."
    )
    patience: int | None = setting(
        TRAINING,
        None,
        "Stop after this many rounds without a lower loss on validation rows, and keep the best "
        "round's model. Unset: train all rounds, and keep the last.",
        ge=1,
    )
    start_from: str | None = setting(
        TRAINING, None, "The folder of a completed run, whose global model this run starts from."
    )
    weights_file: str | None = setting(
        TRAINING, None, "A pretrained model's weights, as safetensors. Unset: from the hub."
    )
    freeze_backbone: bool = setting(
        TRAINING, False, "Train and send only the last layer of a pretrained model."
    )
    max_gradient_norm: float = setting(
        TRAINING,
        2.0,
        "Clip each step's gradient to this norm, for every method. 0 is off. With "
        "dp-model-epsilon it bounds each example's gradient instead.",
        ge=0,
    )
    class_weight: Literal["none", "balanced"] = setting(
        TRAINING,
        "none",
        "balanced makes every label count alike in the loss, by the whole federation's counts. "
        "The probabilities of rare labels are then too high.",
    )
    fraction_fit: float = setting(
        TRAINING, 1.0, "Share of the clients that train in a round. All are scored.", gt=0, le=1
    )
    precision: Literal["float32", "bfloat16"] = setting(
        MACHINE, "float32", "bfloat16 trains in mixed precision. Losses and scores stay in float32."
    )


class EngineSettings(Section):
    """Where the clients run, and who has to answer."""

    round_deadline: float | None = setting(
        FAULTS,
        None,
        "Seconds to wait for a round's replies, per try. Unset: no limit in a simulation, and in a "
        "deployment ten times what the same work took before, but at least 600.",
        gt=0,
    )
    retries: int = setting(
        FAULTS, 2, "How often a lost or late client, or a dead worker, is tried again.", ge=0
    )
    quorum: float = setting(
        FAULTS,
        1.0,
        "Share of the clients that must be present. Below 1 the run goes on without the rest, "
        "and says who was missing.",
        gt=0,
        le=1,
    )
    node_wait: float = setting(
        FAULTS, 120.0, "Seconds to wait for nodes, at the start and before each retry.", ge=0
    )
    engine: Literal["auto", "ray", "local"] = setting(
        MACHINE,
        "auto",
        "What simulates the clients. auto takes local on a Linux machine without a GPU, for small "
        "tables, and where Ray cannot run. It never changes a result.",
    )
    device: Literal["auto", "cpu", "cuda"] = setting(
        MACHINE, "auto", "auto takes CUDA when it is there. CUDA_VISIBLE_DEVICES picks the GPUs."
    )
    threads: int = setting(
        MACHINE, 1, "PyTorch threads per client. It can change a result's last bits.", ge=1, le=256
    )
    parallel_clients: int | None = setting(
        MACHINE,
        None,
        "Clients that train at once. Unset: as many as the cores and the free memory allow. It "
        "never changes a result.",
        ge=1,
    )
    stack_clients: bool | None = setting(
        MACHINE,
        None,
        "Train a simulation's clients together, in one step, where the method and the model allow "
        "it. auto does so for dense models, and on a GPU times both ways for convolutions. It "
        "changes a result's last bits.",
    )
    cpu_kernels: bool = setting(
        MACHINE,
        True,
        "Use our faster convolutions on the CPU, some of which need a C compiler. It changes a "
        "result's last bits.",
    )
    ray_address: str | None = setting(
        MACHINE, None, "HOST:PORT of a running Ray cluster. Unset: `lipfed` starts its own."
    )

    @field_validator("ray_address")
    @classmethod
    def _host_and_port(cls, address: str | None) -> str | None:
        host, _, port = (address or "").rpartition(":")
        if address is not None and not (host and "/" not in host and port.isdecimal()):
            raise ValueError("it should be the head's HOST:PORT, as `ray start --head` prints it")
        return address


class ReportSettings(PrivacySettings):
    """How scores become decisions and findings, and where those are written."""

    out: str | None = setting(RUN, None, "The run folder. Unset: a fresh one under ./runs.")
    threshold: Annotated[float | str | None, BeforeValidator(values.threshold)] = setting(
        RUN,
        None,
        "With two labels, the probability from which the positive one is predicted. "
        "In a run, sensitivity=0.8 fits it on the training rows. Unset: the likelier label.",
    )
    evaluate_every: int = setting(
        RUN, 1, "Score the model after every Nth round. The last round is always scored.", ge=1
    )
    min_subgroup_size: int = setting(
        REPORT,
        20,
        "A subgroup with fewer test examples is marked as too small to judge, and is left out of "
        "the findings, the discrepancies and the worst subgroup.",
        ge=1,
    )
    min_gap: float = setting(
        REPORT, 0.02, "A smaller gap in TPR is not a finding. 0.02 is 2 points.", ge=0, lt=1
    )
    positive: str | None = setting(
        REPORT,
        None,
        "Of two labels, the one that counts as positive. Unset: the second, such as 1.",
    )
    tracker: Literal["none", "tensorboard"] = setting(
        MACHINE, "none", "tensorboard also writes each round's figures as TensorBoard's events."
    )

    @property
    def folder(self) -> Path:
        return Path(str(self.out))

    @property
    def fixed_threshold(self) -> float | None:
        return None if isinstance(self.threshold, str) else self.threshold

    @property
    def sensitivity(self) -> float | None:
        """The sensitivity that `threshold` aims at, if it does."""
        return float(self.threshold.partition("=")[2]) if isinstance(self.threshold, str) else None
