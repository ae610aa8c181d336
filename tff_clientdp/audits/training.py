"""Audits real training. The engines have no hook for it: a canary is a client like any other.

For ε, the model gains two tensors that only canaries' examples reach. Training on its one example
moves a canary far along its own direction in them, and the engine clips and noises as always. For
the bound itself, a round runs with and without a canary of awkward records, on the same secret.
"""

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from tqdm import trange

from tff_clientdp.audits.result import WIDTH, Canaries, Evidence
from tff_clientdp.backends.protocol import Prepared
from tff_clientdp.data.arrays import as_features
from tff_clientdp.data.population import FederatedData, Partition
from tff_clientdp.errors import InputError
from tff_clientdp.privacy.accounting.spending import describe_privacy
from tff_clientdp.privacy.participation import PoissonSampling
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.runs.run_spec import RunSpec, identify
from tff_clientdp.runs.settings import Execution, Settings
from tff_clientdp.runs.simulation import Simulation
from tff_clientdp.runs.storage.stored_tables import encode_rows
from tff_clientdp.tables.sparse_rows import Features, stacked, subset, with_column
from tff_clientdp.tables.table import DataWarning

# For each engine: the most canaries, and the most updates from them, that a default audit takes.
_AFFORDABLE = {"fast": (10_000, 40_000), "tff": (1_000, 2_000)}
_FEWEST_BY_DEFAULT = 200
_ABSENT_BY_DEFAULT = 30_000  # enough to refute ε = 8
_TIMES_THE_CLIP_NORM = 1000
_TOKEN = 2  # It is padding in no vocabulary.


def audit_training(
    data: FederatedData, settings: Settings, count: int | None, execution: Execution
) -> Evidence:
    if not (data.has_one_label or data.vocabulary) or data.features.dtype != np.float32:
        raise InputError(
            "The audit needs texts, or one input of floats and one label an example. To check the "
            "mechanism under these settings, audit them on other data, such as digits."
        )
    with Simulation(data, identify(data, settings), execution) as real:
        # The canaries and their tensors must not change the defaults of the run under audit.
        run_spec, plan = real.run_spec, real.run_spec.plan
        first_norm = np.linalg.norm(real.algorithm.mechanism.initial_state.clip_norm)
    rng = run_spec.secret.generator("canaries")
    if count is None:
        canaries = Canaries.draw(_default_count(plan, execution.engine), rng, _ABSENT_BY_DEFAULT)
    else:
        canaries = Canaries.draw(count, rng)
    shifts = {} if plan.no_guarantee else shifts_by_canary(data, run_spec, execution)
    length = _TIMES_THE_CLIP_NORM * max(np.nan_to_num(first_norm, posinf=1), 1)
    basis = np.float32(length / run_spec.settings.client_learning_rate) * canaries.basis
    model = real.model.with_probe(basis, canaries.blocks, _TOKEN if data.vocabulary else 0)
    planted = replace(
        run_spec,
        settings=replace(
            run_spec.settings, model=model, test_tuning="none", client_optimizer="sgd"
        ),
        plan=_at_same_rate(plan, plan.clients + len(canaries.present)),
    )
    coins = None if real.coins is None else np.append(real.coins, rng.random(len(canaries.present)))
    with Simulation(
        _with_canaries(data, real.model, canaries), planted, execution, coins=coins
    ) as simulation:
        scores = _attack(simulation, canaries, execution.progress)
    return Evidence(describe_privacy(plan, plan.rounds), *canaries.split(scores), shifts)


def _attack(simulation: Simulation, canaries: Canaries, visible: bool) -> np.ndarray:
    """Returns each canary's log odds of being present, from what the rounds released."""
    plan, scores = simulation.run_spec.plan, np.zeros(canaries.blocks * WIDTH)
    due, pattern = _schedules(simulation, canaries)
    weights = plan.noise.weighed(due)
    for index in trange(plan.rounds, desc="audit", unit="round", disable=not visible):
        release = simulation.run_round()
        trainable = release.mean[: len(release.mean) - simulation.model.tracked]
        mean = np.nan_to_num(trainable[-2 * len(scores) :])
        clip_norm = np.nan_to_num(release.measurements["clip_norm"], posinf=1)
        cohort, noise = plan.clients_per_round[index], plan.noise_multipliers[index] or 1.0
        # If the mechanism is as planned, this is 1 for a canary that joined, plus the noise.
        seen = canaries.project(mean) * cohort / clip_norm
        rate = cohort / plan.clients
        if len(due):
            joins = min(rate / max(due[pattern, index].mean(), 1e-9), 1)
            scores += weights[pattern, index] * (seen - joins * due[pattern, index] / 2) / noise**2
        else:
            stayed_away = math.log1p(-rate) if rate < 1 else -math.inf
            scores += np.logaddexp(stayed_away, math.log(rate) + (seen - 0.5) / noise**2)
    return scores


def _schedules(simulation: Simulation, canaries: Canaries) -> tuple[np.ndarray, np.ndarray]:
    """Returns the patterns of rounds in which canaries are due, if that is public, and whose.

    An absent canary is scored by the pattern of a present one.
    """
    sampler, rounds = simulation.cohorts.sampler, simulation.run_spec.plan.rounds
    if sampler.candidates(0) is None:
        return np.zeros((0, rounds)), np.zeros(0, int)
    slots = len(simulation.model.task.partition) - np.arange(len(canaries.present), 0, -1)
    candidates = map(np.asarray, map(sampler.candidates, range(rounds)))
    due = np.transpose([np.isin(slots, each) for each in candidates])
    patterns, of_present = np.unique(due, axis=0, return_inverse=True)
    whose = np.resize(of_present, canaries.blocks * WIDTH)
    whose[canaries.present] = of_present.ravel()
    return patterns.astype(float), whose


def _default_count(plan: Plan, engine: str) -> int:
    canaries, updates = _AFFORDABLE["tff" if plan.noise.by_clients else engine]
    rounds_joined = sum(plan.clients_per_round) / plan.clients
    return max(_FEWEST_BY_DEFAULT, min(canaries, int(updates / rounds_joined)))


def _at_same_rate(plan: Plan, clients: int) -> Plan:
    cohorts = np.array(plan.clients_per_round) / plan.clients * clients
    cohorts = np.floor(cohorts + 1e-9) if plan.participation.exact_cohorts else cohorts
    return replace(plan, clients=clients, clients_per_round=tuple(cohorts.tolist()))


def _with_canaries(data: FederatedData, model: Prepared, canaries: Canaries) -> FederatedData:
    """Adds a client of one example for each canary, and a last feature: its number, or else -1."""

    count, real, features = len(canaries.present), model.task.partition, model.task.features
    # The probe ignores a canary's other features.
    examples = stacked(features, subset(model.test_features, np.zeros(count, int)))
    marks, tested = np.pad(canaries.present, (len(features), 0), constant_values=-1), slice(16)
    starts, lengths = np.zeros([2, count, real.starts.shape[1]], int)
    starts[:, 0], lengths[:, 0] = len(real.order) + np.arange(count), 1
    (head,) = model.task.objective.heads.values()
    # Each label asks for a higher output than the probe gives.
    label = {"classes": 0, "flags": 1, "tokens": _TOKEN}.get(getattr(head, "kind", ""), 2)
    labels = np.full((count, *data.labels.shape[1:]), label, data.labels.dtype)
    return replace(
        data,
        features=with_column(examples, marks),
        labels=np.concatenate([data.labels, labels]),
        partition=Partition(
            np.concatenate([real.order, len(features) + np.arange(count)]),
            np.concatenate([real.starts, starts]),
            np.concatenate([real.lengths, lengths]),
        ),
        test_features=with_column(
            subset(model.test_features, tested), np.full(len(data.test_labels[tested]), -1)
        ),
        test_labels=data.test_labels[tested],
        test_owners=None,
        client_ids=None,
        protected=None,
        weights=None,
        test_weights=None,
    )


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
    # Canaries are odd on purpose, so a warning about the data would mislead.
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        return {name: shift(records) for name, records in _canaries(data, usual)}


def _canaries(data: FederatedData, usual_size: int) -> Iterator[tuple[str, Features]]:
    shape = data.test_features.shape[1:]
    for name, size in {
        "a usual number of rows": usual_size,
        "many ordinary rows": _MANY_ROWS,
    }.items():
        yield name, subset(data.test_features, np.arange(size) % len(data.test_labels))
    if data.vocabulary:
        yield "a rare token", np.full((1, *shape), len(data.vocabulary) - 1, np.float32)
        return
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
        labels=np.concatenate(
            [np.ones((len(records), *data.labels.shape[1:]), data.labels.dtype), data.labels[rows]]
        ),
        partition=Partition(np.arange(sizes.sum()), sizes.cumsum(0) - sizes, sizes),
        test_features=subset(data.test_features, slice(16)),
        test_labels=data.test_labels[:16],
        test_owners=None,
        client_ids=None,
        protected=None,
        weights=None,
        test_weights=None,
    )
