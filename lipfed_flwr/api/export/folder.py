"""`lipfed_flwr.export`: a folder that predicts with neither PyTorch nor this package."""

import os
import shlex
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from lipfed_flwr.api.export.carried import carried_files
from lipfed_flwr.api.export.graph import to_onnx
from lipfed_flwr.api.results import Run, SavedSiteModel, load_model
from lipfed_flwr.config.catalog import HF
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, listing
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.data.loading import refuse_new_inputs
from lipfed_flwr.training.linear import Linear
from lipfed_flwr.training.models import build_model
from lipfed_flwr.training.weights import with_weights

_LIBRARIES = ("onnx", "onnxruntime", "onnxscript")
_UNFINISHED = ".unfinished-export"


def export(
    run: Run | SavedSiteModel | str | os.PathLike[str],
    /,
    *,
    out: str | os.PathLike[str],
    quiet: bool = False,
) -> Path:
    """Write a run's models as `model.onnx`, with `model.json` and the script `predict.py`.

    `python predict.py INPUT` then prints what `lipfed predict` prints. Each model is first checked
    against PyTorch, on random inputs.

    Args:
        run: A completed run or a site's model, or its folder or file.
        out: A new or empty folder.
        quiet: Print nothing.

    Returns:
        That folder.

    Raises:
        InputError: The run or `out` cannot be used, the model cannot be exported, or the extra
            `export` is not installed.

    Example:
        lipfed_flwr.export("runs/heart", out="heart-model")
    """
    folder, console = Path(out).expanduser().absolute(), Console.for_user(quiet)
    run = run if isinstance(run, Run | SavedSiteModel) else load_model(run)
    if lacking := [name for name in _LIBRARIES if find_spec(name) is None]:
        raise InputError(
            f"Exporting needs {listing(lacking)}. In a checkout, run: pip install '.[export]'"
        )
    if (model := run.settings["model"]).startswith(HF):
        raise InputError(
            f"{model} cannot be exported, since it needs its tokenizer. `lipfed predict` works with it."
        )
    _check_is_free(folder)
    refuse_new_inputs(run.settings["dataset"])
    models = run._models(None)
    served = [*filter(None, [models.shared]), *map(models.load, models.own.values())]
    networks = [
        with_weights(build_model(models.settings, run.task), m.weights)
        if isinstance(m, Linear)
        else m
        for m, _ in served
    ]
    graph, difference = to_onnx(networks, run.task.input_shape)

    _check_is_free(folder)  # converting takes a while
    try:
        _write(folder, {"model.onnx": graph, **carried_files(models, served)})
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another out."
        ) from None
    if models.at_nodes:
        console.warn(
            "This is the global model alone. For a site's own, export the file "
            "site-model.safetensors at its node."
        )
    console.say(f"On random inputs, ONNX and PyTorch differ by {difference:.0e} in a probability.")
    console.say(f"To predict: python {shlex.quote(str(folder / 'predict.py'))} INPUT")
    return folder


def _write(folder: Path, files: Mapping[str, bytes | str]) -> None:
    """While the mark is there the folder counts as free, so that a killed export can run again."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    (folder / _UNFINISHED).touch()
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / name, content)
    (folder / _UNFINISHED).unlink()


def _check_is_free(folder: Path) -> None:
    if (folder / _UNFINISHED).exists():
        return
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use. Set out to a new or empty folder.")
