"""The GPU tests and the GPU benchmark, within eight minutes. It needs no Ray and no download.

    python -m experiments.benchmarks.gpu [--out runs/gpu.json]
    python -m experiments.benchmarks.gpu --device cpu --share 0.02 --rounds 2 --turns 1  # rehearses

The work is that of `speed.py`, on the built-in sample repeated ten times, which is MNIST's size.
Each copy gets noise of its own. The file is written again after every run.
"""

import argparse
import base64
import json
import lzma
import os
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

import lipfed_flwr
from experiments.benchmarks import speed
from experiments.common.paths import CHECKOUT
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.data.datasets.sample import SAMPLE_FILE
from lipfed_flwr.engines.ray.processes import end_process_tree
from lipfed_flwr.training.device import choose_device, describe_device

ROUNDS = 15
SECONDS = 450  # leaves half a minute for this program's own start and end
LIMIT_OF_ONE = 1 / 3  # of the whole time, so that a program that hangs leaves some for the others
TESTS = [sys.executable, "-m", "pytest", "-v", "-m", "gpu", "tests/training/test_gpu.py"]
CONTENDERS = {
    "ours": [*speed.CONTENDERS["ours"], "--engine=local"],
    "plain": [*speed.CONTENDERS["plain"], "--processes=1"],
    "plain-per-core": speed.CONTENDERS["plain"],
    "ours-lipfed": [*speed.CONTENDERS["ours-lipfed"], "--engine=local"],
    "ours-fresh": [*speed.CONTENDERS["ours-fresh"], "--engine=local"],
}

Figures = dict[str, Any]


def write_as_mnist(folder: Path, share: float) -> None:
    (raw := folder / "MNIST/raw").mkdir(parents=True)
    sample = json.loads(SAMPLE_FILE.read_text("utf-8"))
    for split, name, size in (("train", "train", 60_000), ("test", "t10k", 10_000)):
        pixels = np.frombuffer(lzma.decompress(base64.b64decode(sample[split]["pixels"])), np.uint8)
        labels = np.array([int(digit) for digit in sample[split]["labels"]], np.uint8)
        rows = np.random.default_rng(0).permutation(size)[: round(share * size)] % len(labels)
        for file, array in (
            ("images-idx3", pixels.reshape(-1, 28, 28)[rows]),
            ("labels-idx1", labels[rows]),
        ):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (raw / f"{name}-{file}-ubyte").write_bytes(header + array.tobytes())


def run_within(seconds: float, command: Sequence[str], data: Path) -> tuple[str | None, str]:
    """Return why the command failed, or None, and what it printed. None of its processes is left."""
    environment = os.environ | {"LIPFED_DATA_DIR": str(data), "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command,
            cwd=CHECKOUT,
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            failure = f"exit code {code}" if (code := process.wait(seconds)) else None
        except subprocess.TimeoutExpired:
            failure = f"stopped after {seconds:.0f} s"
        finally:
            if process.returncode != 0:
                end_process_tree(process.pid)
        output.seek(0)
        return failure, output.read()


def measure(name: str, options: argparse.Namespace, data: Path, seconds: float) -> Figures:
    command = [*CONTENDERS[name], f"--device={options.device}", f"--rounds={options.rounds}"]
    with tempfile.TemporaryDirectory() as out:
        is_ours, start = name.startswith("ours"), time.monotonic()
        failure, printed = run_within(
            seconds, [*command, f"--out={out}"] if is_ours else command, data
        )
        taken = round(time.monotonic() - start, 2)
        if failure:
            return {"contender": name, "failure": failure, "printed": printed[-2000:]}
        if is_ours:
            accuracy = lipfed_flwr.Run(out).metrics["accuracy"]
        else:
            accuracy = float(printed.rpartition("accuracy")[2].split()[0])
    return {"contender": name, "seconds": taken, "accuracy": round(accuracy, 4)}


def summary_of(runs: list[Figures]) -> Figures:
    """Our time is held against the faster of the two plain loops."""
    medians = {}
    for name in CONTENDERS:
        if own := [run for run in runs if run["contender"] == name and "seconds" in run]:
            medians[name] = {key: median(r[key] for r in own) for key in ("seconds", "accuracy")}
            medians[name]["turns"] = len(own)
    seconds = {name: each["seconds"] for name, each in medians.items()}
    plain = min(seconds.keys() & {"plain", "plain-per-core"}, key=seconds.get, default=None)
    ratios = {
        f"{one} / {other}": seconds[one] / seconds[other]
        for one, other in (("ours", plain), ("ours-lipfed", "ours"), ("ours-fresh", "ours"))
        if one in seconds and other in seconds
    }
    rounded = {name: round(ratio, 3) for name, ratio in ratios.items()}
    return {"medians": medians, "ratios": rounded}


def show(figures: Figures) -> None:
    print(f"\n{figures['device']}, medians:")
    for name, each in figures["medians"].items():
        print("{:17}{seconds:7.1f} s  accuracy {accuracy:.2%}  {turns} turns".format(name, **each))
    for name, ratio in figures["ratios"].items():
        print(f"{name}: {ratio:.2f}")
    print(f"Tests: {figures['tests']['failure'] or figures['tests']['printed'][-1].strip('= ')}")


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--share", type=float, default=1.0, help="fraction of MNIST's size")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--turns", type=int, default=5, help="at most, as time allows")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the limit for it all")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu.json"))
    options = parser.parse_args(words)
    if not (0.01 <= options.share <= 1 and min(options.rounds, options.turns, options.seconds) > 0):
        parser.error("--share must be from 0.01 to 1, and the other numbers above 0")
    deadline = time.monotonic() + options.seconds
    try:
        device = describe_device(choose_device(options.device))
    except lipfed_flwr.InputError as error:
        sys.exit(f"Nothing was measured: {error}")

    runs: list[Figures] = []
    figures = {"device": device, "torch": torch.__version__, "cores": len(os.sched_getaffinity(0))}
    figures |= {"share": options.share, "rounds": options.rounds, "runs": runs}
    options.out.parent.mkdir(parents=True, exist_ok=True)

    def save() -> None:
        figures.update(summary_of(runs))
        write_atomically(options.out, json.dumps(figures, indent=2).encode())

    def allowed() -> float:
        return max(0, min(deadline - time.monotonic(), LIMIT_OF_ONE * options.seconds))

    save()
    with tempfile.TemporaryDirectory() as folder:
        write_as_mnist(data := Path(folder), options.share)
        # The tests go first. They also bring CUDA's libraries into the file cache, for all alike.
        failure, printed = run_within(allowed(), TESTS, data)
        print(printed, flush=True)
        figures["tests"] = {"failure": failure, "printed": printed.splitlines()}
        save()
        names = list(CONTENDERS)
        for turn in range(1, options.turns + 1):
            for name in names:
                runs.append({"turn": turn} | measure(name, options, data, allowed()))
                print(runs[-1], flush=True)
                save()
            finished = [run for run in runs if run["turn"] == turn and "seconds" in run]
            names = [run["contender"] for run in finished]
            if time.monotonic() + 1.2 * sum(run["seconds"] for run in finished) > deadline:
                break
    show(figures)
    print(f"The figures are in {options.out}")
    if failure or any("failure" in run for run in runs):
        sys.exit("A test or a run failed. That file has what it printed.")


if __name__ == "__main__":
    main()
