"""The same work through each contender, in turns. Run it on a quiet machine.

    python -m experiments.benchmarks.speed [--work vgg] [--turns 2] [--only ours,pfl]

The work is FedAvg on MNIST, which must lie in `$LIPFED_DATA_DIR`, with all ten clients scored after
every round. pfl and stock Flower know only the work `lenet`, and pfl must be installed.
"""

import argparse
import os
import struct
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from torch.nn.functional import interpolate

import lipfed_flwr
from experiments.benchmarks.peers.work import TEST, TRAIN, read_mnist
from experiments.common.measuring import LIPFED, add_row, peak_gb, watch
from experiments.common.paths import RESULTS

PEERS = "experiments.benchmarks.peers"
REDUCED = "run --quiet --dataset=mnist --model=lenet --local-epochs=2 --learning-rate=0.03"
FLWR_RUN = [sys.executable, "-m", "experiments.benchmarks.through_flwr"]
CONTENDERS = {
    "ours": [*LIPFED, *REDUCED.split(), "--method=fedavg"],
    "ours-lipfed": [*LIPFED, *REDUCED.split(), "--method=lipfed"],
    "ours-levelup": [*LIPFED, *REDUCED.split(), "--method=levelup"],
    "ours-fresh": [*LIPFED, *REDUCED.split(), "--method=fedavg", "--noise-fresh"],
    "ours-ray": [*LIPFED, *REDUCED.split(), "--method=fedavg", "--engine=ray"],
    "ours-flwr-run": [*FLWR_RUN, *REDUCED.split()[2:], "--method=fedavg"],
    "plain": [sys.executable, "-m", f"{PEERS}.plain_pytorch"],
    "pfl": [sys.executable, "-m", f"{PEERS}.with_pfl"],
    "flower-cached": [sys.executable, "-m", f"{PEERS}.stock_flower"],
    "flower-tutorial": [sys.executable, "-m", f"{PEERS}.stock_flower", "--loader=tutorial"],
    "ours-no-kernels": [*LIPFED, *REDUCED.split(), "--method=fedavg", "--cpu-kernels=false"],
}
WORK = {
    "lenet": "--rounds=15",
    "vgg": "--model=vgg --rounds=8",
    "resnet18": "--model=resnet18 --rounds=3 --local-epochs=1 --batch-size=64",
}
_LARGER_SIDE, _LARGER_IMAGES = 48, {TRAIN: 5120, TEST: 300}


def write_larger_mnist(folder: Path) -> None:
    """Write the first of MNIST's images at 48 pixels, in its own format."""
    (raw := folder / "MNIST/raw").mkdir(parents=True)
    for split, count in _LARGER_IMAGES.items():
        pixels, labels = (part[:count] for part in read_mnist(split, 1))
        images = interpolate(pixels, _LARGER_SIDE, mode="bilinear")[:, 0]
        for name, values in (("images-idx3", images), ("labels-idx1", labels.byte())):
            header = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
            (raw / f"{split}-{name}-ubyte").write_bytes(header + values.numpy().tobytes())


def measure(name: str, command: list[str]) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        is_ours = name.startswith("ours")
        samples = watch([*command, f"--out={folder}"] if is_ours else command, output, every=1)
        output.seek(0)
        printed = output.read().split()
        accuracy = lipfed_flwr.Run(folder).metrics["accuracy"] if is_ours else float(printed[-1])
    return {"seconds": samples[-1][0], "peak_gb": peak_gb(samples), "accuracy": accuracy}


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", choices=WORK, default="lenet")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--rounds", type=int, help="default: the work's own")
    parser.add_argument("--only", default="ours,plain", help=f"of {','.join(CONTENDERS)}")
    parser.add_argument("--csv", type=Path, default=RESULTS / "speed.csv", help="to add rows to")
    options = parser.parse_args(words)
    settings = [*WORK[options.work].split(), "--device=cpu"]
    settings += [f"--rounds={options.rounds}"] if options.rounds else []
    with tempfile.TemporaryDirectory() as folder:
        if options.work == "resnet18":
            write_larger_mnist(Path(folder))
            os.environ["LIPFED_DATA_DIR"] = folder
        for name in options.only.split(",") * options.turns:
            row = measure(name, [*CONTENDERS[name], *settings])
            add_row(options.csv, {"work": options.work, "contender": name, **row})


if __name__ == "__main__":
    main()
