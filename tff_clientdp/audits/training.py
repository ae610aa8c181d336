"""Audits real training. The engines have no hook for it: a canary is a client like any other.

The model gains two tensors that only canaries' examples reach. Training on its one example moves
a canary far along its own direction in them, and the engine samples, clips and noises as always.
"""

import math
from dataclasses import replace

import numpy as np
from tqdm import trange

from tff_clientdp.audits.evidence import WIDTH, Canaries, Evidence
from tff_clientdp.audits.records import shifts_by_canary
from tff_clientdp.data.population import FederatedData, Partition
from tff_clientdp.data.sparse_rows import stacked, subset, with_column
from tff_clientdp.errors import InputError
from tff_clientdp.learning.preparation import PreparedModel
from tff_clientdp.learning.probe import probed
from tff_clientdp.privacy.description import describe_privacy
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.runs.run_spec import identify
from tff_clientdp.runs.settings import Execution, Settings
from tff_clientdp.runs.simulation import Simulation

# For each engine: the most canaries, and the most updates from them, that a default audit takes.
_AFFORDABLE = {"fast": (10_000, 40_000), "tff": (1_000, 2_000)}
_FEWEST_BY_DEFAULT = 200
_ABSENT_BY_DEFAULT = 30_000  # enough to refute ε = 8
_TIMES_THE_CLIP_NORM = 1000


def audit_training(
    data: FederatedData, settings: Settings, count: int | None, execution: Execution
) -> Evidence:
    if not data.has_one_label or data.features.dtype != np.float32:
        raise InputError(
            "The audit needs one input of floats and one label an example. To check the mechanism "
            "under these settings, audit them on other data, such as digits."
        )
    with Simulation(data, identify(data, settings), execution) as real:
        # The canaries and their tensors must not change the defaults of the run under audit.
        run_spec, plan, task = real.run_spec, real.run_spec.plan, real.model.task
        first_norm = np.linalg.norm(real.algorithm.mechanism.initial_state.clip_norm)
    rng = run_spec.secret.generator("canaries")
    if count is None:
        canaries = Canaries.draw(_default_count(plan, execution.engine), rng, _ABSENT_BY_DEFAULT)
    else:
        canaries = Canaries.draw(count, rng)
    shifts = {} if plan.no_guarantee else shifts_by_canary(data, run_spec, execution)
    length = _TIMES_THE_CLIP_NORM * max(np.nan_to_num(first_norm, posinf=1), 1)
    basis = np.float32(length / run_spec.settings.client_learning_rate) * canaries.basis
    model = probed(task.build, task.features.shape[1:], basis, canaries.blocks)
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
        mean = np.nan_to_num(release.mean[-2 * len(scores) :])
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


def _with_canaries(data: FederatedData, model: PreparedModel, canaries: Canaries) -> FederatedData:
    """Adds a client of one example for each canary, and a last feature: its number, or else -1."""

    count, real, features = len(canaries.present), model.task.partition, model.task.features
    # The probe ignores a canary's other features.
    examples = stacked(features, subset(model.test_features, np.zeros(count, int)))
    marks, tested = np.pad(canaries.present, (len(features), 0), constant_values=-1), slice(16)
    starts, lengths = np.zeros([2, count, real.starts.shape[1]], int)
    starts[:, 0], lengths[:, 0] = len(real.order) + np.arange(count), 1
    (head,) = model.task.objective.heads.values()
    # Each label asks for a higher first output than the probe gives.
    labels = np.full(
        count, {"classes": 0, "flags": 1}.get(getattr(head, "kind", ""), 2), data.labels.dtype
    )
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
            subset(model.test_features, tested), np.full_like(data.test_labels[tested], -1)
        ),
        test_labels=data.test_labels[tested],
        test_owners=None,
        client_ids=None,
        protected=None,
    )
