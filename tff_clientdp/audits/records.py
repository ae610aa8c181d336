"""Audits the step before the noise: can one client's records move a round past its bound?

Each canary is a set of awkward records. They go through the loader, the model's own features and
the engine's own shortcuts, ahead of real clients. The round runs with and without them, on the
same secret, and the two releases are compared.
"""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from tff_clientdp.data.arrays import as_features
from tff_clientdp.data.population import FederatedData, Partition
from tff_clientdp.data.sparse_rows import Features, stacked, subset
from tff_clientdp.data.tables.encoding import encode_rows
from tff_clientdp.privacy.participation import PoissonSampling
from tff_clientdp.runs.run_spec import RunSpec
from tff_clientdp.runs.settings import Execution
from tff_clientdp.runs.simulation import Simulation

_BYSTANDERS = 200
_ROWS_A_BYSTANDER = 200
_MANY_ROWS = 300
# Its square is too small to change a float32 sum that stands at 1.
_UNSEEN = 1.7e-4


def shifts_by_canary(
    data: FederatedData, run_spec: RunSpec, execution: Execution
) -> dict[str, float]:
    """Returns how far each canary moves a round's sums, as a multiple of what ε assumes."""
    bystanders = [
        data.partition.rows(np.array([client]))[:_ROWS_A_BYSTANDER]
        for client in range(min(data.clients, _BYSTANDERS))
    ]
    slots = len(bystanders) + 1
    plan = replace(
        run_spec.plan,
        clients=slots,
        clients_per_round=(slots,),
        noise_multipliers=(0.0,),
        participation=PoissonSampling(),
        allowances=(),
        is_counted=False,
    )
    run_spec = replace(run_spec, plan=plan)
    with Simulation(_planted(data, data.test_features[:0], bystanders), run_spec, execution) as run:
        # No real server sees this round, so it may be repeated.
        start, absent = replace(run.checkpoint(), rounds_sent=0), run.run_round()

    def shift(records: Features) -> float:
        with Simulation(_planted(data, records, bystanders), run_spec, execution, start) as run:
            present = run.run_round()
        return float(np.nan_to_num(run.algorithm.mechanism.shift(absent, present), nan=np.inf))

    # Clients of one size train by one method, where they could disturb each other.
    usual = max(int(np.median(list(map(len, bystanders)))), 1)
    return {name: shift(records) for name, records in _canaries(data, usual)}


def _canaries(data: FederatedData, usual_size: int) -> Iterator[tuple[str, Features]]:
    shape = data.test_features.shape[1:]
    for name, size in {
        "a usual number of rows": usual_size,
        "many ordinary rows": _MANY_ROWS,
    }.items():
        yield name, subset(data.test_features, np.arange(size) % len(data.test_labels))
    cancelling = np.full((2, np.prod(shape)), 2.0**20 * _UNSEEN)
    cancelling[:, 0] = 2.0**20, -(2.0**20)
    yield "rows that cancel", as_features(cancelling.reshape(2, *shape), "a canary")
    if data.encoding is not None:
        with warnings.catch_warnings(action="ignore"):
            encoded = encode_rows(data.encoding, _awkward_table(data.encoding))
        yield "awkward cells", encoded
    else:
        extreme = np.where(np.arange(np.prod(shape)) % 7, 0, 1e37)
        yield "extreme values", as_features(extreme.reshape(1, *shape), "a canary")


def _awkward_table(encoding: dict[str, Any]) -> pd.DataFrame:
    cells = {"number": ["-1e99", "1e99", ""], "date": ["0001-01-01", "9999-12-31", ""]}
    texts = ["a word that nobody else has", '"', ""]
    return pd.DataFrame({c["name"]: cells.get(c["kind"], texts) for c in encoding["columns"]})


def _planted(data: FederatedData, records: Features, bystanders: list[np.ndarray]) -> FederatedData:
    """Puts the canary first, where it could disturb most others. Its rows share one label."""
    rows = np.concatenate(bystanders)
    sizes = np.array([len(records), *map(len, bystanders)])[:, np.newaxis]
    return replace(
        data,
        features=stacked(records, subset(data.features, rows)),
        labels=np.concatenate([np.ones(len(records), data.labels.dtype), data.labels[rows]]),
        partition=Partition(np.arange(sizes.sum()), sizes.cumsum(0) - sizes, sizes),
        test_features=subset(data.test_features, slice(16)),
        test_labels=data.test_labels[:16],
        test_owners=None,
        client_ids=None,
        protected=None,
    )
