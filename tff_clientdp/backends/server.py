"""The engines. The fast one hands a round's work to a trainer, and applies what is released."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tff_clientdp.backends.protocol import Algorithm, Cohort, State, Totals, Trainer, Work
from tff_clientdp.errors import ClientFailure, InputError
from tff_clientdp.privacy.mechanisms.gaussian import (
    Mechanism,
    MechanismState,
    Release,
    RoundSums,
    run_round,
)
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.privacy.sums import NoisedSums
from tff_clientdp.runtime import Cores, on_one_core, tf


class FastEngine:
    def __init__(self, trainer: Trainer, algorithm: Algorithm) -> None:
        self._trainer, self._algorithm = trainer, algorithm
        self._graphs: dict[Callable[..., Any], Callable[..., Any]] = {}

    def step(
        self,
        state: State,
        cohort: Cohort,
        draws: Callable[[], tf.Tensor],
        source: NoisedSums | None = None,
    ) -> tuple[State, Release]:
        algorithm = self._algorithm
        work = Work(state.weights, algorithm.learning_rate_at(state), cohort)
        here = _InProcess(self._trainer, work, draws, self._call, algorithm.mechanism, source)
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

    trainer: Trainer
    work: Work
    drawn: Callable[[], tf.Tensor]
    at_server: Callable[..., Any]
    mechanism: Mechanism
    source: NoisedSums | None
    kept: Any = None
    totals: Totals | None = None

    def norms(self) -> np.ndarray:
        norms, self.kept = self.trainer.norms(self.work)
        return norms

    def sums(self, state: MechanismState) -> RoundSums:
        self.totals = self.trainer.totals(self.work, state.released, self.kept)
        own = RoundSums(self.totals.updates[0], self.totals.statistics)
        return self.mechanism.released_by(self.source, state, own) if self.source else own

    def draws(self, state: MechanismState) -> tf.Tensor:
        drawn = self.drawn()
        return tf.zeros_like(drawn) if self.source else drawn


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


_MOST_DRAWN_AHEAD = 2**21


class NoisePrefetcher:
    """A small model's next round is drawn while the server works alone."""

    def __init__(self, secret: Secret, mechanism: Mechanism, cores: Cores) -> None:
        self._secret, self._mechanism, self._cores = secret, mechanism, cores
        self._pending: dict[int, Future[tf.Tensor]] = {}

    def start(self, index: int, present: int) -> Callable[[], tf.Tensor]:
        """Returns a function that waits for the round's draws."""
        mechanism = self._mechanism
        if index not in self._pending:
            self._pending[index] = self._cores.submit(mechanism.draws, self._secret, index, present)

        def take() -> tf.Tensor:
            # Clients' shares have to wait until it is known who is present.
            if mechanism.draw_size <= _MOST_DRAWN_AHEAD and not mechanism.noise.by_clients:
                self.start(index + 1, 0)
            return self._pending.pop(index).result()

        return take


class Engine(Protocol):
    def step(
        self,
        state: State,
        cohort: Cohort,
        draws: Callable[[], tf.Tensor],
        source: NoisedSums | None = None,
    ) -> tuple[State, Release]:
        """Runs one round, and returns the next state and what was released, as NumPy values.

        A `source` adds the noise in place of the draws, and any other sites' sums with it.
        """


@contextlib.contextmanager
def open_engine(
    name: str,
    task: Any,
    algorithm: Algorithm,
    cores: Cores,
    *,
    diagnostics: bool = False,
    ray: str | None = None,
    workers: int | None = None,
) -> Iterator[Engine]:
    if name == "tff":
        if diagnostics or ray:
            raise InputError("diagnostics, and a cohort split over Ray, need the fast engine.")
        if not task.runs_on_tff:
            raise InputError("TFF runs only Keras models. For PyTorch, leave out the engine.")
        from tff_clientdp.backends.tff.engine import TffEngine
        from tff_clientdp.backends.tff.worker import tff_worker

        with tff_worker(workers):
            yield TffEngine(task, algorithm)
    elif ray:
        from tff_clientdp.backends.ray_trainer import on_ray

        with on_ray(ray, workers, task, algorithm, diagnostics) as trainer:
            yield FastEngine(trainer, algorithm)
    else:
        yield FastEngine(task.trainer(algorithm, cores, diagnostics), algorithm)
