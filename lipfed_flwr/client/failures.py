"""What the server is told when a client raises an error."""

import logging
import traceback

from lipfed_flwr.core.errors import GPU_MEMORY_ADVICE, InputError, RunError, file_trouble
from lipfed_flwr.core.messages import Cause, Fault


def fault_for(error: Exception, is_simulated: bool) -> Fault:
    """Return the cause alone. An unexpected error's traceback leaves only a simulated client."""
    if isinstance(error, InputError | RunError):
        return Fault(Cause.RAISED if isinstance(error, RunError) else Cause.REFUSED, str(error))
    trace = "".join(traceback.format_exception(error)) if is_simulated else ""
    if not is_simulated:
        logging.getLogger("flwr").error("The client failed", exc_info=error)
    if isinstance(error, OSError) and error.errno:
        return Fault(Cause.RAISED, f"it {file_trouble(error)}", trace)
    reason = f"{type(error).__name__}: {error}"
    if "CUDA" in reason and "out of memory" in reason:
        return Fault(Cause.RAISED, f"the GPU ran out of memory. {GPU_MEMORY_ADVICE}", trace)
    # Another CUDA error can break the process for all later work, so it counts as lost.
    return Fault(Cause.LOST if "CUDA" in reason else Cause.RAISED, reason, trace)
