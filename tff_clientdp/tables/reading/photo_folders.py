"""Lists a folder of photos as a table: CLIENT/CLASS/photo.jpg, or CLASS/photo.jpg."""

import itertools
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from tff_clientdp.errors import InputError
from tff_clientdp.tables.photos import photos_under
from tff_clientdp.tables.reading.source import check_size
from tff_clientdp.tables.table import CLASS_COLUMN, PHOTO_COLUMN, Table


def read_photo_folder(folder: Path, columns: Collection[str]) -> Table:
    """Where the labels aren't among the `columns` that are wanted, any layout serves."""
    paths = [path.relative_to(folder) for path in photos_under(folder)]
    check_size(str(folder), len(paths), 2)
    frame = pd.DataFrame({PHOTO_COLUMN: [path.as_posix() for path in paths]}, dtype=object)
    frame.index += 1
    clients = None
    if CLASS_COLUMN in columns:
        by_depth = {len(path.parts): path for path in paths}
        if len(by_depth) > 1 or not by_depth.keys() <= {2, 3}:
            raise InputError(
                f"Lay out all the photos in {folder} as CLIENT/CLASS/photo.jpg, or all as "
                f"CLASS/photo.jpg. It holds {' and '.join(map(str, by_depth.values()))}."
            )
        frame[CLASS_COLUMN] = pd.Series([path.parent.name for path in paths], frame.index, object)
        if 3 in by_depth:
            owners = itertools.groupby(path.parts[0] for path in paths)
            clients = [(name, len(list(own))) for name, own in owners]
    return Table(str(folder), frame, clients=clients, has_photos=True)
