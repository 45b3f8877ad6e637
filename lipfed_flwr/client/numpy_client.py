"""The one NumPyClient. It sends models, sums and counts, never an example."""

from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar

from lipfed_flwr.client.site import Site
from lipfed_flwr.core.requests import read_request
from lipfed_flwr.privacy.replies import Trained

Config = dict[str, Scalar]


class SubgroupClient(NumPyClient):
    """Flower's three calls differ in whether a model comes and goes. The config has the request."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def get_properties(self, config: Config) -> Config:
        return self._site.answer(read_request(config)).metrics

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Config]:
        reply = self._site.answer(read_request(config), parameters)
        assert isinstance(reply, Trained)
        return list(reply.model), reply.size, reply.metrics

    def evaluate(self, parameters: NDArrays, config: Config) -> tuple[float, int, Config]:
        """Flower asks for a loss and a size, which the server works out from the counts."""
        return 0.0, 0, self._site.answer(read_request(config), parameters).metrics
