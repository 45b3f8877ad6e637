"""The default data set: 6,000 training and 1,000 test images of MNIST, shipped in the package.

`sample.json` holds them as text, since Flower's app bundle drops binary files. Its credit and
licence are inside it, and `experiments/make_sample.py` makes it.
"""

import base64
import json
import lzma
from functools import cache
from pathlib import Path

import numpy as np

from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.data.images.examples import DealtImages, Images

SAMPLE_FILE = Path(__file__).with_name("sample.json")


def open_sample(settings: DataSettings, console: Console) -> DealtImages:
    train, test = _decoded("train"), _decoded("test")
    return DealtImages(settings, train, test, [str(digit) for digit in range(10)])


@cache
def _decoded(name: str) -> Images:
    split = json.loads(SAMPLE_FILE.read_text(encoding="utf-8"))[name]
    pixels = np.frombuffer(lzma.decompress(base64.b64decode(split["pixels"])), dtype=np.uint8)
    labels = np.array([int(digit) for digit in split["labels"]])
    return Images.whole(pixels.reshape(-1, 1, 28, 28), labels)
