"""`threshold` and site models, as `predict` and `audit` use them."""

import numpy as np
import pandas as pd
import pytest
from made_up import image_folders, image_list, patients
from support import examples, model_bytes, round_loop

import lipfed_flwr
from lipfed_flwr import InputError
from lipfed_flwr.cli import main
from lipfed_flwr.core.messages import Kind
from lipfed_flwr.core.payload import unpack
from lipfed_flwr.metrics.tally import standard_edges
from lipfed_flwr.storage.site_models import SiteModelFile, file_in_run
from lipfed_flwr.training.threshold import binned, threshold_for

pytestmark = pytest.mark.usefixtures("no_engine", "no_charts")
SCHEMA = 'labels = ["ill", "well"]\n[columns]\nage = { type = "number", range = [0, 100] }\n'
NEW = patients(40, seed=1)[["site", "age", "outcome"]]


def run(table, out="a", **settings):
    return lipfed_flwr.run(**table | {"method": "fedavg"} | settings, out=out, quiet=True)


def scores(result, table, split):
    """The probabilities of "ill" for the ill."""
    parts = [examples(k, split, **table) for k in range(3)]
    batches = (part.batch(np.flatnonzero(part.labels == 0)) for part in parts)
    return np.concatenate([result.model(b.features).softmax(1)[:, 0].detach() for b in batches])


def test_a_threshold_changes_decisions_and_no_probability(table):
    plain, moved = run(table), run(table, "b", threshold=0.48, positive="ill")
    assert model_bytes(plain.path) == model_bytes(moved.path)
    before, after = plain.predict(NEW), lipfed_flwr.load("b").predict(NEW)
    assert after["p(ill)"].equals(before["p(ill)"])
    assert (after["prediction"] == "ill").tolist() == (after["p(ill)"] >= 0.48).tolist()
    assert not after["prediction"].equals(before["prediction"])
    assert moved.counts.correct[:, 0].sum() == (scores(moved, table, "evaluate") >= 0.48).sum()
    assert "counts as 'ill' from a probability of 0.48" in " ".join(str(moved).split())


def test_a_sensitivity_gets_the_highest_threshold_that_reaches_it_on_training_rows(table):
    result = run(table, threshold="sensitivity=0.8", positive="ill", learning_rate=1)
    trained, threshold = scores(result, table, "train"), result.summary["threshold"]
    higher = standard_edges()[standard_edges() > threshold][0]
    assert (trained >= threshold).mean() >= 0.8 > (trained >= higher).mean()
    found = result.predict(NEW)
    assert (found["prediction"] == "ill").tolist() == (found["p(ill)"] >= threshold).tolist()


def test_wide_bins_never_take_the_sensitivity_below_its_aim():
    values = np.random.default_rng(0).beta(2, 9, 500)
    thresholds = [threshold_for(0.9, binned(values, most)) for most in (None, 100, 16, 2)]
    assert thresholds == sorted(thresholds, reverse=True)
    assert all((values >= threshold).mean() >= 0.9 for threshold in thresholds)


@pytest.mark.parametrize("value", [1.5, "80%", "sensitivity=80", "specificity=0.8", "nan", "0,2"])
def test_bad_thresholds(table, value):
    with pytest.raises(InputError, match="Bad value for threshold"):
        run(table, threshold=value)


def test_a_threshold_needs_two_labels(table):
    with pytest.raises(InputError, match="two labels, and the data has 3"):
        run(table, label="site", client_column="outcome", threshold=0.3)


def test_each_row_gets_its_own_sites_model_and_a_stranger_the_global_one(table, capsys):
    result = run(table, method="site_parts:Finish")
    rows = NEW.assign(site=NEW["site"].replace({"North": " NORTH", "Süd": "Elsewhere"}))
    found = result.predict(rows)
    assert "no model for the site Elsewhere" in capsys.readouterr().err
    x = result.task.table.columns["age"]
    for k, name in ((0, " NORTH"), (2, "West End"), (None, "Elsewhere")):
        weights = {n: v.numpy() for n, v in result.model.state_dict().items()}
        if k is not None:
            weights = SiteModelFile.read(file_in_run(result.path, k)).model.weights
        own = rows["site"] == name
        margin = np.diff(weights["1.weight"][:, 0]) * (rows["age"][own] - x.mean) / x.std
        margin += np.diff(weights["1.bias"])
        assert np.allclose(found["p(well)"][own], 1 / (1 + np.exp(-margin)), atol=1e-6)
        offset = 0 if k is None else k - 1
        assert (found["prediction"][own] == "well").tolist() == (margin + offset > 0).tolist()

    north = result.predict(NEW.assign(site="North"))
    assert result.predict(NEW, site="north").equals(north)
    NEW.drop(columns="site").to_csv("North.csv", index=False)
    assert result.predict("North.csv")["p(ill)"].tolist() == north["p(ill)"].tolist()
    said = capsys.readouterr().err
    assert "Warning" not in said and "0.731 at North" in said  # 1 / (1 + e^offset)
    result.predict(NEW.drop(columns="site"))
    assert "used for 40 rows. The input names no site" in capsys.readouterr().err
    assert "&lt;b&gt;all" in (page := (result.path / "report.html").read_text())
    assert "Cases gained" in page

    audit = lipfed_flwr.audit(result, data=rows, quiet=True)
    assert audit.subgroups["correct"].sum() == (found["prediction"] == rows["outcome"]).sum()
    assert any("Elsewhere" in warning for warning in audit.summary["warnings"])
    audit = lipfed_flwr.audit(result, data=rows, site="North", quiet=True)
    assert audit.subgroups["correct"].sum() == (north["prediction"] == rows["outcome"]).sum()


def test_local_has_no_model_for_a_stranger(table, capsys):
    result = run(table, method="local")
    NEW.to_csv("new.csv", index=False)
    assert main(["predict", "a", "new.csv"]) == 0
    assert main(["predict", "a", "new.csv", "--site", "East"]) == 2
    assert "no global model" in capsys.readouterr().err
    assert main(["predict", "a/site-models/0.safetensors", "new.csv"]) == 2
    with pytest.raises(InputError, match="trained alone"):
        _ = result.model


def test_an_images_site_is_its_folder(table, tmp_path, capsys):
    scans = image_folders(tmp_path / "scans")
    result = run({}, dataset="images", data=scans, image_size=8, rounds=1, method="fedbn")
    each = [result.predict(scans / site, site=site) for site in ("clinic", "lab")]
    assert np.allclose(result.predict(scans)["p(up)"], pd.concat(each)["p(up)"], atol=1e-6)
    assert result.predict(scans / "lab").equals(each[1])
    one = result.predict(each[1]["file"][0])["p(up)"][0]
    assert one == pytest.approx(each[1]["p(up)"][0], abs=1e-6) and not capsys.readouterr().err
    assert one != pytest.approx(result.predict(each[1]["file"][0], site="clinic")["p(up)"][0])


def test_a_listed_images_site_is_in_its_row(table, tmp_path, capsys):
    listed = pd.read_csv(image_list(tmp_path))
    settings = {"dataset": "images", "data": "scans.csv", "path_column": "file", "image_size": 8}
    result = run(table, **settings, method="ditto", model="logistic")
    # The sites are not those of the folders, and rows drop out for each reason.
    rows = listed.sample(frac=1, random_state=0, ignore_index=True).assign(id=range(40))
    rows["site"] = ["lab", "clinic", "lab", "East"] * 10
    rows.loc[[1, 4], "file"] = "lost.png", "broken.png"
    rows.loc[7, "outcome"] = None
    (tmp_path / "broken.png").write_text("no image")
    rows.to_csv("new.csv", index=False)
    left = rows.drop([1, 4])
    alone = [result.predict(row.file, site=row.site) for row in left.itertuples()]
    alone = pd.concat(alone).set_axis(left.index)
    assert not np.allclose(alone["p(up)"], result.predict(rows, site="lab")["p(up)"], atol=1e-4)

    for source in ("new.csv", rows):
        found = result.predict(source, keep="id,site")
        assert np.allclose(found["p(up)"], alone["p(up)"], rtol=0, atol=1e-6)
        assert found["id"].astype(int).tolist() == left["id"].tolist()
        assert found["site"].tolist() == left["site"].tolist()
        assert "used for 10 rows. There is no model for the site East" in capsys.readouterr().err

        audit = lipfed_flwr.audit(result, data=source, accept="trained-on", quiet=True)
        scores = left.assign(p=alone["p(up)"], said=alone["prediction"])
        columns = {"label": "outcome", "client_column": "site", "score": "p", "prediction": "said"}
        expected = lipfed_flwr.audit(scores, **columns, quiet=True)
        assert audit.subgroups["count"].sum() == 37
        pd.testing.assert_frame_equal(audit.sites, expected.sites, atol=1e-4)


@pytest.fixture
def private(table, tmp_path):
    (tmp_path / "schema.toml").write_text(SCHEMA)
    return table | {"dp_total_epsilon": 1e9, "schema_file": "schema.toml"}


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"threshold": "sensitivity=0.8"}, "cannot aim at a sensitivity"),
        ({"method": "pooled"}, "in one place"),
        ({"method": "site_parts:Finish"}, "no noise covers"),
    ],
)
def test_what_privacy_refuses(private, settings, complaint):
    with pytest.raises(InputError, match=complaint):
        run(private, **settings)


def test_with_privacy_on_statistics_come_from_the_global_model(private):
    loop = round_loop(
        "a", **private, method="fedbn+afl", model="site_parts:normalised", server_momentum=0
    )
    models = [result.model for result in loop]
    fits = [(k, r) for k, q, r in loop._attendance._engine.traffic if q.kind is Kind.FIT]
    w = models[0]
    for client, response in fits[3:]:
        part = examples(client, "train", **private)
        x = part.features(np.arange(len(part)), None)
        x = (x - w["0.running_mean"]) / np.sqrt(w["0.running_var"] + 1e-5)
        odds = np.exp((x * w["0.weight"] + w["0.bias"]) @ w["1.weight"].T + w["1.bias"])
        loss = -np.log(odds[np.arange(len(x)), part.labels] / odds.sum(axis=1)).mean()
        assert unpack(response.metrics)["loss"] == pytest.approx(loss, rel=1e-4)


def test_with_privacy_on_notes_stay_at_the_site(private):
    result = run(private, method="site_parts:Shift")
    assert [site["notes"] for site in result.summary["site_models"].values()] == [{}] * 3
    assert SiteModelFile.read(file_in_run(result.path, 0)).model.notes["rows"]
