"""The runs that `capture.py` recorded from release 0.1.0, and that the tests here do again.

Add cases, but change none: the recorded folders and figures belong to them as they stand. Only the
upgrade steps of the changelog were added since, so record with this file as commit b2824a6 has it.
"""

import contextlib
import functools
import io
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import tff_clientdp as cdp
from tff_clientdp.cli.main import main

HERE = Path(__file__).parent
FORMAT_1 = HERE / "format_1"
VISITS = FORMAT_1 / "visits.csv"
QUIET = cdp.Execution(progress=False)
FIRST_ROUNDS, EXTENDED_ROUNDS = 3, 5

FRAME = pd.DataFrame(
    {
        "id": range(400),
        "size": [1.0, 3.0] * 200,
        "kind": ["x", "y"] * 200,
        "label": ["no", "yes"] * 200,
    }
)
IMAGES = (np.arange(60 * 64).reshape(60, 8, 8, 1) ** 2 % 251 / 256).astype(np.float32)
NEW_VISITS = pd.DataFrame(
    {
        "age": [20, 85, 50, 50, 50, None],
        "seen": ["2024-01-05", "2024-11-20", *["2024-06-01"] * 4],
        # Only one held-out patient lives in Tartu, and none in Lima.
        "city": ["Oslo", "Rome", "Oslo", "Tartu", "Lima", "Rome"],
    }
)


def command(words, *more):
    """Runs a command that must succeed, and returns what it prints under --json."""
    with contextlib.redirect_stdout(printed := io.StringIO()):
        status = main([*words.split(), *map(str, more), "--json"])
    assert status == 0
    return json.loads(printed.getvalue())


def blank_pictures():
    """Has Matplotlib save empty pictures, since drawing takes longer than these runs."""
    save = Figure.savefig
    return mock.patch.object(Figure, "savefig", lambda _, *a, **k: save(Figure((1, 1)), *a, **k))


@functools.cache
def digits():
    return cdp.load_data("digits", clients=40)


def head_on_given_base(input_shape, outputs):
    import tensorflow as tf

    layers = tf.keras.layers
    base = layers.Dense(6, "tanh", trainable=False)
    body = [layers.Flatten(), base, layers.LayerNormalization()]
    model = tf.keras.Sequential([tf.keras.Input(input_shape), *body, layers.Dense(outputs)])
    base.set_weights([np.arange(64 * 6).reshape(64, 6) ** 2 % 17 / 32 - 0.25, np.zeros(6)])
    return model


def _by_command(words, *more):
    return lambda out, rounds: command(words, *more, "--rounds", rounds, "--out", out)


def _on_digits(words, *more):
    return _by_command(f"{words} --clients 40 --noise-multiplier 1", *more)


def _on_visits(words):
    shared = "--client-column patient --noise-multiplier 1 --seed 0 --no-protect-everyone"
    return _by_command(f"{words} {shared}", "--data", VISITS)


def _in_python(data, **settings):
    def run(out, rounds):
        asked = cdp.Settings(rounds=rounds, seed=0, **settings)
        return cdp.train(data(), asked, out=out, execution=QUIET).summary

    return run


def _within_a_budget(out, rounds):
    return command(f"train --clients 40 --seed 0 --epsilon {rounds} --rounds {rounds} --out", out)


def _frame():
    return cdp.from_table(FRAME, client_column="id", label_column="label", protect_everyone=False)


def _arrays():
    return cdp.from_arrays(IMAGES, np.arange(60) % 2, np.arange(60) // 2, protect_everyone=False)


_OUTCOME = "--label-column outcome --ignore-columns cost"

# By folder: the function from (out, rounds) that wrote it, and returns its summary.
STORED = {
    "digits": _within_a_budget,
    "digits_unseeded": _on_digits("train"),
    "digits_interrupted": _on_digits(
        "train --seed 0 --model mlp --hidden 4 --server-optimizer adam --averaging 0.5 "
        "--client-learning-rate-decay 0.9 --batch-size 8 --diagnostics"
    ),
    "table": _on_visits(f"train {_OUTCOME}"),
    "table_interrupted": _on_visits(f"train {_OUTCOME}"),
    "table_regression": _on_visits("train --label-column cost --ignore-columns outcome"),
    "frame": _in_python(_frame, noise_multiplier=1),
    "own_function": _in_python(digits, noise_multiplier=1, model=head_on_given_base),
    "own_file": _on_digits("train --seed 0", "--model", f"{FORMAT_1 / 'network.py'}:network"),
    "scatter": _in_python(_arrays, noise_multiplier=10, model="scatter", delta=1e-9),
    "comparison": _on_visits(f"compare --include-no-privacy --clip-norms 0.5 {_OUTCOME}"),
    "sweep": _on_digits("sweep --seed 0 --model mlp --hidden 2 --grid clipping=fixed,median"),
}
INTERRUPTED = [name for name in STORED if name.endswith("_interrupted")]
AUDIT = "audit --clients 40 --rounds 2 --noise-multiplier 1 --canaries 50 --seed 0"


def run_folders(folder):
    """Returns the folder of a run, or those of the runs in a comparison or sweep."""
    return sorted(path.parent for path in folder.glob("**/summary.json"))


def examples_for(name):
    if name.startswith(("table", "comparison")):
        return NEW_VISITS
    return {"frame": FRAME[:4], "scatter": IMAGES[:6]}.get(name, digits().test_features[:6])


def figures_of(results):
    """Returns the numbers by which two runs are compared."""
    figures = {"spent": [results.summary["epsilon"], results.summary["nominal_epsilon"]]}
    for column in ("epsilon", "clip_norm", "rmse", "not_private_cohort_size"):
        if column in results.rounds and results.rounds[column].notna().all():
            figures[column] = results.rounds[column].tolist()
    return figures


def weights_of(model):
    """Returns the norm of a model's weights, and eight of them."""
    weights = np.concatenate([np.ravel(each) for each in model.keras.get_weights()])
    chosen = np.linspace(0, len(weights) - 1, 8).astype(int)
    return [float(np.linalg.norm(weights)), *weights[chosen].tolist()]


def outcome_of(name, folder):
    """Returns each run's figures, and the weights and predictions of each that has a model."""
    outcome = {}
    for run in run_folders(folder):
        results = cdp.load_results(run)
        figures = outcome[run.relative_to(folder).as_posix()] = figures_of(results)
        if (run / "model.json").exists():
            model = cdp.load_model(run)
            figures["weights"] = weights_of(model)
            figures["predictions"] = model.predict(examples_for(name)).tolist()
    return outcome
