"""The forms in which a job takes its data."""

from pathlib import Path
from typing import Any, NamedTuple

from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.records import ProtectedData
from tff_clientdp.data.sources import load_data
from tff_clientdp.errors import InputError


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
