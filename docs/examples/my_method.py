"""A method of your own. Run it with `lipfed run --method my_method:RobustAndCalm+lipfed`."""

import numpy as np
from pydantic import BaseModel, Field

from lipfed_flwr import FedAvg, Method


class MedianStep(FedAvg):
    """The server rule: move each parameter by the median of the clients' changes."""

    def aggregate(self, updates):
        changes = np.stack([self.delta(update) for update in updates])
        return self.descend(np.median(changes, axis=0), updates)


class RobustAndCalm(Method):
    """Every part is optional. An instance serves one client for one round."""

    class Options(BaseModel):
        strength: float = Field(0.001, ge=0, description="How much large logits cost.")

    server_rule = MedianStep

    def transform_batch(self, batch):
        """Shift the images sideways by a pixel on every other step."""
        return batch._replace(features=batch.features.roll(self.turn.steps % 2, dims=-1))

    def loss_term(self, step):
        """Discourage large logits."""
        return self.options.strength * step.logits.square().mean()
