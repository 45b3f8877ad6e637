"""Names for the arrays that pass between the layers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Marks = NDArray[np.bool_]
Indices = NDArray[np.int64]
Floats = NDArray[np.float64]
Scalar = bool | bytes | float | int | str

Arrays = Sequence[NDArray[Any]]
"""A model as Flower passes it: the arrays of its state dict, in order."""
Weights = dict[str, NDArray[Any]]
"""NumPy arrays by name: a model's state dict, or what a method keeps between rounds."""
Payload = dict[str, Any]
"""Numbers, text and NumPy arrays, by name."""
