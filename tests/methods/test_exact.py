"""`regression` and `mixed`, against statsmodels and against sums done by hand."""

import sys

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from lab import Lab, pin_rosters
from scipy.optimize import minimize
from scipy.special import expit
from support import command

import lipfed_flwr
from experiments.sites.exact import off_from_r
from lipfed_flwr import InputError, RunError

pytestmark = pytest.mark.usefixtures("ten_people", "no_run_reports")
SITES = ["a", "b", "c", "d", "e"]
RUN = {"label": "ill", "client_column": "site", "split_column": "side", "quiet": True}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def clinics(rows=1000, shifts=(-1, -0.5, 0, 0.5, 1), slopes=(1,) * 5, seed=0):
    random = np.random.default_rng(seed)
    site, age = np.arange(rows) % len(shifts), random.normal(60, 15, rows).round(3)
    ward = random.choice(["1/2", "3", "4"], rows)
    odds = np.take(shifts, site) + np.take(slopes, site) * (age - 60) / 15 + 0.7 * (ward == "4")
    table = {"site": np.take(SITES, site), "age": age, "ward": ward}
    table["side"] = np.where(random.random(rows) < 0.8, "train", "test")
    return pd.DataFrame(table | {"ill": 1 * (random.random(rows) < expit(odds))})


def fit(table, method="regression", out="run", **own):
    return lipfed_flwr.run(data=table, method=method, out=out, **RUN | own)


def design(table, *more):
    columns = {"(intercept)": 1, "age": table["age"], **{name: table[name] for name in more}}
    columns |= {f"ward={value}": table["ward"] == value for value in "34"}
    return pd.DataFrame(columns).astype(float)


def training(table):
    return table[table["side"] == "train"]


def assert_equal_fits(run, known, tolerance=1e-4):
    ours = run.coefficients.set_index("term")
    assert set(ours.index) == set(known.params.index) and run.summary["fit"]["converged"]
    ours = ours.loc[known.params.index]
    assert ours["estimate"].to_numpy() == pytest.approx(known.params, rel=tolerance)
    assert ours["se"].to_numpy() == pytest.approx(known.bse, rel=tolerance)
    assert ours[["low", "high"]].to_numpy() == pytest.approx(np.exp(known.conf_int()), rel=1e-3)


def logit(rows, columns, **how):
    return sm.GLM(rows["ill"], columns, sm.families.Binomial()).fit(tol=1e-12, **how)


@pytest.mark.parametrize("secure", [False, True])
def test_regression_is_the_pooled_fit_with_gaps_and_values_far_from_the_mean(secure):
    table = clinics(3000).assign(rare=lambda t: 1 * (t.index % 131 == 0))  # a 1 lies 11 SD out
    table["dose"] = np.where(table.index % 7, np.cos(table.index) + 2000, np.nan)
    run, rows = fit(table, secure_aggregation=secure), training(table)
    filled = {"dose": run.task.table.columns["dose"].mean}
    columns = design(rows.fillna(filled), "rare", "dose")
    known = logit(rows, columns := columns.assign(**{"dose=(missing)": 1.0 * rows["dose"].isna()}))
    assert_equal_fits(run, known, 1e-3)
    assert run.predict(rows)["p(1)"].to_numpy() == pytest.approx(known.predict(columns), abs=1e-5)


@pytest.mark.parametrize(("method", "tolerance"), [("regression", 1e-3), ("mixed", 0.03)])
def test_impact_gives_what_glm_and_glmer_give_in_r(method, tolerance, real_data, tmp_path):
    real_data("impact")
    assert off_from_r(method, tmp_path) < tolerance


def test_the_coefficients_are_those_of_the_positive_label():
    rows = training(table := clinics())
    assert_equal_fits(fit(table, positive=0), logit(rows.assign(ill=1 - rows["ill"]), design(rows)))


def test_three_labels_are_each_compared_with_the_first():
    table = clinics().assign(ill=lambda t: t["ill"] + (t.index % 3 == 0) * t["ill"])
    ours, rows = fit(table).coefficients, training(table)
    known = sm.MNLogit(rows["ill"], design(rows)).fit(disp=0)
    assert list(ours["label"]) == ["1"] * 4 + ["2"] * 4
    assert ours["estimate"].to_numpy() == pytest.approx(known.params.T.stack(), rel=1e-4)
    assert ours["se"].to_numpy() == pytest.approx(known.bse.T.stack(), rel=1e-4)


def test_a_patients_repeated_rows_do_not_narrow_the_intervals():
    once = clinics(400).assign(patient=lambda t: t.index)
    rows = training(table := pd.concat([once, once[::2], once[::2]], ignore_index=True))
    clusters = {"groups": rows["patient"], "use_correction": False}
    known = logit(rows, design(rows), cov_type="cluster", cov_kwds=clusters)
    assert_equal_fits(run := fit(table, id_column="patient"), known)
    assert run.summary["fit"]["errors_by_person"]


def test_collinear_and_rare_terms_are_left_out_and_named():
    table = clinics().assign(months=lambda t: 12 * t["age"], few=lambda t: 1 * (t.index < 6))
    run, rows = fit(table), training(table)
    assert (run.summary["fit"]["collinear"], run.summary["fit"]["rare"]) == (["months"], ["few"])
    assert_equal_fits(run, logit(rows, design(rows)))
    assert all(any(name in text for text in run.summary["warnings"]) for name in ("months", "few"))


def test_a_separating_term_is_held_back_and_leaves_the_others_as_they_are():
    table = clinics().assign(scan=lambda t: np.where(t["ill"] & (t.index % 9 == 0), "yes", "no"))
    run, rest = fit(table), training(table[table["scan"] == "no"])
    ours, known = run.coefficients.set_index("term"), logit(rest, design(rest))
    assert run.summary["fit"]["separated"] == ["scan=yes"] and run.summary["fit"]["converged"]
    assert 2 < ours.loc["scan=yes", "estimate"] < 8
    assert (abs(ours["estimate"] - known.params) / known.bse).max() < 0.1


def laplace_loss(rows, values):
    """Minus the log of the marginal likelihood, with an intercept for each site."""
    logits, variance, total = design(rows).to_numpy() @ values[:-1], values[-1] ** 2, 0
    for at in rows.groupby("site").indices.values():
        ill, own = rows["ill"].to_numpy()[at], 0
        for _ in range(8):
            risks = expit(logits[at] + own)
            information = (risks * (1 - risks)).sum() + 1 / variance
            own += ((ill - risks).sum() - own / variance) / information
        total += np.logaddexp(0, (1 - 2 * ill) * (logits[at] + own)).sum()
        total += own**2 / variance / 2 + np.log(information * variance) / 2
    return total


def test_mixed_intercepts_maximise_the_marginal_likelihood():
    run, rows = fit(table := clinics(), "mixed", mixed_slopes=False), training(table)
    ours = np.append(run.coefficients["estimate"], run.summary["fit"]["site_intercept_sd"])
    errors = np.append(run.coefficients["se"], ours[-1] / 3)
    best = minimize(lambda step: laplace_loss(rows, ours + step * errors), np.zeros(5))
    assert run.summary["fit"]["converged"]
    assert np.abs(best.x).max() < 0.1 and run.summary["fit"]["site_slope_sd"] == 0


def test_mixed_finds_a_sites_own_slope_and_bears_a_site_with_one_label():
    table = clinics(2500, slopes=(1, 1, 1, -1, 1))
    table.loc[table["site"] == "a", "ill"] = 0
    run = fit(table, "mixed+adapt", accept="reversed-labels,other-labels")
    ages = pd.DataFrame({"age": [45, 75], "ward": "3"})
    risks = {site: run.predict(ages, site=site)["p(1)"].to_numpy() for site in "acd"}
    assert risks["a"].max() < 0.02
    assert risks["c"] == pytest.approx(expit([-1, 1]), abs=0.07)
    assert risks["d"] == pytest.approx(expit([1.5, -0.5]), abs=0.07)
    assert run.summary["site_models"]["c"]["notes"].keys() == {"offset"}


def test_among_sites_that_are_alike_mixed_is_the_pooled_fit():
    one = clinics(200, shifts=(0,))
    rows = training(
        table := pd.concat(
            [one.assign(site=s, age=one["age"] + k / 1e3) for k, s in enumerate("abc")],
            ignore_index=True,
        )
    )
    assert_equal_fits(fit(table, "mixed", mixed_slopes=False), logit(rows, design(rows)), 1e-3)


def test_an_unfinished_fit_says_so_and_resumes_to_the_same_figures():
    whole, short = fit(table := clinics(), "mixed", "whole"), fit(table, "mixed", rounds=3)
    assert not short.summary["fit"]["converged"] and len(short.summary["warnings"]) == 1
    resumed = lipfed_flwr.run(resume="run", data=table, rounds=100, quiet=True)
    assert resumed.coefficients.equals(whole.coefficients) and not resumed.summary["warnings"]


@pytest.mark.parametrize("method", ["regression", "mixed"])
def test_a_new_site_gets_its_own_level_of_risk(method):
    run, new = fit(clinics(), method), clinics(600, shifts=(-1.5,), seed=1).assign(site="new")
    own = lipfed_flwr.adapt(run, new, out="new.safetensors", quiet=True)
    assert run.predict(new)["p(1)"].mean() > 1.4 * new["ill"].mean()
    assert own.predict(new)["p(1)"].mean() == pytest.approx(new["ill"].mean(), abs=0.03)


def test_a_site_that_adapts_after_mixed_gets_the_threshold_of_the_sites_models():
    table = clinics(shifts=(-2, -1, 0, 1, 2))
    run = fit(table, "mixed", threshold="sensitivity=0.8")
    own = lipfed_flwr.adapt(run, table, site="c", out="c.safetensors", quiet=True)
    found = own.predict(table[table["site"] == "c"])
    of_sites, shared = run.summary["site_models"]["c"]["threshold"], run.summary["threshold"]
    assert (found["prediction"] == "1").equals(found["p(1)"] >= of_sites)
    assert found["p(1)"].between(*sorted([of_sites, shared])).any()


def test_a_new_site_reaches_the_sensitivity_of_a_run_that_tested_nothing():
    final = {"split_column": None, "test_fraction": 0, "threshold": "sensitivity=0.8"}
    run = fit(clinics().drop(columns="side"), "mixed+adapt", **final)
    new = clinics(shifts=(-1.5,), seed=1).assign(site="new")
    own = lipfed_flwr.adapt(run, new, out="new.safetensors", quiet=True)
    found = own.predict(new[new["ill"] == 1])["prediction"] == "1"
    assert found.mean() == pytest.approx(0.8, abs=0.03)
    with pytest.raises(InputError, match="predict"):
        lipfed_flwr.audit(own, data=new)


def test_nodes_give_the_simulations_fit_through_a_secure_sum(tmp_path, no_waiting):
    table, settings = clinics(600, shifts=(-1, 0, 1)), {"label": "ill", "method": "mixed"}
    pin_rosters(tmp_path, SITES[:3])
    own = {"secure_aggregation": "auto", "split_column": "side"}
    for site, rows in table.groupby("site"):
        rows.drop(columns="site").to_csv(f"{site}.csv", index=False)
    lab = Lab(tmp_path, *(own | {"data": tmp_path / f"{site}.csv"} for site in SITES[:3]))
    run = lab.flwr_run(out=tmp_path / "out", dataset="table", **settings)
    simulated, rows = fit(table, "mixed"), table[table["site"] == "a"]
    assert run.settings["secure-aggregation"] is True
    pd.testing.assert_frame_equal(run.coefficients, simulated.coefficients, rtol=1e-6)
    at_node = lipfed_flwr.load(next(tmp_path.glob("site-a/runs/*/site-model.safetensors")))
    assert at_node.predict(rows)["p(1)"].to_numpy() == pytest.approx(
        simulated.predict(rows)["p(1)"], abs=1e-5
    )


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"class_weight": "balanced"}, "class-weight"),
        ({"site_weights": "equal"}, "site-weights"),
        ({"fraction_fit": 0.5}, "fraction-fit"),
        ({"model": "mlp"}, "model"),
        ({"method": "regression+lipfed"}, "lipfed"),
        ({"data": None, "dataset": "acs-income", "dp_epsilon": 1}, "privacy"),
    ],
)
def test_what_would_make_it_inexact_is_refused_before_any_data_is_read(settings, named):
    table = (
        {"data": "absent.csv", "dataset": "table", "label": "ill"}
        if "dataset" not in settings
        else {}
    )
    with pytest.raises(InputError, match=named):
        lipfed_flwr.run(**{"method": "mixed"} | table | settings)


def test_too_many_coefficients_are_refused_with_the_widest_column(monkeypatch):
    monkeypatch.setattr("lipfed_flwr.methods.declarations.Regression.MAX_COEFFICIENTS", 4)
    with pytest.raises(InputError, match="'ward'"):
        fit(clinics())


def test_a_run_its_report_and_its_predictions_import_no_pytorch(tmp_path):
    clinics().to_csv("clinics.csv", index=False)
    script = (
        "import sys, lipfed_flwr\n"
        f"run = lipfed_flwr.run(data='clinics.csv', method='mixed+adapt', out='run', **{RUN})\n"
        "run.predict('clinics.csv')\n"
        "lipfed_flwr.adapt(run, 'clinics.csv', site='a', out='a.safetensors')\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert (done := command(sys.executable, "-c", script, cwd=tmp_path)).returncode == 0, (
        done.stderr
    )
    slope = lipfed_flwr.load("run").coefficients["estimate"][1]
    assert f"{slope:.4g} * [age]" in (tmp_path / "run/report.html").read_text()


def test_fewer_rows_than_terms_are_refused():
    table = clinics(60, shifts=(0, 0))
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 60))).add_prefix("x")
    with pytest.raises(RunError, match="drop-columns"):
        fit(table.drop(columns="ward").join(noise))


def test_a_value_that_a_secure_sum_cannot_hold_is_named():
    table = clinics()
    table.loc[:3, "age"] = 1e7
    with pytest.raises(RunError, match="'age'"):
        fit(table, secure_aggregation=True)
