"""Checking a site before a run: its connection, clock, release, key and data."""

import os
import ssl
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from lipfed_flwr.client.node_config import NodeConfig, package_version
from lipfed_flwr.config.resolve import is_unset
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RefusalError
from lipfed_flwr.deployment import folders, keys
from lipfed_flwr.deployment.templates import STATUS_PATH
from lipfed_flwr.engines.flower.supernode import is_registered, read_run_config

_MOST_SECONDS_OFF = 3  # Flower turns a node away at 5


def check_site(folder: Path, run_config: str | None, console: Console) -> bool:
    """Say what is in order and what is not. Nothing of the data leaves the site."""
    if (link := folders.read_link(folder)).site is None:
        raise InputError(f"{folder} is the server's folder. Run this at a site, on its own.")
    config = folders.read_node_config(folder)
    given = read_run_config(run_config) if run_config is not None else {}
    if not is_unset(schema := given.get("schema-file")):
        given["schema-file"] = os.path.abspath(os.path.expanduser(str(schema)))
    os.chdir(folder)  # where the node's own paths start
    is_connected = check_connection(folder, console)
    fits = _passes("Data", partial(_data, config, given, link.address, console), console)
    return fits and is_connected


def check_connection(folder: Path, console: Console) -> bool:
    address, authority = folders.read_link(folder).address, folder / folders.AUTHORITY
    try:
        trusted = ssl.create_default_context(cafile=authority)
    except OSError:
        raise InputError(f"{authority} is missing or damaged. Ask the server for it.") from None
    try:
        with httpx.Client(base_url=f"https://{address}", verify=trusted, timeout=15) as server:
            control = server.post("/v1/control/list-nodes")
            before = time.time()
            release, seconds = server.get(STATUS_PATH).raise_for_status().text.split()
            # The server read its clock at some time between the two readings of ours.
            ahead = max(before - float(seconds), 0) + min(time.time() - float(seconds), 0)
    except (httpx.HTTPError, ValueError) as error:
        console.say(f"FAILED  Connection: {_why_not_connected(address, error)}")
        return False
    checks: dict[str, Callable[[], str]] = {
        "Connection": partial(_proxy, address, control.status_code),
        "Clock": partial(_clock, ahead),
        "Release": partial(_release, release),
        "Key": partial(_key, folder, address),
    }
    results = [_passes(name, check, console) for name, check in checks.items()]
    return all(results)


def _passes(name: str, check: Callable[[], str], console: Console) -> bool:
    try:
        console.say(f"ok      {name}: {check()}")
    except InputError as error:
        start = "The node would refuse the run: " if isinstance(error, RefusalError) else ""
        console.say(f"FAILED  {name}: {start}{error}")
        return False
    return True


def _why_not_connected(address: str, error: Exception) -> str:
    if "CERTIFICATE" in str(error):
        return (
            f"The certificate of {address} is not accepted ({error}). Check this machine's date, "
            "that ca.crt is the server's, and that no proxy on the way opens TLS."
        )
    if isinstance(error, httpx.TransportError):
        return (
            f"Cannot reach {address} ({error}). Check that the server runs, and that the firewalls "
            "let this machine reach it. Behind an outbound proxy, set HTTPS_PROXY."
        )
    return f"{address} answers, but not as the proxy of `lipfed setup`. Tell its operator."


def _proxy(address: str, status_of_control: int) -> str:
    if status_of_control != httpx.codes.FORBIDDEN:
        raise InputError(
            f"{address} does not turn away Flower's control requests, so others may be able to "
            "submit runs. Tell its operator, and do not start the node."
        )
    return f"{address} has the right certificate, and turns away Flower's control requests."


def _clock(ahead: float) -> str:
    if abs(ahead) > _MOST_SECONDS_OFF:
        raise InputError(
            f"This machine is {abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} the server. "
            "Flower shuts a node down that is 5 s ahead or 5 minutes behind. Turn on NTP on both."
        )
    return f"Within {_MOST_SECONDS_OFF} s of the server's."


def _release(theirs: str) -> str:
    if theirs != (ours := package_version()):
        raise InputError(f"This site has {ours}, and the server {theirs!r}. Install the same one.")
    return f"{ours}, as on the server."


def _key(folder: Path, address: str) -> str:
    key = keys.read_key(path := folder / folders.NODE_KEY)
    if os.name == "posix" and path.stat().st_mode & 0o077:
        raise InputError(f"Other users have access to {path}. Run chmod 600 on it.")
    try:
        if is_registered(address, folder / folders.AUTHORITY, key):
            return "Registered."
    except httpx.HTTPError as error:
        status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else error
        if status == httpx.codes.UNAUTHORIZED:
            raise InputError("The SuperLink rejects its signature. Check the clock.") from None
        raise InputError(f"The SuperLink gave no answer ({status}). Tell its operator.") from None
    raise InputError(
        f"Not registered. Send {folder / folders.PUBLIC_KEY} to the server's operator."
    )


def _data(config: NodeConfig, given: Mapping[str, Any], server: str, console: Console) -> str:
    if config.data and not os.access(config.data.expanduser(), os.R_OK):
        raise InputError(f"This user cannot read {config.data}. Check data in {folders.NODE}.")
    if not given:
        found = f"{config.data} can be opened" if config.data else "A share of a public data set"
        return f"{found}. To check what it holds, and see what would leave, give the run's --run-config."
    from lipfed_flwr.deployment.page import try_audit, try_run  # slow to import

    given = {name: value for name, value in given.items() if name != "resume"}
    if any(not is_unset(given.get(name)) for name in ("score", "prediction")):
        return try_audit(config, given, server)
    return try_run(config, given, server, console)
