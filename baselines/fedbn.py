"""FedBN (Li, Jiang, Zhang, Kamp and Dou 2021).

Unlike in the paper, GroupNorm and LayerNorm count too.
"""

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from lipfed_flwr import Method

NORMALISATIONS = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


class FedBN(Method):
    """Each site keeps its normalisation layers, parameters and statistics alike.

    The server still averages them, but only for sites that were not in the run.
    """

    has_site_models = True

    @classmethod
    def own_parameters(cls, model: nn.Module) -> list[str]:
        return [
            name
            for prefix, layer in model.named_modules(remove_duplicate=False)
            if isinstance(layer, NORMALISATIONS)
            for name in layer.state_dict(prefix=f"{prefix}.")
        ]
