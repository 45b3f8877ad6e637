"""The one NumPyClient. It sends models, sums and counts, never an example."""

from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar

from lipfed_flwr.client.site import Site
from lipfed_flwr.core.payload import to_bytes
from lipfed_flwr.core.requests import Several, read_request
from lipfed_flwr.core.several import SEVERAL, joined, separated
from lipfed_flwr.privacy.replies import Trained

Config = dict[str, Scalar]


class SubgroupClient(NumPyClient):
    """Flower's three calls differ in whether a model comes and goes. The config has the request."""

    def __init__(self, site: Site) -> None:
        self._site = site

    def get_properties(self, config: Config) -> Config:
        return self._site.answer(read_request(config)).metrics

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Config]:
        if SEVERAL in config:
            return self._fit_several(Several.model_validate(config))
        reply = self._site.answer(read_request(config), parameters)
        assert isinstance(reply, Trained)
        return list(reply.model), reply.size, reply.metrics

    def _fit_several(self, request: Several) -> tuple[NDArrays, int, Config]:
        replies = [
            (r.metrics, [*map(to_bytes, r.model)], r.size)
            if isinstance(r, Trained)
            else (r.metrics, [], 0)
            for r in self._site.answer_several(separated(request.several), request.are_stacked)
        ]
        return [], sum(size for *_, size in replies), {SEVERAL: joined(replies)}

    def evaluate(self, parameters: NDArrays, config: Config) -> tuple[float, int, Config]:
        """Flower asks for a loss and a size, which the server works out from the counts."""
        return 0.0, 0, self._site.answer(read_request(config), parameters).metrics
