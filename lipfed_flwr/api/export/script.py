"""Apply an exported model to a table, an image or clip, or a folder of them, and print CSV.

    pip install -r requirements.txt
    python predict.py INPUT

It reads the input with the very code of `lipfed predict`, which lies in the folder beside it.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lipfed_flwr.api.predict import predict
from lipfed_flwr.api.serving import Served, Serving
from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.flags import Parser, add_prediction_flags
from lipfed_flwr.config.sections import DataSettings
from lipfed_flwr.core.console import Console, print_line
from lipfed_flwr.core.site_model import SiteModel
from lipfed_flwr.core.task import Task
from lipfed_flwr.core.text import frame_text


def open_model(model: Path | bytes) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or ONNX Runtime reports its use to Microsoft
    import onnxruntime

    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def logits_of(session: Any, features: NDArray[np.float32], weights: int) -> NDArray[Any]:
    dense = features if isinstance(features, np.ndarray) else features.toarray()
    inputs = {"features": dense, "weights": np.array([weights], np.int64)}
    [logits] = session.run(None, {i.name: inputs[i.name] for i in session.get_inputs()})
    return np.asarray(logits, np.float64)


class OnnxModels(Serving):
    """A model is its number in the graph."""

    def __init__(self, folder: Path, site: str | None) -> None:
        facts = json.loads((folder / "model.json").read_bytes())
        self._session = open_model(folder / "model.onnx")
        super().__init__(
            DataSettings(**facts["settings"]),
            Task(**facts["task"]),
            facts["positive"],
            facts["global"] and self.load(facts["global"]),
            facts["sites"],
            facts["at_nodes"],
            site,
            facts["usual_site"],
        )

    def load(self, stored: dict[str, Any]) -> Served:
        offsets = stored["offsets"] and np.array(stored["offsets"])
        return stored["weights"], SiteModel(offsets=offsets, threshold=stored["threshold"])

    def logits(self, model: int, features: NDArray[np.float32]) -> NDArray[Any]:
        return logits_of(self._session, features, model)


def main(argv: list[str] | None = None) -> int:
    add_prediction_flags(parser := Parser(description="Apply the model, and print CSV."))
    console = Console(lambda line: print_line(line, sys.stderr))
    try:
        given = vars(parser.parse_args(argv))
        source, keep = given.pop("source"), split_list(given.pop("keep", None))
        models = OnnxModels(Path(__file__).parent, given.pop("site", None))
        table = predict(
            models, models.task, models.settings.changed(**given), source, console, keep
        )
    except (ValueError, OSError) as error:  # an InputError is a ValueError
        console.say(f"Error: {error}")
        return 2
    print_line(frame_text(table.round(6)).removesuffix("\n"))
    return 0


if __name__ == "__main__":
    sys.exit(main())
