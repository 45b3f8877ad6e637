"""What the user reads while a job runs."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from time import monotonic
from typing import TextIO, TypeVar

from lipfed_flwr.core.problems import Problem, notice, summed_up

Item = TypeVar("Item")
Write = Callable[[str], None]
_LONGEST_SILENCE = 60


def print_line(text: str, file: TextIO | None = None) -> None:
    """Print at once, also on a terminal that cannot encode a site's name."""
    file = file or sys.stdout
    encoding = getattr(file, "encoding", None) or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), file=file, flush=True)


class Console:
    """Passes lines on, and remembers warnings so that the run folder can keep them."""

    def __init__(self, write: Write = print_line, progress: Write | None = None) -> None:
        self.say = write
        self._say_progress = progress or write
        self.problems: list[Problem] = []
        self.round_saved: Callable[[], None] = lambda: None
        """Called when the run's folder has one more round."""

    @classmethod
    def for_user(cls, quiet: bool) -> "Console":
        return cls(lambda line: None) if quiet else cls()

    def with_progress_only(self) -> "Console":
        """Return a console for work whose result repeats its warnings."""
        return Console(lambda line: None, self._say_progress)

    def for_one_run(self, problems: Iterable[Problem] = ()) -> "Console":
        """Return a console that writes to the same place, with its own list of warnings."""
        console = Console(self.say, self._say_progress)
        console.problems = list(problems)
        console.round_saved = self.round_saved
        return console

    def without_repeats(self) -> "Console":
        """Return a console for the checks of a sweep, whose runs mostly have the same to say."""
        said: set[str] = set()

        def say(line: str) -> None:
            if line not in said or line.startswith(" "):
                said.add(line)
                self.say(line)

        return Console(say, self._say_progress)

    def progress(
        self, items: Iterable[Item], what: str, total: int | None = None, after: float = 2
    ) -> Iterator[Item]:
        """Yield the items. Once that has taken `after` seconds, say "`what`: 310 of 1,000" at times.

        These are whole lines, which suit a log or a notebook too, and they come ever less often.
        """
        total = len(items) if total is None and isinstance(items, Sized) else total
        pause, due = after, monotonic() + after
        for done, item in enumerate(items, start=1):
            yield item
            if monotonic() >= due and done != total:
                self._say_progress(f"{what}: {done:,}" + (f" of {total:,}" if total else ""))
                pause = min(1.5 * pause, _LONGEST_SILENCE)
                due = monotonic() + pause

    def warn(self, *problems: Problem | str) -> None:
        """Those of one kind that come together are told in one message."""
        known = set(map(str, self.problems))
        given = (notice(p) if isinstance(p, str) else p for p in problems)
        self.problems += (new := [problem for problem in given if str(problem) not in known])
        for message in summed_up(new):
            self.say(f"Warning: {message}")

    @property
    def warnings(self) -> list[str]:
        return summed_up(self.problems)
