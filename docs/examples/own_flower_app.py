"""An ordinary Flower app on Flower's stock server. The lines marked LipFed are all that is added.

Run it with `python own_flower_app.py`. Its data is made up: three classes, and noisier at each site.
"""

import torch
from flwr.client import ClientApp, NumPyClient
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.simulation import run_simulation
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import DataLoader, TensorDataset

from lipfed_flwr import LipFed, LipFedBarrier  # LipFed

CLASSES, SITES, ROUNDS = 3, 3, 5


class Client(NumPyClient):
    def __init__(self, site):
        torch.manual_seed(site)
        labels = torch.arange(300) % CLASSES
        features = one_hot(labels) + 0.2 * (1 + site) * torch.randn(len(labels), CLASSES)
        self.loader = DataLoader(TensorDataset(features, labels), batch_size=60, shuffle=True)
        self.model = torch.nn.Linear(CLASSES, CLASSES)

    def get_parameters(self, config):
        return [value.numpy() for value in self.model.state_dict().values()]

    def fit(self, parameters, config):
        names = self.model.state_dict()
        self.model.load_state_dict(dict(zip(names, map(torch.tensor, parameters), strict=True)))
        barrier = LipFedBarrier(self.model, self.loader, config, CLASSES)  # LipFed
        optimiser = torch.optim.SGD(self.model.parameters(), lr=0.5)
        for features, labels in self.loader:
            logits = self.model(features)
            loss = cross_entropy(logits, labels)
            loss = loss + barrier(logits, labels)  # LipFed
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        metrics = barrier.metrics()  # LipFed
        return self.get_parameters({}), len(self.loader.dataset), metrics


def server_fn(context):
    strategy = FedAvg(min_fit_clients=SITES, min_available_clients=SITES, fraction_evaluate=0)
    strategy = LipFed(strategy, rounds=ROUNDS)  # LipFed
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=ROUNDS))


def client_fn(context):
    return Client(context.node_config["partition-id"]).to_client()


if __name__ == "__main__":
    run_simulation(ServerApp(server_fn=server_fn), ClientApp(client_fn), num_supernodes=SITES)
