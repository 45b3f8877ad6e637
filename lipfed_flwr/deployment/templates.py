"""The proxy's configuration and the service file. No site's name gets into either."""

import getpass
import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from lipfed_flwr.core.errors import InputError
from lipfed_flwr.deployment.folders import AUTHORITY, CERTIFICATE, SERVER_KEY

PROGRAMS = Path(sysconfig.get_path("scripts"))
STATUS_PATH, STATUS_FILE = "/lipfed/status", "proxy/status.conf"
# All that a registered node asks of Flower 1.42. Registering is not among it.
_NODE_CALLS = (
    "activate-node|deactivate-node|send-node-heartbeat|pull-messages|push-messages|get-run|get-fab|"
    "pull-object|push-object|confirm-message-received"
)


def proxy_config(host: str, port: int, local_port: int) -> str:
    # Behind NAT the machine does not have the address that the sites know.
    listen = f"[::]:{port}" if ":" in host else f"{host}:{port}" if host == "127.0.0.1" else port
    return f"""\
# Passes on what nodes need, and nothing else. Paths start in this folder.
daemon off;
pid proxy/nginx.pid;
error_log stderr error;
events {{ worker_connections 4096; }}
http {{
    access_log off;
    server_tokens off;
    client_body_temp_path proxy/temp;
    proxy_temp_path proxy/temp;
    fastcgi_temp_path proxy/temp;
    scgi_temp_path proxy/temp;
    uwsgi_temp_path proxy/temp;

    server {{
        listen {listen} ssl;
        ssl_protocols TLSv1.3;
        ssl_certificate {CERTIFICATE};
        ssl_certificate_key {SERVER_KEY};
        client_max_body_size 1g;

        location / {{ deny all; }}

        # The release and the time, for `lipfed check`.
        location = {STATUS_PATH} {{ include {STATUS_FILE}; }}

        location ~ ^/v1/fleet/({_NODE_CALLS})$ {{
            limit_except POST {{ deny all; }}
            # The path is written anew, so that the SuperLink sees the one that was matched.
            proxy_pass https://127.0.0.1:{local_port}/v1/fleet/$1;
            proxy_ssl_verify on;
            proxy_ssl_name localhost;
            proxy_ssl_trusted_certificate {AUTHORITY};
            # No message touches the disk.
            proxy_http_version 1.1;
            proxy_request_buffering off;
            proxy_buffering off;
        }}
    }}
}}
"""


def status_config(release: str) -> str:
    return f'return 200 "{release} $msec";\n'


def service(what: str, folder: Path, also_writes: Iterable[Path] = ()) -> str:
    command = f"{_quoted(PROGRAMS / 'lipfed')} start {_quoted(folder)}".replace("$", "$$")
    return f"""\
[Unit]
Description=lipfed-flwr {what}
After=network-online.target
Wants=network-online.target
StartLimitIntervalSec=0

[Service]
User={getpass.getuser()}
ExecStart={command}
Restart=always
RestartSec=10
SuccessExitStatus=130
NoNewPrivileges=true
PrivateTmp=true
ProtectSystem=strict
ProtectHome=read-only
ReadWritePaths={" ".join(map(_quoted, [folder, *also_writes]))}
# Behind an outbound proxy:
# Environment=HTTPS_PROXY=http://proxy.example.org:3128

[Install]
WantedBy=multi-user.target
"""


def _quoted(path: Path) -> str:
    if re.search(r"""[\x00-\x1f"'\\]""", str(path)):
        raise InputError(
            f"A service file cannot name {str(path)!r}. Choose a path without quotes, backslashes "
            "or line breaks."
        )
    return f'"{str(path).replace("%", "%%")}"'
