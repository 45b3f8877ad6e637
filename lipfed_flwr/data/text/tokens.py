"""The files of `model = hf:NAME`, and its tokens. None of those files is code or a pickle."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lipfed_flwr.config.catalog import HF
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.extras import require_extra
from lipfed_flwr.core.hub import WEIGHTS, hub_file
from lipfed_flwr.core.types import Weights
from lipfed_flwr.data.text.ngrams import MAX_CHARACTERS

MAX_TOKENS, PADDING = 256, -1
CONFIG, TOKENIZER = "config.json", "tokenizer.json"
_TEXTS_AT_ONCE = 1000


def encoder_file(model: str, name: str) -> Path:
    require_extra("hf", model)
    needed = f"a folder with {CONFIG}, {TOKENIZER} and {WEIGHTS}, as save_pretrained writes it"
    if not (folder := Path(model.removeprefix(HF))).is_absolute():
        return hub_file(model.removeprefix(HF), name, f"set model to hf: and {needed}")
    if not (folder / name).is_file():
        raise InputError(
            f"There is no {folder / name}. The model must be {needed}. A .bin file is a pickle, which "
            "is never loaded."
        )
    return folder / name


def encoder_checksum(model: str) -> str:
    """It shows that every site, and every later prediction, has the same tokens and layers."""
    content = b"".join(encoder_file(model, name).read_bytes() for name in (CONFIG, TOKENIZER))
    return hashlib.sha256(content).hexdigest()[:16]


def most_tokens(config: Mapping[str, Any]) -> int:
    """RoBERTa's first two positions are no token's."""
    return min(int(config.get("max_position_embeddings") or 2 * MAX_TOKENS) - 2, MAX_TOKENS)


def tokenized(texts: Sequence[str], model: str) -> Weights:
    """Return each text's first tokens, followed by `PADDING`."""
    config, file = (encoder_file(model, name) for name in (CONFIG, TOKENIZER))
    from tokenizers import Tokenizer

    try:
        tokenizer, layers = Tokenizer.from_file(str(file)), json.loads(config.read_bytes())
    except Exception as error:  # tokenizers raises no narrower one
        raise InputError(f"Cannot read the files in {file.parent} ({error}).") from None
    tokenizer.no_padding()
    tokenizer.enable_truncation(most_tokens(layers))
    ids = np.full((len(texts), MAX_TOKENS), PADDING, np.int32)
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        part = [text[:MAX_CHARACTERS] for text in texts[start : start + _TEXTS_AT_ONCE]]
        for row, encoding in enumerate(tokenizer.encode_batch_fast(part), start):
            ids[row, : len(encoding)] = encoding.ids
    return {"ids": ids}
