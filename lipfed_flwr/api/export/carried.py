"""What goes into an export beside the model: its facts, the script, and the code that this imports."""

import ast
import json
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from lipfed_flwr.api.serving import Served, Serving
from lipfed_flwr.config.sections import TableSettings
from lipfed_flwr.core.version import __version__

_PACKAGE, _ROOT = "lipfed_flwr", Path(__file__).parents[2]
_CARRIED_AS = "lipfed_reader"  # so that an installed release can never stand in for it
_NEEDED = ("chardet", "numpy", "onnxruntime", "pandas", "pillow", "pyarrow", "pydantic")
_NEEDED_FOR_WORKBOOKS = ("python-calamine",)


def carried_files(models: Serving, served: list[Served]) -> dict[str, str]:
    """Return each file's text, by its path. `served` has the global model first, if there is one."""
    files = {"model.json": json.dumps(_facts(models, served), indent=1, allow_nan=False)}
    needed = [*_NEEDED, *_NEEDED_FOR_WORKBOOKS]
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


def _facts(models: Serving, served: list[Served]) -> dict[str, Any]:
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
