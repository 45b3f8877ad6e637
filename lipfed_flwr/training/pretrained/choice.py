"""The pretrained network that `model` names."""

from lipfed_flwr.config.catalog import HF
from lipfed_flwr.config.sections import TrainingSettings
from lipfed_flwr.core.task import Task
from lipfed_flwr.training.pretrained.network import Pretrained
from lipfed_flwr.training.pretrained.text_network import TextNetwork
from lipfed_flwr.training.pretrained.timm_network import TimmNetwork


def pretrained_network(settings: TrainingSettings, task: Task) -> Pretrained:
    if settings.model.startswith(HF):
        return TextNetwork(settings, len(task.labels))
    return TimmNetwork(settings, task.input_shape, len(task.labels))
