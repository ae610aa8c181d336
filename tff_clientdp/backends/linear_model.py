"""A table's linear model predicts without TensorFlow, whose import takes longer than the job."""

from __future__ import annotations

import functools
import io
import json
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tff_clientdp.backends.protocol import Saved
from tff_clientdp.backends.weights_file import weights_of
from tff_clientdp.jsonable import of_json
from tff_clientdp.runtime import Shape
from tff_clientdp.tables.curves import Curves
from tff_clientdp.tables.sparse_rows import Features, as_rows, subset

_ROWS_AT_ONCE = 2**16
_RESHAPING = ("keras.layers", "InputLayer"), ("keras.layers", "Flatten")
_WITH_CURVES = "tff_clientdp>WithCurves"


class LinearModel(NamedTuple):
    curves: Curves | None
    kernel: np.ndarray
    bias: np.ndarray

    @classmethod
    def read(cls, content: bytes) -> LinearModel | None:
        """Takes a .keras file. Returns None for any other model, for Keras to open or to refuse."""
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                *first, last = _layers(json.loads(archive.read("config.json")))
                names = [each["registered_name"] for each in first]
                if not _is_linear(last) or names not in ([], [_WITH_CURVES]):
                    return None
            with weights_of(content) as weights:
                # One that claims more bytes than the file has is no weight of ours.
                kernel, bias = (each[()] for each in weights if each.nbytes < len(content))
            curves = of_json(Curves, first[0]["config"]["curves"]) if first else None
        except Exception:
            return None
        is_whole = kernel.shape[1:] == bias.shape == (last["config"].get("units"),)
        return cls(curves, kernel, bias) if is_whole else None

    @property
    def width(self) -> int:
        return len(self.kernel) - (len(self.curves.scales) if self.curves else 0)

    def outputs(self, examples: Features) -> np.ndarray:
        """Needs no dense copy of the rows."""
        starts = range(0, len(examples), _ROWS_AT_ONCE)
        blocks = (subset(examples, slice(start, start + _ROWS_AT_ONCE)) for start in starts)
        rows = (as_rows(self.curves.appended_to(each) if self.curves else each) for each in blocks)
        return np.concatenate([each.times(self.kernel) + self.bias for each in rows])


@dataclass(eq=False)
class SavedLinear:
    """Opens the file with Keras only once something other than a table's outputs is asked for."""

    model: LinearModel | None
    open_with_keras: Callable[[], Saved]

    @functools.cached_property
    def _keras(self) -> Saved:
        # Whoever holds the Keras model can change its weights, so from now on it answers.
        opened, self.model = self.open_with_keras(), None
        return opened

    @property
    def native(self) -> Any:
        return self._keras.native

    @property
    def input_shape(self) -> Shape | None:
        return (self.model.width,) if self.model else self._keras.input_shape

    @property
    def description(self) -> dict[str, Any]:
        return {}

    def outputs(self, examples: Features, is_table: bool = False) -> Any:
        if self.model and is_table:
            return self.model.outputs(examples)
        return self._keras.outputs(examples, is_table)

    def reader(self, length: int) -> Callable[[list[int]], np.ndarray]:
        return self._keras.reader(length)

    def files(self) -> dict[str, bytes]:
        return self._keras.files()

    def load(self, content: bytes) -> None:
        self._keras.load(content)


def _kind(layer: dict[str, Any]) -> tuple[str, str]:
    return layer["module"], layer["class_name"]


def _layers(layer: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields those that do something to a table's rows."""
    if _kind(layer) == ("keras", "Sequential"):
        for inner in layer["config"]["layers"]:
            yield from _layers(inner)
    elif _kind(layer) not in _RESHAPING:
        yield layer


def _is_linear(layer: dict[str, Any]) -> bool:
    config = layer["config"]
    is_dense = _kind(layer) == ("keras.layers", "Dense")
    return is_dense and config["activation"] == "linear" and "float32" in str(config["dtype"])
