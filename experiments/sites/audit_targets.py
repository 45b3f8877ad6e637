"""Measure the audit's error rates and coverage on made-up sites. docs/results.md has the figures.

python -m experiments.sites.audit_targets [--trials 1000] [--only WORD]
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

import lipfed_flwr
from lipfed_flwr.config.catalog import FEWEST_PEOPLE
from lipfed_flwr.core.problems import StopError
from lipfed_flwr.metrics.analysis import Analysis
from lipfed_flwr.metrics.causes import cause_of, moved_threshold
from lipfed_flwr.metrics.counting import count_rows
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.findings import find
from lipfed_flwr.metrics.intervals import Estimate
from lipfed_flwr.metrics.layout import Layout
from lipfed_flwr.metrics.performance import performance
from lipfed_flwr.metrics.seeds import paired_variances, sampling_variances
from lipfed_flwr.metrics.tally import Tally, standard_edges

MIN_GAP, RULE = 0.02, {"hide_below": FEWEST_PEOPLE}
Trial = Callable[[np.random.Generator], dict[str, float]]


def layout_of(sites, labels, strata=1):
    def names(number):
        return [str(index) for index in range(number)]

    return Layout(names(sites), names(labels), {"sex": names(strata)} if strata > 1 else {})


def cells(random, sites, labels, size, rate=0.85, drop=0.0, strata=1, visits=0):
    """Every cell has the same true rate, but the first is lower by `drop`.

    A size of None is anything from 20 to 500. With `visits`, it counts people, who have that many
    rows on average, and whose own rates differ widely.
    """
    layout, shape = layout_of(sites, labels, strata), (sites, labels * strata)
    count = np.full(shape, size) if size else np.rint(20 * 25 ** random.random(shape)).astype(int)
    rates = np.full(shape, rate)
    rates[0, 0] -= drop
    if visits:
        cell = np.repeat(np.arange(count.size), count.ravel())
        own = random.beta(rates.ravel()[cell], 1 - rates.ravel()[cell])
        people = np.repeat(np.arange(len(cell)), random.geometric(1 / visits, len(cell)))
        site, group = np.unravel_index(cell[people], shape)
        predictions = (group // strata + (random.random(len(people)) > own[people])) % labels
        tally = count_rows(
            layout, site, group, predictions, people=people, fewest=RULE["hide_below"]
        )
    else:
        tally = Tally(count, random.binomial(count, rates))
    evidence = Evidence(layout, tally, min_size=20, **RULE)
    found, (low, high) = find(evidence, MIN_GAP), evidence.worst_interval
    if drop:
        result = {"found": any((c.client, c.label) == (0, 0) for c in found.at_clients)}
    else:
        result = {"any finding": bool(found.at_clients or found.in_categories)}
    return result | {"worst covered": low <= rate - drop <= high, "width": high - low}


def scored(random, sites, size, prevalence, shift=0.0, separation=2.0):
    """Calibrated binormal scores, two deviations apart. The first site's may be shifted or closer."""
    site = np.repeat(np.arange(sites), size)
    label = (random.random(len(site)) < prevalence).astype(int)
    signal = random.normal((label - 0.5) * np.where(site, 2, separation) - (site == 0) * shift)
    scores = expit(2 * signal + np.log(prevalence / (1 - prevalence)))
    layout = layout_of(sites, 2)
    rows = site, label, signal > 0, scores
    tally = count_rows(layout, *rows, fewest=RULE["hide_below"], edges=standard_edges())
    return Evidence(layout, tally, min_size=20)


def figures(random, size, prevalence):
    tpr = ndtr(1)
    ppv = prevalence * tpr / (prevalence * tpr + (1 - prevalence) * (1 - tpr))
    truth = {"balanced_accuracy": tpr, "auc": ndtr(2**0.5), "ppv": ppv, "observed_over_expected": 1}
    found = performance(scored(random, 1, size, prevalence))
    return {name: found[name].low <= value <= found[name].high for name, value in truth.items()}


def case_mix(random, sites, size, level=-1.0, spread=0.7, boldness=1.0, strata=1):
    """Outcomes are drawn from the true risks, at sites whose patients differ in how sick and how
    alike they are. The scores' logits are `boldness` times the true ones, at every site."""
    site = np.repeat(np.arange(sites), size)
    mean, width = random.normal(level, spread, sites), random.lognormal(0.3, spread / 3, sites)
    truth = random.normal(mean[site], width[site])
    groups = (random.random(len(site)) < expit(truth)) * strata + np.arange(len(site)) % strata
    layout, rows = (
        layout_of(sites, 2, strata),
        (site, groups, truth > level, expit(boldness * truth)),
    )
    tally = count_rows(layout, *rows, fewest=RULE["hide_below"], edges=standard_edges())
    analysis = Analysis(Evidence(layout, tally, min_size=20), MIN_GAP)
    names = [cause.name for cause in analysis.causes.values()]
    result = {"any finding": bool(names), "any blame": bool({"threshold", "separation"} & {*names})}
    return result | ({"called case mix": names.count("case-mix") / len(names)} if names else {})


def causes(random, size=600, **change):
    evidence = scored(random, 10, size, 0.3, **change)
    ours = [c for c in find(evidence, MIN_GAP).at_clients if c.client == 0]
    name = cause_of(ours[0], evidence).name if ours else "not found"
    result = {each: name == each for each in ("threshold", "separation", "case-mix", "unclear")}
    if moved := moved_threshold(0, 1, evidence):
        signal = (np.log(moved.threshold / (1 - moved.threshold)) - np.log(0.3 / 0.7)) / 2
        apart, shift = change.get("separation", 2) / 2, change.get("shift", 0)
        truth = ndtr(signal + apart + shift) + ndtr(apart - shift - signal)
        result["moved threshold's bias"] = (sum(f.value for f in moved.after) - truth) / 2
    return result


def sweep(random, seeds, test_share, gain=0.0):
    """Two models that err on partly different rows of one table of 1,000, and are equally good but
    for `gain`. Each seed scores a share of the table, and adds a little luck of its own."""
    layout, rows = layout_of(2, 2), np.arange(1000)
    hardness, runs = random.normal(size=1000), []
    margins = [0.9 * hardness + 0.4 * random.normal(size=1000) for _ in range(2)]
    for _ in range(seeds):
        test = rows if test_share == 1 else random.permutation(rows)[: int(1000 * test_share)]
        pair = []
        for margin, skill in zip(margins, (1, 1 + gain), strict=True):
            is_wrong = margin[test] + 0.03**0.5 * random.normal(size=len(test)) > skill
            label = test % 2
            tally = count_rows(
                layout,
                test // 500,
                label,
                label ^ is_wrong,
                fewest=RULE["hide_below"],
                resample=True,
            )
            pair.append(Evidence(layout, tally))
        runs.append(pair)
    accuracy = np.array([[run.counts.metrics()["accuracy"] for run in pair] for pair in runs])
    first, second = runs[0]
    level = Estimate.of(accuracy[:, 0], sampling_variances(first)["accuracy"], test_share)
    variance = paired_variances(first, second)["accuracy"]
    change = Estimate.of(accuracy[:, 1] - accuracy[:, 0], variance, test_share)
    name = "difference found" if gain else "false difference"
    return {"accuracy covered": level.low <= ndtr(1) <= level.high, name: change.p_value < 0.05}


def patients(random, rows, digits=1):
    """Patients at five alike sites, with their true risks. Fewer digits make fewer distinct rows."""
    age, crp = random.integers(20, 90, rows), random.gamma(4, 5, rows).round(digits)
    risk = expit((age - 55) / 15 + (crp - 20) / 8 + random.normal(size=rows) / 10)
    table = {"site": random.integers(5, size=rows), "age": age, "crp": crp, "risk": risk.round(4)}
    return pd.DataFrame(table | {"died": (random.random(rows) < risk).astype(int)})


def whole_audit(random, visits=1, named=False, sex=False):
    """The command itself, on equal sites. With `sex`, the first records none."""
    table = patients(random, 600)
    if named:
        table["patient"] = table.index
    if sex:
        table["sex"] = np.where(table["site"] == 0, "", random.choice(["F", "M"], len(table)))
    table = table.loc[table.index.repeat(random.geometric(1 / visits, len(table)))]
    columns = {"label": "died", "client_column": "site", "group_by": "sex" if sex else None}
    try:
        summary = lipfed_flwr.audit(table, score="risk", quiet=True, **columns | RULE).summary
    except StopError:
        return {"stop": True}
    found = any(summary[key] for key in ("findings", "label_findings", "group_findings"))
    return {"stop": False, "any finding": found}


def new_data(random):
    """A run is audited on more patients like its own, and on a fifth of its own."""
    digits = random.choice([0, 1, 2])
    old, new = (patients(random, 1000, digits).drop(columns="risk") for _ in range(2))
    for table in (old, new):
        table["crp"] = table["crp"].mask(random.random(1000) < 0.05)
    settings = {"label": "died", "client_column": "site", "method": "fedavg", "engine": "local"}
    result = {}
    with tempfile.TemporaryDirectory() as folder:
        run = lipfed_flwr.run(
            data=old, rounds=3, out=folder, quiet=True, parallel_clients=1, **settings | RULE
        )
        for name, table in (("old rows stop", old[::5]), ("new rows stop", new)):
            summary = lipfed_flwr.audit(run, data=table, accept="trained-on", quiet=True).summary
            result[name] = any(problem["accepted"] for problem in summary["problems"])
    return result | {"any fall": bool(summary["falls"])}


def scenarios() -> Iterator[tuple[str, Trial]]:
    for sites, labels in ((10, 2), (10, 10), (50, 10)):
        for size in (20, 100, 500, None):
            name = f"equal, {sites} sites x {labels} labels, cells of {size or '20 to 500'}"
            yield name, partial(cells, sites=sites, labels=labels, size=size)
    mixed = partial(cells, sites=20, labels=2, size=None)
    for rate in (0.05, 0.5, 0.98):
        yield f"equal at {rate:.0%}, 20 x 2, cells of 20 to 500", partial(mixed, rate=rate)
    yield "equal, 20 x 2 x 3 categories, cells of 20 to 500", partial(mixed, strata=3)
    for size in (20, 100):
        yield f"equal, 20 x 2, {size} people with 4 rows", partial(mixed, size=size, visits=4)
    for size, drop in ((500, 0.1), (500, 0.03), (100, 0.1), (20, 0.1), (20, 0.35), (None, 0.35)):
        name = f"one cell {100 * drop:.0f} points lower, 10 x 10, cells of {size or '20 to 500'}"
        yield name, partial(cells, sites=10, labels=10, size=size, drop=drop)
    for size, prevalence in ((60, 0.4), (300, 0.07), (1000, 0.3)):
        name = f"coverage of figures, {size} rows, {prevalence:.0%} positive"
        yield name, partial(figures, size=size, prevalence=prevalence)
    yield "whole audit, a row a patient", whole_audit
    yield "whole audit, 5 rows a patient, with an ID", partial(whole_audit, visits=5, named=True)
    yield "whole audit, 5 rows a patient, without one", partial(whole_audit, visits=5)
    yield "whole audit, no sex at one site", partial(whole_audit, sex=True)
    yield "a run on new data", new_data
    for size, shift, separation in ((600, 0.7, 1.0), (600, 0.35, 1.5), (150, 0.7, 1.0)):
        yield f"cause: shifted by {shift}, {size} rows", partial(causes, size=size, shift=shift)
        name = f"cause: {separation} apart, {size} rows"
        yield name, partial(causes, size=size, separation=separation)
    for name, design in {
        "15 sites of 700": {},
        "15 sites of 150": {"size": 150},
        "3 sites of 500": {"sites": 3, "size": 500},
        "hardly any": {"spread": 0.15},
        "a rare outcome": {"level": -3.5, "size": 2000},
        "overconfident everywhere": {"boldness": 3},
        "by sex": {"strata": 2},
    }.items():
        yield f"case mix: {name}", partial(case_mix, **{"sites": 15, "size": 700} | design)
    for seeds, share, gain in ((3, 0.2, 0), (20, 0.2, 0), (5, 1, 0), (5, 1, 0.2)):
        name = (
            f"sweep, {seeds} seeds, each scores {share:.0%}, {'better' if gain else 'equal'} model"
        )
        yield name, partial(sweep, seeds=seeds, test_share=share, gain=gain)


def measure(trial: Trial, trials: int) -> dict[str, float]:
    """Return the mean of each outcome, over the trials that have it."""
    random = np.random.default_rng(0)
    results = [trial(random) for _ in range(trials)]
    names = dict.fromkeys(name for result in results for name in result)
    return {name: float(np.mean([r[name] for r in results if name in r])) for name in names}


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--only", default="", help="Only the lines whose names hold this.")
    parser.add_argument("--hide-below", type=int, default=FEWEST_PEOPLE)
    options = parser.parse_args(words)
    RULE["hide_below"] = options.hide_below
    for name, trial in (each for each in scenarios() if options.only in each[0]):
        means = measure(trial, options.trials)
        outcomes = ", ".join(f"{what} {mean:.1%}" for what, mean in means.items())
        print(f"{name}: {outcomes}", flush=True)


if __name__ == "__main__":
    main()
