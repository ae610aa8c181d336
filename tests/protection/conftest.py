"""A table of patients, and runs on it with the default protection."""

import numpy as np
import pandas as pd
import pytest

import tff_clientdp as cdp
from tff_clientdp.runs.loop import Job, run


@pytest.fixture(scope="session")
def patients():
    def build(clients=1500, seed=0):
        rng, rows = np.random.default_rng(seed), 2 * clients
        age, city = rng.normal(50, 12, rows), rng.choice(["Oslo", "Rome", "Lima"], rows)
        risk = (age - 50) / 12 + (city == "Rome") - 1
        days = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=rows), "D")
        columns = {
            "id": [f"p{n // 2:05}" for n in range(rows)],
            "name": [f"Name{n // 2}" for n in range(rows)],
            "age": age.round(1),
            "city": city,
            "seen": days.strftime("%Y-%m-%d"),
            "note": [
                " ".join(rng.choice(list("abcdefghijklmnop"), 5)) + " pain" for _ in range(rows)
            ],
            "ill": np.where(risk + rng.logistic(size=rows) / 2 > 0, "Yes", "No"),
            "cost": (900 + 200 * risk + rng.normal(0, 100, rows)).round(2),
        }
        return pd.DataFrame(columns).astype(str)

    return build


@pytest.fixture(scope="session")
def load():
    def from_table(table, label="ill", **options):
        ignored = {"ill", "cost"} - {label}
        columns = {"client_column": "id", "label_column": label, "ignore_columns": ignored}
        return cdp.from_table(table, **columns | options)

    return from_table


@pytest.fixture(scope="session")
def trained():
    """Returns a function that gives a run's summary and model, and draws no report."""

    def quietly(data, out=None, **settings):
        settings = cdp.Settings(**{"epsilon": 3, "rounds": 20, "seed": 0} | settings)
        record, model = run(data, Job("run", settings), out, cdp.Execution(progress=False))
        return record.summary, model

    return quietly
