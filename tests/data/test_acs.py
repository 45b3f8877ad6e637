import io
import zipfile

import folktables
import numpy as np
import pandas as pd
import pytest
from support import QUIET

from lipfed_flwr import InputError
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.data.datasets import acs
from lipfed_flwr.data.loading import open_data


def open_acs(**settings):
    data = open_data(resolve_settings({"dataset": "acs-income"} | settings), QUIET)
    return data, data.task()


@pytest.fixture
def census(server, monkeypatch):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(
        {name: generator.integers(1, 3, 900) for name in folktables.ACSIncome.features}
    )
    table = table.assign(
        AGEP=generator.integers(17, 90, 900), PINCP=generator.integers(200, 99_999, 900)
    )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("psam_p56.csv", table.assign(PWGTP=1).to_csv(index=False))
    server.files["csv_pwy.zip"] = buffer.getvalue()
    monkeypatch.setattr(acs, "BASE_URL", server.url)
    return server


def test_a_cut_off_or_wrong_download_does_not_poison_the_cache(census, tmp_path):
    sound = census.files["csv_pwy.zip"]
    for body, cut_after in ((sound, 4000), (b"<html>Try later</html>", None)):
        census.files["csv_pwy.zip"], census.cut_after = body, cut_after
        with pytest.raises(InputError, match=r"(?s)1-Year.*csv_pwy\.zip"):
            open_acs(states="wy", data_dir=tmp_path)
        assert not list(tmp_path.rglob("*csv*"))

    census.files["csv_pwy.zip"], census.cut_after = sound, None
    _, task = open_acs(states="wy", data_dir=tmp_path, group_by="sex,race")
    assert task.clients == ["WY"] and task.groups[-1] == "over 50K, sex=male, race=White"

    [file] = tmp_path.rglob("*.csv")
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match="ends in the middle of a row"):
        open_acs(states="wy", data_dir=tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"states": "DC"}, "Unknown state 'DC'"), ({"group_by": "rase"}, "'race'")],
)
def test_bad_settings_are_refused_before_any_download(settings, message, census, tmp_path):
    with pytest.raises(InputError, match=message):
        open_acs(data_dir=tmp_path, **settings)
    assert census.starts == []


@pytest.mark.parametrize(
    ("dataset", "problem"),
    [("acs-income", folktables.ACSIncome), ("acs-employment", folktables.ACSEmploymentFiltered)],
)
def test_the_real_files_give_folktables_own_rows(dataset, problem, real_data):
    source = folktables.ACSDataSource("2018", "1-Year", "person", root_dir=str(real_data("acs")))
    _, labels, _ = problem.df_to_numpy(source.get_data(states=["WY"]))
    data, task = open_acs(dataset=dataset, states="WY")
    ours = np.concatenate([data.examples(task, 0, split).labels for split in ("train", "evaluate")])
    assert (len(ours), ours.sum()) == (len(labels), labels.sum())
