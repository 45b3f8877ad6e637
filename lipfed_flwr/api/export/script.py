"""Apply an exported model to a table, an image or clip, or a folder of them, and print CSV.

    pip install -r requirements.txt
    python predict.py INPUT

It reads the input with the very code of `lipfed predict`, which lies in the folder beside it.
"""

import json
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.api.predict import Predictor, Served
from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.flags import Parser
from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.console import Console, print_line
from lipfed_flwr.core.site_model import SiteModel
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.text import frame_text


def open_model(model: Path | bytes) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or ONNX Runtime reports its use to Microsoft
    import onnxruntime

    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def logits_of(session: Any, weights: int, features: NDArray[np.float32]) -> NDArray[Any]:
    dense = features if isinstance(features, np.ndarray) else features.toarray()
    inputs = {"features": dense, "weights": np.array([weights], np.int64)}
    [logits] = session.run(None, {i.name: inputs[i.name] for i in session.get_inputs()})
    return np.asarray(logits, np.float64)


def _served(stored: dict[str, Any]) -> Served:
    """A model is its number in the graph."""
    offsets = stored["offsets"] and np.array(stored["offsets"])
    return stored["weights"], SiteModel(offsets=offsets, threshold=stored["threshold"])


def _predictor(
    folder: Path, console: Console, site: str | None = None, **changes: Any
) -> Predictor:
    facts = json.loads((folder / "model.json").read_bytes())
    return Predictor(
        DataSettings(**facts["settings"]).changed(**changes),
        Task(**facts["task"]),
        facts["positive"],
        console,
        partial(logits_of, open_model(folder / "model.onnx")),
        facts["global"] and _served(facts["global"]),
        {name: partial(_served, stored) for name, stored in facts["sites"].items()},
        facts["at_nodes"],
        facts["usual_site"],
        site,
    )


def main(argv: list[str] | None = None) -> int:
    parser = Parser(description="Apply the model, and print CSV.")
    parser.add_prediction_flags()
    console = Console(lambda line: print_line(line, sys.stderr))
    try:
        given = vars(parser.parse_args(argv))
        source, keep = given.pop("source"), split_list(given.pop("keep", None))
        table = _predictor(Path(__file__).parent, console, **given).predict(source, keep)
    except (ValueError, OSError) as error:  # an InputError is a ValueError
        console.say(f"Error: {error}")
        return 2
    print_line(frame_text(table.round(6)).removesuffix("\n"))
    return 0


if __name__ == "__main__":
    sys.exit(main())
