"""The two references that a federation lies between: each site alone, and all rows in one place."""

from torch import nn

from lipfed_flwr import Method

from . import declarations


class Local(declarations.Local, Method):
    """Each site trains a model of its own, from the same first model and in the same batches."""

    has_site_models = True

    @classmethod
    def own_parameters(cls, model: nn.Module) -> list[str]:
        return list(model.state_dict())


class Pooled(declarations.Pooled, Method):
    """One model makes `local-epochs` passes a round over all the sites' training rows, shuffled.

    With `site-weights = equal`, each round draws those rows anew, as many from every site.
    """
