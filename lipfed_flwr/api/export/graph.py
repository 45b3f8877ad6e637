"""All of a run's models as one ONNX graph, checked against PyTorch."""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from lipfed_flwr.api.export.script import logits_of, open_model
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.site_model import softmax

TOLERANCE = 1e-4
MAX_BYTES = 2 * 10**9  # what one ONNX file can hold
_WAY_OUT = "`lipfed predict` still works with it."


class _Chooser(nn.Module):
    """Runs the model with the number `weights`. What all models have alike is held once."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        super().__init__()
        self.model = models[0]
        first, *_ = states = [dict(chain(m.named_parameters(), m.named_buffers())) for m in models]
        self.names = [n for n in first if not all(torch.equal(first[n], s[n]) for s in states)]
        for place, name in enumerate(self.names):
            self.register_buffer(f"sites_{place}", torch.stack([s[name].detach() for s in states]))

    def forward(self, features: Tensor, weights: Tensor | None = None) -> Tensor:
        if weights is None:
            return self.model(features)  # type: ignore[no-any-return]
        stacks = zip(self.names, self.buffers(recurse=False), strict=True)
        own = {name: stack.index_select(0, weights)[0] for name, stack in stacks}
        return torch.func.functional_call(self.model, own, features)  # type: ignore[no-any-return]


def to_onnx(models: Sequence[nn.Module], input_shape: tuple[int, ...]) -> tuple[bytes, float]:
    """Return the file's content, and the largest difference from PyTorch in a probability.

    The graph takes a batch of `features` and, if the models differ, the number of one as `weights`.
    The C kernel stands aside by itself while PyTorch traces a model.
    """
    chooser = _Chooser(models).eval()
    if (size := sum(value.nbytes for value in chooser.state_dict().values())) > MAX_BYTES:
        raise InputError(
            f"The weights of all sites take {size / 1e9:.1f} GB, and the limit is "
            f"{MAX_BYTES // 10**9} GB. {_WAY_OUT}"
        )
    # Pixels lie in [0, 1], and a table's features are standardised.
    draw = torch.rand if len(input_shape) == 3 else torch.randn
    features = draw(8, *input_shape, generator=torch.Generator().manual_seed(0))
    try:
        with _silence():
            content = _convert(chooser, features[:3])
            session = open_model(content)
            found = [
                [logits_of(session, number, part.numpy()) for part in (features[:1], features[1:])]
                for number in range(len(models))
            ]
    except Exception as error:  # the exporter, the runtime and a user's code each have their own
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise InputError(
            f"This model cannot be exported to ONNX ({cause}). Its forward must take a batch of any "
            f"size, use PyTorch's own operations, and not branch on a tensor's values. {_WAY_OUT}"
        ) from error

    largest = 0.0
    for model, parts in zip(models, found, strict=True):
        with torch.no_grad():
            expected, logits = model(features).double().numpy(), np.concatenate(parts)
        difference = float(abs(softmax(logits) - softmax(expected)).max())
        # Probabilities near 0 and 1 would hide a wrong logit.
        allowed = TOLERANCE * (1 + abs(expected).max())
        if not (difference <= TOLERANCE and abs(logits - expected).max() <= allowed):
            raise InputError(
                "This model cannot be exported to ONNX: there it gives other results than in "
                f"PyTorch, as a model does that is random in eval mode. {_WAY_OUT}"
            )
        largest = max(largest, difference)
    return content, largest


def _convert(chooser: _Chooser, features: Tensor) -> bytes:
    inputs = {"features": features}
    if chooser.names:
        inputs["weights"] = torch.zeros(1, dtype=torch.int64)
    shapes = ({0: torch.export.Dim("batch")}, None)[: len(inputs)]
    traced = torch.export.export(chooser, (*inputs.values(),), dynamic_shapes=shapes, strict=False)
    program = torch.onnx.export(
        traced, dynamo=True, input_names=list(inputs), output_names=["logits"], verbose=False
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    return bytes(program.model_proto.SerializeToString())


@contextmanager
def _silence() -> Iterator[None]:
    """The exporter prints pages of notes for PyTorch's developers."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(before)
