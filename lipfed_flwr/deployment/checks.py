"""Checking a site before a run: its connection, clock, release, key and data."""

import os
import ssl
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from lipfed_flwr.client.node_config import NodeConfig, package_version
from lipfed_flwr.client.policy import Policy
from lipfed_flwr.config.audit import DEPLOYED, audit_settings, check_columns
from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.importing import allow_only
from lipfed_flwr.config.resolve import is_unset, resolve_settings
from lipfed_flwr.config.run_description import RunDescription
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError, RefusalError, listing
from lipfed_flwr.core.problems import Problem
from lipfed_flwr.core.requests import AuditNames
from lipfed_flwr.deployment import folders, keys
from lipfed_flwr.deployment.page import page
from lipfed_flwr.deployment.templates import STATUS_PATH
from lipfed_flwr.engines.flower.supernode import is_registered, read_run_config

KeepPage = Callable[[Callable[[str], str]], None]
_MOST_SECONDS_OFF = 3  # Flower turns a node away at 5


def check_site(folder: Path, run_config: str | None, console: Console) -> bool:
    """Say what is in order and what is not. Nothing of the data leaves the site."""
    if folders.read_link(folder).site is None:
        raise InputError(f"{folder} is the server's folder. Run this at a site, on its own.")
    config = folders.read_node_config(folder)
    given = read_run_config(run_config) if run_config is not None else {}
    if not is_unset(schema := given.get("schema-file")):
        given["schema-file"] = os.path.abspath(os.path.expanduser(str(schema)))
    os.chdir(folder)  # where the node's own paths start
    is_connected = check_connection(folder, console)
    pages: list[Callable[[str], str]] = []
    fits = _passes("Data", partial(_data, config, given, pages.append, console), console)
    for own in pages if config.data else ():
        console.say(f"\n{own(folders.read_link(folder).address)}")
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


def _data(config: NodeConfig, given: Mapping[str, Any], keep: KeepPage, console: Console) -> str:
    if config.data and not os.access(config.data.expanduser(), os.R_OK):
        raise InputError(f"This user cannot read {config.data}. Check data in {folders.NODE}.")
    if not given:
        found = f"{config.data} can be opened" if config.data else "A share of a public data set"
        return f"{found}. To check what it holds, and see what would leave, give the run's --run-config."
    given = {name: value for name, value in given.items() if name != "resume"}
    if any(not is_unset(given.get(name)) for name in ("score", "prediction")):
        return _data_for_audit(config, given, keep)
    return _data_for_run(config, given, keep, console)


def _data_for_audit(config: NodeConfig, given: Mapping[str, Any], keep: KeepPage) -> str:
    from lipfed_flwr.client.site import Site
    from lipfed_flwr.privacy.replies import Named

    check_columns(settings := audit_settings(given, DEPLOYED))
    reply = Site(config).answer(AuditNames(description=settings.model_dump_json()))
    assert isinstance(reply, Named)
    named = {"Outcomes": reply.names.labels, **_values(reply.names.attributes)}
    people = _people(config.applied_to(settings), reply.problems)
    keep(partial(page, Policy.for_audit(config, settings), settings, named, [], people))
    return "Fits the audit."


def _data_for_run(
    config: NodeConfig, given: Mapping[str, Any], keep: KeepPage, console: Console
) -> str:
    """Do what the node does before round one, as if it were the only site."""
    # These import PyTorch.
    from lipfed_flwr.client import handlers
    from lipfed_flwr.data.sites import agree_on_task, open_site
    from lipfed_flwr.training.models import build_model
    from lipfed_flwr.training.private.steps import check_model

    allow_only(split_list(config.allow_code))
    if is_unset(given.get("dataset")) and is_unset(given.get("path-column")):
        given = {**given, "dataset": config.own_dataset}
    settings = resolve_settings(given)
    if config.num_partitions:
        settings = settings.changed(num_clients=config.num_partitions)
    description = RunDescription(run="0" * 8, settings=settings).model_dump_json()
    run = handlers.open_run(config, description)
    sent = run.policy.passed(handlers.survey(run)).survey
    # Other sites may name what is rare here.
    own = run.settings if settings.schema_file else run.settings.changed(hide_below=0)
    source = open_site(own, config.name, config.partition_id, run.console)
    [survey] = source.surveys()
    survey.site, labels = survey.site or config.name, listing(sorted(survey.labels))
    if len(survey.labels) == 1:  # other sites may have the rest
        for counted in (survey, survey.profile or survey):
            counted.labels["(another label)"] = 1
    source.check(task := agree_on_task(own.changed(hold_out_sites=None), [survey], console.warn))
    model = build_model(own, task)
    if run.policy.trains_privately:
        check_model(model, own.model, task.input_shape)

    columns = sent.profile.columns.values() if sent.profile else ()
    values = {column.name: column.categories for column in columns} | sent.attributes
    named = {
        "Column headings": sent.column_names,
        "Outcomes": (sent.profile or sent).labels,
        **_values(values),
    }
    updates = run.sum_rules.describe() if run.sum_rules else ["No model leaves."]
    people = _people(run.settings, sent.problems)
    keep(partial(page, run.policy, run.settings, named, updates, people))
    return f"Fits the run.{f' Its labels are {labels}.' if labels else ''}"


def _values(columns: Mapping[str, Iterable[str]]) -> dict[str, Iterable[str]]:
    return {f"Values of '{name}'": values for name, values in columns.items()}


def _people(settings: Settings, problems: list[Problem]) -> str:
    if settings.id_column:
        return (
            f"People are told apart by the column '{settings.id_column}', whose values stay here."
        )
    found = next((p.facts["sign"] for p in problems if p.code == "same-person"), None)
    guess = (
        f"People are told apart by a guess, since {found}"
        if found
        else "Each row or image is taken for one person"
    )
    return f"{guess}. If that is wrong, the protection fails: set id-column in node.toml."
