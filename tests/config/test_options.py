"""A method's own settings, through every way of giving them."""

import sys
from typing import Literal

import numpy as np
import pytest
import tomli_w
from pydantic import BaseModel, Field, model_validator
from support import flags, model_bytes

import lipfed_flwr
from lipfed_flwr import FedAvg, InputError, Method, Task
from lipfed_flwr.cli import main
from lipfed_flwr.config import catalog
from lipfed_flwr.config.options import declared_classes
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.methods.composition import load_parts, traits_of
from lipfed_flwr.methods.declarations import Traits, declared_risks
from lipfed_flwr.server.plan import Plan
from lipfed_flwr.server.strategy import statistics_asked_for
from lipfed_flwr.storage.settings_file import given_settings

pytestmark = pytest.mark.usefixtures("no_reports")
MINE = f"{__name__}:Mine"


class Rule(FedAvg):
    def aggregate(self, updates):
        self.logged |= {"on_server": self.options.strength, "on_client": updates[0].reply["seen"]}
        return super().aggregate(updates)


class Mine(Method):
    class Options(BaseModel):
        strength: float = Field(1.0, ge=0, description="How hard it pulls.")
        shape: Literal["round", "square"] = "round"
        depth: Literal[1, 2] = 1
        is_eager: bool = False

    server_rule = Rule

    def reply(self):
        return {"seen": self.options.strength}


class Child(Mine):
    pass


class Local(Method):
    class Options(BaseModel):
        epochs: int = 1


class FedProx(Method):
    class Options(BaseModel):
        mu: float = 7.0


class Needy(Method):
    class Options(BaseModel):
        low: int
        high: int = 5

        @model_validator(mode="after")
        def ordered(self):
            if self.low > self.high:
                raise ValueError("low is above high")
            return self


class Listed(Method):
    class Options(BaseModel):
        items: list[int] = [1]


def seen(run):
    return run.rounds[["on_server", "on_client"]].iloc[0].tolist()


def test_an_option_reaches_both_sides_is_recorded_and_repeats(table):
    words = [
        "run",
        "--mine-strength",
        "2.5",
        "--mine-is-eager",
        "--mine-depth=2",
        "--method",
        MINE,
        "--out",
        "a",
    ]
    assert main([*words, *flags(table)]) == 0
    run = lipfed_flwr.load("a")
    assert seen(run) == [2.5, 2.5]
    stored = {name: value for name, value in run.settings.items() if name.startswith("mine")}
    assert stored == {
        "mine-strength": 2.5,
        "mine-shape": "round",
        "mine-is-eager": True,
        "mine-depth": 2,
    }
    assert seen(lipfed_flwr.run("a/settings.toml", out="b")) == [2.5, 2.5]
    assert "mine-shape" not in lipfed_flwr.run("a/settings.toml", method="afl", out="c").settings
    with pytest.raises(InputError, match=r"mine-strength was 2\.5 and is now 3"):
        lipfed_flwr.run(resume="a", mine_strength=3)


def test_an_option_can_be_varied_beside_a_method_that_lacks_it(table):
    vary = {"mine_strength": [0, 4]}
    lipfed_flwr.compare(methods=["fedavg", Mine], seeds=[0], vary=vary, out="s", **table)
    sweep = lipfed_flwr.compare(
        resume="s", methods=["fedavg", MINE, f"{__name__}:Needy"], needy_low=1
    )
    assert sweep.failures == {} and len(sweep.runs) == 6
    assert [seen(run) for name, run in sweep.runs.items() if "Mine" in name] == [[0, 0], [4, 4]]
    plain = sweep.runs["fedavg/mine-strength=4/seed-0"].path
    assert model_bytes(lipfed_flwr.run(plain / "settings.toml", out="x").path) == model_bytes(plain)


def test_a_stored_file_gives_no_default_of_a_users_method(tmp_path):
    for given in (
        {"method": MINE, "mine_depth": 2},
        {"method": f"{__name__}:FedProx", "fedprox_mu": 0.01},
    ):
        (tmp_path / "s.toml").write_text(tomli_w.dumps(resolve_settings(given).as_table()))
        found = given_settings(tmp_path / "s.toml", {})
        assert found.pop("data_dir") and found == given


def test_a_run_opens_and_predicts_without_its_method(table, tmp_path):
    run = lipfed_flwr.run(method=Mine, out="a", **table)
    (run.path / "settings.toml").write_text(tomli_w.dumps(run.settings | {"method": "gone:Mine"}))
    assert len(lipfed_flwr.load("a").predict("p.csv")) == 90


def test_a_method_may_have_the_name_of_a_built_in_one_that_is_not_in_use(table):
    sweep = lipfed_flwr.compare(methods=["fedavg", FedProx], seeds=[0], **table)
    assert sweep.failures == {}
    assert sweep.runs[f"{__name__}~FedProx/seed-0"].settings["fedprox-mu"] == 7


def test_a_subclass_keeps_the_names_that_it_inherits():
    assert resolve_settings({"method": f"{__name__}:Child", "mine-strength": 3}).mine_strength == 3


@pytest.mark.parametrize(
    ("method", "given", "message"),
    [
        ("Mine", {"mine_strength": -1}, "Bad value for mine-strength: -1. It should be greater"),
        ("Mine", {"mine_strength": "inf"}, "mine-strength: inf. It should be finite"),
        ("Mine", {"mine_strength": True}, "cannot be true or false"),
        ("Mine", {"mine_shape": "oval"}, "Choose from: round, square"),
        ("Mine", {"mine_strenght": 1}, "Did you mean 'mine-strength'"),
        ("Rule", {"mine_strength": 1}, "Unknown setting 'mine-strength'"),
        ("Local", {}, "local-epochs, which exists already"),
        ("FedProx+fedprox", {}, "fedprox-mu, which exists already"),
        ("Needy", {}, "needy-low has no default"),
        ("Needy", {"needy_low": 9}, "needy-low, needy-high: low is above high"),
        ("Listed", {}, "listed-items must be a number, a bool or text"),
    ],
)
def test_bad_options_are_refused_by_name(method, given, message):
    with pytest.raises(InputError, match=message):
        resolve_settings({"method": f"{__name__}:{method}"} | given)


def test_the_help_lists_a_named_methods_options(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--method", f"lipfed+{MINE}", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "--mine-strength X How hard it pulls. Default: 1.0." in text


@pytest.mark.parametrize("name", catalog.METHODS)
def test_a_built_in_method_is_what_its_declaration_says(name):
    [part], [declared] = load_parts(name), declared_classes(name).values()
    assert traits_of(part) == Traits.of(declared)
    settings = resolve_settings({"method": name, "model": "mlp", "dp_epsilon": 1})
    task = Task(clients=["a", "b"], labels=["x", "y"], groups=list("abcd"), input_shape=(3,))
    if not (traits_of(part).has_exact_reply or name in catalog.EXACT):
        setup = Plan(settings, task, [], False, 0).setup(np.full((2, 4), 50))
        assert declared_risks(settings, 2) == statistics_asked_for(setup) - {"variances"}


def test_another_module_called_baselines_neither_breaks_afl_nor_is_replaced(table, monkeypatch):
    for name in [name for name in sys.modules if "baselines" in name.partition(".")[0]]:
        if name != "test_baselines":
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "baselines", theirs := type(sys)("baselines"))
    assert lipfed_flwr.run(method="afl", **table).status == "completed"
    assert sys.modules["baselines"] is theirs
