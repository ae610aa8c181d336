"""Splits a cohort into chunks of clients who train in the same way.

The ways differ in their rounding, so a client's way follows from its own size alone. Chunks follow
from the cohort alone, so the number of cores can't change a result.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tff_clientdp.learning.algorithm import Algorithm
from tff_clientdp.learning.cohort import Cohort
from tff_clientdp.learning.fast.dense_clients import DenseClients
from tff_clientdp.learning.task import Task

_CHUNK_ROWS = 3000
_LEAST_ROWS, _MOST_ROWS = 50, 6000
_WEIGHTS_A_ROW = 600
_CHUNK_VALUES = 2**22
_SMALL_CLIENT = 128
# Vector instructions round the values left over at an array's end in another way. With clients
# in whole packs there are none, so nobody's rounding depends on who else is in the chunk.
PACK = 8


class Method(NamedTuple):
    padded_size: int | None  # for clients that train together; None for one at a time
    factored: bool
    one_step: bool = False


class Chunk(NamedTuple):
    method: Method
    rows: np.ndarray  # client × example, padded with the client's own last row
    sizes: np.ndarray  # 0 for the places that fill up a pack
    keys: np.ndarray


@dataclass(frozen=True)
class Chunking:
    task: Task
    algorithm: Algorithm
    dense: DenseClients | None

    def chunks(self, cohort: Cohort) -> Iterator[Chunk]:
        """Groups the clients with rows by method, largest first, so that cores finish together."""
        starts = np.cumsum(cohort.sizes) - cohort.sizes
        distinct = np.unique(cohort.sizes[cohort.sizes > 0])
        for method, group in itertools.groupby(distinct[::-1].tolist(), self._method):
            waiting = np.flatnonzero(np.isin(cohort.sizes, list(group)))
            waiting = waiting[np.argsort(-cohort.sizes[waiting], kind="stable")]
            left = cohort.sizes[waiting].sum()
            together = method.padded_size and self._together(method, len(waiting))
            while len(waiting):
                count = together or self._in_turn(method, cohort.sizes[waiting[:_MOST_ROWS]], left)
                clients, waiting = waiting[:count], waiting[count:]
                count, left = len(clients), left - cohort.sizes[clients].sum()
                clients = np.resize(clients, count + (-count % PACK if method.padded_size else 0))
                sizes = cohort.sizes[clients].astype(np.int32)
                columns = np.arange(method.padded_size or sizes[0])
                rows = cohort.rows[starts[clients, None] + np.minimum(columns, sizes[:, None] - 1)]
                sizes[count:] = 0
                yield Chunk(method, rows.astype(np.int32), sizes, cohort.keys[clients])

    def _method(self, size: int) -> Method:
        batch_size, traits = self.algorithm.batch_size, self.task.traits
        if self.dense is None:
            is_one_step = size <= batch_size and self.algorithm.local_epochs == 1
            return Method(
                None, False, is_one_step and self.algorithm.is_plain and not traits.writes_variables
            )
        unit = batch_size if size >= batch_size else 1
        padded = unit * 2 ** math.ceil(math.log2(size / unit))
        together = Method(padded, self.dense.factoring_pays(padded))
        if size <= _SMALL_CLIENT and self._room_for(together) >= PACK:
            return together
        return Method(None, self.dense.factoring_pays(size))

    def _room_for(self, method: Method) -> int:
        values = self.task.size - sum(
            math.prod(self.task.shapes[n]) for n in self.task.traits.tables
        )
        if method.padded_size and method.factored:
            inputs, units = self.task.shapes[0]
            values += method.padded_size * (inputs + units) - inputs * units
        elif method.padded_size:
            values += min(method.padded_size, self.algorithm.batch_size) * self.task.shapes[0][0]
        return _CHUNK_VALUES // max(values, 1)

    def _together(self, method: Method, clients: int) -> int:
        """Returns whole packs, about as many in each chunk."""
        wanted = max(min(_CHUNK_ROWS // (method.padded_size or 1), self._room_for(method)), PACK)
        return math.ceil(clients / max(round(clients / wanted), 1) / PACK) * PACK

    def _in_turn(self, method: Method, next_sizes: np.ndarray, rows_left: int) -> int:
        # Slow chunks shrink towards the round's end, so that no core waits long for another.
        rows = np.clip(rows_left // 3, _LEAST_ROWS, _MOST_ROWS)
        # Each chunk's sum is as large as the model, however few rows of a table were read.
        rows = max(
            rows, min(self.task.size // _WEIGHTS_A_ROW, _MOST_ROWS) * bool(self.task.traits.tables)
        )
        return max(1, min(np.sum(np.cumsum(next_sizes) <= rows), self._room_for(method)))
