"""Deals images to clients: to simulated ones, the same way at every call, or by writer."""

from pathlib import Path

import numpy as np

from tff_clientdp.data.downloads import find_as_named
from tff_clientdp.data.images.downloads import WRITERS
from tff_clientdp.data.images.idx import LabelledImages, unpack
from tff_clientdp.data.population import FederatedData, Partition
from tff_clientdp.errors import InputError

_HEADER_BYTES, _COLUMNS, _CLASS, _WRITER = 12, 8, 0, 2
_VALIDATION_EVERY = 6


def by_writer(
    name: str, train: LabelledImages, test: LabelledImages, folder: Path | None, validation: bool
) -> FederatedData:
    """Takes QMNIST's files from `folder`, or else downloads them."""
    paths = [find_as_named(folder, f) for f in WRITERS.files] if folder else [*WRITERS.fetch()]
    if not (paths[0] and paths[1]):
        raise InputError(f"To be dealt by writer, {folder} needs {' and '.join(WRITERS.files)}.")
    owners, test_owners = _writers(paths[0], train[1]), _writers(paths[1], test[1])
    if validation:
        held = owners % _VALIDATION_EVERY == 0
        test, train = ((train[0][rows], train[1][rows]) for rows in (held, ~held))
        test_owners, owners = (_numbered(owners[rows]) for rows in (held, ~held))
    return FederatedData(
        f"{name} by writer",
        train[0],
        train[1].astype(np.int32),
        Partition.of(owners, owners.max() + 1),
        test[0],
        test[1].astype(np.int32),
        classes=tuple("0123456789"),
        public_facts=(
            "Each client is a writer. The image size and the label set are public.",
            "The test images are by other writers, who are not protected.",
        ),
        test_owners=test_owners,
    )


def _writers(path: Path, labels: np.ndarray) -> np.ndarray:
    content = unpack(path)[_HEADER_BYTES:][: 4 * _COLUMNS * len(labels)]
    is_whole = len(content) == 4 * _COLUMNS * len(labels)
    rows = np.frombuffer(content if is_whole else b"", ">i4").reshape(-1, _COLUMNS)
    if not np.array_equal(rows[:, _CLASS], labels):
        raise InputError(f"{path} doesn't match the images' labels. Only MNIST has writers.")
    return _numbered(rows[:, _WRITER])


def _numbered(writers: np.ndarray) -> np.ndarray:
    return np.unique(writers, return_inverse=True)[1]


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
