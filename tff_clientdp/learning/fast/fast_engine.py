"""The fast engine's server: it hands out a round's work, and applies what is released."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tff_clientdp.errors import ClientFailure
from tff_clientdp.learning.algorithm import Algorithm, State
from tff_clientdp.learning.cohort import Cohort
from tff_clientdp.learning.fast.executors import on_one_core
from tff_clientdp.learning.fast.pool import Pool, Totals, Work
from tff_clientdp.learning.mechanism import MechanismState, Release, Sums, run_round


class FastEngine:
    def __init__(self, pool: Pool, algorithm: Algorithm) -> None:
        self._pool, self._algorithm = pool, algorithm
        self._graphs: dict[Callable[..., Any], Callable[..., Any]] = {}

    def step(
        self, state: State, cohort: Cohort, draws: Callable[[], tf.Tensor]
    ) -> tuple[State, Release]:
        algorithm = self._algorithm
        work = Work(state.weights, algorithm.learning_rate_at(state), cohort)
        here = _InProcess(self._pool, work, draws, self._call)
        try:
            mechanism, release = run_round(algorithm.mechanism, here, state.mechanism)
        except tf.errors.ResourceExhaustedError:
            raise  # Memory is the machine's matter, and no one client's.
        except tf.errors.OpError as error:
            raise ClientFailure(error.message) from error
        optimizer, weights, mean = state.optimizer, state.weights, release.mean.astype(np.float32)
        # Without privacy, an empty round has no mean. TFF skips such a round too.
        if np.isfinite(mean).all():
            optimizer, weights = self._call(algorithm.server.step, optimizer, weights, mean)
        if here.totals is not None and len(here.totals.updates) > 1:
            quantile = getattr(algorithm.mechanism.clipping, "target_quantile", 0.5)
            release.measurements.update(_diagnostics(here.totals, quantile))
        return State(weights, optimizer, mechanism), release

    def _call(self, function: Callable[..., Any], *values: Any) -> Any:
        """Runs `function` as a graph that is traced once, for arrays of any length."""
        if function not in self._graphs:
            tensors = tf.nest.map_structure(tf.convert_to_tensor, values)
            specs = tf.nest.map_structure(
                lambda t: tf.TensorSpec([None] * t.ndim, t.dtype), tensors
            )
            self._graphs[function] = on_one_core(lambda *given: function(*given), *specs)
        return tf.nest.map_structure(np.asarray, self._graphs[function](*values))


@dataclass
class _InProcess:
    """One round's placement."""

    pool: Pool
    work: Work
    drawn: Callable[[], tf.Tensor]
    at_server: Callable[..., Any]
    kept: Any = None
    totals: Totals | None = None

    def norms(self) -> np.ndarray:
        norms, self.kept = self.pool.norms(self.work)
        return norms

    def sums(self, state: MechanismState) -> Sums:
        self.totals = self.pool.totals(self.work, state.released, self.kept)
        return Sums(self.totals.updates[0], self.totals.statistics)

    def draws(self, state: MechanismState) -> tf.Tensor:
        return self.drawn()


def _diagnostics(totals: Totals, quantile: float) -> dict[str, float]:
    """Returns exact facts, which are not private."""
    norms = np.nan_to_num(totals.norms, nan=0, posinf=0)
    if not len(norms):
        return {"not_private_cohort_size": 0}
    update_scale = float(np.mean(np.square(totals.updates[1] / len(norms), dtype=float)))
    mean_square = float(np.mean(norms**2)) / totals.updates.shape[1]
    return {
        "not_private_cohort_size": len(norms),
        "not_private_norm_quantile": float(np.quantile(norms, quantile)),
        "not_private_between_client_variance": mean_square - update_scale,
        "not_private_update_scale": update_scale,
    }
