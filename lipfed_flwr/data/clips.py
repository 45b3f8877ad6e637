"""A clip as a small grey picture of its log-mel bands over time.

Bands are placed in hertz and frames in seconds, so no clip is resampled. Stored models depend on every
step here.
"""

from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from lipfed_flwr.core.types import Floats

SIDE, MAX_SECONDS = 32, 30
"""A picture has this many bands, and this many stretches of time."""
_LOWEST_HZ, _HIGHEST_HZ = 50, 8000
_FRAME_SECONDS, _HOP_SECONDS = 0.032, 0.01
_SILENCE_DB, _RANGE_DB = 35, 60
_RATES = range(1000, 400_000)


def read_clip(path: Path) -> tuple[NDArray[np.uint8], bytes, bool] | None:
    """Return the picture, what identical clips share, and whether the clip was cut short.

    A file that is broken, empty or silent gives None.
    """
    import soundfile

    try:
        with path.open("rb") as raw, soundfile.SoundFile(raw) as file:
            if (rate := file.samplerate) not in _RATES:
                return None
            samples = file.read(MAX_SECONDS * rate, "float32", always_2d=True)
            is_cut = len(file.read(1)) > 0
    except (OSError, soundfile.SoundFileError):
        return None
    sound = samples.mean(axis=1, dtype=np.float64)
    if not (len(sound) and np.isfinite(sound).all() and np.ptp(sound) > 0):
        return None
    return log_mel(sound, rate), sound.tobytes(), is_cut


def log_mel(sound: Floats, rate: int) -> NDArray[np.uint8]:
    """Return (1, band, time). The silence at both ends is cut off, and the loudest cell is white."""
    size, hop = round(_FRAME_SECONDS * rate), round(_HOP_SECONDS * rate)
    frames = sliding_window_view(np.pad(sound - sound.mean(), (size // 2, size)), size)[::hop]
    power = np.square(abs(np.fft.rfft(frames * np.hanning(size)))) @ _bands(size, rate)
    loudness = power.sum(axis=1)
    heard = np.flatnonzero(loudness >= loudness.max() * 10 ** (-_SILENCE_DB / 10))
    power = power[heard[0] : heard[-1] + 1]
    centres = (np.arange(SIDE) + 0.5) * len(power) / SIDE - 0.5
    distances = abs(np.arange(len(power)) - centres[:, None]) / max(len(power) / SIDE, 1)
    shares = (1 - distances).clip(min=0)
    power = shares @ power / shares.sum(axis=1, keepdims=True) + np.finfo(float).tiny
    levels = 1 + 10 * np.log10(power.T / power.max()) / _RANGE_DB
    return np.asarray((255 * levels.clip(min=0)).round(), np.uint8)[None]


@lru_cache(maxsize=16)
def _bands(size: int, rate: int) -> Floats:
    """Return each frequency's weight in each band: triangles that are evenly spaced in mel."""
    mels = np.log1p(np.fft.rfftfreq(size, 1 / rate) / 700)
    edges = np.linspace(np.log1p(_LOWEST_HZ / 700), np.log1p(_HIGHEST_HZ / 700), SIDE + 2)
    weights: Floats = 1 - abs(mels[:, None] - edges[1:-1]) / (edges[1] - edges[0])
    return weights.clip(min=0)
