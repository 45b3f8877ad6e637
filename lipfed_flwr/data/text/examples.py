"""A column's texts as a model's input: the same for training, scoring and prediction."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lipfed_flwr.config.catalog import HF
from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.task import NGRAMS, Task
from lipfed_flwr.core.types import Floats, Indices, Weights
from lipfed_flwr.data.examples import Examples
from lipfed_flwr.data.text import ngrams, tokens

_CACHE_VERSION = 1


def text_form(settings: DataSettings) -> dict[str, Any]:
    """Return the task's `text` and `input_shape`, which follow from the model."""
    if (model := getattr(settings, "model", "")).startswith(HF):
        return {"text": tokens.encoder_checksum(model), "input_shape": (tokens.MAX_TOKENS,)}
    return {"text": NGRAMS, "input_shape": (ngrams.WIDTH,)}


@dataclass
class Texts:
    """They are encoded when they are first needed."""

    texts: list[str]
    task: Task
    settings: DataSettings
    are_cached: bool = True

    def __post_init__(self) -> None:
        if text_form(self.settings)["text"] != self.task.text:
            raise RefusalError(
                f"The model's {tokens.CONFIG} or {tokens.TOKENIZER} is not the one with which the run "
                "began. Get the same files."
            )

    def features(self, rows: Indices) -> Any:
        if self.task.text == NGRAMS:
            return self.ngrams(rows)
        return self._tokens["ids"][rows].astype(np.float32)

    def ngrams(self, rows: Indices) -> Any:
        return ngrams.features_of(self._hashed, rows)

    @cached_property
    def _hashed(self) -> Weights:
        return self._encoded(NGRAMS, lambda: ngrams.hashed(self.texts))

    @cached_property
    def _tokens(self) -> Weights:
        model = getattr(self.settings, "model", "")
        return self._encoded(self.task.text, lambda: tokens.tokenized(self.texts, model))

    def _encoded(self, how: object, encode: Callable[[], Weights]) -> Weights:
        if not self.are_cached:
            return encode()
        from lipfed_flwr.data.features import encoded_once  # an export does without it

        content = json.dumps(self.texts).encode()
        return encoded_once(self.settings, (how, _CACHE_VERSION), [content], encode)


@dataclass
class TextExamples(Examples):
    """Some `rows` of a site's texts, which are encoded together so that any split finds them cached."""

    texts: Texts
    rows: Indices

    def features(self, rows: Indices, epoch: int | None) -> Any:
        return self.texts.features(self.rows[rows])

    def _measured_variances(self, num_groups: int) -> Floats:
        """Tokens' numbers have no scale, so their texts' n-grams stand for them."""
        variances = np.zeros(num_groups)
        for group in np.unique(self.groups):
            rows = self.rows[self.groups == group]
            parts = np.array_split(rows, len(rows) // 1000 + 1)
            total = sum(self.texts.ngrams(part).astype(float).sum(axis=0) for part in parts)
            mean = total / len(rows)
            variances[group] = max(ngrams.NORM**2 - np.square(mean).sum(), 0) / ngrams.WIDTH
        return variances
