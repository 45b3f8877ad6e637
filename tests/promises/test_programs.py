"""Programs written against the releases' docs: every name in docs/reference.md, and every hook."""

import inspect
import io
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.client import ClientApp
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerApp, SimpleClientManager, strategy
from safetensors.numpy import load_file
from support import CHECKOUT, distance, flags, same_bits
from users_parts import SEEN

import lipfed_flwr
from lipfed_flwr import InputError, LipFed, LipFedBarrier, Run, RunError, Sweep, Task
from lipfed_flwr.cli import main

FILE = CHECKOUT / "tests/formats/1-results/settings.toml"
SITES, GROUPS = ["clean", "fair", "noisy"], ["0", "1"]
METRICS = ["accuracy", "subgroup_discrepancy", "group_discrepancy"]
METRICS += ["worst_client_accuracy", "worst_subgroup_tpr"]
ESTIMATES = {metric + end for metric in METRICS for end in ("", "_low", "_high")}
NAMES = """Batch FedAvg InputError LipFed LipFedBarrier Method Payload Run RunError Settings Setup
Step Sweep Task Turn Update Weights __version__ compare dry_run load run Audit Audited Closing
Examples SavedSiteModel Search SiteModel adapt audit audit_counts export tune"""


def trained(**settings):
    return lipfed_flwr.run(FILE, quiet=True, **{"rounds": 2, "group_by": "auto"} | settings)


def weights(run):
    return load_file(run.path / "model.safetensors")


def test_every_name_and_entry_point_is_there(capsys):
    assert set(NAMES.split()) <= set(lipfed_flwr.__all__)
    assert all(hasattr(lipfed_flwr, name) for name in NAMES.split())
    assert isinstance(import_module("lipfed_flwr.client_app").app, ClientApp)
    assert isinstance(import_module("lipfed_flwr.server_app").app, ServerApp)
    for command in ([], ["run"], ["compare"], ["report"], ["predict"]):
        with pytest.raises(SystemExit, match="0"):
            main([*command, "--help"])
        assert " ".join(["usage: lipfed", *command]) in capsys.readouterr().out
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"lipfed-flwr {lipfed_flwr.__version__}\n"


def released_compare(
    file=None, /, *, methods=None, seeds=None, vary=None, resume=False, quiet=False, **settings
): ...


def released_predict(
    self, source, /, *, columns=None, decimal=None, date_order=None, sheet=None
): ...


RELEASED_SIGNATURES = {
    "run": lambda file=None, /, *, resume=False, quiet=False, **settings: None,
    "compare": released_compare,
    "dry_run": lambda file=None, /, *, save_schema=None, **settings: None,
    "load": lambda path: None,
    "Run.predict": released_predict,
    "LipFed": lambda strategy, /, *, rounds, **settings: None,
    "LipFedBarrier": lambda model, batches, config, num_classes: None,
    "FedAvg": lambda setup: None,
    "FedAvg.average": lambda self, updates, weights: None,
    "FedAvg.delta": lambda self, update: None,
    "FedAvg.descend": lambda self, direction, updates: None,
    "Method": lambda turn: None,
    "Turn.random": lambda self, purpose: None,
}


@pytest.mark.parametrize("name", RELEASED_SIGNATURES)
def test_a_function_takes_its_released_arguments_and_needs_no_others(name):
    now = inspect.signature(attrgetter(name)(lipfed_flwr))
    parameters = list(now.parameters.values())
    released = list(inspect.signature(RELEASED_SIGNATURES[name]).parameters.values())
    for place, old in enumerate(released):
        if old.kind == old.VAR_KEYWORD:
            assert parameters[-1].kind == old.kind
            continue
        new = now.parameters[old.name] if old.kind == old.KEYWORD_ONLY else parameters[place]
        assert new.kind in (old.kind, old.POSITIONAL_OR_KEYWORD)
        assert new.name == old.name or old.kind == old.POSITIONAL_ONLY
        assert old.default in (new.default, old.empty)
    now.bind(
        *[None for old in released if old.kind < old.KEYWORD_ONLY],
        **{old.name: None for old in released if old.kind == old.KEYWORD_ONLY},
    )


def test_a_run_has_its_released_attributes_and_columns(capsys):
    made = trained(seed=1, out="runs/one", min_subgroup_size=7)
    assert capsys.readouterr().out == ""
    for run in (made, lipfed_flwr.load(path="runs/one")):
        assert isinstance(run, Run) and run.path == Path("runs/one").absolute()
        assert run.status == run.summary["status"] == "completed"
        assert (run.settings["min-subgroup-size"], run.settings["dp-epsilon"]) == (7, "auto")
        assert isinstance(task := run.task, Task) and task.input_shape == (4,)
        assert (task.clients, task.labels, task.groups) == (SITES, GROUPS, GROUPS)
        assert run.metrics == {name: run.summary[name] for name in METRICS}
        assert run.rounds["round"].tolist() == [1, 2]
        assert {"seconds", "constraint_held"} <= set(run.rounds)
        assert run.rounds[METRICS].iloc[-1].to_dict() == pytest.approx(run.metrics, abs=1e-5)

        cells = run.subgroups.set_index(["client", "group"])
        assert cells["tpr"].equals(cells["correct"] / cells["count"])
        assert cells["tpr"].between(cells["low"] - 1e-9, cells["high"] + 1e-9).all()
        assert cells["judged"].equals(cells["count"] >= 7) and not cells["judged"].all()
        assert run.tpr.equals(cells["tpr"].where(cells["judged"]).unstack())
        assert not run.model.training and run.model(torch.zeros(3, 4)).shape == (3, 2)
        assert "noisy" in run._repr_html_() and "noisy" in str(run)
    keys = """format_version sampling_floor subgroups_too_small evaluated_on rounds_completed warnings
    versions device client_devices run_id deployed missing_clients clients_scored dp_epsilon_spent"""
    assert set(keys.split()) <= made.summary.keys()


def test_a_run_continues_by_every_form_of_resume(no_reports):
    trained(out="run", resume=True)
    assert main(["run", "--resume", "run", "--rounds=3", "--quiet"]) == 0
    assert main(["run", "--resume", "--out", "run"]) == 0
    assert len(lipfed_flwr.run(resume=True, out="run").rounds) == 3


def test_a_sweep_has_its_released_attributes_and_columns(capsys, no_run_reports):
    shared = {"rounds": 1, "out": "sweep", "min_subgroup_size": 5, "quiet": True}
    made = lipfed_flwr.compare(
        FILE, methods=["fedavg", "lipfed"], seeds=[0, 1], vary={"tolerance": [0.01]}, **shared
    )
    assert capsys.readouterr().out == ""
    for sweep in (made, lipfed_flwr.load("sweep")):
        assert isinstance(sweep, Sweep) and sweep.path == Path("sweep").absolute()
        assert sweep.failures == {} and len(sweep.runs) == 4
        last = sweep.runs["lipfed/tolerance=0.01/seed-1"]
        assert sweep.comparison[METRICS].iloc[-1].to_dict() == pytest.approx(last.metrics)
        keys = {"method", "tolerance"}
        assert keys | {"seed", "sampling_floor", "status"} <= set(sweep.comparison)
        extras = {"seeds", "sampling_floor", "subgroups_too_small"}
        assert keys | ESTIMATES | extras <= set(sweep.summary)
        extras = {"seeds", "p_value", "lower_end", "upper_end", "levels_down"}
        assert keys | ESTIMATES | extras <= set(sweep.differences)
        extras = {"client", "group", "count", "tpr", "low", "high", "judged", "interval"}
        assert keys | extras <= set(sweep.subgroups)
        means = sweep.comparison.groupby("method")["accuracy"].mean()
        assert sweep.summary["accuracy"].tolist() == pytest.approx(means.tolist())
        assert sweep.differences["accuracy"].item() == pytest.approx(means.diff()["lipfed"])
        assert "lipfed" in sweep._repr_html_()
    assert lipfed_flwr.compare(resume="sweep", quiet=True).comparison.equals(made.comparison)


def test_the_commands_compare_and_report(no_run_reports):
    words = ["compare", str(FILE), "--rounds", "1", "--quiet", "--out", "sweep", "--seeds", "4"]
    assert main([*words, "--methods", "afl", "--vary", "afl-step=0.1,0.2"]) == 0
    assert main(["compare", "--resume", "sweep", "--rounds", "2"]) == 0
    assert main(["compare", "--resume", "--out", "sweep"]) == 0
    runs = lipfed_flwr.load("sweep").runs
    assert {name: (run.settings["afl-step"], len(run.rounds)) for name, run in runs.items()} == {
        "afl/afl-step=0.1/seed-4": (0.1, 2),
        "afl/afl-step=0.2/seed-4": (0.2, 2),
    }
    (report := Path("sweep/report.html")).unlink()
    assert main(["report", "sweep"]) == 0 and "afl" in report.read_text()


def test_a_comparison_has_its_released_methods_and_seeds(no_reports):
    sweep = lipfed_flwr.compare(FILE, rounds=1, quiet=True)
    assert set(sweep.runs) == {f"{m}/seed-{s}" for m in ("fedavg", "lipfed") for s in (0, 1, 2)}
    assert sweep.path.parent == Path("runs").absolute()


def test_a_dry_run_trains_nothing_and_saves_a_schema(capsys):
    assert lipfed_flwr.dry_run(FILE, save_schema="one.toml", out="run") is None
    assert "noisy" in capsys.readouterr().out
    assert main(["run", str(FILE), "--dry-run"]) == 0 and "noisy" in capsys.readouterr().out
    assert main(["run", str(FILE), "--save-schema", "two.toml"]) == 0
    assert {path.name for path in Path().iterdir()} == {"one.toml", "two.toml"}
    assert Path("one.toml").read_text() == Path("two.toml").read_text() != ""


def test_predict_reads_a_file_that_is_saved_in_another_way(capsys, no_reports):
    days = pd.to_datetime(["2024-01-02", "2024-03-04", "2024-12-11"])
    rows = pd.DataFrame({"dose": [1.125, 2.375, 4.625], "seen": days})
    table = pd.concat([rows.assign(outcome=["ill", "well", "well"])] * 20).assign(site="one")
    table.assign(dose=table["dose"] + np.arange(60) / 100).to_csv("train.csv", index=False)
    settings = {"data": "train.csv", "label": "outcome", "client_column": "site", "rounds": 1}
    settings["accept"] = "label-copy,same-person"
    run = lipfed_flwr.run(dataset="table", out="run", device="cpu", quiet=True, **settings)
    expected = run.predict(rows)
    assert list(expected) == ["row", "prediction", "p(ill)", "p(well)"]

    text = {"sep": ";", "decimal": ",", "date_format": "%d/%m/%Y"}
    rows.assign(note="none").to_csv("other.csv", index=False, header=False, **text)
    with pd.ExcelWriter("book.xlsx") as book:
        rows[::-1].to_excel(book, sheet_name="old", index=False)
        rows.to_excel(book, sheet_name="new", index=False)
    for file, options in (
        ("other.csv", {"columns": "dose,seen,note", "decimal": "comma", "date_order": "day-first"}),
        ("book.xlsx", {"sheet": "new"}),
    ):
        assert main(["predict", "run", file, *flags(options)]) == 0
        printed = pd.read_csv(io.StringIO(capsys.readouterr().out))
        for found in (printed, run.predict(file, **options)):
            assert list(found) == list(expected)
            assert np.allclose(found["p(ill)"], expected["p(ill)"], rtol=0, atol=1e-6)


OWN = {"method": "users_parts:Everything", "model": "users_parts:linear"}
BY_EPOCHS = {"local_steps": 0}  # the method checks that a turn sees each row once


def test_a_users_method_gets_all_that_was_released(no_reports):
    SEEN.clear()
    run = trained(out="run", max_gradient_norm=0.5, **OWN | BY_EPOCHS)
    assert f"Checked {SITES}, {GROUPS}, {GROUPS} and (4,)." in run.summary["warnings"]
    assert len(set(SEEN.values())) == 6  # a random stream for each client and round

    run = lipfed_flwr.run(resume="run", rounds=3, quiet=True)
    assert run.rounds["total"].tolist() == [1, 3, 6] and run.rounds["turns"].tolist() == [1, 2, 3]
    plain = trained(
        method="fedavg", model=OWN["model"], max_gradient_norm=0.5, rounds=3, **BY_EPOCHS
    )
    assert distance(weights(run), weights(plain)) < 1e-5
    assert isinstance(run.model[0], torch.nn.BatchNorm1d)


def test_each_hook_has_its_effect(no_reports):
    def model(method, **settings):
        plain = {"max_gradient_norm": 0, "weight_decay": 0, "rounds": 1}
        return weights(trained(method=method, **plain | settings))

    plain, doubled = model("fedavg"), model("fedavg", learning_rate=0.4)
    assert distance(model("users_parts:DoubledLoss"), doubled) < 1e-5
    assert distance(model("users_parts:DoubledGradients"), doubled) < 1e-5
    first = model("users_parts:FirstClient")
    assert same_bits(model("users_parts:WrapsFirstClient"), first)
    for other in (doubled, first, model("flwr.server.strategy:FedMedian")):
        assert distance(other, plain) > 1e-3
    assert trained(method="users_parts:SwappedLabels").metrics["accuracy"] < 0.4


def test_bad_input_and_a_failed_run_have_their_errors_and_exit_codes(no_reports):
    with pytest.raises(InputError, match="Choose another seed"):
        trained(seed=13, out="refused", **OWN)
    assert not Path("refused").exists()
    with pytest.raises(RunError, match="the seed is unlucky"):
        trained(seed=14, out="failed", **OWN | BY_EPOCHS)
    failed = lipfed_flwr.load("failed")
    assert failed.status == "failed" and "unlucky" in failed.summary["error"]
    words = ["run", str(FILE), "--group-by", "auto", *flags(OWN | BY_EPOCHS), "--seed"]
    assert (main([*words, "13"]), main([*words, "14"])) == (2, 1)

    settings = {"model": OWN["model"], "group_by": "auto", "rounds": 1} | BY_EPOCHS
    sweep = lipfed_flwr.compare(FILE, methods=[OWN["method"]], seeds=[14, 0], **settings)
    [(name, reason)] = sweep.failures.items()
    assert name == "users_parts~Everything/seed-14" and "unlucky" in reason


def test_a_private_turn_has_the_released_statistics(no_reports):
    lipfed_flwr.dry_run(FILE, group_by="auto", save_schema="schema.toml")
    private = {"dp_epsilon": 1e6, "schema_file": "schema.toml", "rounds": 1}
    with pytest.raises((InputError, RunError), match="replies_under_privacy"):
        trained(method="users_parts:Talker", **private)
    run = trained(method="afl+lipfed+users_parts:PrivateTalker+users_parts:Watcher", **private)
    assert {"noise", "epsilon_per_round", "epsilon_total"} <= run.summary["privacy"].keys()
    assert list(run.summary["privacy"]["spent_by_client"]) == SITES
    released = SEEN["released"]
    assert released.counts.shape == (2,) and released.counts.min() > 0
    assert {"bounded", "cross-entropy", "variances"} <= released.means.keys()
    mean = np.average(released.means["bounded"], weights=released.counts)
    assert released.client_means["bounded"] == pytest.approx(mean)


def own_flower_app(server, uses_barrier=True):
    """Play three rounds of a user's own client and loop, and return the model and the last log."""
    manager = SimpleClientManager()
    for site in range(3):
        manager.register(SimpleNamespace(cid=str(site)))
    parameters = ndarrays_to_parameters([np.zeros((2, 2), "float32"), np.zeros(2, "float32")])
    for round in (1, 2, 3):
        results = []
        for proxy, request in server.configure_fit(round, parameters, manager):
            labels = torch.arange(120) % 2
            noise = np.random.default_rng(int(proxy.cid)).normal(size=(120, 2))
            features = torch.tensor(np.eye(2)[labels] + (0.1 + int(proxy.cid)) * noise).float()
            batches = list(zip(features.split(40), labels.split(40), strict=True))
            model = torch.nn.Linear(2, 2)
            weight, bias = map(torch.tensor, parameters_to_ndarrays(request.parameters))
            model.load_state_dict({"weight": weight, "bias": bias})
            barrier = LipFedBarrier(model, batches, request.config, 2) if uses_barrier else None
            for features, labels in batches:
                loss = torch.nn.functional.cross_entropy(logits := model(features), labels)
                model.zero_grad()
                (loss + barrier(logits, labels) if barrier else loss).backward()
                for parameter in model.parameters():  # torch.optim is slow to import
                    parameter.data -= 0.5 * parameter.grad
            arrays = ndarrays_to_parameters([v.numpy() for v in model.state_dict().values()])
            metrics = barrier.metrics() if barrier else {}
            results.append((proxy, FitRes(Status(Code.OK, ""), arrays, 120, metrics)))
        parameters, logged = server.aggregate_fit(round, results, [])
    return np.concatenate(parameters_to_ndarrays(parameters), axis=None), logged


def test_lipfed_joins_a_users_own_flower_app():
    plain, _ = own_flower_app(strategy.FedAvg(), uses_barrier=False)
    off, _ = own_flower_app(LipFed(strategy.FedAvg(), rounds=3, lipfed_weight=0))
    assert np.allclose(off, plain, atol=1e-6)

    for preset in ({}, {"lipfed_preset": "tuned"}):
        server = LipFed(strategy.FedAvg(), rounds=3, **preset)
        model, logged = own_flower_app(server)
        assert isinstance(server, strategy.Strategy) and 0 <= logged["constraint_held"] <= 1
        assert not np.allclose(model, plain, atol=1e-3)

    server = LipFed(
        strategy.FedAvg(),
        rounds=3,
        lipfed_preset="paper",
        tolerance=0.05,
        lipfed_weight=0.5,
        lipfed_weighting="uniform",
        lipfed_one_sided=True,
        lipfed_risk="bounded",
        lipfed_reduction="mean",
        lipfed_max_slope=3,
        lipfed_reference_margin=0.2,
        lipfed_warmup_rounds=1,
        lipfed_t=4,
        lipfed_t_growth=1.5,
    )
    assert not np.allclose(own_flower_app(server)[0], model, atol=1e-3)
    with pytest.raises(InputError):
        LipFed(strategy.FedAvg(), rounds=3, tolerance=-1)
