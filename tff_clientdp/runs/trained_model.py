"""A trained model, with what it needs in order to predict on new rows."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, Unpack

import numpy as np
import pandas as pd
import tree
from scipy import special

from tff_clientdp.backends.protocol import Saved
from tff_clientdp.data.arrays import arrays_in, as_features, unpacked
from tff_clientdp.data.text import AnyVocabulary
from tff_clientdp.errors import InputError
from tff_clientdp.evaluation.scores import as_probabilities, two_sided
from tff_clientdp.runs.generation import continuation, log_likelihoods
from tff_clientdp.runs.storage import folder as storage
from tff_clientdp.runs.storage import records
from tff_clientdp.runs.storage.stored_tables import encode_rows, stored_encoding
from tff_clientdp.tables.cells import as_text, fold
from tff_clientdp.tables.effects import Effect, effects
from tff_clientdp.tables.encoding import Encoding
from tff_clientdp.tables.pretrained.encoders import Encoders, Pixels
from tff_clientdp.tables.reading import TableSource, read_table
from tff_clientdp.tables.sparse_rows import Features
from tff_clientdp.tables.table import Table

_COLUMNS_SHOWN = 9


def probabilities(outputs: np.ndarray, kind: str | None, are_probabilities: bool) -> np.ndarray:
    """Values, and outputs that only the user's own loss understands, stay as they are."""
    if are_probabilities or kind in ("values", None):
        return outputs
    return special.expit(outputs) if kind == "flags" else special.softmax(outputs, axis=-1)


def labels(outputs: np.ndarray, kind: str | None, are_probabilities: bool) -> np.ndarray:
    """For one-hot labels too, it returns the classes' numbers."""
    if kind in ("tokens", "shares"):
        return outputs.argmax(axis=-1)
    found = probabilities(outputs, kind, are_probabilities)
    found = found[..., 0] if found.shape[-1] == 1 else found
    return (found > 0.5).astype(int) if kind == "flags" else found


Examples: TypeAlias = str | Path | pd.DataFrame | np.ndarray


class Reading(TypedDict, total=False):
    encoding: str | None
    decimal: str | None
    date_order: str | None


@dataclass(frozen=True, eq=False)
class TrainedModel:
    """What a run trained, as `load_model` and `Results.model` return it.

    Attributes:
        network: What `keras` or `torch` gives.
        classes: The label names, or None for regression.
        encoding: How a table's rows become features.
        target_scale: For regression, the mean and deviation that undo the targets' scaling.
        rounds: Those it was trained for. While a run is being extended, its summary is ahead.
        shareable: What stands for the classes, encoding and target scale in `model.json`.
        heads: For each output: its labels' name, its kind, and whether it is a probability.
        vocabulary: A language model's.
        labels_are_text: Whether the labels were given as text, even if they spell numbers.
        array_columns: The columns of a table whose arrays the model takes as they are.
        takes_photos: Whether that column holds paths of photos instead.
    """

    network: Saved = field(repr=False)
    classes: tuple[str, ...] | None
    encoding: dict[str, Any] | None
    target_scale: tuple[float, float]
    rounds: int
    shareable: dict[str, Any] = field(default_factory=dict, repr=False)
    heads: list[list[Any]] = field(default_factory=list, repr=False)
    vocabulary: AnyVocabulary | None = field(default=None, repr=False)
    labels_are_text: bool = field(default=False, repr=False)
    array_columns: list[str] = field(default_factory=list, repr=False)
    takes_photos: bool = field(default=False, repr=False)

    @property
    def keras(self) -> Any:
        """The Keras model. It takes images in [0, 1], or a table's encoded features."""
        if self._is_torch:
            raise InputError("This model is in PyTorch, so it has no Keras form. Use model.torch.")
        return self.network.native

    @property
    def torch(self) -> Any:
        """Your own PyTorch module, or a pretrained model with its adapter, as `peft` has it."""
        if not self._is_torch:
            raise InputError("This model is in Keras. Use model.keras.")
        return self.network.native

    @property
    def _is_torch(self) -> bool:
        return hasattr(self.network.native, "state_dict")

    def predict(self, examples: Examples, **reading: Unpack[Reading]) -> np.ndarray:
        """Returns a label, or a value for regression, for each row or image.

        Labels come in the type and the form that they were given in. Those from a file are
        numbers or truth values if all the classes spell such, as pandas would read them.

        Args:
            reading: For a table, its `encoding`, `decimal` or `date_order`, as in `from_table`.
                By default a file is UTF-8, and spells numbers and dates as the training data did.
        """
        if not self._has_one_label:
            return self._by_head(examples, labels, reading)
        return self.predict_table(examples, **reading)["prediction"].to_numpy(
            self.labels.dtype if self.classes else None
        )

    def predict_proba(self, examples: Examples, **reading: Unpack[Reading]) -> np.ndarray:
        """Returns each example's probabilities, in the order of `classes`."""
        if not self._has_one_label:
            return self._by_head(examples, probabilities, reading)
        if self.classes is None:
            raise InputError("A regression model has no probabilities. Use predict.")
        return self.predict_table(examples, **reading).iloc[:, 1:].to_numpy()

    def predict_table(self, examples: Examples, **reading: Unpack[Reading]) -> pd.DataFrame:
        """Returns a row for each example: `prediction` and, for classes, `probability_CLASS`."""
        return self._as_table(self._outputs(examples, **reading))

    def effects(self, columns: Iterable[str] | None = None) -> pd.DataFrame:
        """Returns how each column of a table moves the prediction. It spends no privacy.

        A row has a `column`, a `value` in that column's own units, and for classes a `class`.
        `prediction` is the mean prediction when the column has that value, and `effect` is how far
        that lies from the overall mean. The other columns vary on their own, as the encoding says
        that they do. So this describes the model, and shows no cause.

        Args:
            columns: Those to show. By default all that have values or categories to name.
        """
        names = [columns] if isinstance(columns, str) else columns
        mean, found = self._effects(None if names is None else list(map(fold, names)))
        # Of two classes, the first says nothing more.
        outputs = list(enumerate(self.labels.tolist() or [None]))[len(mean) == 2 :]
        rows = [
            (column, value, label, said[place], said[place] - mean[place])
            for column, each in found.items()
            for place, label in outputs
            for value, said in zip(each.values, each.predictions, strict=True)
        ]
        table = pd.DataFrame(rows, columns=["column", "value", "class", "prediction", "effect"])
        return table if self.classes else table.drop(columns="class")

    def largest_effects(self, watched: str | None) -> dict[str, Any]:
        """Returns those for a run's summary, on the value or on the class that is `watched`."""
        names = self.shareable.get("classes") or self.classes or ()
        place = names.index(watched) if watched in names else len(names) - 1
        mean, found = self._effects(None)
        moves = {name: each.predictions[:, place] - mean[place] for name, each in found.items()}
        moves = {name: each for name, each in moves.items() if np.isfinite(each).all()}
        columns = {}
        for name in sorted(moves, key=lambda name: -np.ptp(moves[name]))[:_COLUMNS_SHOWN]:
            values, _, is_ordered = found[name]
            kept = np.argsort(-np.abs(moves[name]), kind="stable")[: 32 if is_ordered else 8]
            kept = np.sort(kept) if is_ordered else kept[np.argsort(moves[name][kept])]
            columns[name] = {
                "values": [values[n] for n in kept],
                "effects": [float(f"{each:.4g}") for each in moves[name][kept]],
                "is_ordered": is_ordered,
            }
        return {"of": names[place] if names else None, "columns": columns}

    def export(self, path: str | Path, categories: TableSource | None = None) -> Path:
        """Writes a table's model as ONNX, which takes each column's raw numbers or categories.

        Args:
            categories: A table with the values that will occur in columns whose rare values are
                hashed. They are written into the file, so they must be public. Any other value
                then gives NaN.

        Raises:
            InputError: If a column or a layer can't be expressed in ONNX. It is named.
        """
        from tff_clientdp.runs.export import as_onnx

        path = records.as_path("path", path)
        storage.refuse_foreign(path.parent, path.name, kind="onnx")
        # A class that is too rare to share keeps its placeholder.
        names = replace(self, classes=self.shareable.get("classes") or self.classes).labels
        content = as_onnx(self._table_encoding, self.keras, names, self.target_scale, categories)
        storage.make_folder(path.parent)
        storage.write_atomically(path, content)
        return path

    def continue_text(
        self, prompt: str, tokens: int = 200, temperature: float = 0.7, seed: int | None = None
    ) -> str:
        """Returns what a language model writes after `prompt`. A temperature of 0 draws nothing."""
        return continuation(self.network, self._tokens, prompt, tokens, temperature, seed)

    def log_likelihood(self, texts: Iterable[str]) -> np.ndarray:
        """Returns the natural logarithm of the probability that a text starts with each."""
        return log_likelihoods(self.network, self._tokens, texts)

    def _as_table(self, outputs: Any) -> pd.DataFrame:
        is_one_value = [head[1] for head in self.heads] == ["values"] and outputs.shape[1:] == (1,)
        if not (self._has_one_label or is_one_value):
            raise InputError("This model gives several labels an example. Use predict.")
        if self.heads and self.heads[0][1] == "flags":
            outputs = two_sided(outputs, self.heads[0][2])
        if outputs.shape[1] != len(self.classes or [0]):
            raise InputError("The classes don't match the model's outputs. Restore model.json.")
        if self.classes is None:
            mean, deviation = self.target_scale
            return pd.DataFrame({"prediction": mean + deviation * outputs[:, 0]})
        table = pd.DataFrame(as_probabilities(outputs), columns=self.classes)
        table = table.add_prefix("probability_")
        table.insert(0, "prediction", self.labels[outputs.argmax(axis=1)])
        return table

    def _effects(self, names: list[str] | None) -> tuple[np.ndarray, dict[str, Effect]]:
        def predict(rows: Features) -> np.ndarray:
            table = self._as_table(self.network.outputs(rows, is_table=True))
            return table.iloc[:, 1 if self.classes else 0 :].to_numpy()

        return effects(self._table_encoding, predict, names)

    @property
    def _table_encoding(self) -> Encoding:
        if not (self.encoding and isinstance(found := stored_encoding(self.encoding), Encoding)):
            raise InputError(
                "That needs a model of a table's columns, whose encoding is not of version 1."
            )
        return found

    @property
    def _tokens(self) -> AnyVocabulary:
        if self.vocabulary is None:
            raise InputError("Only a model of the task next-token can continue or score a text.")
        return self.vocabulary

    @property
    def labels(self) -> np.ndarray:
        """The classes, in the type that they were given in."""
        names = list(self.classes or ())
        if not self.labels_are_text:
            if sorted(name.lower() for name in names) == ["false", "true"]:
                return np.array([name.lower() == "true" for name in names])
            for kind in (int, float):
                with contextlib.suppress(ValueError):
                    # A code such as 007 stays text.
                    if [as_text(kind(name)) for name in names] == names:
                        return np.array(list(map(kind, names)))
        return np.array(names)

    @property
    def _has_one_label(self) -> bool:
        if self.heads and self.heads[0][1] is None:
            return False
        return (
            not self.heads
            or self.classes is not None
            or self.encoding is not None
            or self.target_scale != (0, 1)
        )

    def _outputs(self, examples: Any, **reading: Any) -> Any:
        if self.encoding is not None:
            rows = encode_rows(self.encoding, examples, **reading, encoders=self._encoders)
            return self.network.outputs(rows, is_table=True)
        if self.array_columns and isinstance(examples, str | Path | pd.DataFrame):
            how: Any = {"encoding": reading.get("encoding"), "keep_empty_rows": True}
            table = read_table(examples, self.array_columns, **how)
            examples = self._arrays_in(table)
        features, shape = as_features(examples, "the examples"), self.network.input_shape
        if shape and not features.dtype.names and math.prod(shape) != math.prod(features.shape[1:]):
            raise InputError(
                f"The model takes examples of shape {shape}, not {features.shape[1:]}."
            )
        return self.network.outputs(features)

    @functools.cached_property
    def _loaded(self) -> Encoders:
        return getattr(stored_encoding(self.encoding or {}), "encoders", {})

    @property
    def _encoders(self) -> Encoders:
        """Each is loaded once. It forgets its cells, as their files may change between calls."""
        for each in self._loaded.values():
            each.forget()
        return self._loaded

    def _arrays_in(self, table: Table) -> Any:
        if self.takes_photos and self.network.input_shape:
            return Pixels(self.network.input_shape[0]).images(table, *self.array_columns)[0]
        return unpacked(arrays_in(table, self.array_columns))

    def _by_head(self, examples: Any, decode: Callable[..., np.ndarray], reading: Reading) -> Any:
        outputs = tree.flatten(self._outputs(examples, **reading))
        found: dict[str, Any] = {
            name: decode(each, *head)
            for (name, *head), each in zip(self.heads, outputs, strict=True)
        }
        return tuple(found.values()) if "0" in found else found.get("", found)

    def save(self, folder: str | Path) -> None:
        """Writes the model. Whatever is too rare to share goes into the folder's private/."""
        storage.save_model(records.as_path("folder", folder), self.files())

    def files(self) -> dict[str, bytes]:
        """Returns what `save` writes, by the files' names."""
        full = {
            "format": records.MODEL_FORMAT,
            "classes": self.classes and list(self.classes),
            "encoding": self.encoding,
            "target_scale": list(self.target_scale),
            "rounds": self.rounds,
            "heads": self.heads,
            "array_columns": self.array_columns,
            "labels_are_text": self.labels_are_text,
            "vocabulary": self.vocabulary and self.vocabulary.to_json(is_shared=False),
            "takes_photos": self.takes_photos,
            **self.network.description,
        }
        shared = (
            full | self.shareable | {"vocabulary": self.vocabulary and self.vocabulary.to_json()}
        )
        files = self.network.files() | {records.DESCRIPTION_FILE: storage.json_bytes(shared)}
        if shared != full:
            files[storage.FULL_DESCRIPTION_FILE] = storage.json_bytes(full)
        return files
