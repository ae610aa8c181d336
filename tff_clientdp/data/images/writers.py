"""MNIST by who wrote each digit, as QMNIST's label files say."""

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
