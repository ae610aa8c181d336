"""Audits real training. The engines have no hook for it: a canary is a client like any other.

The model gains two tensors that only canaries' examples reach. Training on its one example moves
a canary far along its own direction in them, and the engine samples, clips and noises as always.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from tqdm import trange

from tff_clientdp.data.population import FederatedData, Partition
from tff_clientdp.learning import tf
from tff_clientdp.learning.runtime import Cores
from tff_clientdp.learning.task import prepare
from tff_clientdp.privacy.description import describe_privacy
from tff_clientdp.audits.evidence import Evidence
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.runs.storage.checkpoint import Identity
from tff_clientdp.runs.execution import Execution
from tff_clientdp.runs.simulation import Simulation, model_choice
from tff_clientdp.runs.resume import for_model, identify
from tff_clientdp.runs.settings import Settings
from tff_clientdp.audits.records import shifts_by_canary
from tff_clientdp.audits.canaries import WIDTH, Canaries

# For each engine: the most canaries, and the most updates from them, that a default audit takes.
_AFFORDABLE = {"fast": (10_000, 40_000), "tff": (1_000, 2_000)}
_FEWEST_BY_DEFAULT = 200
_ABSENT_BY_DEFAULT = 30_000  # enough to refute ε = 8
_TIMES_THE_CLIP_NORM = 1000


def audit_training(
    data: FederatedData, settings: Settings, count: int | None, execution: Execution
) -> Evidence:
    identity = identify(data, settings, None)
    plan, values = identity.plan, identity.values
    rng = identity.secret.generator("canaries")
    if count is None:
        canaries = Canaries.draw(_default_count(plan, execution.engine), rng, _ABSENT_BY_DEFAULT)
    else:
        canaries = Canaries.draw(count, rng)
    with Cores() as cores:
        task, _, test_features = prepare(data, model_choice(settings.model, values), cores, False)
    planted = _with_canaries(
        replace(data, partition=task.partition), task.features, test_features, canaries
    )
    strength = _TIMES_THE_CLIP_NORM * max(values["clip_norm"], 1) / values["client_learning_rate"]
    model = _probed(task.build, task.features.shape[1:], canaries, strength)
    # The canaries and their tensors must not change the defaults of the run under audit.
    identity = for_model(identity, task.size)
    shifts = (
        {} if plan.no_guarantee else shifts_by_canary(data, settings.model, identity, execution)
    )
    identity = replace(identity, plan=_at_same_rate(plan, plan.clients + len(canaries.present)))
    with contextlib.ExitStack() as resources:
        simulation = Simulation(planted, model, identity, None, execution, resources)
        scores = _attack(simulation, identity, canaries, execution.progress)
    return Evidence(describe_privacy(plan, plan.rounds), *canaries.split(scores), shifts)


def _attack(simulation: Simulation, identity: Identity, canaries: Canaries, visible: bool) -> np.ndarray:
    """Returns each canary's log odds of being present, from what the rounds released."""
    plan, values = identity.plan, identity.values
    size, momentum = 2 * canaries.blocks * WIDTH, values["server_momentum"]
    gain = 1 - momentum if values["server_optimizer"] == "adam" else 1
    scores, velocity = np.zeros(size // 2), np.zeros(size)
    for index in trange(plan.rounds, desc="audit", unit="round", disable=not visible):
        clip_norm = simulation.run_round().get("clip_norm", 1.0)
        previous, velocity = velocity, simulation.checkpoint().arrays["velocity"][-size:]
        mean = (velocity - momentum * previous) / gain
        cohort, noise = plan.clients_per_round[index], plan.noise_multipliers[index] or 1.0
        # If the mechanism is as planned, this is 1 for a canary that joined, plus the noise.
        seen = canaries.project(mean) * cohort / clip_norm
        rate = cohort / plan.clients
        stayed_away = math.log1p(-rate) if rate < 1 else -math.inf
        scores += np.logaddexp(stayed_away, math.log(rate) + (seen - 0.5) / noise**2)
    return scores


def _default_count(plan: Plan, engine: str) -> int:
    canaries, updates = _AFFORDABLE[engine]
    rounds_joined = sum(plan.clients_per_round) / plan.clients
    return max(_FEWEST_BY_DEFAULT, min(canaries, int(updates / rounds_joined)))


def _at_same_rate(plan: Plan, clients: int) -> Plan:
    cohorts = np.array(plan.clients_per_round) / plan.clients * clients
    cohorts = np.floor(cohorts) if plan.sampling == "fixed" else cohorts
    return replace(plan, clients=clients, clients_per_round=tuple(cohorts.tolist()))


def _with_canaries(
    data: FederatedData, features: np.ndarray, test_features: np.ndarray, canaries: Canaries
) -> FederatedData:
    """Adds a client of one example for each canary, and a last feature: its number, or else -1."""

    def marked(examples: np.ndarray) -> np.ndarray:
        return np.pad(examples.reshape(len(examples), -1), [(0, 0), (0, 1)], constant_values=-1)

    count, real = len(canaries.present), data.partition
    examples = marked(np.zeros_like(features, shape=(count, *features.shape[1:])))
    examples[:, -1] = canaries.present
    starts, lengths = np.zeros([2, count, real.starts.shape[1]], int)
    starts[:, 0], lengths[:, 0] = len(real.order) + np.arange(count), 1
    # Either label asks for a higher first output than `_Probe` gives.
    labels = np.full(count, 0 if data.classes else 2, data.labels.dtype)
    return replace(
        data,
        features=np.concatenate([marked(features), examples]),
        labels=np.concatenate([data.labels, labels]),
        partition=Partition(
            np.concatenate([real.order, len(features) + np.arange(count)]),
            np.concatenate([real.starts, starts]),
            np.concatenate([real.lengths, lengths]),
        ),
        test_features=marked(test_features[:16]),
        test_labels=data.test_labels[:16],
    )


def _probed(
    build: Callable[[], tf.keras.Model], shape: tuple[int, ...], canaries: Canaries, strength: float
) -> Callable[[], tf.keras.Model]:
    def model() -> tf.keras.Model:
        inputs = tf.keras.Input([math.prod(shape) + 1])
        outputs = build()(tf.keras.layers.Reshape(shape)(inputs[:, :-1]))
        return tf.keras.Model(inputs, _Probe(canaries, strength)([outputs, inputs[:, -1]]))

    return model


class _Probe(tf.keras.layers.Layer):
    """Passes real examples' outputs on. A canary's are constant, but slope along its direction."""

    def __init__(self, canaries: Canaries, strength: float) -> None:
        super().__init__()
        self._basis = strength * canaries.basis
        shape = (canaries.blocks, WIDTH)
        self._forwards = self.add_weight(name="forwards", shape=shape, initializer="zeros")
        self._backwards = self.add_weight(name="backwards", shape=shape, initializer="zeros")

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        outputs, marks = inputs
        canary, width = tf.cast(tf.maximum(marks, 0), tf.int32), outputs.shape[-1]
        block, row = canary // WIDTH, canary % WIDTH
        weights = tf.gather(self._backwards, block) - tf.gather(self._forwards, block)
        reach = tf.reduce_sum(weights * tf.gather(self._basis, row), axis=1, keepdims=True)
        planted = 1 / width + (reach - tf.stop_gradient(reach)) * tf.one_hot(0, width)
        return tf.where(marks[:, tf.newaxis] < 0, outputs, planted)
