"""Downloads that show progress, continue after a cut, and never leave a bad file in place."""

from collections.abc import Callable, Sequence
from pathlib import Path

import requests

from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError

_ATTEMPTS_WITHOUT_PROGRESS = 3
_MAX_ATTEMPTS = 50
_TIMEOUT_SECONDS = (10, 30)


class DownloadError(Exception):
    """No address gave a whole, sound file."""

    def explained(self, what: str, folder: Path, urls: Sequence[str]) -> InputError:
        return InputError(
            f"Could not download {what} ({self}). Run again to continue, or fetch these files on "
            f"another machine and put them in {folder}:" + "".join(f"\n  {url}" for url in urls)
        )


def download(
    urls: Sequence[str], target: Path, is_intact: Callable[[Path], bool], console: Console
) -> None:
    """Fetch `target` from the first address that works. It appears only once it `is_intact`."""
    partial = target.with_name(target.name + ".part")
    cause = ""
    for url in urls:
        console.say(f"Downloading {url}")
        stalled = 0
        for _ in range(_MAX_ATTEMPTS):
            size_before = _size(partial)
            try:
                _continue(url, partial, console)
                if is_intact(partial):
                    partial.replace(target)
                    return
                cause = "the file arrived damaged"
                partial.unlink()
            except requests.HTTPError as error:
                cause = f"the server answered {error.response.status_code}"
            except requests.RequestException as error:
                cause = f"no connection, or it broke: {type(error).__name__}"
            stalled += _size(partial) <= size_before
            if stalled == _ATTEMPTS_WITHOUT_PROGRESS:
                break
    raise DownloadError(cause)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _continue(url: str, partial: Path, console: Console) -> None:
    done = _size(partial)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={done}-"} if done else {})
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS) as response:
        if done and response.status_code == requests.codes.range_not_satisfiable:
            return  # nothing is missing
        response.raise_for_status()
        if response.status_code != requests.codes.partial_content:
            done = 0
        length = int(response.headers.get("Content-Length", 0))
        total = done + length if length else 0
        step = max(total // 10, 2**16) if total else 2**22
        with partial.open("ab" if done else "wb") as file:
            for chunk in response.iter_content(2**14):
                file.write(chunk)
                before, done = done, done + len(chunk)
                if done // step > before // step or done == total:
                    share = f" of {total / 1e6:.1f} MB ({done / total:.0%})" if total else " MB"
                    console.say(f"  {done / 1e6:.1f}{share}")
