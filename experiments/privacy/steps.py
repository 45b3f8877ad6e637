"""A private step beside Opacus's: its CPU time, and the error of each example's gradient.

Both take Poisson batches from tensors in memory, and plain SGD steps, on one thread. Opacus runs in
both of its modes, and the faster one counts. A frozen backbone's features are stored for both.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from opacus import PrivacyEngine
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from experiments.common.paths import RESULTS
from lipfed_flwr import Batch, Task, Turn
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.training.backbone import HEAD, Backbone, head_with
from lipfed_flwr.training.models import build_model
from lipfed_flwr.training.prepared import DenseExamples
from lipfed_flwr.training.private.steps import Mechanism, PrivateSteps
from lipfed_flwr.training.weights import get_weights

FROZEN = "timm:resnet18.a1_in1k"
# The input's shape and the number of labels: those of ACS Income, MNIST and `digits`.
MODELS = {
    "logistic": ((800,), 2),
    "mlp": ((800,), 2),
    FROZEN: ((3, 64, 64), 10),
    "lenet": ((1, 28, 28), 10),
    "vgg": ((1, 28, 28), 10),
}
BATCH_SIZE, ROWS, KEY = 128, 1024, bytes(32)


def turn_for(model: str, folder: Path) -> Turn:
    shape, labels = MODELS[model]
    plain = {"momentum": 0, "weight_decay": 0, "data_dir": folder}
    settings = resolve_settings(plain | {"model": model, "freeze_backbone": model == FROZEN})
    names = list(map(str, range(labels)))
    task = Task(clients=["a"], labels=names, groups=names, input_shape=shape)
    torch.manual_seed(0)
    truth, network = torch.arange(ROWS) % labels, build_model(settings, task)
    examples = DenseExamples.of(Batch(torch.rand(ROWS, *shape), truth, truth))
    if model != FROZEN:
        return Turn(settings, task, 0, 1, network, examples)
    backbone = Backbone(weights := get_weights(network), settings, task, torch.device("cpu"))
    head = head_with(*(weights[name] for name in HEAD))
    return Turn(settings, task, 0, 1, head, backbone.encoded(examples))


def plain_form(turn: Turn) -> tuple[nn.Module, Batch]:
    """Return the part that trains, with the contiguous weights that Opacus needs, and its inputs."""
    whole = turn.examples.batch(np.arange(ROWS))
    return nn.Sequential(*deepcopy(turn.model)).to(memory_format=torch.contiguous_format), whole


def gradient_error(turn: Turn, examples: int = 32) -> float:
    """Return the largest distance from a backward pass on one example, relative to its length."""
    model, whole = plain_form(turn)
    private = PrivateSteps(Mechanism(0, 1, 1, 1, 1), turn, [], KEY)
    found, errors = private.gradients(next(private.batches())), []
    for row, only in enumerate(torch.eye(ROWS)[:examples]):
        loss = cross_entropy(model(whole.features[[row]]), whole.labels[[row]])
        wanted = torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*model.parameters()])])
        errors.append(
            (torch.cat([each.sum(only) for each in found]) - wanted).norm() / wanted.norm()
        )
    return float(max(errors))


def ours(turn: Turn, steps: int) -> None:
    mechanism = Mechanism(1.0, BATCH_SIZE / ROWS, BATCH_SIZE, steps, rounds=1)
    PrivateSteps(mechanism, turn, [], KEY).take_steps()


def with_opacus(turn: Turn, mode: str) -> Callable[[int], None]:
    """Its own loader, which fetches one row at a time, is left out."""
    model, whole = plain_form(turn)
    criterion: Callable[[Tensor, Tensor], Tensor] = nn.CrossEntropyLoss()
    model, optimizer, *rest = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.01),
        criterion=criterion,
        data_loader=DataLoader(TensorDataset(whole.labels), BATCH_SIZE),
        noise_multiplier=1.0,
        max_grad_norm=2.0,
        grad_sample_mode=mode,
    )
    criterion = rest[0] if mode == "ghost" else criterion

    def train(steps: int) -> None:
        for _ in range(steps):
            rows = (torch.rand(ROWS) < BATCH_SIZE / ROWS).nonzero()[:, 0]
            optimizer.zero_grad()
            logits = model(whole.features.index_select(0, rows))
            criterion(logits, whole.labels[rows]).backward()
            optimizer.step()

    return train


def milliseconds(ways: dict[str, Callable[[int], None]], seconds: float) -> pd.Series:
    """Return the medians of nine timings in turn, which take about `seconds` each."""

    def timed(name: str, steps: int) -> float:
        start = time.process_time()
        ways[name](steps)
        return (time.process_time() - start) / steps

    steps = {name: max(2, int(seconds / min(timed(name, 3), timed(name, 3)))) for name in ways}
    return 1000 * pd.DataFrame({n: timed(n, steps[n]) for n in ways} for _ in range(9)).median()


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--seconds", type=float, default=0.2)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--data-dir", type=Path, help="where the frozen features are stored")
    options, rows = parser.parse_args(words), []
    torch.set_num_threads(1)
    for model in options.models:
        turn = turn_for(model, options.data_dir)
        row = {"model": model, "gradient_error": gradient_error(turn)}
        with warnings.catch_warnings(action="ignore"):
            ways = {f"opacus_{mode}_ms": with_opacus(turn, mode) for mode in ("hooks", "ghost")}
            times = milliseconds(ways | {"ours_ms": partial(ours, turn)}, options.seconds)
        rows.append(row | dict(times) | {"ratio": times["ours_ms"] / times[[*ways]].min()})
    print((table := pd.DataFrame(rows)).to_string())
    table.to_csv(options.results / "privacy-steps.csv", index=False, float_format="%.3g")


if __name__ == "__main__":
    main()
