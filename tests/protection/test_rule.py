"""Takes one person out of the raw file, and checks every byte that the run shares.

The second run is handed the first one's noised releases. If the exact sums under those move within
their bounds, and the files come out the same, then the files are a function of the releases alone.
"""

import json
import zipfile
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from tff_clientdp.data.sealed import SealedTable
from tff_clientdp.privacy.curator import Curator, Noised

import tff_clientdp as cdp
from tff_clientdp.data.tables import cells
from tff_clientdp.learning.fast.fast_engine import FastEngine
from tff_clientdp.privacy.accounting.gaussian import epsilon_between
from tff_clientdp.privacy.secret import Secret

pytestmark = pytest.mark.filterwarnings("ignore")
ROUNDING = 1e-3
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


class Sum(NamedTuple):
    terms: tuple
    exact: dict
    noised: dict


class Tape:
    """Records a run's releases, and then plays them back to another run."""

    def __init__(self, monkeypatch):
        self.recorded, self.playing, self.keys = [], None, None
        # How far each release moved: over its bound, and in deviations of its noise.
        self.moves = []
        release, common, step = Curator._release, Curator.common, FastEngine.step

        def releasing(curator, name, cost, sums, bound):
            noised, deviation = release(curator, name, cost, sums, bound)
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

        def naming(curator, name, cost, votes, keys, *rest):
            self.keys = keys
            return common(curator, name, cost, votes, keys, *rest)

        def stepping(engine, *given):
            now = step(engine, *given)
            first = self._swap(now)
            # Both runs drew the same noise, so it cancels.
            move, seen = np.linalg.norm(first[1].mean - now[1].mean), now[1].measurements
            separation = move / seen["noise_stddev"]
            self.moves.append((separation * seen["update_noise_multiplier"], separation))
            return first

        monkeypatch.setattr(Curator, "_release", releasing)
        monkeypatch.setattr(Curator, "common", naming)
        monkeypatch.setattr(FastEngine, "step", stepping)

    def rewind(self):
        self.playing, self.moves = iter(self.recorded), []

    def _swap(self, now):
        if self.playing is not None:
            return next(self.playing)
        self.recorded.append(now)
        return now


def shared_bytes(folder):
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    with zipfile.ZipFile(folder / "model.keras") as archive:
        # The rest of the archive is the time of saving.
        files["model.keras"] = archive.read("config.json") + archive.read("model.weights.h5")
    return files


@pytest.fixture
def neighbours(patients, sealed, trained, tmp_path, monkeypatch):
    """Returns a function that gives both runs' shared files, and how far each release moved."""

    def run_both(rows, is_held_out, label="ill", report=False, **settings):
        tape, coins, table, files = Tape(monkeypatch), SealedTable.held_out, patients(800), []
        settings = {"epsilon": 3, "rounds": 3, "seed": None} | settings

        def with_coin_set(table, salt):
            return np.where(np.array(table.examples.ids) == "zz", is_held_out, coins(table, salt))

        monkeypatch.setattr(SealedTable, "held_out", with_coin_set)
        monkeypatch.setattr(Secret, "from_seed", lambda seed: Secret(bytes(32)))
        # The person comes first in the file, where a reader that guesses would look.
        for side, frame in enumerate([pd.concat([pd.DataFrame(rows), table]), table]):
            (folder := tmp_path / str(side)).mkdir()
            frame.to_csv(
                folder / "table.csv", index=False, errors="surrogateescape", escapechar="~"
            )
            tf.keras.backend.clear_session()
            tf.keras.utils.set_random_seed(0)
            data, out = sealed(folder / "table.csv", label), folder / "run"
            if report:
                quiet = cdp.Execution(progress=False)
                cdp.train(data, cdp.Settings(**settings), out=out, execution=quiet)
            else:
                trained(data, out, **settings)
            files.append(shared_bytes(out))
            if not side:
                tape.rewind()
        return files, np.transpose(tape.moves)

    return run_both


@pytest.mark.parametrize(
    ("rows", "is_held_out", "options"),
    [
        ("unique", False, {"report": True}),
        ("unique", True, {"label": "cost"}),
        ("many rows", True, {"population": 800}),
        ("many rows", False, {"label": "cost", "clipping": "adaptive"}),
        ("broken", False, {"label": "cost"}),
        ("broken", True, {"model": "mlp", "hidden": [3], "batch_size": 1000}),
    ],
    ids=str,
)
def test_one_person_moves_each_sum_within_its_bound_and_no_shared_byte(
    neighbours, rows, is_held_out, options
):
    (one, other), (over_bounds, separations) = neighbours(ROWS[rows], is_held_out, **options)
    assert [name for name in one | other if one[name] != other[name]] == []
    assert not [word for word in (b"xan", b"xeno", b"xylo") if word in one["model.json"].lower()]
    assert 0.9 < over_bounds.max() <= 1 + ROUNDING
    assert epsilon_between(np.linalg.norm(separations) / (1 + ROUNDING), 9e-6) <= 3


@pytest.mark.parametrize(
    ("clients", "label", "lacking"), [(12, "ill", "an encoding"), (800, "name", "two classes")]
)
def test_one_person_changes_no_word_of_a_refusal(
    patients, sealed, trained, monkeypatch, clients, label, lacking
):
    tape, table, messages = Tape(monkeypatch), patients(clients), []
    for side, frame in enumerate([pd.concat([pd.DataFrame(ROWS["unique"]), table]), table]):
        with pytest.raises(cdp.InputError, match=f"too few clients.*{lacking}") as refusal:
            trained(sealed(frame, label))
        messages.append(str(refusal.value))
        if not side:
            tape.rewind()
    assert messages[0] == messages[1]
    assert 0.9 < np.transpose(tape.moves)[0].max() <= 1 + ROUNDING


def test_an_exact_count_is_caught(neighbours, monkeypatch):
    monkeypatch.setattr(SealedTable, "_public_facts", lambda t: (str(len(t.examples.ids)),))
    (one, other), _ = neighbours(ROWS["unique"], False, rounds=1)
    assert one["summary.json"] != other["summary.json"]


@pytest.mark.parametrize("other", ["p9,31,Oslo,cough,No", "p9,31,Xanadu,cough,xenophobia"])
def test_one_persons_cells_cant_make_anothers_text_pass_for_rows(sealed, tmp_path, other):
    def load(text):
        rows = [f"p{n % 5},40,Oslo,cough,No" for n in range(20)]
        lines = ["id,age,city,note,ill", *rows, f'p7,40,Oslo,"first\n{text}\nlast",No', other]
        (path := tmp_path / "table.csv").write_text("\n".join(lines))
        return sealed(path, ignore_columns=[])

    assert len(load("well, I think, on the whole, that it is, as you say").examples.ids) == 7
    with pytest.raises(cdp.InputError, match="look like rows"):
        load("p1,40,Xanadu,cough,xenophobia")


@pytest.mark.parametrize("cell", ["tall", True, [1], {}, 10**400], ids=lambda c: str(c)[:5])
def test_a_bad_value_in_leafs_json_changes_no_other_row(tmp_path, cell):
    def encoded(users):
        (path := tmp_path / "leaf.json").write_text(
            json.dumps({"users": list(users), "user_data": users})
        )
        rows = cdp.from_table(path, protect_everyone=True).examples.rows
        return [rows.map(name, cells.category, object).tolist() for name in rows.columns]

    users = {"a": {"x": [[10**17 + 1, "red"], [None, None], [2.5, ""]], "y": [0, 1, 1]}}
    more = encoded(users | {"z": {"x": [[cell, cell]], "y": [cell]}})
    assert [column[:-1] for column in more] == encoded(users)
