"""Make the embedded `sample` data set: the first 600 training and 100 test images of each digit.

python -m experiments.make_sample DATA_DIR
"""

import argparse
import base64
import json
import lzma
from collections.abc import Sequence

import numpy as np
from torchvision.datasets import MNIST

from lipfed_flwr.data.datasets.sample import SAMPLE_FILE


def encode(data_dir: str, train: bool, per_digit: int) -> dict[str, str]:
    mnist = MNIST(data_dir, train=train)
    labels = mnist.targets.numpy()
    rows = np.concatenate([np.flatnonzero(labels == digit)[:per_digit] for digit in range(10)])
    pixels = lzma.compress(mnist.data.numpy()[rows].tobytes())
    return {"labels": "".join(map(str, labels[rows])), "pixels": base64.b64encode(pixels).decode()}


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", help="the folder that holds MNIST/raw")
    options = parser.parse_args(words)

    sample = {
        "credit": "A subset of the MNIST database by Yann LeCun, Corinna Cortes and "
        "Christopher J. C. Burges. The images are unchanged.",
        "licence": "CC BY-SA 3.0, https://creativecommons.org/licenses/by-sa/3.0/",
        "encoding": "labels: one digit per image. pixels: base64 of xz of 28 x 28 bytes per image.",
        "train": encode(options.data_dir, True, 600),
        "test": encode(options.data_dir, False, 100),
    }
    SAMPLE_FILE.write_text(json.dumps(sample, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
