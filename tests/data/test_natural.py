"""Writers, roles and any table of texts, from their files to a model that writes."""

import gzip
import json
import struct

import numpy as np
import pandas as pd
import pytest

import tff_clientdp as cdp
from tff_clientdp.cli.main import main
from tff_clientdp.evaluation.breakdown import ngram_scores

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def write_writers(folder, shift=0):
    labels = np.arange(60) % 10
    for split, name in (("train", "train"), ("t10k", "test")):
        images = struct.pack(">4I", 0x803, 60, 4, 4) + bytes(range(240)) * 4
        (folder / f"{split}-images-idx3-ubyte").write_bytes(images)
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 0x801, 60) + bytes(labels.tolist())
        )
        rows = np.zeros((70, 8), ">i4")
        rows[:60, 0], rows[:60, 2] = np.roll(labels, shift), 100 + np.arange(60) % 12
        (folder / f"qmnist-{name}-labels-idx2-int.gz").write_bytes(
            gzip.compress(bytes(12) + rows.tobytes())
        )
    return folder


def test_each_writer_is_a_client(tmp_path):
    data = cdp.load_data(write_writers(tmp_path), partition="writers")
    assert data.partition.rows(np.array([1])).tolist() == [1, 13, 25, 37, 49]
    assert cdp.load_data(tmp_path, partition="writers", validation=True).clients == 10
    with pytest.raises(cdp.InputError, match="natural clients"):
        cdp.load_data(tmp_path, partition="writers", clients=5)
    with pytest.raises(cdp.InputError, match="doesn't match"):
        cdp.load_data(write_writers(tmp_path, shift=1), partition="writers")


def test_each_role_in_a_play_is_a_client_without_stage_directions(tmp_path):
    speech = (
        "<A NAME=speech1><b>{}</b></a><A NAME=1.1.1>Who's</A><i>Exit</i><A NAME=1.1.2>there?</A>"
    )
    for play in ("one", "two"):
        (tmp_path / play).mkdir()
        roles = [f"Lord {n}" for n in range(10)] + ["LORD 0"]
        (tmp_path / play / "full.html").write_text("".join(map(speech.format, roles)))
    data = cdp.load_data(tmp_path)
    assert data.clients + data.test_owners.max() + 1 == 20
    texts = {data.vocabulary.decode(row) for row in (*data.labels, *data.test_labels)}
    assert texts == {"Who's there?\n", "Who's there?\n" * 2}


def posts(secret_holders=0):
    rng, ids = np.random.default_rng(0), np.arange(900) // 3
    texts = [f"the {rng.choice(['red', 'blue'])} fox runs" for _ in ids]
    return pd.DataFrame({"id": ids, "text": np.where(ids < secret_holders, "qux ж", texts)})


@pytest.mark.parametrize(("tokens", "token"), [("words", "qux"), ("characters", "ж")])
def test_the_vocabulary_holds_only_what_five_test_clients_use(tokens, token):
    def vocabulary(protected, tested):
        options = {"task": "next-token", "tokens": tokens, "text_columns": "text"}
        test = posts(tested).assign(id=lambda table: table["id"] + 1000)
        return cdp.from_table(posts(protected), client_column="id", test=test, **options).vocabulary

    assert vocabulary(200, 4) == vocabulary(0, 4)
    assert token not in vocabulary(200, 4).tokens and token in vocabulary(0, 5).tokens


@pytest.mark.parametrize("model", ["auto", "transformer"])
@pytest.mark.slow
def test_a_language_model_learns_and_its_saved_form_continues_a_prompt(tmp_path, capsys, model):
    posts().to_csv(table := tmp_path / "posts.csv", index=False)
    flags = "--client-column id --label-column text --task next-token --tokens words --rounds 24"
    command = f"train --data {table} {flags} --model {model} --seed 0 --out {tmp_path}/run --json"
    assert (
        main([*command.split(), "--quiet", "--sampling-rate", "0.3", "--no-protect-everyone"]) == 0
    )
    summary = json.loads(capsys.readouterr().out)
    # Of five tokens, one is a coin's throw.
    assert summary["ngrams"]["2-gram"]["accuracy"] == pytest.approx(0.9, abs=0.05)
    assert summary["constant"]["accuracy"] == pytest.approx(0.2)
    assert (
        summary["accuracy"] > 0.8 and summary["perplexity"] < summary["constant"]["perplexity"] / 2
    )
    saved = cdp.load_model(tmp_path / "run")
    assert saved.continue_text("The red", tokens=2, temperature=0) == "fox runs"
    usual, odd, longer = saved.log_likelihood(
        ["the red fox", "fox red the", "the red fox runs " * 9]
    )
    assert np.log(0.1) < usual < np.log(0.7) and odd < usual - 3 and longer < usual
    assert main(["predict", str(tmp_path / "run"), "--prompt", "the"]) == 0


def test_ngram_scores_are_those_worked_by_hand():
    counted, scored = (
        (np.array([[3, 4, 3]]), np.array([labels])) for labels in ([4, 3, 4], [4, 4, 0])
    )
    # With a discount of 3/4 among 5 tokens, the token 4 alone has 1.25/3 + 0.5/5.
    alone = 1.25 / 3 + 0.1
    expected = ((1.25 + 0.75 * alone) / 2 * 0.75 * alone) ** -0.5
    assert ngram_scores(counted, scored, 5)["2-gram"] == pytest.approx(
        {"accuracy": 0.5, "perplexity": expected}
    )
