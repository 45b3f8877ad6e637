"""The comparison of methods on real sites."""

import pandas as pd
import pytest

from experiments.common.results import Experiment
from experiments.sites import choosing


@pytest.mark.usefixtures("no_reports", "small_sample")
def test_choosing_tunes_on_validation_data_and_then_tests(tmp_path, monkeypatch):
    monkeypatch.setattr(Experiment, "signature", lambda *_: "")  # which would double the time
    words = ["--profile=tiny", "--engine=local", "--data=sample", "--methods=afl"]
    choosing.main([*words, f"--out={tmp_path}"])
    rows = pd.read_csv(tmp_path / "results/tiny/sample.csv")
    is_try = rows["variant"].str.contains("evaluate-on=validation")
    assert rows["seed"][is_try].tolist() == [100] * 3 and rows["seed"][~is_try].tolist() == [0]
