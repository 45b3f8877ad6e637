"""`tracker = tensorboard`: a run's rounds as TensorBoard's event files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any

from lipfed_flwr.config.sections import ReportSettings
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.text import figures_in
from lipfed_flwr.storage.run_folder import TENSORBOARD

Track = Callable[[Sequence[Mapping[str, Any]]], None]
_SUFFIX = ".lipfed"


def check_tracker(settings: ReportSettings) -> None:
    if settings.tracker == "tensorboard" and find_spec("tensorboard") is None:
        raise InputError(
            "tracker = tensorboard needs TensorBoard. In a checkout, run: "
            "pip install '.[tensorboard]'"
        )


@contextmanager
def tracking(settings: ReportSettings) -> Iterator[Track]:
    """Yield a function that takes all the settled rows of `rounds.csv`, and logs the new ones.

    A resumed run replaces its event file, so that no kill can leave a round out or in twice.
    """
    path, written = settings.folder / TENSORBOARD, 0

    @cache
    def writer() -> Any:
        from torch.utils.tensorboard import SummaryWriter

        path.mkdir(0o700, exist_ok=True)
        for file in path.glob(f"events.*{_SUFFIX}"):
            file.unlink()
        # `purge_step` tells a TensorBoard that is open to forget what the old file held.
        return stack.enter_context(SummaryWriter(str(path), purge_step=0, filename_suffix=_SUFFIX))

    def track(rows: Sequence[Mapping[str, Any]]) -> None:
        nonlocal written
        if settings.tracker == "none":
            return
        for row in rows[written:]:
            for name, value in figures_in(row).items():
                writer().add_scalar(name, value, row["round"])
        written = len(rows)
        writer().flush()

    with ExitStack() as stack:
        yield track
