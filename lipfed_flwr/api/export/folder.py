"""`lipfed_flwr.export`: a folder that predicts with neither PyTorch nor this package."""

import ast
import json
import os
import shlex
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from lipfed_flwr.api.export.graph import to_onnx
from lipfed_flwr.api.predict import Predictor, Served
from lipfed_flwr.api.results import Run, SavedSiteModel, load_model
from lipfed_flwr.config.catalog import HF
from lipfed_flwr.config.sections import TableSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.extras import require_extra
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.version import __version__
from lipfed_flwr.data.loading import refuse_new_inputs
from lipfed_flwr.training.weights import Linear, with_weights

_UNFINISHED = ".unfinished-export"
_NEEDED = ("chardet", "numpy", "onnxruntime", "pandas", "pillow", "pyarrow", "pydantic")
_PACKAGE, _ROOT = "lipfed_flwr", Path(__file__).parents[2]
_CARRIED_AS = "lipfed_reader"  # so that an installed release can never stand in for it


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
    run = load_model(run)
    require_extra("export", "Exporting")
    if (model := run.settings["model"]).startswith(HF):
        raise InputError(
            f"{model} cannot be exported, since it needs its tokenizer. `lipfed predict` works with it."
        )
    _check_is_free(folder)
    refuse_new_inputs(run.settings["dataset"])
    models = run._predictor(console)
    served = [*filter(None, [models.shared]), *(load() for load in models.own.values())]
    networks = [
        with_weights(run._untrained({}), model.weights) if isinstance(model, Linear) else model
        for model, _ in served
    ]
    graph, difference = to_onnx(networks, run.task.input_shape)
    _write(folder, {"model.onnx": graph, **carried_files(models, served)})
    if models.at_nodes:
        console.warn(
            "This is the global model alone. For a site's own, export the file "
            "site-model.safetensors at its node."
        )
    console.say(f"On random inputs, ONNX and PyTorch differ by {difference:.0e} in a probability.")
    console.say(f"To predict: python {shlex.quote(str(folder / 'predict.py'))} INPUT")
    return folder


def _write(folder: Path, files: dict[str, Any]) -> None:
    """While the mark is there the folder counts as free, so that a killed export can run again."""
    _check_is_free(folder)  # converting took a while
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        (folder / _UNFINISHED).touch()
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, content)
        (folder / _UNFINISHED).unlink()
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror}. Choose another out.") from None


def _check_is_free(folder: Path) -> None:
    is_used = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
    if is_used and not (folder / _UNFINISHED).exists():
        raise InputError(f"{folder} is in use. Set out to a new or empty folder.")


def carried_files(models: Predictor, served: list[Served]) -> dict[str, str]:
    """Return each file's text, by its path. `served` has the global model first, if there is one."""
    files = {"model.json": json.dumps(_facts(models, served), indent=1, allow_nan=False)}
    needed = [*_NEEDED, "python-calamine"]  # which reads workbooks
    needed += ["scipy"] if models.task.text else []
    needed += ["soundfile"] if models.settings.dataset == "audio" else []
    files["requirements.txt"] = "".join(f"{name}>={metadata.version(name)}\n" for name in needed)
    left = [(_ROOT / "api" / "export" / "script.py", "predict.py")]
    for file, name in left:
        if name not in files:
            files[name] = (code := file.read_text("utf-8")).replace(_PACKAGE, _CARRIED_AS)
            paths = (path.relative_to(_ROOT).as_posix() for path in _imported_by(code))
            left += ((_ROOT / path, f"{_CARRIED_AS}/{path}") for path in paths)
    return files


def _imported_by(code: str) -> Iterator[Path]:
    for node in ast.parse(code).body:
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith(f"{_PACKAGE}."):
            place = _ROOT.joinpath(*str(node.module).split(".")[1:])
            modules = [place / each.name for each in node.names] if place.is_dir() else [place]
            yield from (module.with_suffix(".py") for module in modules)


def _facts(models: Predictor, served: list[Served]) -> dict[str, Any]:
    rules = [
        {
            "weights": number,
            "offsets": None if rule.offsets is None else rule.offsets.tolist(),
            "threshold": rule.threshold,
        }
        for number, (_, rule) in enumerate(served)
    ]
    reading = {*TableSettings.model_fields, "dataset"} - {"schema_file", "sheet", "accept"}
    return {
        "exported_by": f"lipfed-flwr {__version__}",
        "labels": models.task.labels,
        "positive": models.positive,
        "input_shape": models.task.input_shape,
        "global": rules.pop(0) if models.shared else None,
        "sites": dict(zip(models.own, rules, strict=True)),
        "at_nodes": list(models.at_nodes),
        "usual_site": models.usual_site,
        "task": models.task.model_dump(mode="json", exclude={"turns"}),
        "settings": models.settings.model_dump(include=reading),
    }
