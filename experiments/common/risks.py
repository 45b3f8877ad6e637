"""How true a table run's risks are, beside those of scikit-learn on the same rows in one place."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss

import lipfed_flwr
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.core.console import Console
from lipfed_flwr.data.examples import Split
from lipfed_flwr.data.loading import open_data
from lipfed_flwr.data.views import Joined


def risk_figures(run: lipfed_flwr.Run) -> dict[str, float]:
    """Return figures over all sites' scored rows, if the run has one model of two labels."""
    task = run.task
    if (
        run.settings["dataset"] != "table"
        or len(task.labels) != 2
        or run.summary.get("site_models")
    ):
        return {}
    data = open_data(resolve_settings(run.settings), Console.for_user(quiet=True))

    def rows(split: Split) -> tuple[np.ndarray, np.ndarray]:
        joined = Joined([data.examples(task, client, split) for client in range(len(task.clients))])
        return joined.features(np.arange(len(joined)), None), joined.labels

    features, labels = rows("evaluate")
    risks = run.model(torch.from_numpy(features)).softmax(dim=1)[:, 1].detach().double().numpy()
    pooled = LogisticRegression(max_iter=1000).fit(*rows("train")).predict_proba(features)[:, 1]
    return {
        "mean_risk": risks.mean(),
        "observed_share": labels.mean(),
        "brier": brier_score_loss(labels, risks),
        "scikit_learn_brier": brier_score_loss(labels, pooled),
    }
