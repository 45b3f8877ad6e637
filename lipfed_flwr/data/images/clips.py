"""All of a run's clips as grey images, read once."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.problems import Problems
from lipfed_flwr.core.types import Weights
from lipfed_flwr.data.clips import MAX_SECONDS, SIDE, read_clip
from lipfed_flwr.data.features import encoded_once
from lipfed_flwr.data.images.decoding import Decoded, fingerprint

_CACHE_VERSION = 1


def decode_clips(
    files: Sequence[Path], settings: DataSettings, console: Console, problems: Problems
) -> Decoded:
    def encode() -> Weights:
        pixels = np.zeros((len(files), 1, SIDE, SIDE), np.uint8)
        identity, is_cut = np.zeros(len(files), np.int64), np.zeros(len(files), bool)
        for row, file in enumerate(console.progress(files, "Reading clips")):
            if clip := read_clip(file):
                pixels[row], identity[row], is_cut[row] = clip
        return {"pixels": pixels, "identity": identity, "is_cut": is_cut}

    versions = (ascii(fingerprint(file)).encode() for file in files)
    clips = encoded_once(settings, ("log-mel", _CACHE_VERSION), versions, encode)
    for row in np.flatnonzero(clips["is_cut"]):
        problems.add("long-clip", files[int(row)], most=str(MAX_SECONDS))
    no_ranges = np.full((len(files), 2), np.nan)
    return Decoded(clips["pixels"], clips["identity"], np.ones(len(files), bool), no_ranges)
