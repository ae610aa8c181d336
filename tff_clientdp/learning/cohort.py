"""One round's clients, and the order in which each trains on its rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from tff_clientdp.data.population import Partition


@dataclass(frozen=True, eq=False)
class Cohort:
    """One round's clients.

    Attributes:
        rows: Their rows in training order, one client after another.
        keys: Two random int64 values a client, from which its own draws follow.
        clients: Their numbers in the population. A slot without a client has 0, and no rows.
    """

    rows: np.ndarray
    sizes: np.ndarray
    keys: np.ndarray
    clients: np.ndarray

    @classmethod
    def of(cls, partition: Partition, clients: np.ndarray, rng: np.random.Generator) -> Cohort:
        keys = rng.integers(2**62, size=(len(clients), 2))
        return cls(partition.rows(clients), partition.sizes(clients), keys, clients)

    def __len__(self) -> int:
        return len(self.sizes)

    def shuffled(self, batch_size: int) -> Cohort:
        """Orders each client's rows by its own key."""
        if self.sizes.max(initial=0) <= batch_size:
            return self
        owners, places = self._places()
        draws = pd.util.hash_array(self.keys[owners, 0] + places) / 2.0**64
        # Within one batch, the order would change nothing but the rounding.
        draws = np.where(self.sizes[owners] > batch_size, draws, 0)
        # Whole numbers, so that a client's place in the cohort rounds none of its draws.
        order = np.argsort((owners << 33) + (draws * 2**32).astype(np.int64), kind="stable")
        return replace(self, rows=self.rows[order])

    def capped(self, most: int | np.ndarray) -> Cohort:
        """Keeps each client's first rows. `most` is one number, or one for each client."""
        (owners, places), sizes = self._places(), np.minimum(self.sizes, most)
        return replace(self, rows=self.rows[places < sizes[owners]], sizes=sizes)

    def filled_to(self, count: int) -> Cohort:
        """Adds clients without rows."""
        more = (0, count - len(self))
        sizes, clients = np.pad(self.sizes, more), np.pad(self.clients, more)
        return Cohort(self.rows, sizes, np.pad(self.keys, [more, (0, 0)]), clients)

    def take(self, wanted: np.ndarray) -> Cohort:
        rows = self.rows[np.repeat(wanted, self.sizes)]
        return Cohort(rows, self.sizes[wanted], self.keys[wanted], self.clients[wanted])

    def rows_by_client(self) -> list[np.ndarray]:
        return np.split(self.rows, np.cumsum(self.sizes))[:-1]

    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's client, and its place among that client's rows."""
        owners = np.repeat(np.arange(len(self)), self.sizes)
        return owners, np.arange(len(owners)) - (np.cumsum(self.sizes) - self.sizes)[owners]
