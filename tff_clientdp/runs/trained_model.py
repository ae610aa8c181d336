"""A trained model, with what it needs in order to predict on new rows."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tff_clientdp.data.encoding import encode_rows
from tff_clientdp.errors import InputError
from tff_clientdp.runs.folder import write_atomically, write_json
from tff_clientdp.runs.record import FORMAT, read_json

MODEL_FILE = "model.keras"
DESCRIPTION_FILE = "model.json"


@dataclass(frozen=True, eq=False)
class TrainedModel:
    """What a run trained, as `load_model` and `Results.model` return it.

    Attributes:
        keras: The Keras model. It takes images in [0, 1], or a table's encoded features.
        classes: The label names, or None for regression.
        encoding: How a table's rows become features.
        target_scale: For regression, the mean and deviation that undo the targets' scaling.
        rounds: Those it was trained for. While a run is being extended, its summary is ahead.
    """

    keras: Any
    classes: tuple[str, ...] | None
    encoding: dict[str, Any] | None
    target_scale: tuple[float, float]
    rounds: int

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
        Path(folder).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            try:
                self.keras.save(path := Path(scratch, MODEL_FILE))
            except (NotImplementedError, TypeError, ValueError) as error:
                raise InputError(
                    f"Keras can't save this model; give its layers a get_config method. {error}"
                ) from error
            write_atomically(Path(folder, MODEL_FILE), path.read_bytes())
        description = {name: value for name, value in vars(self).items() if name != "keras"}
        write_json(Path(folder, DESCRIPTION_FILE), {"format": FORMAT, **description})


def load_model(folder: str | Path, custom_objects: dict[str, Any] | None = None) -> TrainedModel:
    """Loads the model from a finished run's folder. Keras's safe mode keeps it from running code.

    Args:
        custom_objects: Your own layer and model classes by name, as Keras asks for them.
    """
    if not Path(folder, DESCRIPTION_FILE).exists():
        raise InputError(f"{folder} holds no trained model. Give the folder of a finished run.")
    description = read_json(Path(folder, DESCRIPTION_FILE))
    from tff_clientdp.learning import scatter, tf  # noqa: F401  (scatter registers its layer)

    try:
        model = tf.keras.models.load_model(Path(folder, MODEL_FILE), custom_objects, compile=False)
    except Exception as error:
        raise InputError(f"Keras can't load {Path(folder, MODEL_FILE)}: {error}") from error
    classes = description["classes"] and tuple(description["classes"])
    mean, deviation = description["target_scale"]
    return TrainedModel(
        model, classes, description["encoding"], (mean, deviation), description["rounds"]
    )
