"""Dataclasses and arrays as JSON values, and back with their types checked."""

import json
from typing import Any, TypeVar

import msgspec
import numpy as np

Kind = TypeVar("Kind")


def as_json(value: Any) -> Any:
    """Returns plain dicts, lists and numbers, with None for a number that isn't finite."""
    plain = msgspec.to_builtins(value, enc_hook=lambda array: array.tolist())
    return json.loads(json.dumps(plain), parse_constant=lambda _: None)


def of_json(kind: type[Kind], stored: Any) -> Kind:
    """Raises `msgspec.ValidationError`, a `ValueError`, which names the place that is wrong."""
    return msgspec.convert(stored, kind, dec_hook=lambda _, values: np.array(values, float))
