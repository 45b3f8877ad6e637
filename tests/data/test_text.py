"""`text-column`, with hashed n-grams and with a tiny made-up `hf:` encoder."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lab import Lab
from made_up import notes
from safetensors.torch import load_file, save_file
from support import distance, examples, model_bytes, plan_for, round_loop

import lipfed_flwr
from lipfed_flwr import InputError, RunError
from lipfed_flwr.data.examples import aligned_tensor
from lipfed_flwr.data.text import ngrams, tokens
from lipfed_flwr.server.first_model import first_model
from lipfed_flwr.training.models import SparseLinear, build_model
from lipfed_flwr.training.weights import update_weights

pytestmark = pytest.mark.usefixtures("no_engine", "no_reports", "ten_people")
TEXTS = ["ሰላም ለዓለም", "你好", "😀", "Ｎo  ＰAIN\ntoday", "a" * 70_000, "b c" * 4000]  # noqa: RUF001


@pytest.fixture
def given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notes().to_csv("notes.csv", index=False)
    columns = {"label": "outcome", "client_column": "site", "text_column": "note"}
    return columns | {"data": "notes.csv", "data_dir": "cache", "rounds": 2, "local_steps": 4}


def _features(texts):
    return ngrams.features_of(ngrams.hashed(texts), np.arange(len(texts)))


def _bucket(gram):
    value = 1
    for character in gram:
        value = (value + ord(character)) * 0x9E3779B97F4A7C15 % 2**64
        value ^= value >> 32
    return value % 2**16


def test_ngrams_are_those_hashed_one_by_one(monkeypatch):
    monkeypatch.setattr(ngrams, "_CHARACTERS_AT_ONCE", 12)
    plain = ["ሰላም ለዓለም", "你好", "😀", "no pain today", "a" * 10_000, ("b c" * 4000)[:10_000]]
    for text, row in zip(plain, _features(TEXTS).toarray(), strict=True):
        padded = f" {text} "
        grams = {padded[i : i + n] for n in range(1, 6) for i in range(len(padded) - n + 1)}
        assert set(np.flatnonzero(row)) == set(map(_bucket, grams))
        assert np.linalg.norm(row) == pytest.approx(4, rel=1e-5)


def test_a_sparse_layer_has_the_outputs_and_gradients_of_a_dense_one():
    batch, layer = aligned_tensor(_features(TEXTS)), SparseLinear(ngrams.WIDTH, 3)
    sparse, dense = (
        (outputs := layer(each), *torch.autograd.grad(outputs.sin().sum(), layer.parameters()))
        for each in (batch, batch.to_dense())
    )
    assert all(torch.allclose(a, b, atol=1e-5) for a, b in zip(sparse, dense, strict=True))


def test_the_feature_variance_is_that_of_the_ngrams(given):
    own = examples(0, "train", **given)
    dense = own.features(np.arange(len(own)), None).toarray().astype(float)
    expected = [dense[own.groups == group].var(axis=0).mean() for group in (0, 1)]
    assert own.group_variances(2) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("own", [{}, {"folds": 3, "fold": 2}, {"split_column": "part"}])
def test_identical_texts_stay_on_one_side(own, given):
    rows = notes(90).assign(part=["train", "train", "test"] * 30)
    copies = rows[:30].assign(note=rows["note"].str.upper(), part="test")
    elsewhere = rows.assign(site="East", note=" " + rows["note"])
    pd.concat([rows, copies, elsewhere]).to_csv("notes.csv", index=False)
    train, test = (
        {
            tuple(site.features(np.array([row]), None).indices)
            for site in (examples(k, split, **given | own) for k in range(3))
            for row in range(len(site))
        }
        for split in ("train", "evaluate")
    )
    assert len(train | test) == 90 and test and not train & test


def test_a_run_on_text_predicts_audits_and_adapts(given):
    run = lipfed_flwr.run(**given, group_by="sex")
    assert run.summary["accuracy"] > 0.9 and len(run.task.groups) == 4
    texts = ["fever, cough,\nfever, pain,\nfever, cough,", "", "NA", "calm " * 30_000]
    pd.DataFrame({"id": [*"abcd"], "note": texts}).to_csv("new.csv", index=False)
    predicted = run.predict("new.csv", keep="id").set_index("id")["prediction"]
    assert [*predicted.index] == [*"acd"] and [*predicted[["a", "d"]]] == ["ill", "well"]
    with pytest.raises(InputError, match="trained-on"):
        lipfed_flwr.audit(run, data=notes().sample(frac=0.9, random_state=0))
    assert lipfed_flwr.audit(run, data=notes(seed=1)).summary["accuracy"] > 0.9
    site = lipfed_flwr.adapt(run, notes(seed=2).assign(site="East"), out="east.safetensors")
    assert site.predict(pd.DataFrame({"note": ["rested"]}))["prediction"][0] == "well"


def test_a_stray_quote_is_still_refused(given):
    rows = ['"North,F,a,ill', *["North,F,b,ill"] * 3, 'North,F,"c, d",well']
    Path("notes.csv").write_text("\n".join(["site,sex,note,outcome", *rows]))
    with pytest.raises(InputError, match="line 2"):
        lipfed_flwr.dry_run(**given)


def linear(input_shape, num_classes):
    layer = torch.nn.Linear(*input_shape, num_classes)
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    return layer


@pytest.mark.parametrize("method", ["pooled", "levelup", "fedntd"])
def test_sparse_batches_train_as_the_dense_ones_of_a_users_model(method, given):
    ours, own = (
        [*list(round_loop(name[:4], **given, method=method, model=name))[-1].model.values()]
        for name in ("logistic", "test_text:linear")
    )
    assert distance(dict(enumerate(ours)), dict(enumerate(own))) < 1e-5 < abs(ours[0]).max()


def test_a_private_model_learns_from_text(given, monkeypatch):
    monkeypatch.setattr("lipfed_flwr.privacy.accounting.noise_multiplier", lambda *_: 0.0)
    Path("schema.toml").write_text('labels = ["ill", "well"]')
    private = {"dp_model_epsilon": 1, "dp_total_epsilon": 1000, "schema_file": "schema.toml"}
    assert lipfed_flwr.run(**given | private).summary["accuracy"] > 0.9


def _lab(tmp_path, **study):
    for site, rows in notes().groupby("site"):
        rows.to_csv(f"{site}.csv", index=False)
    node = {"data_dir": tmp_path / "cache", "client_column": "site"} | study
    return Lab(tmp_path, *(node | {"data": tmp_path / f"{s}.csv"} for s in ("North", "South")))


def test_nodes_agree_to_the_column_and_send_no_text(given, tmp_path, no_waiting):
    simulated = lipfed_flwr.run(**given)
    del given["data"]
    with pytest.raises((InputError, RunError), match='text-column = "note"'):
        _lab(tmp_path).flwr_run(**given, num_clients=2, out="refused")
    lab = _lab(tmp_path, text_column="note")
    deployed = lab.flwr_run(**given, num_clients=2, out="deployed")
    assert model_bytes(deployed.path) == model_bytes(simulated.path)
    assert not any(word in reply for reply in lab.replies for word in ("fever", "rested"))


@pytest.mark.parametrize(
    ("own", "named"),
    [
        ({"text_column": "notes"}, "text-column"),
        ({"text_column": "outcome"}, "text-column"),
        ({"group_by": "note"}, "text-column"),
        ({"method": "regression"}, "regression"),
        ({"model": "hf:some/encoder", "method": "levelup"}, "freeze-backbone"),
        ({"model": "hf:some/encoder", "text_column": None}, "text-column"),
        ({"model": "hf:./absent"}, "absent"),
        ({"dp_epsilon": 1}, "schema-file"),
    ],
)
def test_what_cannot_work_is_refused(own, named, given):
    with pytest.raises(InputError, match=named):
        lipfed_flwr.dry_run(**given | own)


@pytest.fixture
def encoder(given):
    transformers, tokenizers = (
        pytest.importorskip("transformers"),
        pytest.importorskip("tokenizers"),
    )
    words = ["[UNK]", *sorted({word for note in notes()["note"] for word in note.split()[:-1]})]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 16}
    config = transformers.BertConfig(
        vocab_size=len(words), num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    torch.manual_seed(0)
    embeddings = (model := transformers.BertForMaskedLM(config)).bert.embeddings
    embeddings.word_embeddings.weight.data *= 50  # so that the words outweigh their positions
    model.save_pretrained("encoder")
    tokenizer.save("encoder/tokenizer.json")
    return given | {"model": "hf:encoder", "learning_rate": 0.01, "local_steps": 15}


@pytest.mark.parametrize("is_frozen", [True, False])
def test_an_encoder_trains_on_nodes_as_in_a_simulation(is_frozen, encoder, tmp_path, no_waiting):
    settings = encoder | {"freeze_backbone": is_frozen, "stack_clients": False}
    run = lipfed_flwr.run(**settings)
    name, trained = "embeddings.word_embeddings.weight", load_file(run.path / "model.safetensors")
    pretrained = load_file("encoder/model.safetensors")[f"bert.{name}"]
    assert torch.equal(trained[f"backbone.{name}"], pretrained) == is_frozen
    new = notes(seed=1)
    assert (run.predict(new)["prediction"] == new["outcome"]).mean() > 0.8
    long, cut = run.predict(pd.DataFrame({"note": ["pain " * 14 + "calm " * n for n in (500, 0)]}))[
        "p(ill)"
    ]
    assert long == pytest.approx(cut)
    with pytest.raises(InputError, match="hf:"):
        lipfed_flwr.export(run, out="exported")
    del settings["data"]
    with pytest.raises((InputError, RunError), match='model = "hf:'):
        _lab(tmp_path, text_column="note").flwr_run(**settings, num_clients=2, out="refused")
    lab = _lab(tmp_path, text_column="note", model="hf:encoder")
    deployed = lab.flwr_run(**settings, num_clients=2, out="deployed")
    assert model_bytes(deployed.path) == model_bytes(run.path)
    Path("encoder/tokenizer.json").write_text(Path("encoder/tokenizer.json").read_text() + " ")
    with pytest.raises(InputError, match=r"tokenizer\.json"):
        run.predict(new)


def test_an_encoder_needs_all_its_weights_as_safetensors_and_no_code(encoder):
    file, config = Path("encoder/model.safetensors"), Path("encoder/config.json")
    save_file({n: a.clone() for n, a in load_file(file).items() if "query" not in n}, "part")
    with pytest.raises(InputError, match="weights-file"):
        lipfed_flwr.dry_run(**encoder, weights_file="part")
    file.rename("encoder/pytorch_model.bin")
    with pytest.raises(InputError, match=r"model\.safetensors"):
        lipfed_flwr.dry_run(**encoder)
    config.write_text(json.dumps({"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}))
    with pytest.raises(InputError, match="code"):
        lipfed_flwr.dry_run(**encoder)


def test_minilm_gives_the_features_of_transformers_own_pipeline(given):
    transformers, name = (
        pytest.importorskip("transformers"),
        "sentence-transformers/all-MiniLM-L6-v2",
    )
    try:
        plan = plan_for(**given, model=f"hf:{name}", freeze_backbone=True, out="run")
    except InputError as error:
        if "download" not in str(error):
            raise
        pytest.skip(f"needs the download of {name}")
    ours, texts = build_model(plan.settings, plan.task), ["No pain today.", "你好 😀 " * 9]
    update_weights(ours, first_model(plan.settings, plan.task))
    found = ours.features(torch.tensor(tokens.tokenized(texts, f"hf:{name}")["ids"]))
    folder = tokens.encoder_file(f"hf:{name}", tokens.CONFIG).parent
    theirs = transformers.AutoModel.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for text, row in zip(texts, found, strict=True):
        mean = theirs(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(dim=0)
        assert torch.allclose(row, (mean - mean.mean()) / mean.std(correction=0), atol=1e-4)
