"""The exact methods' classes. In `client/handlers.py`, sums take the place of their training."""

from typing import cast

from lipfed_flwr.core.types import Payload
from lipfed_flwr.methods import declarations
from lipfed_flwr.methods.exact.strategy import Newton
from lipfed_flwr.methods.exact.sums import SiteFit
from lipfed_flwr.methods.method import Closing, Method
from lipfed_flwr.training.weights import Linear


class Regression(declarations.Regression, Method):
    """The logistic regression of all sites' rows."""

    server_rule = Newton


class Mixed(declarations.Mixed, Method):
    """The same with each site's own intercept and slopes, which are shrunk to the shared ones."""

    server_rule = Newton
    has_site_models = True
    needs_only_sums = True
    replies_under_privacy = True  # its closing step sends nothing. The declaration refuses privacy.

    @classmethod
    def close(cls, closing: Closing) -> None:
        closing.ask("keep")

    def closing_step(self, step: str) -> Payload:
        fit = SiteFit(cast(Linear, self.turn.model), self.turn.examples)
        self.turn.site.weights = fit.own.state_dict
        return {}
