"""Methods that use the interface for site models, as a user's would."""

import numpy as np
from torch import nn

from lipfed_flwr import Method


class Finish(Method):
    """Sites count alike, hold out rows, finish the model, and take an offset from the server."""

    has_site_models = True

    @classmethod
    def client_weights(cls, setup):
        return 1 / setup.group_sizes.sum(axis=1)

    @classmethod
    def held_out_rows(cls, examples, settings, random):
        return random.permutation(len(examples))[:5]

    @classmethod
    def close(cls, closing):
        replies = closing.ask("finish")
        closing.fit_threshold()
        total = sum(reply["held"] for reply in replies.values())
        closing.ask("shift", lambda client: {"total": total, "offset": client - 1.0})

    def closing_step(self, step):
        turn = self.turn
        if step == "finish":
            self.train(own := turn.site_model(), steps=7, learning_rate=0.1)
            turn.keep(own)
            turn.site.notes["closings"] = turn.site.notes.get("closings", 0) + 1
            return {"held": len(turn.held_out)}
        turn.site.offsets = np.array([0, turn.received["offset"]])
        turn.site.notes |= {"total": turn.received["total"], "took": "<b>all</b>"}
        turn.site.notes["threshold seen"] = turn.site.threshold or "none"
        return {}


class Shift(Method):
    """Needs nothing from the training rows, so it can be private."""

    has_site_models = replies_under_privacy = True

    @classmethod
    def close(cls, closing):
        closing.ask("shift")

    def closing_step(self, step):
        self.turn.site.offsets = np.array([0, 1.0])
        self.turn.site.notes["rows"] = len(self.turn.examples)
        return {}


class Alike(Method):
    @classmethod
    def client_weights(cls, setup):
        return 1 / setup.group_sizes.sum(axis=1)


class Undeclared(Method):
    def after_training(self):
        self.turn.keep(self.turn.model)


def normalised(input_shape, num_classes):
    return nn.Sequential(nn.BatchNorm1d(input_shape[0]), nn.Linear(input_shape[0], num_classes))
