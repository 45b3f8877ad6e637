"""A SuperLink's Grid, played in this process. Its nodes run the real ClientApp."""

import json
from itertools import count
from pathlib import Path
from types import SimpleNamespace

from flwr.app import Context, RecordDict

from lipfed_flwr.api.flower_run import run_on
from lipfed_flwr.client_app import app
from lipfed_flwr.config import catalog
from lipfed_flwr.config.resolve import run_config_defaults
from lipfed_flwr.core.console import Console
from lipfed_flwr.engines.flower.client_app import client_for
from lipfed_flwr.engines.flower.link import Link, Registration, packed, unpacked
from lipfed_flwr.privacy import roster


def pin_rosters(state_dir, sites):
    """Give these sites keys for secure sums, and each the roster of all."""
    folders = {site: state_dir / f"site-{site}" for site in sites}
    for folder in folders.values():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / roster.PRIVATE_KEY).write_bytes(roster.new_key())
    keys = {site: roster.public_key(roster.read_key(folder)) for site, folder in folders.items()}
    for folder in folders.values():
        (folder / roster.ROSTER).write_text(roster.Roster(keys).text)


def study_of(message):
    """Return the lines with which a node agrees to a run, and leaves all else to it."""
    asked = {k: v for record in message.content.config_records.values() for k, v in record.items()}
    settings = json.loads(asked.get("run.description") or "{}")
    settings, keys = settings.get("settings", settings), ["label", "label_threshold", "group_by"]
    if catalog.DATASETS["table"].defaults["hide_below"]:
        keys += ["id_column", "missing_values", "accept"]
    return {k.replace("_", "-"): settings[k] for k in keys if settings.get(k) is not None}


class LabLink(Link):
    def registered(self):
        return list(self.grid.registrations.values())


class Lab:
    def __init__(self, state_dir, *configs):
        self._state_dir, self._ids = state_dir, count(1)
        self.nodes, self.said, self.replies, self._waiting = {}, [], [], {}
        self.registrations = {}
        self.agrees = True
        """Whether the nodes agree to each run's study, beside what their own configs say."""
        self.on_request = lambda node, message: True
        """Return False, and the request is never answered."""
        for config in configs:
            self.start(config)

    def start(self, config, node=None):
        """Start a node. With the id of an earlier one, it restarts as under authentication."""
        config = {"state_dir": self._state_dir, "secure_aggregation": False} | config
        config = {"hide_below": catalog.DATASETS["table"].defaults["hide_below"]} | config
        plain = {
            name.replace("_", "-"): value if isinstance(value, int | float) else str(value)
            for name, value in config.items()
        }
        node = node or 1000 - next(self._ids)
        self.nodes[node] = plain, str(next(self._ids))
        name = plain.get("site") or Path(plain.get("data", "node")).stem
        self.registrations[node] = Registration(node, name)

    def flwr_run(self, **settings):
        config = {name.replace("_", "-"): value for name, value in settings.items()}
        config = {n: v if isinstance(v, int | float) else str(v) for n, v in config.items()}
        self.run = SimpleNamespace(run_id=1, override_config=config)
        return run_on(
            LabLink(self),
            run_config_defaults() | {"node-wait": 0} | config,
            Console(self.said.append),
        )

    def get_nodes(self):
        return [SimpleNamespace(node_id=n, last_activated_at=t) for n, (_, t) in self.nodes.items()]

    def push_messages(self, messages):
        [message] = messages
        node = message.metadata.dst_node_id
        message.metadata.__dict__["_message_id"] = message_id = str(next(self._ids))
        is_packed = "packed" in message.content  # as in a deployment
        message.content = unpacked(message.content)  # tests read what is inside
        if self.on_request(node, message):
            client_for.cache_clear()  # as if its worker had ended between two messages
            config = (study_of(message) if self.agrees else {}) | self.nodes[node][0]
            message.content = packed(message.content) if is_packed else message.content
            reply = app(message, Context(1, node, config, RecordDict(), {}))
            if reply.has_content():
                reply.content = unpacked(reply.content)
            self._waiting[message_id] = reply
            self.replies.append(repr(reply))
        return [message_id]

    def pull_messages(self, ids):
        return [self._waiting.pop(id_) for id_ in ids if id_ in self._waiting]
