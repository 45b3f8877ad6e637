"""A Flower app on the Message API. The lines marked LipFed and audit are all that is added.

Its data is made up, and gets noisier from site to site.
"""

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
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


client_app = ClientApp()
server_app = ServerApp()


@client_app.train()
def train(msg, context):
    site, config, model = context.node_config["partition-id"], msg.content["config"], new_model()
    model.load_state_dict(msg.content["arrays"].to_torch_state_dict())
    loader = load_data(site, is_test=False)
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
    metrics = MetricRecord({"num-examples": len(loader.dataset)})
    metrics.update(barrier.metrics())  # LipFed
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=msg)


@client_app.evaluate()
def evaluate(msg, context):
    site, config, model = context.node_config["partition-id"], msg.content["config"], new_model()
    model.load_state_dict(msg.content["arrays"].to_torch_state_dict())
    loader = load_data(site, is_test=True)
    features, labels = loader.dataset.tensors
    loss = cross_entropy(model(features), labels).item()
    metrics = MetricRecord({"num-examples": len(labels), "loss": loss})
    metrics.update(audit_counts(model, loader, config, site))  # audit
    return Message(RecordDict({"metrics": metrics}), reply_to=msg)


@server_app.main()
def main(grid, context):
    rounds, out = context.run_config["rounds"], context.run_config["out"]
    strategy = FedAvg()
    strategy = LipFed(strategy, rounds=rounds)  # LipFed
    strategy = Audited(strategy, rounds=rounds, out=out)  # audit
    strategy.start(grid, ArrayRecord(new_model().state_dict()), num_rounds=rounds)
