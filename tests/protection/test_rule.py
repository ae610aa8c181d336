"""Takes one person out of the raw input, and checks every byte that a job shares.

The second job is handed the first one's noised releases. If the exact sums under those move within
their bounds, and the files come out the same, then the files are a function of the releases alone.
"""

import importlib
import importlib.util
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from PIL import Image

import tff_clientdp as cdp
from tff_clientdp.backends.server import FastEngine
from tff_clientdp.cli.main import main
from tff_clientdp.data import records
from tff_clientdp.privacy.accounting.gaussian import epsilon_between
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.privacy.sums import Noised, NoisedSums
from tff_clientdp.tables import cells

pytestmark = pytest.mark.filterwarnings("ignore")
ROUNDING = 1e-3
# The id sorts last, so that the others keep their draws, and the two jobs' noise cancels.
PERSON = {"id": "zz", "name": "Xanthippe", "age": "7.77e77", "city": "Xanadu", "seen": "9999-12-31"}
PERSON |= {"note": "xylophone pain", "ill": "xenophobia", "cost": "7.77e77"}
ROWS = {
    "unique": [PERSON, PERSON | {"ill": "Yes"}],
    "many rows": [
        PERSON | {"ill": ["Yes", f"x{n}"][n % 2], "city": f"xa{n}", "age": str(-n), "cost": "9e4"}
        for n in range(900)
    ],
    "broken": [
        dict.fromkeys(PERSON, junk) | {"id": "zz", "ill": label, "cost": cost}
        for junk in ("", "nan", "-inf", "1e999", "\0", "\udcff", "12,5 kg", "a\nb")
        for label, cost in (("No", "1"), (junk, junk))
    ],
}
OWN_MODEL = """
import tensorflow as tf

def build(input_shape, outputs):
    layers = [tf.keras.layers.Dropout(0.1), tf.keras.layers.Dense(outputs)]
    model = tf.keras.Sequential([tf.keras.Input(input_shape), *layers])
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("sgd", loss, metrics=["accuracy"])
    return model

def normalising(input_shape, outputs):
    # It moves its statistics and reads them, even in scoring.
    rows, layer = tf.keras.Input(input_shape), tf.keras.layers.BatchNormalization(momentum=0.5)
    both = layer(rows, training=True) + layer(rows, training=False)
    return tf.keras.Model(rows, tf.keras.layers.Dense(outputs)(both))
"""


class Sum(NamedTuple):
    terms: tuple
    exact: dict
    noised: dict


class Tape:
    """Records a job's releases, and then plays them back to another job."""

    def __init__(self, monkeypatch):
        self.recorded, self.playing, self.keys = [], None, None
        # How far each release moved: over its bound, and in deviations of its noise.
        self.moves = []
        release, names, count = NoisedSums.release, NoisedSums.names, records.pure_count

        def releasing(source, name, cost, sums, bound):
            noised, deviation = release(source, name, cost, sums, bound)
            keys, self.keys = self.keys or range(sums.size), None
            exact, own = (dict(zip(keys, each.ravel(), strict=True)) for each in (sums, noised))
            now = Sum((name, cost, bound), exact, own)
            first = self._swap(now)
            assert first.terms == now.terms
            move = np.linalg.norm(
                [first.exact.get(key, 0) - exact.get(key, 0) for key in first.exact | exact]
            )
            self.moves.append((move / bound, move / deviation))
            values = [first.noised.get(key, own[key]) for key in keys]
            return Noised(np.reshape(values, sums.shape), deviation)

        def naming(source, name, cost, votes, keys, *rest):
            self.keys = keys
            return names(source, name, cost, votes, keys, *rest)

        monkeypatch.setattr(NoisedSums, "release", releasing)
        monkeypatch.setattr(NoisedSums, "names", naming)
        monkeypatch.setattr(records, "pure_count", lambda *given: self._swap(count(*given)))
        self._monkeypatch = monkeypatch
        self.watch(FastEngine)

    def watch(self, engine_class):
        step = engine_class.step

        def stepping(engine, *given):
            now = step(engine, *given)
            first = self._swap(now)
            move, seen = np.linalg.norm(first[1].mean - now[1].mean), now[1].measurements
            separation = move / seen["noise_stddev"]
            self.moves.append((separation * seen["update_noise_multiplier"], separation))
            return first

        self._monkeypatch.setattr(engine_class, "step", stepping)

    def rewind(self):
        self.playing, self.moves = iter(self.recorded), []

    def _swap(self, now):
        if self.playing is not None:
            return next(self.playing)
        self.recorded.append(now)
        return now


class Outcome(NamedTuple):
    """What differs between the two jobs, what the first shared, and how far each release moved."""

    differences: list
    shared: dict
    over_bounds: np.ndarray
    separations: np.ndarray


def shared_bytes(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and "private" not in path.relative_to(folder).parts
    }


@pytest.fixture
def tape(monkeypatch):
    return Tape(monkeypatch)


@pytest.fixture
def neighbours(tape, patients, tmp_path, monkeypatch, capsys):
    """Returns a function that does a job on `table.csv` twice, with and without the person."""

    def do_both(job, rows="unique", is_held_out=False, clients=800):
        coins, table, sides = records.coins_of, patients(clients), []

        def with_coin_set(ids, salt):
            return np.where(np.array(ids) == "zz", 1 - is_held_out, coins(ids, salt))

        monkeypatch.setattr(records, "coins_of", with_coin_set)
        monkeypatch.setattr(Secret, "from_seed", lambda seed: Secret(bytes(32)))
        # The person comes first in the file, where a reader that guesses would look.
        for side, frame in enumerate([pd.concat([pd.DataFrame(ROWS[rows]), table]), table]):
            (folder := tmp_path / str(side)).mkdir()
            monkeypatch.chdir(folder)
            frame.to_csv("table.csv", index=False, errors="surrogateescape", escapechar="~")
            tf.keras.backend.clear_session()
            tf.keras.utils.set_random_seed(0)
            job()
            sides.append(
                shared_bytes(folder / "run") | {"stdout": capsys.readouterr().out.encode()}
            )
            if not side:
                tape.rewind()
        one, other = sides
        differences = [name for name in one | other if one.get(name) != other.get(name)]
        return Outcome(differences, one, *np.transpose(tape.moves))

    return do_both


def command(line, label="ill", status=0):
    """Returns a job that runs `line`, whose own flags overrule the usual ones."""
    name, *flags = line.split()
    ignored = ",".join({"ill", "cost"} - {label})
    usual = f"--data table.csv --client-column id --label-column {label} --ignore-columns {ignored}"
    usual += " --epsilon 3 --rounds 3 --quiet" + " --out run" * (name != "audit")

    def job():
        assert main([name, *usual.split(), *flags]) == status

    return job


def assert_the_rule_holds(outcome):
    assert outcome.differences == []
    for name, content in outcome.shared.items():
        is_text = Path(name).suffix in ("", ".json", ".csv")
        assert not (is_text and any(word in content.lower() for word in (b"xan", b"xeno", b"xylo")))
    assert 0.9 < outcome.over_bounds.max() <= 1 + ROUNDING


def slow(*values, marks=()):
    return pytest.param(*values, marks=[pytest.mark.slow, *marks])


def test_by_default_no_byte_differs_even_in_the_pictures(neighbours):
    outcome = neighbours(command("train"))
    assert_the_rule_holds(outcome)
    assert {"model.keras", "model.json", "report.html", "summary.json"} <= outcome.shared.keys()


@pytest.mark.usefixtures("blank_pictures")
@pytest.mark.parametrize(
    ("rows", "is_held_out", "label", "flags"),
    [
        ("unique", True, "cost", "--json"),
        ("many rows", True, "ill", "--population 900"),
        ("many rows", False, "cost", "--clipping adaptive"),
        ("broken", False, "cost", "--group-column city"),
        ("many rows", True, "ill", "--group-column city --model curves --hidden 9"),
        ("many rows", False, "cost", "--model curves --hidden 9"),
        ("broken", True, "ill", "--model mlp --hidden 3 --batch-size 1000 --sampling-rate 1"),
    ],
)
def test_all_that_one_person_moves_adds_up_to_the_budget(
    neighbours, rows, is_held_out, label, flags
):
    outcome = neighbours(command(f"train {flags}", label), rows, is_held_out)
    assert_the_rule_holds(outcome)
    assert epsilon_between(np.linalg.norm(outcome.separations) / (1 + ROUNDING), 9e-6) <= 3


LANGUAGE = "train --task next-token --label-column note --ignore-columns cost --sampling-rate 1"


@pytest.mark.usefixtures("blank_pictures")
@pytest.mark.parametrize(
    ("line", "is_held_out"),
    [
        slow("compare --clip-norms 1", False),
        slow("sweep --grid clip_norm=0.1,1 --select --expected-runs 2", True),
        ("train --sampling-rate 0.6", False),
        ("train --correlation blt --sampling-rate 0.5", False),
        slow(f"{LANGUAGE} --tokens words --model rnn --hidden 4", False),
        slow("compare --clip-norms 1 --repeats 2 --json", True),
        slow("sweep --grid epsilon=3,4", False),
        slow("sweep --grid clip_norm=0.1,1 --select --expected-runs 2", False),
        slow("train --sampling-rate 0.6", True),
        slow("train --sampling fixed --population 801 --clients-per-round 801", False),
        slow("train --sampling min-separation --sampling-rate 0.5", False),
        slow("train --sampling cyclic-poisson --correlation banded --sampling-rate 0.5", False),
        slow("train --correlation banded --sampling min-separation --sampling-rate 0.5", False),
        slow("train --noise-multiplier 10", False),
        slow("train --clipping per-layer-adaptive --client-dropout 0.1 --tensorboard", False),
        slow("train --model ../own.py:build --sampling-rate 1", False),
        slow("train --model ../own.py:build --sampling-rate 1", True),
        slow("train --model ../own.py:normalising --sampling-rate 1", False),
        slow("train --model ../own.py:normalising --sampling-rate 1", True),
        slow("train --class-weight balanced", False),
        slow("train --group-column note --model curves --hidden 5", True),
        slow("train --test-data ../test.csv", False),
        slow("train --text-encoder ENCODER --text-columns note", False),
        slow("train --text-encoder ENCODER --text-columns note", True),
        slow(f"{LANGUAGE} --model ngram", True),
        slow(f"{LANGUAGE} --model transformer --hidden 4", False),
        slow("train --ray local --workers 1", False),
        slow("train --engine tff --sampling-rate 0.05", False, marks=[pytest.mark.tff]),
    ],
)
def test_the_rule_holds_for_each_combination(
    neighbours, tape, patients, make_encoder, tmp_path, line, is_held_out
):
    (tmp_path / "own.py").write_text(OWN_MODEL)
    patients(100, 1).assign(id=range(200)).to_csv(tmp_path / "test.csv", index=False)
    if "ENCODER" in line:
        line = line.replace("ENCODER", str(make_encoder()))
    if "--engine tff" in line:
        tape.watch(importlib.import_module("tff_clientdp.backends.tff.engine").TffEngine)
    assert_the_rule_holds(neighbours(command(line), is_held_out=is_held_out))


@pytest.mark.slow
@pytest.mark.usefixtures("blank_pictures")
@pytest.mark.parametrize("is_held_out", [False, True])
def test_the_rule_holds_for_an_extension(neighbours, is_held_out):
    def job():
        command("train")()
        command("train --rounds 5 --epsilon 5")()

    outcome = neighbours(job, is_held_out=is_held_out)
    assert_the_rule_holds(outcome)
    assert json.loads(outcome.shared["summary.json"])["rounds"] == 5
    assert epsilon_between(np.linalg.norm(outcome.separations) / (1 + ROUNDING), 9e-6) <= 5


@pytest.mark.slow
@pytest.mark.usefixtures("blank_pictures")
@pytest.mark.parametrize("is_held_out", [False, True])
def test_the_rule_holds_for_a_run_from_another_within_a_budget(neighbours, is_held_out):
    def job():
        cdp.budget("budget.json", 8)
        command("train --out first --budget budget.json --model curves --hidden 5")()
        command("train --start-from first --budget budget.json --epsilon 2")()

    outcome = neighbours(job, is_held_out=is_held_out)
    assert_the_rule_holds(outcome)
    summary = json.loads(outcome.shared["summary.json"])
    separation = np.linalg.norm(outcome.separations) / (1 + ROUNDING)
    assert epsilon_between(separation, 9e-6) <= summary["epsilon"] < 4


@pytest.mark.slow
def test_the_rule_holds_for_an_audit_but_for_its_shifts(neighbours, load, monkeypatch):
    monkeypatch.setattr("tff_clientdp.audits.training.shifts_by_canary", lambda *given: {})

    def job():
        settings, quiet = cdp.Settings(epsilon=3, rounds=2), cdp.Execution(progress=False)
        print(cdp.audit(load("table.csv"), settings, canaries=200, execution=quiet).summary)

    outcome = neighbours(job)
    assert outcome.differences == [] and b"lower_bound" in outcome.shared["stdout"]


class Clients(dict):
    """Has the two members of a ClientData that are read."""

    client_ids = property(list)
    create_tf_dataset_for_client = dict.__getitem__


def as_images(table):
    """The person's pixels are far larger than anyone's."""
    ages = pd.to_numeric(table["age"]).clip(0, 1e30).to_numpy(np.float32)
    return ages[:, None, None, None] / 100 * np.eye(8, dtype=np.float32)[:, :, None]


def as_client_data(table):
    examples = list(zip(as_images(table), table["ill"], strict=True))
    groups = table.groupby("id").indices
    return cdp.from_client_data(Clients({n: [examples[i] for i in groups[n]] for n in groups}))


LOADERS = {
    "arrays": lambda t: cdp.from_arrays(as_images(t), t["ill"], t["id"]),
    "client data": as_client_data,
    "weights": lambda t: cdp.from_arrays(
        as_images(t), t["ill"], t["id"], sample_weight=as_images(t)[:, 0, 0, 0].clip(0, 1e6)
    ),
    "vectors": lambda t: cdp.from_table(
        t[["id", "ill", "city"]].assign(image=list(as_images(t))),
        client_column="id",
        label_column="ill",
    ),
    "several labels": lambda t: cdp.from_arrays(
        as_images(t), np.column_stack([t["ill"] == "Yes", t["city"] == "Rome"]) * 1, t["id"]
    ),
}


@pytest.mark.usefixtures("blank_pictures")
@pytest.mark.parametrize(
    ("loader", "model", "is_held_out"),
    [
        ("arrays", "linear", True),
        slow("client data", "cnn", False),
        slow("arrays", "scatter", False),
        slow("weights", "linear", True),
        slow("vectors", "linear", False),
        slow("several labels", "mlp", True),
    ],
)
def test_the_rule_holds_for_arrays(neighbours, loader, model, is_held_out):
    def job():
        data = LOADERS[loader](pd.read_csv("table.csv", dtype=str))
        settings = cdp.Settings(model=model, epsilon=3, rounds=2, sampling_rate=1)
        print(cdp.train(data, settings, out="run", execution=cdp.Execution(progress=False)))

    assert_the_rule_holds(neighbours(job, is_held_out=is_held_out, clients=400))


@pytest.mark.usefixtures("blank_pictures")
def test_unprotected_clients_are_caught(neighbours):
    """Those that a run without the protection holds out, and their number."""
    job = command("train --no-protect-everyone --classes No,Yes,xenophobia")
    assert {"summary.json", "report.html"} <= set(neighbours(job).differences)


@pytest.mark.parametrize(
    ("clients", "label", "lacking"), [(12, "ill", "an encoding"), (800, "name", "two classes")]
)
def test_one_person_changes_no_word_of_a_refusal(
    tape, patients, load, trained, clients, label, lacking
):
    table, messages = patients(clients), []
    for side, frame in enumerate([pd.concat([pd.DataFrame(ROWS["unique"]), table]), table]):
        with pytest.raises(cdp.InputError, match=f"too few clients.*{lacking}") as refusal:
            trained(load(frame, label))
        messages.append(str(refusal.value))
        if not side:
            tape.rewind()
    assert messages[0] == messages[1]
    assert 0.9 < np.transpose(tape.moves)[0].max() <= 1 + ROUNDING


@pytest.mark.parametrize("cell", ["tall", True, 10**400], ids=lambda c: str(c)[:5])
def test_a_bad_value_in_leafs_json_changes_no_other_row(tmp_path, cell):
    def encoded(users):
        (path := tmp_path / "leaf.json").write_text(
            json.dumps({"users": list(users), "user_data": users})
        )
        rows = cdp.from_table(path).examples.rows
        return [rows.map(name, cells.category, object).tolist() for name in rows.columns]

    users = {"a": {"x": [[10**17 + 1, "red"], [None, None], [2.5, ""]], "y": [0, 1, 1]}}
    users["b"] = users["a"]
    more = encoded(users | {"z": {"x": [[cell, cell]], "y": [cell]}})
    assert [column[:-1] for column in more] == encoded(users)


@pytest.mark.usefixtures("blank_pictures")
@pytest.mark.parametrize(
    ("flags", "is_held_out"),
    [
        ("--image-encoder ENCODER", False),
        slow("--image-encoder ENCODER", True),
        slow("--model cnn", False),
    ],
)
def test_the_rule_holds_for_photos(neighbours, image_encoder, flags, is_held_out):
    def job():
        table = pd.read_csv("table.csv", dtype=str)
        shades = pd.to_numeric(table["age"]).clip(0, 255).astype(int)
        for shade in set(shades):
            Image.new("RGB", (9, 9), (shade, 255 - shade, 3 * shade % 256)).save(f"{shade}.png")
        table[["id", "ill", "cost"]].assign(photo=shades.map("{}.png".format)).to_csv(
            "table.csv", index=False
        )
        own = flags.replace("ENCODER", str(image_encoder))
        command(f"train --image-column photo --sampling-rate 1 {own}")()

    assert_the_rule_holds(neighbours(job, is_held_out=is_held_out, clients=400))


TORCH_MODEL = """
import torch

class Remembering(torch.nn.Module):
    '''It keeps the last batch, in an attribute, and adds its mean to the next.'''

    def __init__(self, width, outputs):
        super().__init__()
        layers = torch.nn.BatchNorm1d(width), torch.nn.Dropout(0.1), torch.nn.Linear(width, outputs)
        self.layers, self.last = torch.nn.Sequential(*layers), 0

    def forward(self, rows):
        outputs, self.last = self.layers(rows + self.last), rows.mean(0)
        return outputs

def build(input_shape, outputs):
    torch.manual_seed(0)
    return Remembering(input_shape[0], outputs)
"""


@pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="needs the extra torch")
@pytest.mark.usefixtures("blank_pictures")
@pytest.mark.parametrize("is_held_out", [False, True])
@pytest.mark.parametrize(
    "flags", ["--model ../own.py:build", "--pretrained gpt2", "--pretrained opt"]
)
def test_the_rule_holds_in_torch(neighbours, make_language_model, tmp_path, flags, is_held_out):
    (tmp_path / "own.py").write_text(TORCH_MODEL)
    line = f"train {flags} --sampling-rate 1"
    if "--pretrained" in flags:
        line = f"{LANGUAGE} --pretrained {make_language_model(flags.split()[1])} --rounds 2"

    def job():
        importlib.import_module("torch").manual_seed(0)
        command(line)()

    outcome = neighbours(job, "many rows", is_held_out, clients=100 if "--pre" in flags else 300)
    assert_the_rule_holds(outcome)
    assert epsilon_between(np.linalg.norm(outcome.separations) / (1 + ROUNDING), 1e-5) <= 3
