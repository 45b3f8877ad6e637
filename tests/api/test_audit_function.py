"""`audit RUN` with a dataset function."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import lipfed_flwr
from lipfed_flwr import InputError


def cases(seed):
    random = np.random.default_rng(seed)

    def case(n):
        return {"x": random.normal(n % 2, size=2), "label": n % 2, "sex": "FM"[n // 2 % 2]}

    return {site: [case(n) for n in range(80)] for site in ("north", "south")}


def test_a_run_is_audited_on_new_items_and_not_on_its_own(tmp_path, no_reports, no_engine):
    run = lipfed_flwr.run(dataset=lambda: cases(0), group_by="sex", rounds=1, out=tmp_path / "run")
    found = lipfed_flwr.audit(run, data=lambda: cases(1))
    items = [*cases(1)["north"], *cases(1)["south"]]
    logits = run.model(torch.tensor(np.array([item["x"] for item in items])).float()).detach()
    labels = [item["label"] for item in items]
    assert found.subgroups["count"].tolist() == [20] * 8
    assert found.subgroups["correct"].sum() == (logits.argmax(1).numpy() == labels).sum()
    auc = found.sites.query("client == 'north' and metric == 'auc'")["value"].item()
    assert auc == pytest.approx(roc_auc_score(labels[:80], logits.softmax(1)[:80, 1]), abs=0.01)
    with pytest.raises(InputError, match="trained-on"):
        lipfed_flwr.audit(run, data=lambda: cases(0))
