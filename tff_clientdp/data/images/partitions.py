"""Deals a pool of examples to simulated clients, the same way at every call."""

import numpy as np

from tff_clientdp.data.population import Partition
from tff_clientdp.errors import InputError

PARTITIONS = ("shards", "iid", "dirichlet")
MAX_DIRICHLET_STRETCHES = 200_000_000
_SEED = 1712_07557
_CLIENTS_PER_BLOCK = 2**16


def shards(labels: np.ndarray, clients: int, size: int) -> Partition:
    """Gives each client two shards of the examples sorted by label, as Geyer et al. do."""
    rng = np.random.default_rng(_SEED)
    # The remainder is left out before sorting, or it would all come from the last label.
    rows = rng.permutation(len(labels))[len(labels) % _shard_size(size) :]
    return _deal_shards(rows[np.argsort(labels[rows], kind="stable")], clients, size, rng)


def iid(labels: np.ndarray, clients: int, size: int) -> Partition:
    """Gives each client two shards of the shuffled examples."""
    rng = np.random.default_rng(_SEED)
    return _deal_shards(rng.permutation(len(labels)), clients, size, rng)


def dirichlet(labels: np.ndarray, clients: int, size: int, alpha: float) -> Partition:
    """Draws each client's mix of labels from a symmetric Dirichlet distribution."""
    rng = np.random.default_rng(_SEED)
    pools = [rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    lengths = _label_counts(clients, size, np.full(len(pools), alpha), rng)
    # Clients take turns from each pool, which is extended so that a stretch can wrap round.
    rings = [np.resize(pool, len(pool) + size) for pool in pools]
    starts, offset = np.empty_like(lengths), 0
    for label, pool in enumerate(pools):
        taken = np.cumsum(lengths[:, label], dtype=np.int64) - lengths[:, label]
        starts[:, label] = offset + taken % len(pool)
        offset += len(rings[label])
    return Partition(np.concatenate(rings), starts, lengths)


def has_repeats(partition: Partition) -> bool:
    """Tells whether any example is held more than once."""
    if partition.sizes().sum() > len(partition.order):
        return True
    rows = partition.rows(np.arange(len(partition)))
    return len(np.unique(rows)) < len(rows)


def _shard_size(size: int) -> int:
    return (size + 1) // 2


def _deal_shards(order: np.ndarray, clients: int, size: int, rng: np.random.Generator) -> Partition:
    shard = _shard_size(size)
    deck = np.arange(len(order) // shard, dtype=np.int32) * shard
    decks = rng.permuted(np.tile(deck, (-(-2 * clients // len(deck)), 1)), axis=1)
    starts = decks.ravel()[: 2 * clients].reshape(clients, 2)
    lengths = np.array([shard, size - shard], np.int32)
    return Partition(order, starts, np.tile(lengths, (clients, 1)))


def _label_counts(
    clients: int, size: int, alphas: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    if clients * len(alphas) > MAX_DIRICHLET_STRETCHES:
        raise InputError(
            f"With {len(alphas)} labels, the dirichlet partition takes at most "
            f"{MAX_DIRICHLET_STRETCHES // len(alphas):,} clients. Use fewer, or shards or iid."
        )
    counts = np.empty((clients, len(alphas)), np.int32)
    for block in np.split(counts, range(_CLIENTS_PER_BLOCK, clients, _CLIENTS_PER_BLOCK)):
        block[:] = rng.multinomial(size, rng.dirichlet(alphas, len(block)))
    return counts
