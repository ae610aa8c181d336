"""The fast engine's server: it hands out a round's work, and releases the noised mean."""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np
import tensorflow as tf

from tff_clientdp.learning import mechanism
from tff_clientdp.learning.algorithm import Cohort, State, Algorithm
from tff_clientdp.learning.fast.local_pool import Sums, Work
from tff_clientdp.learning.runtime import Cores, graph


class Pool(Protocol):
    """Where clients train: `LocalPool` on this machine, or `RayPool` on many."""

    def norms(self, work: Work) -> np.ndarray: ...

    def sums(self, work: Work, clip_norms: list[float]) -> Sums: ...


class FastEngine:
    """Runs rounds. With `diagnostics`, it also measures exact facts that are not private."""

    def __init__(
        self, pool: Pool, algorithm: Algorithm, size: int, cores: Cores, diagnostics: bool
    ) -> None:
        self._pool, self._algorithm, self._cores = pool, algorithm, cores
        self._diagnostics = diagnostics
        example = algorithm.initial_state(tf.zeros([size]), np.zeros(2))
        state = tf.nest.map_structure(tf.TensorSpec.from_tensor, example)
        if algorithm.mechanism.clipping is None:
            self._average = graph(self._descend, state, state.weights)
            return
        norms = tf.TensorSpec([None], tf.float64)
        noise = mechanism.Noise(tf.TensorSpec([size], tf.float64), state.mechanism.clip_norm)
        self._release = graph(self._noised, state, state.weights, norms, noise)

    def step(
        self, state: State, cohort: Cohort, noise: Callable[[], mechanism.Noise]
    ) -> tuple[State, dict[str, float]]:
        work = Work(state.weights, self._algorithm.learning_rate_at(state), cohort)
        if self._algorithm.mechanism.clipping is None:
            sums = self._sums(state, work)
            return self._plain_step(state, sums), self._diagnose(sums)
        drawn = self._cores.submit(noise)
        if self._algorithm.mechanism.needs_norms:
            norms = tf.constant(self._pool.norms(work))
            median = mechanism.median_clip_norm(state.mechanism, norms)
            state = state._replace(mechanism=state.mechanism._replace(clip_norm=median))
        sums = self._sums(state, work)
        state, measured = self._release(state, sums.clipped[0], sums.norms, drawn.result())
        return state, {name: float(value) for name, value in measured.items()} | self._diagnose(
            sums
        )

    def _sums(self, state: State, work: Work) -> Sums:
        unclipped = [math.inf] if self._diagnostics else []
        return self._pool.sums(work, [float(state.mechanism.clip_norm), *unclipped])

    def _noised(
        self, state: State, clipped_sum: tf.Tensor, norms: tf.Tensor, noise: mechanism.Noise
    ) -> tuple[State, dict[str, tf.Tensor]]:
        votes = tf.reduce_sum(self._algorithm.mechanism.vote(norms, state.mechanism.clip_norm))
        release = self._algorithm.mechanism.release(state.mechanism, clipped_sum, votes, noise)
        state = self._descend(state, tf.cast(release.mean, tf.float32))
        return state._replace(mechanism=release.state), release.measurements

    def _plain_step(self, state: State, sums: Sums) -> State:
        """Plain federated averaging: divide by the clients who came, and skip an empty round."""
        if len(sums.norms):
            state = self._average(state, sums.clipped[0] / np.float32(len(sums.norms)))
        counted = state.mechanism._replace(rounds_done=state.mechanism.rounds_done + 1)
        return state._replace(mechanism=counted)

    def _descend(self, state: State, mean: tf.Tensor) -> State:
        optimizer, weights = self._algorithm.server.step(state.optimizer, state.weights, mean)
        return State(weights, optimizer, state.mechanism)

    def _diagnose(self, sums: Sums) -> dict[str, float]:
        if not self._diagnostics:
            return {}
        norms = np.nan_to_num(sums.norms, nan=0, posinf=0)
        if not len(norms):
            return {"not_private_cohort_size": 0}
        quantile = getattr(self._algorithm.mechanism.clipping, "target_quantile", 0.5)
        update_scale = float(np.mean(np.square(sums.clipped[1] / len(norms), dtype=float)))
        mean_square = float(np.mean(norms**2)) / sums.clipped.shape[1]
        return {
            "not_private_cohort_size": len(norms),
            "not_private_norm_quantile": float(np.quantile(norms, quantile)),
            "not_private_between_client_variance": mean_square - update_scale,
            "not_private_update_scale": update_scale,
        }
