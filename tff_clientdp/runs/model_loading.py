"""Opens a finished run's model, and imports only the framework that it needs."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

from tff_clientdp.backends.protocol import ADAPTER_CONFIG, ADAPTER_FILE, KERAS_FILE, Saved
from tff_clientdp.data.text import LANGUAGE_MODEL, PretrainedVocabulary, vocabulary_of
from tff_clientdp.errors import InputError
from tff_clientdp.runs.storage import folder as storage
from tff_clientdp.runs.storage import records
from tff_clientdp.runs.storage.stored_tables import stored_encoding
from tff_clientdp.runs.trained_model import TrainedModel
from tff_clientdp.runtime import require_torch
from tff_clientdp.tables.encoding import with_encoders_at
from tff_clientdp.user_code import from_file

_FITTED = ("classes", "encoding", "target_scale")


class _Description(TypedDict):
    classes: list[str] | None
    encoding: dict[str, Any] | None
    target_scale: tuple[float, float]
    rounds: int


def load_model(
    folder: str | Path,
    custom_objects: dict[str, Any] | None = None,
    *,
    text_encoder: str | Path | None = None,
    image_encoder: str | Path | None = None,
    pretrained: str | Path | None = None,
    model: str | Callable[..., Any] | None = None,
) -> TrainedModel:
    """Loads the model from a finished run's folder. A file that would run code is refused.

    Args:
        custom_objects: Your own layer and model classes by name, as Keras asks for them.
        text_encoder: Where the model's text encoder is, if not where it was in training.
        image_encoder: The same for its image encoder.
        pretrained: The same for the model that its adapter was trained on.
        model: For your own PyTorch module, the function that builds it, or FILE.py:FUNCTION.
    """
    folder = records.as_path("folder", folder)
    if not (folder / records.DESCRIPTION_FILE).exists():
        raise InputError(f"{folder} holds no trained model. Give the folder of a finished run.")
    description = shared = records.read_json(folder / records.DESCRIPTION_FILE, _Description)
    if os.access(folder / storage.FULL_DESCRIPTION_FILE, os.R_OK):
        description = records.read_json(folder / storage.FULL_DESCRIPTION_FILE, _Description)
    vocabulary = description.get("vocabulary") and vocabulary_of(description["vocabulary"])
    if pretrained is not None:
        if not isinstance(vocabulary, PretrainedVocabulary):
            raise InputError(f"This model has no pretrained one. Leave out {LANGUAGE_MODEL.flag}.")
        vocabulary = PretrainedVocabulary(vocabulary.pin.at(pretrained, LANGUAGE_MODEL))
    network = _network(storage.weights_in(folder), description, vocabulary, custom_objects, model)
    classes, encoding, scale = (description[name] for name in _FITTED)
    width = encoding and stored_encoding(encoding).width
    if width and (network.input_shape or [width])[-1] != width:
        raise records.damaged(folder / records.DESCRIPTION_FILE, "its encoding is another model's")
    encoding = with_encoders_at(encoding, text_encoder=text_encoder, image_encoder=image_encoder)
    shareable = {name: shared[name] for name in _FITTED}
    return TrainedModel(
        network,
        classes and tuple(classes),
        encoding,
        tuple(scale),
        shared["rounds"],
        shareable,
        shared.get("heads", []),
        vocabulary,
        shared.get("labels_are_text", True),
        shared.get("array_columns", []),
        shared.get("takes_photos", False),
    )


def _network(file: Path, described: Any, vocabulary: Any, custom_objects: Any, model: Any) -> Saved:
    if file.name == KERAS_FILE:
        from tff_clientdp.backends.linear_model import LinearModel, SavedLinear

        content = file.read_bytes() if file.is_file() and os.access(file, os.R_OK) else b""
        with_keras = functools.partial(_with_keras, file, content, custom_objects or {})
        linear = described["encoding"] and not custom_objects and LinearModel.read(content)
        return SavedLinear(linear, with_keras) if linear else with_keras()
    require_torch("This model")
    if file.name == ADAPTER_FILE:
        from tff_clientdp.backends.torch.lora import SavedAdapter

        return SavedAdapter.read(
            vocabulary, file.with_name(ADAPTER_CONFIG).read_bytes(), file.read_bytes()
        )
    if model is None:
        raise InputError(
            f"{file} holds weights, and no code. Give the function that builds the module again, "
            "with --model FILE.py:FUNCTION (model=)."
        )
    from tff_clientdp.backends.torch.saved import SavedModule

    function = from_file(model, "model", "function") if isinstance(model, str) else model
    return SavedModule.read(function, described, file.read_bytes())


def _with_keras(file: Path, content: bytes, custom_objects: dict[str, Any]) -> Saved:
    from tff_clientdp.backends.keras.model_file import SavedKeras, load_keras

    return SavedKeras(load_keras(file, content, custom_objects))
