"""From the name of a method, model or data source to its code, ours or the user's."""

import importlib
import inspect
import os
import re
import sys
import zlib
from collections.abc import Iterable
from functools import partial
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from lipfed_flwr.config import catalog
from lipfed_flwr.core.errors import InputError, RefusalError, suggestion

MAIN = "__main__:"
_IMPORT_STRING = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")
_OUR_BASELINES = "lipfed_flwr_baselines"
_OUR_METHODS = {*catalog.METHODS.values(), *catalog.DECLARATIONS.values()}

_given: dict[str, Any] = {}  # objects that were passed to us and that no module holds
_user_modules: set[str] = set()
_added_folders: set[str] = set()
_allowed: set[str] | None = None  # at a site, all that a run may name


def import_string(name: str, built_in: dict[str, str], what: str) -> str:
    """Return `package.module:Name` for a built-in name or for the user's own."""
    if name in built_in or _IMPORT_STRING.fullmatch(name):
        return built_in.get(name, name)
    raise InputError(
        f"Unknown {what} '{name}'. {suggestion(name, built_in)} "
        f"A {what} of your own is written package.module:Name, without '.py'."
    )


def name_of(value: Any) -> Any:
    """Return the import string of a class or function. Any other value is returned as it is."""
    if not (callable(value) and hasattr(value, "__name__")):
        return value
    module, name = value.__module__, value.__name__.strip("<>")
    if module != "__main__" and getattr(sys.modules.get(module), name, None) is value:
        _user_modules.discard(module)
        ours = {reference: key for key, reference in (catalog.METHODS | catalog.MODELS).items()}
        return ours.get(f"{module}:{name}", f"{module}:{name}")
    _given[MAIN + name] = value
    if getattr(sys.modules["__main__"], name, None) is value:  # the name follows a redefinition
        del _given[MAIN + name]
    return MAIN + name


def method_name(value: Any) -> Any:
    """Return the name of a method, of a tuple of parts, or of a Strategy with its arguments."""
    if isinstance(value, tuple | list):
        return "+".join(str(method_name(part)) for part in value)
    if isinstance(value, partial):
        kind, arguments = value.func, dict(enumerate(value.args)) | value.keywords
    elif hasattr(value, "aggregate_evaluate") and not isinstance(value, type):
        kind, arguments = type(value), vars(value)
    else:
        return name_of(value)
    # The name tells two apart in a table, and keeps a sweep from taking one's runs for the other's.
    usual = {name: each.default for name, each in inspect.signature(kind).parameters.items()}
    shown = [
        f"_{name}_{given}"
        for name, given in arguments.items()
        if isinstance(given, int | float) and given != usual.get(str(name), given)
    ]
    checksum = zlib.crc32(repr(_content((kind, arguments))).encode()) % 2**16
    name = MAIN + re.sub(r"\W+", "_", f"{kind.__name__}{''.join(shown)[:60]}_{checksum:04x}")
    _given[name] = value
    return name


def _content(value: Any, depth: int = 5) -> Any:
    """Return what an object holds and what its functions do, without their places in memory."""
    if isinstance(value, CodeType):
        return value.co_code, _content(value.co_consts, depth)
    if isinstance(value, tuple | list | dict):
        return [_content(v, depth) for v in (value.items() if isinstance(value, dict) else value)]
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return depth and _content((value.__code__, value.__defaults__, cells), depth - 1)
    if inner := getattr(value, "__dict__", None):
        own = {k: v for k, v in inner.items() if k[:1] != "_"} if isinstance(value, type) else inner
        return depth and _content(own, depth - 1)
    return re.sub(r" at 0x\w+", "", repr(value))


def forget_user_modules() -> None:
    """Have the user's files imported again, so that a notebook's next run sees its edits."""
    while _user_modules:
        sys.modules.pop(_user_modules.pop(), None)
    sys.path[:] = [folder for folder in sys.path if folder not in _added_folders]
    _added_folders.clear()
    importlib.invalidate_caches()


def allow_only(references: Iterable[str]) -> None:
    """From now on, import nothing but these and what is built in."""
    global _allowed
    openers = (dataset.opener for dataset in catalog.DATASETS.values())
    _allowed = {*references, *_OUR_METHODS, *catalog.MODELS.values(), *openers}


def import_object(reference: str) -> Any:
    """Import what `package.module:Name` names."""
    if _allowed is not None and reference not in _allowed:
        raise RefusalError(
            f"the run names the code {reference}, which this site has not allowed. Its operator "
            "can install it, and list it under allow-code in node.toml."
        )
    if reference in _given:
        return _given[reference]
    module_name, _, attribute = reference.partition(":")
    if reference in _OUR_METHODS:
        return getattr(_import_built_in(module_name), attribute)
    try:
        module = _import_from_working_folder(module_name)
    except Exception as error:  # a user's module can raise anything while it loads
        raise InputError(
            f"Cannot import '{module_name}' for {reference}: {type(error).__name__}: {error}. "
            "The module must load without errors, and be installed or be in the working folder."
        ) from error
    if hasattr(module, attribute):
        return getattr(module, attribute)
    if reference.startswith(MAIN):
        raise InputError(
            f"The running script or notebook does not define '{attribute}'. Define it first. To "
            "use it from anywhere else, it must be in a .py file."
        )
    public = [name for name in vars(module) if not name.startswith("_")]
    raise InputError(
        f"{module.__file__ or module_name} has no '{attribute}'. {suggestion(attribute, public)}"
    )


def _import_built_in(module_name: str) -> ModuleType:
    """`baselines` is a common name, so ours is imported by its path and under another name."""
    if _OUR_BASELINES not in sys.modules:
        file = Path(__file__).parents[2] / "baselines" / "__init__.py"
        spec = spec_from_file_location(_OUR_BASELINES, file)
        assert spec is not None
        sys.modules[_OUR_BASELINES] = module_from_spec(spec)
    return importlib.import_module(re.sub("^baselines", _OUR_BASELINES, module_name))


def _import_from_working_folder(module_name: str) -> ModuleType:
    if module_name in sys.modules:
        return sys.modules[module_name]
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that a file there cannot hide a library
        _added_folders.add(os.getcwd())
    before = set(sys.modules)
    module = importlib.import_module(module_name)
    for name in sys.modules.keys() - before:
        top, file = name.partition(".")[0], str(getattr(sys.modules[name], "__file__", ""))
        places = tuple(os.path.abspath(os.path.join(folder, top)) for folder in (".", sys.path[0]))
        if top != "lipfed_flwr" and file.startswith(places):
            _user_modules.add(name)
    return module


def user_modules() -> set[str]:
    """Return the names of the user's own modules that this call has imported."""
    return set(_user_modules)
