"""The runs that `capture_3.py` recorded from commit b2824a6, whose checkpoints have format 3.

Add cases, but change none. Each takes its folder, and any options that today's loader needs.
"""

import json

import numpy as np
import pandas as pd

import tff_clientdp as cdp

from . import cases

FORMAT_3 = cases.HERE / "format_3"
ROUNDS = 4
COLUMNS = {"client_column": "patient", "label_column": "outcome", "ignore_columns": ["cost"]}
COSTS = {"client_column": "patient", "label_column": "cost", "ignore_columns": ["outcome"]}


def visits(patients, first=0):
    """One held-out patient alone has the outcome `odd`."""
    rows = np.arange(2 * first, 2 * (first + patients))
    age = 18 + rows * 37 % 70
    outcome = np.where(rows // 2 == 10, "odd", np.where(age + rows * 11 % 19 > 64, "ill", "well"))
    columns = {
        "patient": [f"p{row // 2:03}" for row in rows],
        "age": age,
        "city": np.where(rows // 2 % 3, "Oslo", "Rome"),
        "outcome": outcome,
        "cost": 2.5 * age + rows % 7,
    }
    return pd.DataFrame(columns).astype(str)


POSTS = pd.DataFrame({"user": range(60), "text": ["the red fox runs", "a fox runs", "red"] * 20})
FEATURES = (np.arange(240).reshape(80, 3) ** 2 % 17 / 17).astype(np.float32)
NEW_ROWS = {"language": ["the red fox"], "flags": FEATURES[:4], "turns": cases.IMAGES[:4]}
NEW_ROWS["local"] = NEW_ROWS["turns"]


def _held_out(**options):
    return cdp.from_table(visits(100), **COLUMNS, **options)


def _tested(**options):
    return cdp.from_table(visits(60, 20), **COLUMNS, test=visits(30, 200), **options)


def _everyone(columns):
    return lambda: cdp.from_table(visits(400), **columns, protect_everyone=True)


def _posts(**options):
    columns = {"client_column": "user", "label_column": "text"}
    return cdp.from_table(POSTS, **columns, task="next-token", tokens="words", **options)


def _flags(**options):
    return cdp.from_arrays(FEATURES, (FEATURES > 0.4).astype(int), np.arange(80) // 2, **options)


def _train(load, **settings):
    def run(out, rounds=ROUNDS, epsilon=4, **options):
        asked = cdp.Settings(**{"epsilon": epsilon, "rounds": rounds, "seed": 0} | settings)
        return cdp.train(load(**options), asked, out=out, execution=cases.QUIET)

    return run


def _search(out, **options):
    settings = cdp.Settings(epsilon=4, rounds=ROUNDS, clipping="fixed", seed=1)
    asked = {"select": True, "expected_runs": 3, "out": out, "execution": cases.QUIET}
    return cdp.sweep(_held_out(**options), {"clip_norm": [0.1, 1]}, settings, **asked)


def _comparison(out, **options):
    settings = cdp.Settings(epsilon=4, rounds=ROUNDS, seed=0)
    asked = {"clip_norms": [1], "out": out, "execution": cases.QUIET}
    return cdp.compare(_held_out(**options), settings, **asked)


STORED = {
    "held_out": _train(_held_out),
    "tested": _train(_tested),
    "everyone": _train(_everyone(COLUMNS), eval_every=1),
    "everyone_costs": _train(_everyone(COSTS), model="mlp", hidden=[1]),
    "language": _train(_posts, model="transformer", hidden=[4]),
    "flags": _train(_flags),
    "turns": _train(cases.digits, correlation="blt"),
    "local": _train(cases.digits, trust="local", seed=None),
    "search": _search,
    "comparison": _comparison,
}
# These were stopped before their last round too, into a folder NAME_interrupted.
INTERRUPTED = ("held_out", "everyone", "everyone_costs", "turns", "local", "search")
# These left some clients unprotected.
HELD_OUT = ("held_out", "language", "flags", "search", "comparison")


def outcome_of(name, folder):
    """Returns what each finished run in a folder has spent, and what its model predicts."""
    found = {}
    for path in sorted([*folder.glob("summary.json"), *folder.glob("*/summary.json")]):
        summary, model = json.loads(path.read_text()), cdp.load_model(path.parent)
        rows = NEW_ROWS.get(name, visits(3, 500))
        if name == "language":
            values = model.log_likelihood(rows)
        else:
            values = model.predict(rows) if "costs" in name else model.predict_proba(rows)
        found[str(path.parent.relative_to(folder))] = {
            **{key: summary[key] for key in ("epsilon", "rounds", "noise_multiplier", "clients")},
            "classes": model.classes and list(model.classes),
            "predictions": np.ravel(values).tolist(),
        }
    return found
