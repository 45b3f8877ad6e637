"""What a report shows where sites were held out, or nothing was tested."""

import re

import pytest
from made_up import hospitals

import lipfed_flwr

pytestmark = pytest.mark.usefixtures("ten_people", "no_engine", "no_charts")
TABLE = hospitals().query("site != 'Reversed' and site != 'Tiny'")
SETTINGS = {"data": TABLE, "label": "ill", "client_column": "site", "quiet": True}


@pytest.mark.parametrize(
    ("held_out", "share", "plotted"),
    [("Low", 0.2, {"High", "Plain"}), ("Low", 0, {"Low"}), (None, 0, set())],
)
def test_a_run_shows_the_sites_that_it_tested(tmp_path, held_out, share, plotted):
    split = {"hold_out_sites": held_out, "test_fraction": share}
    run = lipfed_flwr.run(method="regression", out=tmp_path, **SETTINGS | split)
    page = (tmp_path / "report.html").read_text()
    assert {
        site for site in ("High", "Low", "Plain") if re.search(f"<figcaption[^>]*>{site}", page)
    } == plotted
    assert f"{run.coefficients['odds_ratio'].iloc[-1]:.4g}" in page and "n/a" not in str(run)
    if held_out:
        slope = run.held_out.by_client[0]["calibration_slope"]
        assert "{:.2f} ({:.2f} to {:.2f})".format(*slope) in str(run)


def test_a_sweep_without_test_rows_shows_its_held_out_sites_alone(tmp_path):
    split = {"hold_out_sites": "Low", "test_fraction": 0}
    sweep = lipfed_flwr.compare(
        methods="regression,mixed", seeds=[0], out=tmp_path, **SETTINGS | split
    )
    for run in sweep.runs.values():
        assert f"{run.summary['held_out']['pooled']['auc']['value']:.3f}" in str(sweep)
    assert "missing" not in str(sweep) and not [*tmp_path.glob("figures/*")]
