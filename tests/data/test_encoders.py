"""Text columns through a pretrained encoder, for which a tiny one stands in."""

import json
import shutil

import huggingface_hub
import numpy as np
import pandas as pd
import pytest

import tff_clientdp as cdp
from tff_clientdp.cli.main import main
from tff_clientdp.runs.storage.stored_tables import encode_rows, stored_encoding
from tff_clientdp.tables.pretrained.encoders import TextEncoder
from tff_clientdp.tables.pretrained.networks import TextNetwork

RNG = np.random.default_rng(0)
IS_GOOD = RNG.random(800) < 0.5
TABLE = pd.DataFrame(
    {
        "id": range(800),
        "text": [f"{'good' if good else 'awful'} {n} stuff" for n, good in enumerate(IS_GOOD)],
        "y": np.where(IS_GOOD, "liked", "disliked"),
    }
)
ODD = ["", " ", "a !", "\0", "\ud800", "日本語", "long " * 100_000, None, 7.0]
SETTINGS = {"noise_multiplier": 1, "seed": 0}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def folder(make_encoder):
    return make_encoder()


def load(encoder, table=TABLE, **options):
    options = {"protect_everyone": False} | options
    return cdp.from_table(
        table, client_column="id", label_column="y", text_encoder=encoder, **options
    )


def shared_column(encoder, texts, ids=None):
    test = pd.DataFrame({"id": ids or range(len(texts)), "text": texts, "y": "liked"})
    options = {"text_columns": "text", "classes": ["liked", "disliked"]}
    data = load(encoder, TABLE[:9], test=test, **options)
    return data.shareable["encoding"]["columns"][0]


@pytest.mark.parametrize("width", [12, 100])
def test_a_row_is_finite_and_the_same_to_the_bit_in_any_company(make_encoder, width):
    table = TABLE.assign(x=RNG.random(800), note=TABLE["text"].str[::-1], shop=list("ab") * 400)
    data = load(make_encoder(width=width), table)
    assert data.features.shape[1] == stored_encoding(data.encoding).width == 2 * width + 3
    rows = table[:30].assign(text=[*ODD, *table["text"][len(ODD) : 30]])
    together = encode_rows(json.loads(json.dumps(data.encoding)), rows)[:]
    assert np.isfinite(together).all() and together[-1].all()
    for row in [*range(len(ODD)), 29]:
        alone = encode_rows(data.encoding, rows[row : row + 1])[:]
        assert alone.tobytes() == together[row].tobytes()
    # Blanks, and a text whose vector isn't finite. The columns come in order of name.
    assert not together[[0, 1, 2, 7], width : 2 * width].any()


def test_what_is_shared_holds_no_single_test_clients_vector(folder):
    assert not any(shared_column(folder, ["secret"])["centre"])
    assert not any(shared_column(folder, list(TABLE["text"]), [0, 1] * 400)["centre"])
    texts, ids = list(TABLE["text"][:200]), list(range(200))
    before = shared_column(folder, texts)["centre"]
    after = shared_column(folder, texts + ["zzz"] * 5000, ids + [200] * 5000)["centre"]
    step = np.gcd.reduce(before)
    assert step >= 2**16 / 100 and np.abs(np.subtract(before, after)).max() <= step


def test_predict_takes_raw_text_and_finds_only_the_same_encoder(make_encoder, tmp_path, capsys):
    folder, run, out = make_encoder(), tmp_path / "run", tmp_path / "out.csv"
    TABLE.to_csv(file := tmp_path / "table.csv", index=False)
    columns = ["--client-column", "id", "--label-column", "y", "--text-encoder", str(folder)]
    assert main(["train", "--data", str(file), *columns, "--rounds", "10", "--out", str(run)]) == 0
    assert "text, through the encoder: 'text'" in capsys.readouterr().err
    for path in filter(lambda path: path.is_file(), run.iterdir()):
        assert folder.name.encode() not in path.read_bytes()

    def predict(*flags):
        out.unlink(missing_ok=True)
        status = main(["predict", str(run), "--data", str(file), "--out", str(out), *flags])
        return capsys.readouterr().err if status else pd.read_csv(out)

    first = predict()
    assert (first["prediction"] == TABLE["y"]).mean() > 0.95
    moved = shutil.move(folder, tmp_path / "moved")
    assert "predict's --text-encoder" in predict()
    shutil.rmtree(run / "private")
    assert "whose path is not shared" in predict()
    assert "hash of its files differs" in predict("--text-encoder", str(make_encoder(seed=1)))
    pd.testing.assert_frame_equal(predict("--text-encoder", str(moved)), first)


def test_a_resume_embeds_once_and_takes_only_the_same_encoder(
    folder, make_encoder, train, tmp_path, monkeypatch
):
    train(load(folder), run := tmp_path / "run", rounds=1, **SETTINGS)
    for other in (make_encoder(seed=1), None):
        with pytest.raises(cdp.InputError, match="another text encoder"):
            train(load(other), run, rounds=2, **SETTINGS)
    texts, embed = [], TextNetwork.__call__
    monkeypatch.setattr(
        TextNetwork, "__call__", lambda *given: texts.append(given[1]) or embed(*given)
    )
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert train(load(copy), run, rounds=2, **SETTINGS)[0].summary["rounds"] == 2
    assert sorted(texts) == sorted(TABLE["text"].str.encode("utf-8"))


def test_a_name_and_its_commit_are_shared_and_only_data_is_fetched(
    folder, make_encoder, tmp_path, monkeypatch
):
    asked = set()

    def download(name, revision, allow_patterns):
        asked.update(allow_patterns)
        return snapshots / (revision or head)

    snapshots, head = tmp_path / "snapshots", "first"
    shutil.copytree(folder, snapshots / "first")
    shutil.copytree(make_encoder(seed=1), snapshots / "second")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    data = load("someone/tiny")
    shared = data.shareable["encoding"]
    assert shared == data.encoding and shared["encoder"]["name"] == "someone/tiny"
    assert shared["encoder"]["sha256"] == TextEncoder.find(folder).pin.sha256
    before, head = encode_rows(data.encoding, TABLE), "second"
    np.testing.assert_array_equal(encode_rows(shared, TABLE), before)
    assert (
        shared["encoder"]["commit"] == "first" != load("someone/tiny").encoding["encoder"]["commit"]
    )
    assert {name.rpartition(".")[2] for name in asked} == {"onnx", "json"}


def test_an_encoder_is_never_passed_over(folder, train, tmp_path):
    with pytest.raises(cdp.InputError, match=r"no column is read as text.*--text-columns"):
        load(folder, TABLE[:100])
    train(load(None), tmp_path, rounds=1, **SETTINGS)
    with pytest.raises(cdp.InputError, match="trained without a text encoder"):
        cdp.load_model(tmp_path, text_encoder=folder)


def test_what_is_no_usable_encoder_is_refused(make_encoder, tmp_path, monkeypatch):
    (broken := make_encoder()).joinpath("model.onnx").write_text("not a graph")
    in_parts = make_encoder(save_as_external_data=True)
    monkeypatch.chdir(in_parts)
    for source, cause in [
        ("", "no folder and no model name"),
        (tmp_path / "absent", "no folder and no model name"),
        (tmp_path, "Couldn't get"),
        (broken, "can't be run"),
        (in_parts, "can't be run"),
        (make_encoder(last="RandomNormalLike"), "no fixed vector"),
    ]:
        with pytest.raises(cdp.InputError, match=f"(?s){cause}.*a folder that holds"):
            load(source)


def test_a_models_own_pooling_is_followed_but_a_stored_run_keeps_its_own(folder, train, tmp_path):
    own, text = shutil.copytree(folder, tmp_path / "own"), ["abc"]
    train(load(own), run := tmp_path / "run", rounds=1, **SETTINGS)
    mean, first = (TextEncoder.find(own).of_cells(each)[0] for each in (text, ["a"]))
    (own / "1_Pooling").mkdir()
    modes = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (own / "1_Pooling/config.json").write_text(json.dumps(modes))
    pooled = TextEncoder.find(own).of_cells(text)[0]
    assert pooled @ first > 0.98 > 0.9 > mean @ first
    assert train(load(own), run, rounds=2, **SETTINGS)[0].summary["rounds"] == 2
    (own / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Dense"}]))
    with pytest.raises(cdp.InputError, match="beyond its transformer's"):
        load(own)
