"""Withholds, from the shared files, names that few of the test data's clients hold."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tff_clientdp.data.clients import Examples
from tff_clientdp.data.labels import Labels
from tff_clientdp.data.tables import cells
from tff_clientdp.data.tables.options import Options
from tff_clientdp.privacy.sums import FEW_CLIENTS


def shareable_names(
    test: Examples, options: Options, labels: Labels, encoding: dict[str, Any] | None
) -> dict[str, Any]:
    """Returns what stands for the classes and the encoding in `model.json`, where they differ."""
    public = [*options.public, *([options.label] if options.classes else [])]
    found: dict[str, Any] = {}
    if labels.classes:
        found["classes"] = _masked(test, labels.column, labels.classes, public)
    if encoding and encoding["version"] == 1:
        # Later versions never list what is rare.
        columns = [
            each | {"categories": _masked(test, each["name"], each["categories"], public)}
            if "categories" in each
            else each
            for each in encoding["columns"]
        ]
        found["encoding"] = encoding | {"columns": columns}
    return found


def _masked(
    test: Examples, column: str, names: Sequence[str], public: Collection[str]
) -> list[str]:
    if column in public:
        return list(names)
    codes, distinct = test.rows.distinct(column)
    keys, merged = np.unique(
        np.array([*map(cells.category, distinct)], object), return_inverse=True
    )
    held = np.unique(np.column_stack([merged[codes], test.people]), axis=0)[:, 0]
    rare = set(keys[np.bincount(held, minlength=len(keys)) <= FEW_CLIENTS]) - {""}
    # Categories are in lower case, so no cell is ever taken for a placeholder.
    return [
        f"Withheld {position}" if rare & {name, cells.category(name)} else name
        for position, name in enumerate(names)
    ]
