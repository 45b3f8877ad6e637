"""A deployed node's part in an audit. It sends names and counts, and imports no PyTorch."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from lipfed_flwr.client.node_config import Node
from lipfed_flwr.config.settings import AuditSettings
from lipfed_flwr.core.console import Console
from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.messages import DESCRIPTION
from lipfed_flwr.core.payload import pack
from lipfed_flwr.core.types import Scalar
from lipfed_flwr.data.left_out import LeftOut
from lipfed_flwr.data.names import key_of, positions
from lipfed_flwr.data.scores import open_sheet, read_rows
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.tally import edges_to_send


class AuditRequest(BaseModel):
    """Without a layout it asks for the names in the node's table, and with one for its counts."""

    settings: AuditSettings
    layout: Layout | None = None


def answer(node: Node, config: Mapping[str, object]) -> dict[str, Scalar]:
    request = AuditRequest.model_validate_json(str(config[DESCRIPTION]))
    if not node.config:
        raise RefusalError("it is simulated, and holds no scores. Use `lipfed audit`.")
    if node.config.dp_limit is not None:
        raise RefusalError(
            "it has a dp-limit, and an audit's counts are exact. To take part, start it without one."
        )
    settings, name, left_out = node.config.applied_to(request.settings), node.config.name, LeftOut()
    if (path := Path(str(settings.data))).is_dir():
        raise RefusalError(f"its data, {path}, is a folder. For an audit, give the node one file.")
    rows, _ = read_rows(open_sheet(path, settings, left_out), name, settings, left_out)
    if len(set(map(key_of, set(rows.sites)))) > 1:
        rows = rows.where(positions(rows.sites, [name]) == 0)
        if not len(rows.sites):
            raise RefusalError(
                f"its file holds several sites, and none is '{name}'. Set site in its --node-config "
                f"to a value of '{settings.client_column}'."
            )
    if not request.layout:
        left_out.warn(console := Console(logging.getLogger("flwr").info))
        return {"names": rows.names().model_dump_json(), "warnings": console.sendable_warnings()}

    rows = replace(rows, sites=np.full(len(rows.sites), name, dtype=object))
    edges = edges_to_send(request.layout, node.score_bins)
    return pack(
        rows.count(replace(request.layout, clients=[name]), settings.threshold, edges).arrays()
    )
