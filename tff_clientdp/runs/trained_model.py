"""A trained model, with what it needs in order to predict on new rows."""

from __future__ import annotations

import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tff_clientdp.data.tables.encoding import encode_rows
from tff_clientdp.errors import InputError
from tff_clientdp.runs.storage.folder import make_private_folder, write_atomically, write_json
from tff_clientdp.runs.storage.records import FORMAT, read_json

MODEL_FILE = "model.keras"
DESCRIPTION_FILE = "model.json"
_FULL_DESCRIPTION_FILE = "private/model.json"
_FITTED = ("classes", "encoding", "target_scale")


@dataclass(frozen=True, eq=False)
class TrainedModel:
    """What a run trained, as `load_model` and `Results.model` return it.

    Attributes:
        keras: The Keras model. It takes images in [0, 1], or a table's encoded features.
        classes: The label names, or None for regression.
        encoding: How a table's rows become features.
        target_scale: For regression, the mean and deviation that undo the targets' scaling.
        rounds: Those it was trained for. While a run is being extended, its summary is ahead.
        shareable: What stands for the classes, encoding and target scale in `model.json`.
    """

    keras: Any
    classes: tuple[str, ...] | None
    encoding: dict[str, Any] | None
    target_scale: tuple[float, float]
    rounds: int
    shareable: dict[str, Any] = field(default_factory=dict, repr=False)

    def predict(self, examples: str | Path | pd.DataFrame | np.ndarray) -> np.ndarray:
        """Returns a label name, or a value for regression, for each row or image."""
        if self.encoding is not None:
            features = encode_rows(self.encoding, examples)
        else:
            features = np.asarray(examples, np.float32)
        outputs = self.keras.predict(features, batch_size=500, verbose=0)
        if self.classes is not None:
            return np.array(self.classes)[outputs.argmax(axis=1)]
        mean, deviation = self.target_scale
        return mean + deviation * outputs[:, 0]

    def save(self, folder: str | Path) -> None:
        """Writes the model. Whatever is too rare to share goes into the folder's private/."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            try:
                self.keras.save(path := Path(scratch, MODEL_FILE))
            except (NotImplementedError, TypeError, ValueError) as error:
                raise InputError(
                    f"Keras can't save this model; give its layers a get_config method. {error}"
                ) from error
            write_atomically(Path(folder, MODEL_FILE), path.read_bytes())
        full = {
            "format": FORMAT,
            "classes": self.classes and list(self.classes),
            "encoding": self.encoding,
            "target_scale": list(self.target_scale),
            "rounds": self.rounds,
        }
        if full | self.shareable == full:
            Path(folder, _FULL_DESCRIPTION_FILE).unlink(missing_ok=True)
        else:
            make_private_folder(Path(folder))
            write_json(Path(folder, _FULL_DESCRIPTION_FILE), full, mode=0o600)
        write_json(Path(folder, DESCRIPTION_FILE), full | self.shareable)


def load_model(folder: str | Path, custom_objects: dict[str, Any] | None = None) -> TrainedModel:
    """Loads the model from a finished run's folder. A file that would run code is refused.

    Args:
        custom_objects: Your own layer and model classes by name, as Keras asks for them.
    """
    if not Path(folder, DESCRIPTION_FILE).exists():
        raise InputError(f"{folder} holds no trained model. Give the folder of a finished run.")
    description = shared = read_json(Path(folder, DESCRIPTION_FILE))
    if os.access(Path(folder, _FULL_DESCRIPTION_FILE), os.R_OK):
        description = read_json(Path(folder, _FULL_DESCRIPTION_FILE))
    from tff_clientdp.learning.model_file import load_keras

    model = load_keras(Path(folder, MODEL_FILE), custom_objects or {})
    classes = description["classes"] and tuple(description["classes"])
    mean, deviation = description["target_scale"]
    shareable = {name: shared[name] for name in _FITTED}
    return TrainedModel(
        model, classes, description["encoding"], (mean, deviation), shared["rounds"], shareable
    )
