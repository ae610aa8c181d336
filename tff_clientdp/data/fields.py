"""Several inputs, or several labels, as one structured array, which can be indexed by row."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tff_clientdp.errors import InputError


def packed(parts: Mapping[Any, np.ndarray], subject: str) -> np.ndarray:
    """Parts that are numbered from 0 come back from `unpacked` as a tuple."""
    if len(lengths := {len(part) for part in parts.values()}) != 1:
        raise InputError(f"{subject} must have one number of rows, not {sorted(lengths)}.")
    kinds = [(str(name), part.dtype, part.shape[1:]) for name, part in parts.items()]
    whole = np.empty(lengths.pop(), kinds)
    for name, part in parts.items():
        whole[str(name)] = part
    return whole


def unpacked(examples: Any) -> Any:
    """Returns a dict or a tuple of arrays, or the one array as it is."""
    names = examples.dtype.names  # AutoGraph can meet this function, and fails on ":=".
    if not names:
        return examples
    parts = {name: np.ascontiguousarray(examples[name]) for name in names}
    return tuple(parts.values()) if names == tuple(map(str, range(len(names)))) else parts


def parts_of(examples: Any) -> dict[str, Any]:
    """Returns the arrays by name. The only one is called ""."""
    return {name: examples[name] for name in examples.dtype.names or ()} or {"": examples}


def shape_of(examples: Any) -> Any:
    """Returns an example's shape, or a dict or a tuple of them."""
    if not examples.dtype.names:
        return examples.shape[1:]
    shapes = unpacked(examples[:0])
    if isinstance(shapes, tuple):
        return tuple(part.shape[1:] for part in shapes)
    return {name: part.shape[1:] for name, part in shapes.items()}


def given_parts(values: Any) -> Mapping[Any, Any] | None:
    """Returns the parts of a mapping, or of a tuple of arrays, and None for anything else."""
    if hasattr(values, "_asdict"):
        return values._asdict()
    if isinstance(values, tuple) and values and all(hasattr(part, "shape") for part in values):
        return dict(enumerate(values))
    return values if isinstance(values, Mapping) else None
