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
    "activate-node|deactivate-node|send-node-heartbeat|pull-messages|get-run|get-fab|pull-object|"
    "confirm-message-received"
)
_UPLOADS = "push-messages|push-object"
# NoNewPrivileges keeps CUDA from making its device files after a reboot. `+` runs a command outside
# the sandbox, and `-` lets it fail on a machine without the driver.
_PREPARE_GPUS = """\
ExecStartPre=-+/usr/bin/nvidia-smi -L
ExecStartPre=-+/usr/bin/nvidia-modprobe -u -c 0
"""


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
    # The SuperLink reads a whole body before it checks the sender's key.
    limit_conn_zone $binary_remote_addr zone=senders:1m;
    limit_conn_zone $binary_remote_addr zone=uploaders:1m;
    limit_conn_zone $server_port zone=uploads:64k;

    # A message is dozens of calls, so connections are kept, for less than the SuperLink's 5 s.
    upstream superlink {{
        server 127.0.0.1:{local_port} max_fails=0;
        keepalive 64;
        keepalive_timeout 3s;
    }}

    server {{
        listen {listen} ssl;
        ssl_protocols TLSv1.3;
        ssl_certificate {CERTIFICATE};
        ssl_certificate_key {SERVER_KEY};
        client_max_body_size 256k;
        client_header_timeout 15s;
        limit_conn senders 256;

        proxy_ssl_verify on;
        proxy_ssl_name localhost;
        proxy_ssl_trusted_certificate {AUTHORITY};
        proxy_http_version 1.1;
        proxy_set_header Connection "";
        # No message touches the disk.
        proxy_request_buffering off;
        proxy_buffering off;

        # Without a limit here, the answer to a large request is 403 too.
        location / {{ client_max_body_size 0; deny all; }}

        # The release and the time, for `lipfed check`.
        location = {STATUS_PATH} {{ include {STATUS_FILE}; }}

        # The path is written anew, so that the SuperLink sees the one that was matched.
        location ~ ^/v1/fleet/({_NODE_CALLS})$ {{
            limit_except POST {{ deny all; }}
            proxy_pass https://superlink/v1/fleet/$1;
        }}

        # A node uploads two pieces of 5 MB at a time, and tries again after a 503.
        location ~ ^/v1/fleet/({_UPLOADS})$ {{
            limit_except POST {{ deny all; }}
            client_max_body_size 16m;
            limit_conn uploaders 16;
            limit_conn uploads 128;
            proxy_pass https://superlink/v1/fleet/$1;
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
{_PREPARE_GPUS if what == "node" else ""}ExecStart={command}
Restart=always
RestartSec=10
SuccessExitStatus=130
# If memory runs out in one request, that alone fails.
OOMPolicy=continue
NoNewPrivileges=true
PrivateTmp=true
ProtectSystem=strict
ProtectHome=read-only
ReadWritePaths={" ".join([_quoted(folder), *(_quoted(path, "-") for path in also_writes)])}
# Behind an outbound proxy:
# Environment=HTTPS_PROXY=http://proxy.example.org:3128

[Install]
WantedBy=multi-user.target
"""


def _quoted(path: Path, prefix: str = "") -> str:
    if re.search(r"""[\x00-\x1f"'\\]""", str(path)):
        raise InputError(
            f"A service file cannot name {str(path)!r}. Choose a path without quotes, backslashes "
            "or line breaks."
        )
    return f'"{prefix}{str(path).replace("%", "%%")}"'
