"""A table's column of photos: what may be asked of it, checked before any photo is opened."""

import os

from tff_clientdp.data.schemas import TASK
from tff_clientdp.errors import InputError, check_count
from tff_clientdp.tables import cells
from tff_clientdp.tables.table import Table, listing

USUAL_SIDE, _LARGEST_SIDE, _MOST_PIXEL_VALUES = 32, 1024, 2**31


def check_photo_options(
    photos: list[str], encoder: object, side: int | None, others: list[str], task: str | None
) -> None:
    if not photos and (encoder, side) != (None, None):
        raise InputError(
            "Name the column of the photos' paths with --image-column (image_column=)."
        )
    if photos and (photos[0] in others or task == TASK):
        raise InputError(f"The column {photos[0]!r} holds the photos, and can serve nothing else.")
    if side is not None:
        check_count("image_size", side, at_least=8, at_most=_LARGEST_SIDE)
        if encoder is not None:
            raise InputError("An image encoder has a size of its own. Leave out --image-size.")


def only_pixels(rows: Table, column: str, features: list[str], side: int) -> dict[str, str]:
    if others := [name for name in features if name != column]:
        raise InputError(
            f"A model of pixels takes no other column. Name {listing(others)} in --ignore-columns, "
            "or give an --image-encoder, whose features can stand beside them."
        )
    if len(rows) * 3 * side**2 > _MOST_PIXEL_VALUES:
        raise InputError(
            f"The photos would have more than the limit of {_MOST_PIXEL_VALUES:,} values. Lower "
            "--image-size, or give an --image-encoder."
        )
    return {column: f"photos {side}"}


def check_photos_exist(rows: Table, column: str) -> None:
    """A slip in the paths is refused before it can cost any privacy."""
    paths = [rows.path_of(cells.as_text(cell)) for cell in rows.distinct(column)[1]]
    if not any(map(os.path.isfile, paths)):
        raise InputError(
            f"No path in the column {column!r} leads to a file, such as {paths[0]!r}. They start "
            "from the table's folder, or for a DataFrame from the current one."
        )
