"""What the server is told when a client raises an error."""

import logging
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from lipfed_flwr.core.errors import (
    GPU_MEMORY_ADVICE,
    InputError,
    RefusalError,
    RunError,
    file_trouble,
)
from lipfed_flwr.core.messages import Cause, Fault

_AT_THE_SITE = "The whole message may quote a cell, so it is only in that node's log."
_NO_CODE_FOR_THE_GPU = (
    "its GPU is too old or too new for the installed PyTorch. Install a build that supports the card, "
    "name another in CUDA_VISIBLE_DEVICES, or set device to cpu."
)


@contextmanager
def without_data() -> Iterator[None]:
    """No data is read in this block, so the server may be told what is wrong."""
    try:
        yield
    except InputError as error:
        raise RefusalError(str(error)) from None


def fault_for(error: Exception, is_simulated: bool) -> Fault:
    """Return the cause alone. A deployed node sends only text that is known to hold no cell."""
    if not is_simulated:
        trace_of = None if isinstance(error, InputError | RunError) else error
        logging.getLogger("flwr").error("The client failed: %s", error, exc_info=trace_of)
    if isinstance(error, RunError):
        return Fault(Cause.RAISED, str(error))
    if isinstance(error, InputError):
        if is_simulated or isinstance(error, RefusalError):
            return Fault(Cause.REFUSED, str(error))
        return Fault(Cause.REFUSED, f"{error.sendable or 'it cannot use its data.'} {_AT_THE_SITE}")
    trace = "".join(traceback.format_exception(error)) if is_simulated else ""
    if isinstance(error, OSError) and error.errno:
        # A file's name can be a cell, or a patient's name.
        told = error if is_simulated else OSError(error.errno, os.strerror(error.errno))
        return Fault(Cause.MACHINE, f"it {file_trouble(told)}", trace)
    name = type(error).__name__
    whole = f"{name}: {error}"
    if isinstance(error, RuntimeError) and "CUDA" in whole and "out of memory" in whole:
        return Fault(Cause.MACHINE, f"the GPU ran out of memory. {GPU_MEMORY_ADVICE}", trace)
    if "no kernel image is available" in whole:
        return Fault(Cause.MACHINE, _NO_CODE_FOR_THE_GPU, trace)
    reason = whole if is_simulated else f"it hit {name}. {_AT_THE_SITE}"
    # Another CUDA error can break the process for all later work, so it counts as lost.
    return Fault(Cause.LOST if "CUDA" in whole else Cause.RAISED, reason, trace)
