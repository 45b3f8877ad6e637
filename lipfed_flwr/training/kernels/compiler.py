"""Compile a C kernel with the system's compiler, and call it on tensors."""

import ctypes
import functools
import os
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

# -O3 only compiles longer, as the loops say how to unroll. -ffast-math would lose NaN.
_FLAGS = ("-O2", "-ftree-vectorize", "-ffp-contract=fast", "-shared", "-fPIC")
# Some compilers for ARM know only the second.
_NATIVE_FLAGS = ("-march=native", "-mcpu=native")
_TIMEOUT_SECONDS = 60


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
        installed = next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")
        compiler = shlex.split(os.environ.get("CC") or installed)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            code, library = Path(folder, "kernel.c"), Path(folder, "kernel.so")
            code.write_text(source, encoding="utf-8")
            for native in _NATIVE_FLAGS:
                command = [*compiler, *_FLAGS, native, *definitions, str(code), "-o", str(library)]
                build = subprocess.run(
                    command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS
                )
                if build.returncode == 0:
                    return Kernel(ctypes.CDLL(str(library)))
    return None


def _to_c(argument: torch.Tensor | int | None) -> ctypes.c_void_p | ctypes.c_int64:
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    return ctypes.c_void_p(None if argument is None else argument.data_ptr())
