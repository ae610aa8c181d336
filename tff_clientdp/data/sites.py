"""A table whose rows lie at several sites: whose each row is, and what must be declared."""

import re
import warnings
from collections.abc import Iterable

import numpy as np

from tff_clientdp.data.clients import Examples
from tff_clientdp.data.schemas import ArraySchema, Schema, TableSchema, TextSchema
from tff_clientdp.errors import InputError, PrivacyWarning
from tff_clientdp.privacy.mechanisms.sites import MAX_SITES, Sites
from tff_clientdp.tables import cells
from tff_clientdp.tables.table import Table, listing

_NAME = re.compile(r"[^\0-\x1f\x7f-\x9f]{1,80}")
NO_NAMES = "Sites can add up numbers, but not names."
DECLARE_LABELS = f"{NO_NAMES} List the labels with --classes (classes=), or give --task regression."


def checked_names(names: Iterable[object]) -> tuple[str, ...]:
    listed = tuple(map(cells.as_text, [names] if isinstance(names, str) else names))
    if not 2 <= len(listed) <= MAX_SITES:
        raise InputError(f"There must be from 2 to {MAX_SITES:,} sites, not {len(listed):,}.")
    if len(set(map(cells.category, listed))) < len(listed) or not all(map(_NAME.fullmatch, listed)):
        raise InputError(
            f"Each site needs a name of its own, of up to 80 characters. Got {listing(listed)}."
        )
    return listed


def declared_sites(names: Iterable[object], column: str | None) -> Sites | None:
    if isinstance(names, Sites):
        return names
    listed: list[object] = [names] if isinstance(names, str) else [*names]
    if bool(listed) != (column is not None):
        raise InputError(
            "Give --site-column and --sites (site_column=, sites=) together. The sites are "
            "declared, since a list that came from the table would show who is in it."
        )
    return Sites(checked_names(listed)) if listed else None


def places_of(rows: Table, sites: Sites, column: str | None) -> np.ndarray:
    """Returns each row's site, or -1 if that isn't declared."""
    if column is None:
        return np.full(len(rows), sites.names.index(str(sites.own)))
    places = {cells.category(name): place for place, name in enumerate(sites.names)}
    return rows.map(column, lambda cell: places.get(cells.category(cell), -1), np.intp)


def at_declared_sites(rows: Table, sites: Sites, column: str | None) -> Table:
    if column is None:
        return rows
    if (is_elsewhere := places_of(rows, sites, column) < 0).all():
        raise InputError(f"No row of {rows.name} is at one of the sites {listing(sites.names)}.")
    rows.warn(column, is_elsewhere, "is not among the sites, so the row is left out.")
    return rows.take(~is_elsewhere)


def by_site(rows: Table, sites: Sites, column: str | None) -> Examples:
    """Makes one client of each declared site, even of one that has no rows here."""
    return Examples(rows, sites.names, places_of(rows, sites, column))


def warn_of_shared_clients(examples: Examples, sites: Sites, column: str | None) -> None:
    places = places_of(examples.rows, sites, column)
    pairs = np.unique(examples.owners * len(sites.names) + places)
    if shared := int(np.sum(np.bincount(pairs // len(sites.names)) > 1)):
        warnings.warn(
            f"{shared:,} clients have rows at several sites. Here all of a client's rows count at "
            "one. Real sites would each count it, so its ε would be larger.",
            PrivacyWarning,
            stacklevel=3,
        )


def check_declared(schema: Schema) -> None:
    """Refuses, before anything is spent, what would need a name from the records."""
    if isinstance(schema, TextSchema) and schema.unit == "words" and not schema.tokens:
        raise InputError(f"{NO_NAMES} Declare the vocabulary with --classes (classes=).")
    if not isinstance(schema, TableSchema | ArraySchema) or (options := schema.options) is None:
        return
    declared = schema.declared if isinstance(schema, TableSchema) else None
    is_value = options.task == "regression" or (declared and options.label in declared.scales)
    if not (is_value or options.classes or (declared and declared.classes)):
        raise InputError(DECLARE_LABELS)
    if declared and options.group and options.group not in declared.tokens:
        raise InputError(
            f"{NO_NAMES} Declare the categories of the group column with --public (public=)."
        )


def check_notation(rows: Table, columns: Iterable[str], decimal: str | None) -> None:
    """A site that wrote numbers unlike the others would be outvoted, and its cells be missing."""
    agreed, other = decimal or ".", "." if decimal == "," else ","
    for name in (each for each in columns if not rows.holds_arrays(each)):
        ours, theirs = (rows.numbers(name, cells.read_measure, mark) for mark in (agreed, other))
        if np.sum(np.isinf(ours) & np.isfinite(theirs)) > np.sum(~np.isnan(ours)) / 4:
            raise InputError(
                f"In {rows.name}, the column {name!r} has {other!r} as its decimal mark, and the "
                f"plan has {agreed!r}. Save the file with that mark, or agree on a plan with "
                "another --decimal."
            )
