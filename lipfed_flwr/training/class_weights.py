"""`class-weight = balanced`: every label counts alike in the training loss."""

from lipfed_flwr.core.types import Floats, Indices


def balanced_weights(group_sizes: Indices | Floats, num_labels: int, least: float = 1) -> Floats:
    """Return w_y = n / (L n_y), from the training examples of all clients, clients by groups.

    L is the number of labels that occur, so the mean weight is 1. No n_y counts as under `least`.
    """
    counts = group_sizes.sum(axis=0).reshape(num_labels, -1).sum(axis=1)
    weights: Floats = counts.sum() / ((counts > 0).sum() * counts.clip(min=least))
    return weights
