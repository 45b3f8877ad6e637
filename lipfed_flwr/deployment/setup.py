"""Writing the folders of a deployment. Only missing files are written, so it can be repeated."""

import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import tomli_w
from platformdirs import user_cache_path

from lipfed_flwr.client.node_config import (
    COUNTING,
    STUDY,
    NodeConfig,
    known_groups,
    package_version,
)
from lipfed_flwr.config.catalog import HF
from lipfed_flwr.config.fields import spelled
from lipfed_flwr.config.resolve import by_setting_name, checked, is_unset
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import InputError
from lipfed_flwr.core.files import read_small_text, write_atomically
from lipfed_flwr.deployment import folders, keys, templates
from lipfed_flwr.deployment.folders import AUTHORITY, AUTHORITY_KEY, LINK, NODE, Link
from lipfed_flwr.privacy import roster

_LOCAL_PORT, _LONGEST_NAME = 8000, 60
_STEPS_AT_A_SITE = """\
Install lipfed-flwr {release}. Then, in this folder, as the user who will run the node:

    lipfed setup . --data YOUR_FILE
    (send node.pub and sum.pub to the server's operator, and never a .key)
    lipfed setup . --roster THE_ROSTER_THAT_COMES_BACK
    (compare its fingerprint with the other sites)
    lipfed check .
    lipfed start .
"""


def set_up_server(
    root: Path, address: str | None, sites: list[str], local_port: int | None, console: Console
) -> None:
    """Write `root/server`, and a folder to hand to each site. No site's folder holds a secret."""
    server = root / "server"
    link = _link_of_server(server, address, local_port)
    host, port = folders.host_and_port(link.address)
    assert link.local_port is not None
    site_folders = _folders_of_sites(root, sites)
    service = templates.service("server", server)
    if (server / folders.SERVER_KEY).exists() and not (server / AUTHORITY).exists():
        raise InputError(f"{server / AUTHORITY} is missing. Restore it, or use a new folder.")

    write = partial(_write, console=console)
    write(server / LINK, _as_toml(link))
    if not (server / AUTHORITY).exists():  # its key may be kept elsewhere between renewals
        _write_pair(server / AUTHORITY_KEY, server / AUTHORITY, keys.new_authority, console)
    renew = partial(keys.new_server_certificate, host, server / AUTHORITY_KEY)
    _write_pair(server / folders.SERVER_KEY, server / folders.CERTIFICATE, renew, console)
    write(server / folders.PROXY, templates.proxy_config(host, port, link.local_port))
    lab = {"address": f"127.0.0.1:{link.local_port}", "root-certificates": str(server / AUTHORITY)}
    write(server / "config.toml", tomli_w.dumps({"superlink": {"default": "lab", "lab": lab}}))
    write(server / "lipfed-server.service", service)
    for folder, site in site_folders.items():
        write(folder / LINK, _as_toml(Link(address=link.address, site=site)))
        write(folder / AUTHORITY, (server / AUTHORITY).read_bytes())
        write(folder / "README.txt", _STEPS_AT_A_SITE.format(release=package_version()))
    console.say(keys.describe(server / AUTHORITY))
    console.say(keys.describe(server / folders.CERTIFICATE))
    console.say(f"Give each site its folder, and run: lipfed start {shlex.quote(str(server))}")


def set_up_site(folder: Path, data: str | None, study: dict[str, Any], console: Console) -> None:
    """Add what only the site can know: its key, its own paths, and the study that it agrees to."""
    if (site := folders.read_link(folder).site) is None:
        raise InputError(f"{folder} is the server's folder. Name the one above it: {folder.parent}")
    path = Path(data).expanduser().absolute() if data else None
    if path and not path.exists():
        raise InputError(f"{path} does not exist. Give the site's table or folder of images.")
    if (folder / NODE).exists():
        config = folders.read_node_config(folder)
        if path and path != config.data:
            raise InputError(f"{folder / NODE} names other data. Edit it, or leave out --data.")
    elif not path:
        raise InputError("Give the site's table, or its folder of images, with --data.")
    else:
        if any(folder.glob(f"state/*/{roster.PRIVATE_KEY}")):  # the server could know it
            raise InputError(
                f"{folder} has a state, but no {NODE}. Restore that file. If the state came with "
                "the folder, delete it."
            )
        # A node that ran before keeps its state, since a new ledger would forget what it spent.
        earlier = NodeConfig(site=site).folder
        state = earlier.parent if earlier.exists() else folder / "state"
        config = NodeConfig.parse({"site": site, "data": path, "state-dir": state})
    own = _state_folder(folder, config)
    cache = folder / (config.data_dir or user_cache_path()).expanduser()
    # timm downloads to the user's cache.
    places = dict.fromkeys([own.parent, user_cache_path(), cache])
    service = templates.service("node", folder, [p for p in places if not p.is_relative_to(folder)])

    values = config.model_dump(mode="json", by_alias=True, exclude_unset=True)
    agreed = _agreeing_to(study, config, folder / NODE)
    _write(folder / NODE, tomli_w.dumps(values), console)
    if agreed:
        with open(folder / NODE, "a", encoding="utf-8") as file:
            file.write(f"\n{agreed}")
        console.say(f"Agreed to, in {folder / NODE}:\n{agreed.strip()}")
    _write_pair(folder / folders.NODE_KEY, folder / folders.PUBLIC_KEY, keys.new_node_key, console)
    _write(folder / "lipfed-node.service", service, console)
    for place in places:  # systemd opens only what exists
        with suppress(OSError):
            place.mkdir(mode=0o700, parents=True, exist_ok=True)
    _write(own / roster.PRIVATE_KEY, roster.new_key(), console, 0o600)
    line = roster.Roster({config.name: roster.public_key(roster.read_key(own))})
    write_atomically(folder / folders.ROSTER_LINE, line.text)
    console.say(keys.describe(folder / AUTHORITY))
    console.say(
        f"Send {folder / folders.PUBLIC_KEY} and {folders.ROSTER_LINE} to the server's operator. With "
        f"the roster that comes back, run: lipfed setup {shlex.quote(str(folder))} --roster FILE"
    )


def _agreeing_to(study: dict[str, Any], config: NodeConfig, file: Path) -> str:
    """Return the lines that the node's file lacks for a run with these settings."""
    given = by_setting_name(study)
    names = [*STUDY, *COUNTING, *(["model"] if str(given.get("model")).startswith(HF) else [])]
    asked = {name: given[name] for name in names if not is_unset(given.get(name))}
    run = checked(Settings, asked | {"dataset": "table"})
    known_groups(run.group_by)
    lines = dict(config.lines_to_add(run, config.hide_below))
    if lines.keys() & set(map(spelled, config.model_fields_set)):
        raise InputError(
            f"{file} has another study. To change it, put in:\n{tomli_w.dumps(lines)}".strip()
        )
    return tomli_w.dumps(lines)


def pin_roster(folder: Path, file: Path, console: Console) -> None:
    """Replace the site's roster, if the new one has its key under its name."""
    config = folders.read_node_config(folder)
    own = _state_folder(folder, config)
    text = read_small_text(file, "roster", megabytes=1)
    try:
        pinned = roster.Roster.parse(text)
    except ValueError as error:
        raise InputError(
            f"{file} is no roster: {error}. It is all sites' {folders.ROSTER_LINE}, joined."
        ) from None
    if not (own / roster.PRIVATE_KEY).exists():
        raise InputError(f"{folder} has no key for sums yet. First run `lipfed setup` on it.")
    if pinned.keys.get(config.name) != roster.public_key(roster.read_key(own)):
        raise InputError(
            f"{file} does not have this site's key under the name {config.name}. Send "
            f"{folder / folders.ROSTER_LINE} to the server's operator again."
        )
    write_atomically(own / roster.ROSTER, pinned.text, durable=True)
    console.say(
        f"Pinned the roster of {', '.join(pinned.keys)}, with the fingerprint {pinned.fingerprint}. "
        "Compare that with each of those sites, and not through the server. Then run: lipfed start "
        f"{shlex.quote(str(folder))}"
    )


def _state_folder(folder: Path, config: NodeConfig) -> Path:
    """A node's own paths start in the site's folder."""
    return folder / (config.state_dir or config.folder.parent).expanduser() / config.folder.name


def _link_of_server(server: Path, address: str | None, local_port: int | None) -> Link:
    if (server / LINK).exists():
        link = folders.read_link(server)
        if address not in (None, link.address) or local_port not in (None, link.local_port):
            raise InputError(
                f"{server} is set up for {link.address}, with the local port {link.local_port}. "
                "Leave out --address and --local-port, or use a new folder."
            )
        return link
    if not address:
        raise InputError(
            "On the server, give --address HOST:PORT and --sites NAMES. At a site, name the folder "
            f"that you were given, which has a {LINK}."
        )
    local_port = _LOCAL_PORT if local_port is None else local_port
    if local_port == folders.host_and_port(address)[1] or not 0 < local_port < 2**16:
        raise InputError(
            f"The SuperLink cannot take the port {local_port} behind a proxy at {address}. Give it "
            "another with --local-port."
        )
    return Link.model_validate({"address": address, "local-port": local_port})


def _folders_of_sites(root: Path, sites: list[str]) -> dict[Path, str]:
    taken = {f.parent.name.casefold(): f.parent for f in root.glob(f"site-*/{LINK}")}
    names = {key: folders.read_link(folder).site for key, folder in taken.items()}
    found = {}
    for site in sites:
        if len(site) > _LONGEST_NAME or not site.isprintable():
            raise InputError(f"A site's name is one line of up to 60 characters, unlike {site!r}.")
        folder = root / ("site-" + re.sub(r"[^\w.-]", "_", site))
        if (other := names.setdefault(folder.name.casefold(), site)) != site:
            raise InputError(f"The sites '{other}' and '{site}' would share a folder. Rename one.")
        found[folder] = site
    return found


def _as_toml(link: Link) -> str:
    return tomli_w.dumps(link.model_dump(by_alias=True, exclude_none=True))


def _write_pair(key: Path, public: Path, make: Callable[[], keys.Pair], console: Console) -> None:
    if key.exists() != public.exists():
        there, gone = (key, public) if key.exists() else (public, key)
        raise InputError(f"{gone} is missing. Restore it or, for a new key, move {there} away too.")
    if not key.exists():
        private, shown = make()
        _write(key, private, console, mode=0o600)
        _write(public, shown, console)


def _write(path: Path, content: str | bytes, console: Console, mode: int = 0o644) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with open(path, "xb", opener=partial(os.open, mode=mode)) as file:
            file.write(content.encode() if isinstance(content, str) else content)
    except FileExistsError:
        return
    console.say(f"Wrote {path}")
