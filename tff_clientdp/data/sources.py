"""The built-in data sets, and the other forms in which a job takes its data."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tff_clientdp.data.images import idx, partitions
from tff_clientdp.data.images.downloads import DOWNLOADS
from tff_clientdp.data.images.idx import LabelledImages
from tff_clientdp.data.images.partitions import by_writer
from tff_clientdp.data.population import FederatedData, Partition
from tff_clientdp.data.records import ProtectedData
from tff_clientdp.data.text import shakespeare
from tff_clientdp.errors import InputError, check_choice, check_count, check_number

SOURCES = ("digits", *DOWNLOADS, shakespeare.NAME)
MAX_CLIENTS = 10_000_000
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
        clients: By default 1,000 for digits and 100 otherwise. Images repeat if they run out.
        examples_per_client: By default 20 for digits and 600 otherwise.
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
    clients = check_count("clients", clients, at_most=MAX_CLIENTS)
    size = usual_size if examples_per_client is None else examples_per_client
    size = check_count("examples_per_client", size)
    check_choice("partition", partition, (*partitions.PARTITIONS, "writers"))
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
        return source, *idx.read_splits(DOWNLOADS[source].fetch())
    if not isinstance(source, str | Path) or not (folder := Path(source).expanduser()).is_dir():
        raise InputError(
            f"The data must be {', '.join(SOURCES)} or a folder of IDX files, not {str(source)!r}. "
            "A table needs its client column and its label column named."
        )
    return folder.resolve().name, *idx.read_splits(idx.find_files(folder))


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
        return partitions.dirichlet(labels, clients, size, alpha)
    return (partitions.shards if partition == "shards" else partitions.iid)(labels, clients, size)


def _public_facts(partition: Partition, size: int, validation: bool) -> tuple[str, ...]:
    repeat = "Images repeat across clients: the guarantee covers a client, not an image."
    return (
        *([repeat] if partitions.has_repeats(partition) else []),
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


Data = FederatedData | ProtectedData | str | Path | Source
Loaded = FederatedData | ProtectedData


def loaded(data: Data, dealing: tuple[tuple[str, Any], ...] = ()) -> Loaded:
    """`dealing` has the options of `load_data` that a grid sets."""
    data = Source(data, {}) if isinstance(data, str | Path) else data
    if isinstance(data, Source):
        return load_data(data.name, **data.options | dict(dealing))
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
