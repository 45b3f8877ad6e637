"""The settings that belong to no method, in sections. A layer is given its section alone.

Each is declared once, and its docstring is what users read. The command line, TOML files, Flower's
run config and the settings reference follow from these and the methods' `Options`.
`python -m experiments.reference` writes the last two.
"""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from lipfed_flwr.config import values
from lipfed_flwr.config.fields import spelled, split_list
from lipfed_flwr.config.values import ColumnAndLimit, Encoding, Epsilon, NameList, levels

MAX_CLIENTS = 2000
EACH = "each"


class Section(BaseModel):
    """Some settings, as read-only attributes. A name has underscores, and an unset value is None.

    A setting without a default gets one from the data set.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
        use_attribute_docstrings=True,
    )

    def changed(self, **others: Any) -> Self:
        """Return a checked copy with other values."""
        return self.model_validate(dict(self) | others)

    def as_table(self) -> dict[str, Any]:
        """Return the settings as TOML spells them, where unset is "auto"."""
        return {spelled(name): "auto" if value is None else value for name, value in self}


class SeedSettings(Section):
    seed: int = Field(0, ge=0, lt=2**63)
    """The seed that decides the split, the noise, the first model and the batches."""


class PrivacySettings(Section):
    hide_below: int = Field(ge=0)
    """Nothing that leaves a site, or is in a shareable file, names a value or describes a group that
    fewer people share. It is 10 for your own data and in audits, and 0 otherwise."""
    dp_epsilon: Epsilon = None
    """The privacy budget of one round's statistics. Unset: they get no noise."""
    dp_total_epsilon: Epsilon = None
    """The statistics' budget for the whole run, in place of dp-epsilon."""
    dp_every: int = Field(1, ge=1)
    """Release new statistics only in every Nth round."""
    dp_loss_clip: float = Field(5.0, gt=0, le=1e4)
    """The most cross-entropy that one record can add to a sum."""
    dp_model_epsilon: Epsilon = None
    """The model's budget for the whole run, which then trains by DP-SGD. The statistics need one too."""
    dp_delta: float | None = Field(None, gt=0, lt=1)
    """The delta that goes with dp-model-epsilon. Unset: at most 1e-5."""
    secure_aggregation: bool | None = None
    """Let the server see only the sum of the updates. Unset: on in a deployment on the sites' own data."""

    @property
    def is_private(self) -> bool:
        return bool(self.dp_epsilon or self.dp_total_epsilon)


class TableSettings(PrivacySettings):
    """How a table is read, and what its columns are for. Privacy has each record read alone."""

    label: str | None = None
    """The column to predict."""
    label_threshold: float | None = None
    """Turn a numeric label into two classes: up to this value, and above it."""
    client_column: str | None = None
    """The column that names each row's site, if all sites are in one file."""
    path_column: str | None = None
    """The column that names each file, if a table lists your images or clips."""
    text_column: str | None = None
    """The column of text to learn from. The model then sees no other column."""
    group_by: NameList = None
    """Columns that, with the label, define the groups, as in sex,race. age:40:60 cuts age into bands."""
    columns: NameList = None
    """Column names, in order, for files without a header."""
    drop_columns: NameList = None
    """Columns that the model must not see. group-by can still use them."""
    categorical: NameList = None
    """Columns of numbers that are codes."""
    missing_values: NameList = None
    """More values that mean missing: -999 in any column, or chol=0 in one."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal sign, for a file that leaves 1,234 open to doubt."""
    date_order: Literal["day-first", "month-first"] | None = None
    """The order in dates, for a file that leaves 01/02/2024 open to doubt."""
    encoding: Encoding = None
    """A text file's encoding, such as cp1251. Unset: UTF-8, UTF-16 or Windows-1252."""
    sheet: str | None = None
    """The sheet to read, if a workbook has several."""
    schema_file: str | None = None
    """A file that fixes the preprocessing. Unset: it follows from the training rows."""
    accept: values.ProblemList = None
    """Problems in the data that you confirm, as in other-scale:weight. The error message names them."""
    id_column: str | None = None
    """The column that names each row's person, whose rows then stay on one side of the split."""
    split_column: str | None = None
    """The column with your own split: train, validation or test."""
    test_after: ColumnAndLimit = None
    """A column and a date, as in admitted=2023-12-31. Later rows are the test rows."""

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

    evaluate_on: Literal["test", "validation"] = "test"
    """For tuning, validation scores a part of the training data, and never the test data."""
    num_clients: int | None = Field(None, ge=1, le=MAX_CLIENTS)
    """How many clients data without sites is dealt out to. Unset: 10, or for a public set under
    `flwr run` one per node."""
    partition: Literal["equal", "dirichlet"] = "equal"
    """How each label is dealt out to the clients, if the data has no sites."""
    dirichlet_alpha: float = Field(0.5, ge=1e-3, le=1e6)
    """The concentration of the Dirichlet split. Smaller is more uneven."""
    dirichlet_test: bool = True
    """Under a Dirichlet split, deal out a public set's test images by the clients' label mixes."""
    divide_test: bool = False
    """Deal out a public set's test images. Otherwise every client is scored on them all."""
    test_fraction: float = Field(0.2, ge=0, le=0.9)
    """The share of each site's rows, or people, kept for testing. 0 fits a final model on all rows."""
    hold_out_sites: NameList = None
    """Sites that are only scored: their names, a share such as 0.2, or each for every site in turn."""
    split_seed: int | None = Field(None, ge=0, lt=2**63)
    """A seed for the split alone, so that runs can share one. Unset: seed."""
    folds: int | None = Field(None, ge=2, le=100)
    """In compare, cross-validate with this many folds, so that every row is scored once."""
    fold: int | None = Field(None, ge=1)
    """The fold that one run scores, from 1. compare sets it."""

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

    dataset: values.DatasetName = "sample"
    """The data set, or your own package.module:function. With data, it follows from what is there."""
    profile: Literal["authors"] | None = None
    """Give the paper's data sets the models, noise and averaging of its authors' code."""
    data_dir: str | None = None
    """Where public data sets are kept. Unset: $LIPFED_DATA_DIR, else your cache folder."""
    data: str | None = None
    """Your table, your folder with a table per site, or your folder of SITE/LABEL/* images or clips.
    In Python it may be a DataFrame."""
    states: NameList = None
    """The states of the ACS data, one client each, as in DE,HI. Unset: ten small ones."""
    image_size: int | None = Field(None, ge=4, le=1024)
    """The side in pixels to which images are resized. Unset: 48, or 224 for your own with a timm model."""
    pixel_range: values.LowAndHigh = None
    """LOW,HIGH: the values that become black and white in images of over 8 bits. Unset: measured."""
    noise_std: Annotated[str, levels(0, 100)] | None = None
    """Standard deviations of added noise, which the clients take in turn. Unset: none on your own data."""
    noise_clip: bool = False
    """Clip noisy pixels to [0, 1]."""
    noise_fresh: bool = False
    """Draw the training noise anew in each epoch."""
    blur_std: Annotated[str, levels(0, 100)] | None = None
    """Widths of a Gaussian blur in pixels, which the clients take in turn."""
    contrast: Annotated[str, levels(0, 10)] | None = None
    """Factors on the images' contrast, which the clients take in turn."""
    resolution: Annotated[str, levels(0.01, 1)] | None = None
    """Factors that lower the images' resolution, which the clients take in turn."""

    @property
    def state_codes(self) -> list[str]:
        """The ACS states, in the order of their clients."""
        return sorted({state.upper() for state in split_list(self.states)})


class TrainingSettings(SeedSettings):
    """The model, and how a client trains it."""

    model: values.ModelName
    """The model: a built-in one, the pretrained timm:NAME or hf:NAME, or package.module:function."""
    rounds: int = Field(ge=1, le=10_000)
    """The rounds of federated training."""
    local_epochs: int = Field(ge=1)
    """The passes over the training data in a round."""
    local_steps: int | None = Field(None, ge=0)
    """The steps that every site takes in a round. With 0, as on the public sets, each site makes
    local-epochs passes over its own rows. Unset: those passes' steps are shared out equally."""
    site_weights: Literal["size", "equal"]
    """Whether a site counts in the average by its training rows, or all alike."""
    server_momentum: float = Field(ge=0, lt=1)
    """The share of a round's step that the next starts with. 0 is off."""
    batch_size: int = Field(ge=1)
    """The examples in a training step."""
    learning_rate: float = Field(gt=0)
    """The optimizer's step size."""
    momentum: float = Field(ge=0, lt=1)
    """SGD's momentum or Adam's beta1, reset each round."""
    weight_decay: float = Field(ge=0)
    """The optimizer's weight decay."""
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    """The clients' optimizer. Adam and AdamW have other default learning rates."""
    schedule: Literal["constant", "falling", "cosine"]
    """How the learning rate changes: falling lowers it after half of the rounds, and cosine at once."""
    augment: values.Augmentations = None
    """Random changes to training images, from flip,shift,colour."""
    patience: int | None = Field(None, ge=1)
    """Stop after this many rounds without a lower loss on validation rows, and keep the best model."""
    start_from: str | None = None
    """The folder of a completed run, whose global model this run starts from."""
    weights_file: str | None = None
    """A pretrained model's weights, as safetensors. Unset: they come from the hub."""
    freeze_backbone: bool = False
    """Train and send only the last layer of a pretrained model."""
    max_gradient_norm: float = Field(2.0, ge=0)
    """Clip each step's gradient to this norm, or with dp-model-epsilon each example's. 0 is off."""
    class_weight: Literal["none", "balanced"] = "none"
    """balanced makes every label count alike in the loss. Rare labels' probabilities are then too high."""
    fraction_fit: float = Field(1.0, gt=0, le=1)
    """The share of the clients that train in a round. All are scored."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """bfloat16 trains in mixed precision."""


class FaultSettings(Section):
    """Who has to answer, and by when."""

    round_deadline: float | None = Field(None, gt=0)
    """Seconds to wait for a round's replies. Unset: no limit in a simulation, and in a deployment ten
    times what the work took before, but at least 600."""
    retries: int = Field(2, ge=0)
    """How often a lost or late client, or a dead worker, is tried again."""
    quorum: float = Field(1.0, gt=0, le=1)
    """The share of the clients that must be present. The run goes on without the rest."""
    node_wait: float = Field(120.0, ge=0)
    """Seconds to wait for nodes, at the start and before each retry."""


class EngineSettings(FaultSettings):
    """Where the clients run."""

    engine: Literal["auto", "ray", "local"] = "auto"
    """What simulates the clients, which never changes a result. auto takes local on Linux without a
    GPU, for small tables, and where Ray cannot run."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """auto takes CUDA when it is there. CUDA_VISIBLE_DEVICES picks the GPUs."""
    threads: int = Field(1, ge=1, le=256)
    """PyTorch's threads per client. It can change a result's last bits."""
    parallel_clients: int | None = Field(None, ge=1)
    """How many clients train at once. Unset: as many as the cores and the free memory allow."""
    stack_clients: bool | None = None
    """Train simulated clients together in one step, which changes a result's last bits. Unset: for
    dense models, and on a GPU wherever it is faster."""
    cpu_kernels: bool = True
    """Use our faster convolutions, some of which need a C compiler. They change a result's last bits."""
    ray_address: values.HostAndPort = None
    """HOST:PORT of a running Ray cluster. Unset: `lipfed` starts its own."""


class ReportSettings(PrivacySettings):
    """How scores become decisions and findings, and where those are written."""

    out: str | None = None
    """The folder for the results. Unset: a fresh one under ./runs."""
    threshold: values.Threshold = None
    """With two labels, the probability from which the positive one is predicted. sensitivity=0.8
    fits it on the training rows. Unset: a half."""
    evaluate_every: int = Field(1, ge=1)
    """Score the model after every Nth round, and after the last."""
    min_subgroup_size: int = Field(20, ge=1)
    """A subgroup with fewer test examples is left out of the findings and the headline figures."""
    min_gap: float = Field(0.02, ge=0, lt=1)
    """A smaller gap in the true positive rate is not a finding."""
    positive: str | None = None
    """Of two labels, the one that counts as positive. Unset: the second, such as 1."""
    tracker: Literal["none", "tensorboard"] = "none"
    """tensorboard also writes each round's figures as TensorBoard's events."""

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
