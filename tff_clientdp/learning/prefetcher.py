"""Draws a run's noise on a spare core, while the clients train."""

from collections.abc import Callable
from concurrent.futures import Future

import tensorflow as tf

from tff_clientdp.learning.mechanism import Mechanism
from tff_clientdp.learning.runtime import Cores
from tff_clientdp.privacy.secret import Secret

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
