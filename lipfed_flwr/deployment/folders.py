"""The server's folder and a site's folder: their files, and what `link.toml` says."""

import re
import tomllib
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lipfed_flwr.client.node_config import NodeConfig
from lipfed_flwr.core.errors import InputError, RefusalError
from lipfed_flwr.core.files import read_small_text

LINK, NODE, PROXY = "link.toml", "node.toml", "nginx.conf"
AUTHORITY, AUTHORITY_KEY = "ca.crt", "ca.key"
CERTIFICATE, SERVER_KEY = "server.crt", "server.key"
NODE_KEY, PUBLIC_KEY = "node.key", "node.pub"
ROSTER_LINE = "sum.pub"
_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:]+)\]|([A-Za-z0-9][A-Za-z0-9.-]*)):([0-9]{1,5})")


class Link(BaseModel):
    """A site's has its name, and the server's has the SuperLink's port on loopback."""

    model_config = ConfigDict(extra="forbid")

    address: str
    site: str | None = None
    local_port: int | None = Field(default=None, alias="local-port")


def read_link(folder: Path) -> Link:
    if not (folder / LINK).is_file():
        raise InputError(
            f"{folder} has no {LINK}. Name the folder `server`, or a site's folder, of those that "
            "`lipfed setup DIR --address HOST:PORT --sites NAMES` writes."
        )
    try:
        link = Link.model_validate(_read_toml(folder / LINK))
    except ValidationError as error:
        raise InputError(f"{folder / LINK} is damaged: {error.errors()[0]['msg']}.") from None
    host_and_port(link.address)
    return link


def read_node_config(folder: Path) -> NodeConfig:
    if not (folder / NODE).exists():
        raise InputError(f"{folder} has no {NODE} yet. Run `lipfed setup` on it, with --data.")
    try:
        return NodeConfig.parse(_read_toml(folder / NODE))
    except RefusalError as error:
        raise InputError(f"Fix {folder / NODE}, the node's --node-config: {error}") from None


def host_and_port(address: str) -> tuple[str, int]:
    if (match := _ADDRESS.fullmatch(address)) and 0 < int(match[3]) < 2**16:
        host = match[1] or match[2]
        with suppress(ValueError):
            is_name = match[2] and not re.fullmatch(r"[\d.]+", host)
            if is_name or not ip_address(host).is_unspecified:
                return host, int(match[3])
    raise InputError(
        f"'{address}' is not an address at which sites can reach the server. Write HOST:PORT, as in "
        "fl.example.org:8443, 10.0.0.5:8443 or [fd00::5]:8443."
    )


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_small_text(path, "settings", megabytes=1))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Put text in quotes.") from None
