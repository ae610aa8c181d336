"""Checks a model file before Keras opens it, since Keras's safe mode can still run code.

Keras 2 loads HDF5 or a SavedModel under any name, unpickles .npz weights, and imports and calls
whatever a configuration names. So only layers, arithmetic and the user's own objects may be named.
"""

import builtins
import functools
import importlib
import io
import json
import re
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

# Importing these registers the package's own layers with Keras.
from tff_clientdp.backends.keras import layers, scattering  # noqa: F401
from tff_clientdp.backends.keras.task import compiled, outputs_of
from tff_clientdp.backends.protocol import KERAS_FILE, MARK
from tff_clientdp.backends.weights_file import WEIGHTS_FILE, check_weights
from tff_clientdp.errors import InputError
from tff_clientdp.runtime import Shape
from tff_clientdp.tables.sparse_rows import Features

_MEMBER = re.compile(r"metadata\.json|config\.json|model\.weights\.h5|assets/.*")
_KERAS = re.compile(r"(tf_)?keras(\.\w+)*")
_ARITHMETIC = re.compile(
    r"(tf_)?keras\.src\.(activations|ops|losses|metrics)\b.*|tensorflow\.python\.ops\.(\w+\.)?"
    r"(gen_|special_)?(math|array|nn|clip|linalg|sort|image|fft|random|manip)_\w+"
)
_PLAIN_DATA = {
    f"__{kind}__"
    for kind in ("tensor", "keras_tensor", "numpy", "bytes", "tuple", "slice", "ellipsis")
}
_RUN_WHAT_THEY_NAME = {
    *("__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"),
    *("TensorFlowOpLayer", "ClassMethod", "InstanceMethod"),
}
_REPEAT = (
    "If the run is yours, repeat its train call here, with this folder as out. That spends "
    "nothing, saves the model anew, and returns it as .model."
)


def load_keras(path: Path, content: bytes, custom_objects: dict[str, Any]) -> tf.keras.Model:
    """Loads the `content` that was read from `path`, whatever has become of that file since."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members, config = archive.namelist(), json.loads(archive.read("config.json"))
            saved_by = str(json.loads(archive.read("metadata.json"))["keras_version"])
        # Keras skips this one, as the model is loaded uncompiled.
        config.pop("compile_config", None)
        found = [f"the file {name!r}" for name in members if not _MEMBER.fullmatch(name)]
        found += filter(None, (_code_in(entry, custom_objects) for entry in _entries(config)))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, zipfile.error) as error:
        raise InputError(
            f"Keras can't load {path} safely: it is not a whole .keras archive ({error}). HDF5 "
            "files and SavedModels are refused, as they can run code. Restore the run's own file."
        ) from None
    problem = None
    if not found:
        try:
            with tempfile.TemporaryDirectory() as scratch:
                check_weights(content)
                (copy := Path(scratch, KERAS_FILE)).write_bytes(content)
                return tf.keras.models.load_model(copy, custom_objects, compile=False)
        except Exception as error:
            problem = error
    if saved_by.startswith("3") != hasattr(tf.keras, "ops"):
        raise InputError(
            f"{path} was saved by Keras {saved_by}, and Keras 2 and 3 can't read each other's "
            "files. This package has Keras 2 on Python 3.11, and Keras 3 from 3.12 on, so load it "
            f"on the other. {_REPEAT}"
        ) from problem
    cause = f" safely: it holds {found[0]}, which could run code" if found else f": {problem}"
    raise InputError(
        f"Keras can't load {path}{cause}. Pass your own layers and functions in "
        f"custom_objects; a Lambda layer can't be passed. {_REPEAT}"
    ) from problem


def _entries(config: Any) -> Iterator[dict[str, Any]]:
    waiting = [config]
    while waiting:
        if isinstance(item := waiting.pop(), dict):
            yield item
            waiting += item.values()
        elif isinstance(item, list):
            waiting += item


def _code_in(entry: dict[str, Any], custom_objects: dict[str, Any]) -> str | None:
    """Names what one mapping of the configuration would run, if anything."""
    if any(key.endswith("_type") and value == "lambda" for key, value in entry.items()):
        return "a Lambda's Python code"
    if "class_name" not in entry or entry["class_name"] in _PLAIN_DATA:
        return None
    kind, module = entry["class_name"], entry.get("module")
    name: Any = {"function": entry.get("config"), "__typespec__": entry.get("spec_name")}.get(
        kind, kind
    )
    key = name if kind == "function" else entry.get("registered_name", kind)
    target = _resolve(module, name)
    names = {kind, getattr(target, "__name__", None)}
    if names & _RUN_WHAT_THEY_NAME:
        return f"a {kind}"
    if names & {"TFOpLambda", "SlicingOpLambda"}:
        operation = entry["config"]["function"]
        function = functools.reduce(lambda at, n: getattr(at, n, None), operation.split("."), tf)
        return None if _is_arithmetic(function) else f"the operation tf.{operation}"
    # Without a module, Keras looks only among its own objects and the registered ones.
    if not module or tf.keras.utils.get_registered_object(key, custom_objects) is not None:
        return None
    if module == "builtins" and kind == "function":
        spellings = {name.split(".")[0], entry.get("registered_name")}
        return f"the function {name}" if spellings & vars(builtins).keys() else None
    keras = tf.keras
    parts = keras.layers.Layer, keras.initializers.Initializer, keras.regularizers.Regularizer
    is_part = isinstance(target, type) and (
        _KERAS.fullmatch(target.__module__)
        or target.__module__.startswith("tensorflow.python.ops.init_ops")
        or issubclass(target, (*parts, keras.constraints.Constraint, tf.TypeSpec))
    )
    return None if is_part or _is_arithmetic(target) else f"{module}.{name}"


def _resolve(module: str | None, name: str) -> Any:
    """Finds what Keras would, but imports nothing besides Keras itself."""
    try:
        is_keras = module and _KERAS.fullmatch(module)
        found = (
            importlib.import_module(module) if module and is_keras else sys.modules[module or ""]
        )
    except (ImportError, KeyError):
        return None
    return vars(found).get(name)


def _is_arithmetic(function: Any) -> bool:
    return callable(function) and bool(_ARITHMETIC.fullmatch(function.__module__ or ""))


def load_weights(model: tf.keras.Model, content: bytes) -> None:
    """Gives a model the weights of a saved one. Nothing else of the file is read."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            check_weights(content)
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                model.load_weights(archive.extract(WEIGHTS_FILE, scratch))
        except (OSError, ValueError, LookupError, zipfile.error) as error:
            raise InputError(
                "The weights of the run to start from don't fit this model, or are from the other "
                f"version of Keras: {str(error)[:300]}"
            ) from error


@dataclass(frozen=True, eq=False)
class SavedKeras:
    native: tf.keras.Model

    @property
    def input_shape(self) -> Shape | None:
        shape = getattr(self.native, "input_shape", None)
        return shape[1:] if isinstance(shape, tuple) and None not in shape[1:] else None

    @property
    def description(self) -> dict[str, Any]:
        return {}

    def outputs(self, examples: Features, is_table: bool = False) -> Any:
        return outputs_of(self.native, examples, is_table)

    def reader(self, length: int) -> Callable[[list[int]], np.ndarray]:
        window = np.zeros((1, length), np.float32)
        forward = compiled(lambda x: self.native(x, training=False), window)

        def read(tokens: list[int]) -> np.ndarray:
            recent = tokens[-length:]
            window[0, : len(recent)] = recent
            return np.asarray(forward(window))[0, len(recent) - 1]

        return read

    def files(self) -> dict[str, bytes]:
        return {KERAS_FILE: _keras_bytes(self.native)}

    def load(self, content: bytes) -> None:
        load_weights(self.native, content)


def _keras_bytes(model: Any) -> bytes:
    """Returns Keras's archive without its times, which would tell how long the run took."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            model.save(path := Path(scratch, KERAS_FILE))
        except (NotImplementedError, TypeError, ValueError) as error:
            raise InputError(
                f"Keras can't save this model; give its layers a get_config method. {error}"
            ) from error
        content = io.BytesIO()
        with zipfile.ZipFile(path) as saved, zipfile.ZipFile(content, "w") as archive:
            for name in saved.namelist():
                member = saved.read(name)
                if name == "metadata.json":
                    member = json.dumps(
                        {"keras_version": json.loads(member)["keras_version"]}
                    ).encode()
                if name == "config.json":
                    member = _with_objects_numbered(member)
                archive.writestr(zipfile.ZipInfo(name), member)
            archive.comment = MARK.encode()
    return content.getvalue()


def _with_objects_numbered(config: bytes) -> bytes:
    """Keras names shared objects by their addresses, which follow from all that was allocated."""
    numbers: dict[bytes, int] = {}
    return re.sub(
        rb'(?<="shared_object_id": )\d+',
        lambda found: b"%d" % numbers.setdefault(found[0], len(numbers) + 1),
        config,
    )
