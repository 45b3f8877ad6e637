"""The optional libraries, and how to install them, wherever this package came from."""

from importlib.util import find_spec

from lipfed_flwr.core.errors import RefusalError, listing

EXTRAS = {
    "dp": {"opacus": ">=1.6,<2", "opendp": ">=0.16,<0.17"},
    "tensorboard": {"tensorboard": ">=2.18"},
    "tune": {"optuna": ">=4"},
    "export": {"onnx": ">=1.17", "onnxruntime": ">=1.20", "onnxscript": ">=0.7.2"},
    "timm": {"timm": ">=1.0.15"},
    "hf": {"transformers": ">=5"},
}
"""As in pyproject.toml. The command names these, since this package may be in no index."""


def require_extra(extra: str, needed_for: str) -> None:
    if lacking := [name for name in EXTRAS[extra] if find_spec(name) is None]:
        wanted = " ".join(f"'{name}{versions}'" for name, versions in EXTRAS[extra].items())
        raise RefusalError(f"{needed_for} needs {listing(lacking)}. Run: pip install {wanted}")
