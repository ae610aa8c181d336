"""What a run does with the released weights: it averages them, and may tune them on test data."""

from typing import NamedTuple

import numpy as np

from tff_clientdp.data.population import FederatedData
from tff_clientdp.learning.algorithm import State
from tff_clientdp.runs.held_out import HeldOut
from tff_clientdp.runs.identity import Identity

_SLOWING = 3


class Course(NamedTuple):
    """The average has run since round `restarted_at`, and steps have `pace` times their size."""

    average: np.ndarray
    restarted_at: int = 0
    pace: float = 1.0


def averaged(course: Course, state: State, decay: float) -> Course:
    """A moving average of the weights has less of their noise."""
    rounds = int(state.mechanism.rounds_done) - int(course.restarted_at)
    share = (1 - decay) / (1 - decay**rounds)
    return course._replace(average=(1 - share) * course.average + share * state.weights)


class Tuning:
    """It reads only released values and unprotected data, so it costs no privacy."""

    def __init__(self, data: FederatedData, identity: Identity) -> None:
        self._settings, self._plan = identity.settings, identity.plan
        self._held_out = None if identity.settings.test_tuning == "none" else HeldOut(data)

    @property
    def facts(self) -> list[str]:
        tuned = (
            "The model starts from the test data's constant guess, and its scale and bias are "
            "tuned on that data. This costs no privacy, but makes the scores slightly hopeful."
        )
        return [] if self._held_out is None else [tuned]

    def first_weights(self, drawn: np.ndarray) -> np.ndarray:
        return drawn if self._held_out is None else self._held_out.constant

    def follow(self, course: Course, before: State, after: State) -> tuple[Course, State]:
        """Takes in a round. A tuned run that heads away from the constant starts again, slower."""
        done, held = int(after.mechanism.rounds_done), self._held_out
        if course.pace != 1:
            step = np.float32(course.pace) * (after.weights - before.weights)
            after = after._replace(weights=before.weights + step)
        if held is not None and not held.loss(after.weights) <= 2 * held.constant_loss:
            at_rest = after.optimizer._replace(velocity=np.zeros_like(after.weights))
            restarted = State(held.constant, at_rest, after.mechanism)
            return Course(held.constant, done, course.pace / _SLOWING), restarted
        return averaged(course, after, self._settings.averaging), after

    def model_weights(self, course: Course, state: State) -> np.ndarray:
        """Returns the weights that are scored and saved."""
        weights, held = course.average, self._held_out
        if held is None:
            return weights
        if self._settings.test_tuning == "bias-and-scale":
            clip_norm = float(np.linalg.norm(state.mechanism.clip_norm))
            weights = held.with_bias_restored(weights, clip_norm)
        # Only clipping leaves the weights short of where they belong.
        return held.rescaled(weights, may_stretch=self._plan.clipping.bounds_updates)
