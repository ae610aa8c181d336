"""Opens the weights in a .keras file without Keras, and refuses any that lie in other files."""

import contextlib
import io
import zipfile
from collections.abc import Iterator

import h5py

WEIGHTS_FILE = "model.weights.h5"


@contextlib.contextmanager
def weights_of(content: bytes) -> Iterator[list[h5py.Dataset]]:
    """Gives them in order, since Keras 2 and 3 name their groups differently."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        weights = io.BytesIO(archive.read(WEIGHTS_FILE))
    with h5py.File(weights) as file:
        yield list(_own_datasets(file))


def check_weights(content: bytes) -> None:
    """Keras 2 would read any other file that they point to."""
    with weights_of(content):
        pass


def _own_datasets(group: h5py.Group) -> Iterator[h5py.Dataset]:
    """Raises ValueError for one that HDF5 would fill from another of this machine's files."""
    for name in group:
        member = group[name] if type(group.get(name, getlink=True)) is h5py.HardLink else None
        if isinstance(member, h5py.Group):
            yield from _own_datasets(member)
        elif isinstance(member, h5py.Dataset) and not (member.external or member.is_virtual):
            yield member
        else:
            raise ValueError("its weights lie in other files")
