"""The forms in which a job takes its data."""

from pathlib import Path
from typing import Any, NamedTuple

from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.sealed import SealedTable
from tff_clientdp.data.sources import load_data
from tff_clientdp.errors import InputError


class Source(NamedTuple):
    """A source for `load_data`, with the options that a grid may add to."""

    name: str | Path
    options: dict[str, Any]


Data = FederatedData | SealedTable | str | Path | Source
_CAUSES = {
    "compare": "one of its runs has no privacy",
    "sweep": "each run would spend the whole budget again, on an encoding and scores of its own",
    "sweep --select": "the search's ε counts training alone, and ranks runs on unprotected data",
    "audit": "its canaries test training alone, and not the encoding or the scores",
}


def refuse_sealed(data: Data, job: str) -> None:
    if isinstance(data, SealedTable):
        raise InputError(
            f"{job} can't take --protect-everyone (protect_everyone=True): {_CAUSES[job]}. Use "
            "train, with settings that were chosen on public data. For several such runs, report "
            "gives the ε of them all."
        )


def for_one_run(data: Data) -> FederatedData | SealedTable:
    return data if isinstance(data, SealedTable) else federated(data)


def federated(data: Data, dealing: tuple[tuple[str, Any], ...] = ()) -> FederatedData:
    data = Source(data, {}) if isinstance(data, str | Path) else data
    if isinstance(data, Source):
        return load_data(data.name, **data.options | dict(dealing))
    if not isinstance(data, FederatedData):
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
