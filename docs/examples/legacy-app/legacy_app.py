"""A Flower app on the legacy API. The lines marked LipFed and audit are all that is added.

Its data is made up, and gets noisier from site to site.
"""

import torch
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.serverapp import ServerApp
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import DataLoader, TensorDataset

from lipfed_flwr import Audited, LipFed, LipFedBarrier, audit_counts

CLASSES = 2


def new_model():
    torch.manual_seed(0)
    return torch.nn.Linear(CLASSES, CLASSES)


def load_data(site, is_test):
    generator = torch.Generator().manual_seed(2 * site + is_test)
    labels = torch.arange(400) % CLASSES
    noise = 0.3 * (1 + site) * torch.randn(len(labels), CLASSES, generator=generator)
    return DataLoader(TensorDataset(one_hot(labels) + noise, labels), batch_size=80)


def get_weights(model):
    return [value.numpy() for value in model.state_dict().values()]


def model_with(weights):
    model = new_model()
    model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, weights), strict=True)))
    return model


class Client(NumPyClient):
    def __init__(self, site):
        self.site = site

    def fit(self, parameters, config):
        model, loader, metrics = model_with(parameters), load_data(self.site, is_test=False), {}
        barrier = LipFedBarrier(model, loader, config, CLASSES)  # LipFed
        optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
        for features, labels in loader:
            logits = model(features)
            loss = cross_entropy(logits, labels)
            loss = loss + barrier(logits, labels)  # LipFed
            optimiser.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 2)
            optimiser.step()
        metrics.update(barrier.metrics())  # LipFed
        return get_weights(model), len(loader.dataset), metrics

    def evaluate(self, parameters, config):
        site, model, metrics = self.site, model_with(parameters), {}
        loader = load_data(site, is_test=True)
        features, labels = loader.dataset.tensors
        metrics.update(audit_counts(model, loader, config, site))  # audit
        return cross_entropy(model(features), labels).item(), len(labels), metrics


def client_fn(context):
    return Client(context.node_config["partition-id"]).to_client()


def server_fn(context):
    rounds, out = context.run_config["rounds"], context.run_config["out"]
    strategy = FedAvg(initial_parameters=ndarrays_to_parameters(get_weights(new_model())))
    strategy = LipFed(strategy, rounds=rounds)  # LipFed
    strategy = Audited(strategy, rounds=rounds, out=out)  # audit
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=rounds))


client_app = ClientApp(client_fn)
server_app = ServerApp(server_fn=server_fn)
