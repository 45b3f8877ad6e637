"""A client's turn under secure aggregation: what it checks, masks and keeps for a retry."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgpack
import numpy as np
from filelock import FileLock

from lipfed_flwr.client.node_config import DOMINANT_SITE, PART_OF_ROSTER, REPEATABLE
from lipfed_flwr.client.sum_rules import SumRules
from lipfed_flwr.client.workspace import Workspace
from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.core.files import write_atomically
from lipfed_flwr.core.messages import Response
from lipfed_flwr.core.payload import pack, unpack
from lipfed_flwr.core.requests import Train
from lipfed_flwr.core.types import Payload, Weights
from lipfed_flwr.methods.composition import load_parts, model_replies, site_instructions
from lipfed_flwr.methods.fedavg import SQUARED_LENGTH
from lipfed_flwr.privacy import masks
from lipfed_flwr.privacy.masks import Terms, counters_in, digest_of, split_off
from lipfed_flwr.privacy.replies import Trained
from lipfed_flwr.privacy.roster import public_key, read_key, simulated_key
from lipfed_flwr.storage.checksummed_file import DamagedError, read_checksummed, write_checksummed
from lipfed_flwr.training.hooks import Turn
from lipfed_flwr.training.weights import get_weights, trainable_names

HISTORY = "secure.exchange"
"""In a client's state: the exchange that made it."""


class MaskedTurn:
    """Building one checks the request, before any training."""

    def __init__(self, run: Workspace, request: Train, turn: Turn, history: Any) -> None:
        self._run, self._turn, self._start = run, turn, get_weights(turn.model)
        self._terms = terms = Terms.model_validate_json(str(request.secure))
        if request.steps_done or turn.client not in terms.members:
            raise RefusalError("the request is not one of a secure sum that it is in.")
        self._place = terms.members.index(turn.client)
        own, common = split_off(unpack(request.payload), site_instructions(run.settings.method))
        if digest_of(own) != terms.instructions[self._place]:
            raise RefusalError("its instructions are not those that the other sites were told of.")
        if rules := run.sum_rules:
            self._check(rules, own)
            self._key, roster = read_key(rules.node.folder), rules.roster.keys
            self._keys = [roster[run.task.clients[member]] for member in terms.members]
            if self._keys[self._place] != public_key(self._key):
                raise RefusalError("its roster has another key than its own at its place.")
            turn.own_seed = secrets.randbits(128) if REPEATABLE not in rules.consents else None
        else:
            self._key = simulated_key(turn.client)
            self._keys = [public_key(simulated_key(member)) for member in terms.members]

        # Each site hashes what it will really train from. If two differ, the sum is noise.
        self.exchange = digest_of(
            {
                "request": request.model_dump(exclude={"client", "last_turn", "best_turn"}),
                "payload": common,
                "model": self._start,
                "frozen": run.frozen if rules else None,
                "history": history if terms.same_history else None,
                "roster": rules.roster.fingerprint if rules else None,
            }
        )

    def _check(self, rules: SumRules, own: Payload) -> None:
        method, shares = self._run.settings.method, self._terms.shares
        rules.check_weights(shares)
        if not self._terms.same_history:
            rules.allow(PART_OF_ROSTER, "the sites last trained in different rounds")
        for name, (low, high) in site_instructions(method).items():
            if name in own and np.any((own[name] < low) | (own[name] > high)):
                rules.allow(DOMINANT_SITE, f"its {name} is not from {low:g} to {high:g}")
        are_alike = np.allclose(shares[masks.PARAMETERS], shares[masks.REPLIES], rtol=1e-9, atol=0)
        if model_replies(method, self._start) and not (are_alike and self._turn.planned_steps):
            rules.allow_plain(
                f"{method} takes a second sum of the updates, in which other weights or the sites' "
                "own numbers of steps set them apart"
            )

    def once(self, take_turn: Callable[[], Trained]) -> Trained:
        """Let only one vector leave under an exchange's masks. A retry gets the same one again."""
        assert self._run.node
        file = self._run.state(self._turn.client).folder / "masked-reply.safetensors"
        mark = self._run.node.folder / "exchanges" / self.exchange  # it outlasts the run's folder
        mark.parent.mkdir(exist_ok=True)
        with FileLock(mark.with_name(".lock")):
            if not mark.exists():
                reply = take_turn()
                metrics = np.frombuffer(msgpack.packb(reply.metrics), np.uint8)
                arrays = {"vector": reply.model[0], "metrics": metrics}
                write_checksummed(file, arrays, {"exchange": self.exchange})
                write_atomically(mark, "", durable=True)
                return reply
            with suppress(DamagedError):
                arrays, facts = read_checksummed(file)
                if facts["exchange"] == self.exchange:
                    reply = Trained.read(Response(msgpack.unpackb(arrays["metrics"].data)))
                    reply.model = [arrays["vector"]]
                    return reply
        raise RefusalError("it has answered this exchange, and no longer has that reply. Resume.")

    def masked(self, trained: Weights, payload: Payload, keeps_state: bool) -> Trained:
        method, trainable = self._run.settings.method, trainable_names(self._turn.model)
        like = model_replies(method, self._start)
        summed, payload = split_off(payload, like)
        starts = masks.starts_of(self._start, {key: like[key] for key in summed})
        rows = dict.fromkeys(starts, masks.BUFFERS) | dict.fromkeys(trainable, masks.PARAMETERS)
        rows |= dict.fromkeys(summed, masks.REPLIES)
        shares = self._terms.shares[:, self._place]
        vector = masks.encoded(trained | summed, starts, {n: shares[r] for n, r in rows.items()})
        peers = (key for place, key in enumerate(self._keys) if place != self._place)
        masks.add_masks(vector, self._key, peers, self.exchange.encode())
        if any(getattr(part.server_rule, "needs_lengths", False) for part in load_parts(method)):
            changes = (np.subtract(trained[n], starts[n], dtype=float) for n in trainable)
            payload[SQUARED_LENGTH] = sum(np.square(change).sum() for change in changes)
        return Trained(
            model=[vector],
            payload=pack(payload),
            keeps_state=keeps_state,
            counters=[int(trained[name]) for name in counters_in(self._start)],
            summed=list(summed),
        )
