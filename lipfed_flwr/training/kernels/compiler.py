"""Compile a C kernel with the system's compiler, and call it on tensors."""

import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from lipfed_flwr.core.files import write_atomically

# -O3 only compiles longer, as the loops say how to unroll. -ffast-math would lose NaN.
_FLAGS = ("-O2", "-ftree-vectorize", "-ffp-contract=fast", "-shared", "-fPIC")
# Some compilers for ARM know only the second.
_NATIVE_FLAGS = ("-march=native", "-mcpu=native")
_TIMEOUT_SECONDS = 60
# Only those who may change the package can write here, and the home folder stays untouched.
_CACHE = Path(__file__).with_name("__pycache__")


class Kernel:
    """A loaded library. It checks no argument: sizes and layouts are up to the caller."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def size(self, name: str) -> int:
        function = getattr(self._library, name)
        function.restype = ctypes.c_int64
        return int(function())

    def run(self, name: str, *arguments: torch.Tensor | int | None) -> None:
        # Each call has its own scratch, so that threads can share a kernel.
        scratch = torch.zeros(self.size("scratch_bytes"), dtype=torch.uint8, device="cpu")
        getattr(self._library, name)(*map(_to_c, (scratch, *arguments)))


@functools.cache
def load_kernel(source: str, **macros: int) -> Kernel | None:
    """Return the kernel, or None if this machine cannot compile or load it."""
    definitions = [f"-D{name}={int(value)}" for name, value in macros.items()]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        command, target = _compiler(os.environ.get("CC"))
        name = hashlib.sha256(repr((command, target, definitions, source)).encode()).hexdigest()
        kept = _CACHE / f"kernel-{name[:32]}.so"
        with suppress(OSError):
            return Kernel(ctypes.CDLL(str(kept)))
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            library = Path(folder, "kernel.so")
            _run([*command, *definitions, "-o", str(library)], source).check_returncode()
            with suppress(OSError):  # a cache that cannot be written only slows the next process
                kept.parent.mkdir(exist_ok=True)
                write_atomically(kept, library.read_bytes(), durable=True)
            return Kernel(ctypes.CDLL(str(library)))
    return None


@functools.cache
def _compiler(chosen: str | None) -> tuple[list[str], list[str]]:
    """Return the command, and its macros: they name its version and all that this CPU can do."""
    installed = next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")
    for native in _NATIVE_FLAGS:
        command = [*shlex.split(chosen or installed), *_FLAGS, native]
        if (macros := _run([*command, "-dM", "-E"], "")).returncode == 0:
            break
    macros.check_returncode()
    return command, sorted(macros.stdout.splitlines())


def _run(command: list[str], code: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [*command, "-x", "c", "-"],
        input=code,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=_TIMEOUT_SECONDS,
    )


def _to_c(argument: torch.Tensor | int | None) -> ctypes.c_void_p | ctypes.c_int64:
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    return ctypes.c_void_p(None if argument is None else argument.data_ptr())
