"""The built-in data sets and their clients, and the other forms in which a job takes its data."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tff_clientdp.data.array_loaders import from_client_data
from tff_clientdp.data.downloads import (
    DOWNLOADS,
    WRITERS,
    LabelledImages,
    find_as_named,
    find_files,
    read_splits,
    unpack,
)
from tff_clientdp.data.population import FederatedData, Partition
from tff_clientdp.data.records import ProtectedData
from tff_clientdp.data.text import shakespeare
from tff_clientdp.errors import InputError, check_choice, check_count, check_number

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


SOURCES = ("digits", *DOWNLOADS, shakespeare.NAME)
MAX_SIMULATED_CLIENTS = 10_000_000
_SPLIT_SEED = 0


def load_data(
    source: str | Path = "digits",
    *,
    clients: int | None = None,
    examples_per_client: int | None = None,
    partition: str = "shards",
    dirichlet_alpha: float = 0.5,
    validation: bool = False,
    tokens: str | None = None,
) -> FederatedData:
    """Deals a public data set to clients, the same way at every call.

    Args:
        source: "digits", "mnist", "fashion-mnist", "shakespeare", or a folder of such files.
        clients: How many are simulated: by default 1,000 for digits and 100 for other images,
            which repeat if they run out. A table without ids is dealt to this many.
        examples_per_client: A client's images: by default 20 for digits and 600 otherwise.
        partition: "shards" (about two labels a client), "iid", "dirichlet", or MNIST's "writers".
        dirichlet_alpha: The smaller it is, the fewer labels a client of "dirichlet" sees.
        validation: Tests on a fixed sixth of the training images, which no client then holds.
        tokens: For Shakespeare, "characters" (the default) or "words".

    >>> data = load_data("digits", clients=50)
    >>> data.clients, data.features.shape[1:]
    (50, (8, 8, 1))
    """
    is_named = not isinstance(source, str | Path) or source in SOURCES
    folder = None if is_named else Path(source).expanduser()
    plays = shakespeare.plays_in(folder) if folder else []
    if source == shakespeare.NAME or plays:
        _refuse_dealing(clients, examples_per_client, None if partition == "shards" else partition)
        return shakespeare.by_role(plays or shakespeare.PLAYS.fetch(), tokens, validation)
    if tokens is not None:
        raise InputError("tokens is for text, not for images.")
    if partition == "writers":
        _refuse_dealing(clients, examples_per_client)
        if is_named and source != "mnist":
            raise InputError(f"Only MNIST has writers, not {source}.")
        return by_writer(*_read(source), folder, validation)
    usual_clients, usual_size = (1000, 20) if source == "digits" else (100, 600)
    clients = usual_clients if clients is None else clients
    clients = check_count("clients", clients, at_most=MAX_SIMULATED_CLIENTS)
    size = usual_size if examples_per_client is None else examples_per_client
    size = check_count("examples_per_client", size)
    check_choice("partition", partition, (*PARTITIONS, "writers"))
    alpha = check_number("dirichlet_alpha", dirichlet_alpha, at_least=1e-3, at_most=1e6)

    name, train, test = _read(source)
    classes = np.union1d(train[1], test[1])
    if validation:
        train, test = _hold_out(train, every=6)
    dealt = _deal(train[1], partition, clients, size, alpha)
    return FederatedData(
        name=name,
        features=train[0],
        labels=np.searchsorted(classes, train[1]).astype(np.int32),
        partition=dealt,
        test_features=test[0],
        test_labels=np.searchsorted(classes, test[1]).astype(np.int32),
        classes=tuple(str(label) for label in classes),
        public_facts=_public_facts(dealt, size, validation),
    )


def _refuse_dealing(*options: object) -> None:
    if any(option is not None for option in options):
        raise InputError("Writers and roles are natural clients. Leave out their number and size.")


def _read(source: str | Path) -> tuple[str, LabelledImages, LabelledImages]:
    if source == "digits":
        return "digits", *_hold_out(_digits(), every=5)
    if isinstance(source, str) and source in DOWNLOADS:
        return source, *read_splits(DOWNLOADS[source].fetch())
    if not isinstance(source, str | Path) or not (folder := Path(source).expanduser()).is_dir():
        raise InputError(
            f"The data must be {', '.join(SOURCES)} or a folder of IDX files, not {str(source)!r}. "
            "A table needs its client column and its label column named."
        )
    return folder.resolve().name, *read_splits(find_files(folder))


def _digits() -> LabelledImages:
    from sklearn.datasets import load_digits  # Slow to import, and only this source needs it.

    digits = load_digits()
    return np.divide(digits.images[..., np.newaxis], 16, dtype=np.float32), digits.target


def _hold_out(examples: LabelledImages, every: int) -> tuple[LabelledImages, LabelledImages]:
    """Splits off one example in `every`, at random within each label."""
    images, labels = examples
    shuffled = np.random.default_rng(_SPLIT_SEED).permutation(len(labels))
    held = np.zeros(len(labels), bool)
    held[shuffled[np.argsort(labels[shuffled], kind="stable")][::every]] = True
    return (images[~held], labels[~held]), (images[held], labels[held])


def _deal(labels: np.ndarray, partition: str, clients: int, size: int, alpha: float) -> Partition:
    if size > len(labels):
        raise InputError(
            f"examples_per_client is {size:,}, but there are only {len(labels):,} training "
            "images. Lower it."
        )
    if partition == "dirichlet":
        return dirichlet(labels, clients, size, alpha)
    return (shards if partition == "shards" else iid)(labels, clients, size)


def _public_facts(partition: Partition, size: int, validation: bool) -> tuple[str, ...]:
    repeat = "Images repeat across clients: the guarantee covers a client, not an image."
    return (
        *([repeat] if has_repeats(partition) else []),
        f"The clients are simulated, with {size:,} images each, and may share images. That number, "
        "the image size and the label set are public.",
        "A sixth of the training images, which no client holds, serves as the test data and is "
        "not protected."
        if validation
        else "The test images are not protected.",
    )


class Source(NamedTuple):
    """A source for `load_data`, with the options that a grid may add to."""

    name: str | Path
    options: dict[str, Any]


Data = FederatedData | ProtectedData | str | Path | Source | list[Any]
Loaded = FederatedData | ProtectedData


def loaded(data: Data, dealing: tuple[tuple[str, Any], ...] = ()) -> Loaded:
    """`dealing` has the options of `load_data` that a grid sets."""
    data = Source(data, {}) if isinstance(data, str | Path) else data
    if isinstance(data, Source):
        return load_data(data.name, **data.options | dict(dealing))
    if isinstance(data, list) and data and hasattr(data[0], "element_spec"):
        data = from_client_data(data)
    if not isinstance(data, FederatedData | ProtectedData):
        raise InputError(
            "data must come from load_data, from_table, from_arrays or from_client_data, "
            f"not be a {type(data).__name__}."
        )
    if dealing:
        raise InputError(
            f"A grid can vary {dealing[0][0]} only if the data is given by the name of a source "
            "of images, such as 'digits'. These clients are already made."
        )
    return data
