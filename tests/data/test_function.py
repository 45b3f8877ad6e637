"""`dataset = package.module:function`."""

import os
import random
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
import torch
from lab import Lab
from made_up import picture
from support import CHECKOUT, QUIET, command, final_model, model_bytes, plan_for
from torch.utils.data import Dataset, TensorDataset, default_collate
from torchvision.transforms.functional import to_tensor

import lipfed_flwr
from lipfed_flwr import InputError, RunError
from lipfed_flwr.config import catalog
from lipfed_flwr.config.importing import name_of
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.core.errors import RefusalError
from lipfed_flwr.data.loading import open_data, open_site

pytestmark = pytest.mark.usefixtures("no_reports")
CLINICS = {"dataset": "my_data:two_clinics", "engine": "local", "local_epochs": 1}
CLINICS |= {"batch_size": 128, "lipfed_warmup_rounds": 0}


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name in ("my_data", "my_lora"):
        monkeypatch.delitem(sys.modules, name, raising=False)
        shutil.copy(CHECKOUT / f"docs/examples/{name}.py", ".")


class Made(Dataset):
    def __init__(self, make, size=40):
        self.make, self.size = make, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.make(index)


def numbers(start, size=40):
    """Each item's feature is its own number."""
    return Made(lambda n: ([start + n], n % 2), size)


def opened(given, **settings):
    """Return the task, the clients' training and scored examples, and the problems."""
    console = QUIET.for_one_run()
    data = open_data(resolve_settings({"dataset": name_of(lambda: given)} | settings), console)
    clients = range(len((task := data.task()).clients))
    parts = ([data.examples(task, k, split) for k in clients] for split in ("train", "evaluate"))
    return task, *parts, console.problems


def pixels(examples):
    return examples.tensor(np.arange(len(examples)), None)


def values(*parts):
    return sorted(int(value) for part in parts for value in pixels(part).flatten())


def test_each_site_has_its_own_items_and_perhaps_its_own_test_set():
    sites = {"b": numbers(0), "a": {"train": numbers(100), "test": numbers(200, 6)}}
    task, train, held, problems = opened(sites)
    assert (task.clients, task.labels, task.input_shape) == (["a", "b"], ["0", "1"], (1,))
    assert values(train[0], held[0]) == [*range(100, 140), *range(200, 206)] and len(held[0]) == 6
    assert values(train[1], held[1]) == [*range(40)] and len(held[1]) == 8
    assert all((pixels(part)[:, 0].numpy() % 2 == part.labels).all() for part in train + held)
    assert not (problems or task.is_dealt or task.shares_test)


def test_one_data_set_is_dealt_out_and_its_test_set_is_never_trained_or_tuned_on():
    given = {"train": numbers(0, 100), "test": numbers(500)}
    settings = {"num_clients": 4, "partition": "dirichlet"}
    task, train, held, _ = opened(given, **settings)
    assert task.is_dealt and values(*train) == [*range(100)] and values(*held) == [*range(500, 540)]
    for own, scored in zip(train, held, strict=True):
        assert np.abs(scored.group_sizes(2) - 0.4 * own.group_sizes(2)).max() < 1
    _, train, held, _ = opened(given, evaluate_on="validation", **settings)
    assert values(*train, *held) == [*range(100)]
    _, _, held, _ = opened(given | {"val": numbers(900)}, evaluate_on="validation", **settings)
    assert values(*held) == [*range(900, 940)]
    assert len(opened(numbers(0))[0].clients) == 10


def test_sites_with_one_test_set_are_told_that_no_gap_can_show():
    for given in (
        {"train": [numbers(0), numbers(100)], "test": numbers(200)},
        [{"train": numbers(start), "test": numbers(200)} for start in (0, 100)],
    ):
        plan = plan_for(dataset=name_of(lambda given=given: given))
        assert plan.task.shares_test and len(plan.problems) == 1


@pytest.mark.parametrize(
    "item",
    [
        lambda image, label: (image, label),
        lambda image, label: {"img": image, "label": label},
        lambda image, label: [to_tensor(image), np.str_(label)],
        lambda image, label: (np.asarray(image).transpose(2, 0, 1), label),
    ],
)
def test_images_reach_the_model_as_torchvision_gives_them(item):
    def images(start):
        return Made(lambda n: item(picture("up", start + n), "ab"[n % 2]), 4)

    task, [train], _, _ = opened([{"train": images(0), "test": images(4)}])
    assert task.labels == ["a", "b"] and train.labels.tolist() == [0, 1, 0, 1]
    assert torch.equal(pixels(train), torch.stack([to_tensor(picture("up", n)) for n in range(4)]))


def test_a_random_transform_is_drawn_once_with_a_warning_and_the_callers_generators_are_kept():
    def draws():
        return [random.random(), np.random.rand(), torch.rand(1).item()]

    def seed(number):
        random.seed(number), np.random.seed(number), torch.manual_seed(number)

    shaken = [Made(lambda n: (draws(), n % 2))]
    seed(1)
    task, _, _, problems = opened(shaken)
    after = draws()
    assert [p.code for p in problems] == ["random-transform"] and opened(shaken)[0] == task
    seed(1)
    assert draws() == after


def test_test_items_that_were_trained_on_get_a_warning():
    *_, [problem] = opened([{"train": numbers(0), "test": numbers(35, 10)}])
    assert (problem.code, problem.count) == ("scored-copy", 5) and "item 0" in problem.place


def visits():
    """Forty people with three items each. The feature is the person's number, on a large scale."""

    def item(row):
        n = row // 3
        return {"x": [n], "label": n % 2, "sex": "FM"[n // 2 % 2], "age": n + 0.5, "who": n}

    return Made(item, 120)


def test_a_dict_item_gives_groups_and_people():
    task, train, held, _ = opened(visits(), group_by="sex,age:20", id_column="who", num_clients=2)
    assert sum(len(set(values(part))) for part in train + held) == 40
    for part in train + held:
        assert set(np.bincount(part.people)) == {3}
        for n, group in zip(pixels(part)[:, 0].int().tolist(), part.groups, strict=True):
            age = "under 20" if n < 20 else "20 or more"
            assert task.groups[group] == f"{n % 2}, sex={'FM'[n // 2 % 2]}, age={age}"


def visits_by_sex():
    return Made(lambda n: {key: visits()[n][key] for key in ("x", "label", "sex")}, 120)


@pytest.mark.parametrize("method", sorted(catalog.METHODS.keys() - catalog.EXACT))
def test_every_method_trains(method):
    settings = CLINICS | {
        "dataset": "test_function:visits_by_sex",
        "group_by": "sex",
        "num_clients": 2,
    }
    model = final_model("run", **settings, method=method, rounds=2)
    assert model and all(np.isfinite(array).all() for array in model.values())


def test_a_run_resumes_to_the_same_bits_and_not_on_other_data():
    settings = CLINICS | {"method": "scaffold+lipfed", "noise_std": "0,1", "noise_fresh": True}
    whole = lipfed_flwr.run(out="whole", rounds=2, **settings)
    assert whole.model(torch.tensor([[-1.0] * 4, [2.0] * 4])).shape == (2, 2)
    lipfed_flwr.run(out="half", rounds=1, **settings)
    assert model_bytes(lipfed_flwr.run(resume="half", rounds=2).path) == model_bytes(whole.path)
    lipfed_flwr.compare(out="sweep", methods="fedavg", seeds="0", rounds=1, **CLINICS)

    Path("my_data.py").write_text(Path("my_data.py").read_text().replace("2.0}", "2.01}"))
    with pytest.raises(InputError, match="The data has changed"):
        lipfed_flwr.run(resume="half", rounds=3)
    with pytest.raises(InputError, match="The data has changed"):
        lipfed_flwr.compare(resume="sweep", seeds="0,1")


def test_a_function_that_does_not_repeat_itself_is_stopped():
    starts = iter(range(100))
    with pytest.raises((InputError, RunError), match="gave other data when it was called again"):
        lipfed_flwr.run(dataset=lambda: numbers(next(starts)), rounds=1)


def test_patience_sets_validation_items_aside():
    sites = {"a": numbers(0, 80), "b": numbers(100, 80)}
    run = lipfed_flwr.run(dataset=lambda: sites, method="fedavg", rounds=1, patience=1)
    assert run.summary["round_kept"] == 1 and run.rounds["validation_loss"].notna().all()


def test_neither_a_held_out_site_nor_a_shared_test_set_trains():
    given = {"train": {"a": numbers(0), "b": numbers(100)}, "test": numbers(200, 6)}
    task, train, scored, _ = opened(given, hold_out_sites="a")
    assert (task.clients, task.held_out) == (["b"], ["a"])
    assert values(*train) == [*range(100, 140)] and values(*scored) == [*range(200, 206)]
    _, train, scored, _ = opened(given, test_fraction=0)
    assert values(*train) == [*range(40), *range(100, 140)] and not any(map(len, scored))


def linear(shape, classes):
    return torch.nn.Linear(shape[0], classes)


class Recording(torch.nn.Module):
    """Notes its inputs, and learns only a bias."""

    seen: ClassVar = []

    def __init__(self, shape, classes):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.zeros(classes))

    def forward(self, x):
        self.seen.append(x)
        return self.bias.repeat(len(x["ids"] if isinstance(x, dict) else x), 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.tensor([n, 2**24 - 1 - n]),
        lambda n: torch.tensor([n, 0.5]),
        lambda n: {
            "ids": torch.tensor([[n, -1]]),
            "odd": torch.tensor(n % 2 == 1),
            "x": torch.tensor([n / 7]),
        },
    ],
)
def test_values_reach_the_model_as_a_data_loader_gives_them(make):
    train, test = ([(make(n), n % 2) for n in range(start, start + 8)] for start in (0, 8))
    given = [{"train": train, "test": test}]
    lipfed_flwr.run(dataset=lambda: given, model="test_function:Recording", rounds=1)
    torch.testing.assert_close(Recording.seen[-1], default_collate(test)[0], rtol=0, atol=0)


def test_a_value_is_whole_only_if_it_is_so_in_every_item_and_float32_holds_it():
    assert opened(numbers(0))[0].inputs == [(None, (1,), "int64")]
    assert not opened(odd_one(([0.5], 0)))[0].inputs
    task, *_, problems = opened(odd_one(([2**24 + 1], 0)))
    assert not task.inputs and len(problems) == 1


def test_a_run_that_began_on_floats_resumes_on_them(monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("lipfed_flwr.data.datasets.items._inputs", lambda *_: [])
        lipfed_flwr.run(dataset=visits_by_sex, group_by="sex", model=linear, rounds=1, out="run")
    assert len(lipfed_flwr.run(resume="run", rounds=2).rounds) == 2


LORA = {"dataset": "my_lora:reviews", "model": "my_lora:adapted_encoder", "engine": "local"}


def new_reviews():
    import my_lora

    torch.manual_seed(1)
    return my_lora.reviews()


def test_a_model_of_tokens_learns_and_predicts_for_another_function():
    run = lipfed_flwr.run(**LORA, rounds=4, method="lipfed", lipfed_warmup_rounds=0)
    assert run.metrics["accuracy"] > 0.85
    batch = default_collate(items := new_reviews()["films"])
    del batch["label"]
    expected = run.model(**batch).softmax(1)[:, 1].detach()
    assert np.allclose(
        run.predict(new_reviews).query("site == 'films'")["p(1)"], expected, atol=1e-6
    )
    unlabelled = [{key: item[key] for key in batch} for item in items]
    assert np.allclose(run.predict(lambda: unlabelled)["p(1)"], expected, atol=1e-6)
    with pytest.raises(InputError, match="input_ids"):
        run.predict(lambda: numbers(0))


def test_private_steps_take_a_dict_of_tokens():
    run = lipfed_flwr.run(**LORA, rounds=1, local_epochs=1, dp_model_epsilon=8, dp_total_epsilon=2)
    assert run.summary["dp_epsilon_spent"] <= 10


def test_what_would_need_the_users_preprocessing_is_refused():
    run = lipfed_flwr.run(out="run", rounds=1, **CLINICS)
    Path("new.csv").write_text("a,b\n1,2\n")
    for use in (lambda: run.predict("new.csv"), lambda: lipfed_flwr.audit("run", data="new.csv")):
        with pytest.raises(InputError, match="only that code knows how to prepare an input"):
            use()
    with pytest.raises(InputError, match="dataset = table, images or audio"):
        lipfed_flwr.adapt(run, "new.csv", out="site.safetensors")
    assert "lipfed audit" not in str(run)


def test_neither_a_server_nor_a_node_imports_a_function_in_a_deployment(no_waiting):
    Path("marked.py").write_text("open('imported', 'w').close()")
    with pytest.raises(InputError, match="only in a simulation"):
        Lab("state", {"data": "p.csv"}).flwr_run(out="run", dataset="marked:data")
    with pytest.raises(RefusalError, match="only in a simulation"):
        open_site(resolve_settings({"dataset": "marked:data"}), "north", 0, QUIET)
    assert not Path("imported").exists()


def odd_one(item):
    return Made(lambda n: item if n == 7 else ([n], n % 2))


@pytest.mark.parametrize(
    ("given", "settings", "message"),
    [
        (None, {}, "gave a NoneType in place of a data set"),
        ((numbers(0), numbers(50)), {}, "two sites, or training and test"),
        ([(numbers(0), numbers(50))], {}, "gave a tuple in place of"),
        (torch.zeros(50, 2), {}, "gave a Tensor in place of"),
        ({"test": numbers(0)}, {}, "needs both train and test"),
        ({"train": numbers(0), "extra": numbers(50)}, {}, "Keep only train, test"),
        ({"a": numbers(0), "A": numbers(50)}, {}, "different names"),
        ([numbers(0), numbers(0, 0)], {}, "no item in the data set of site 1"),
        ([numbers(0), numbers(50, 1)], {}, "Site 1 has too few rows"),
        (odd_one(([1, 2], 0)), {}, r"item 7 of the data set: it is int64 of shape \(2,\)"),
        (odd_one(([np.nan], 0)), {}, "item 7 .* missing or infinite"),
        (odd_one(([1], 0.5)), {}, "label is 0.5"),
        (odd_one(([1], [0, 1])), {}, "one whole number or one name"),
        (odd_one(("text", 0)), {}, "must be numbers"),
        (odd_one(([1], 0, 0)), {}, "must be a pair"),
        (odd_one({"a": 1, "b": 2}), {}, "needs label and"),
        (Made(lambda n: {"x": [n], "age": n, "label": n % 2}), {}, "dict of age, x"),
        (numbers(0), {"model": "test_function:linear"}, "int64"),
        (numbers(0), {"model": "test_function:Recording", "noise_std": 1}, "noise-std"),
        (numbers(0), {"model": "test_function:Recording", "method": "levelup"}, "levelup"),
        (odd_one((np.zeros((8, 8, 3)), 0)), {}, "channels first"),
        (odd_one((picture("up", 0, mode="RGBA"), 0)), {}, "mode RGBA"),
        (Made(lambda n: 1 / 0), {}, "item 0 .*ZeroDivisionError"),
        (Made(lambda n: ([n], 1)), {}, "must be from 2 to"),
        (Made(lambda n: (np.zeros(2**20), 0), 513), {}, "limit is 2 GB"),
        (numbers(0, 10**9), {}, "limit is 5,000,000"),
        (
            [{"train": numbers(0), "test": Made(lambda n: ([n], "a"))}],
            {},
            "item 0 of the test set of site 0",
        ),
        ({"train": numbers(0), "test": numbers(50, 9)}, {}, "10 clients.* 9 examples to score"),
        ({"train": numbers(0), "test": numbers(50)}, {"test_fraction": 0.5}, "its own test set"),
        ([numbers(0), numbers(50)], {"partition": "dirichlet"}, "data that has no sites"),
        ([numbers(0), numbers(50)], {"num_clients": 3}, "Leave num-clients out"),
        (numbers(0), {"blur_std": 1}, "blur-std goes with images"),
        (numbers(0), {"group_by": "sex"}, "must be a dict with label, sex and"),
        (odd_one(([1], None)), {}, "it has no label"),
        (
            [{"train": visits(), "test": visits()}],
            {"group_by": "sex,age:9", "id_column": "who"},
            "two sides of the split",
        ),
        (numbers(0), {"image_size": 8}, "image-size does not apply"),
        (numbers(0), {"model": "lenet"}, "needs images"),
    ],
)
def test_bad_data_is_refused_with_its_place(given, settings, message):
    with pytest.raises(InputError, match=message):
        plan_for(dataset=name_of(lambda: given), **settings)


def test_a_function_that_fails_is_named():
    with pytest.raises(InputError, match=r"without arguments, raised TypeError"):
        lipfed_flwr.dry_run(dataset=lambda path: TensorDataset())


@pytest.mark.skipif(not find_spec("flwr_datasets"), reason="needs flwr-datasets")
def test_the_example_with_flower_datasets(tmp_path):
    for label in ("down", "up"):
        Path("photos", label).mkdir(parents=True)
        for index in range(60):
            picture(label, index).save(Path("photos", label, f"{index}.png"))
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    env = os.environ | offline | {"FLWR_TELEMETRY_ENABLED": "0", "HF_HOME": str(tmp_path / "hf")}
    words = "run --dataset my_data:flower_partitions --model vgg --engine local --out run"
    done = command("lipfed", *words.split(), "--rounds", 5, cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    run = lipfed_flwr.load("run")
    assert (run.task.clients, run.task.input_shape) == (["0", "1", "2"], (3, 16, 20))
    assert run.subgroups["count"].sum() == pytest.approx(24, abs=1)
    assert run.metrics["accuracy"] > 0.9
