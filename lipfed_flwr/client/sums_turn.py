"""A client's turn in an exact method. It sends sums as its update, and keeps nothing."""

from typing import Any

from lipfed_flwr.client.masked_turn import MaskedTurn
from lipfed_flwr.client.scoring import score
from lipfed_flwr.client.turn_state import begin_turn
from lipfed_flwr.client.workspace import Workspace
from lipfed_flwr.core.errors import RunError
from lipfed_flwr.core.requests import Train
from lipfed_flwr.methods.exact.sums import SCALE, SiteFit
from lipfed_flwr.methods.exact.terms import Terms
from lipfed_flwr.privacy.masks import LIMIT
from lipfed_flwr.privacy.replies import Trained
from lipfed_flwr.training.weights import with_weights


def send_sums(run: Workspace, request: Train, model: Any) -> Trained:
    if run.sum_rules and not request.secure:
        run.sum_rules.allow_plain("the request is not for a secure sum")
    turn, size = begin_turn(run, request, model), run.shared_sizes(request.client).total
    secure, fit = request.secure and MaskedTurn(run, request, turn), SiteFit(model, turn.examples)
    sums = fit.sums(Terms(run.task.table) if run.task.table and request.round == 1 else None)
    update = model.weights | {name: each * (SCALE / size) for name, each in sums._asdict().items()}
    if secure and (squares := update["information"].diagonal()).max() > LIMIT:
        assert run.task.table
        name = Terms(run.task.table).names[squares.argmax() % (1 + run.task.table.width)]
        raise RunError(
            f"some of its values of '{name}' lie too far from the usual ones for a secure sum. "
            "Correct them, or take that column's logarithm."
        )
    if secure:
        reply = secure.once(lambda: secure.masked(update, {}, keeps_state=False))
    else:
        reply = Trained(model=list(update.values()), keeps_state=False)
    if request.score:
        scored = score(run, request, with_weights(model, fit.own.weights))
        reply.tally, reply.predicted = scored.tally, scored.predicted
    reply.size = size
    return reply
