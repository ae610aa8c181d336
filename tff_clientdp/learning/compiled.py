"""What a model's `compile` call asks for: its loss, its metrics and its optimiser."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tff_clientdp.errors import InputError

_OPTIMIZERS = ("sgd", "adam", "rmsprop", "adagrad")
_IGNORE = "or pass --loss standard to ignore how it was compiled"
# These don't change a step, or are read below.
_FREE = {
    "name",
    "jit_compile",
    "is_legacy_optimizer",
    "learning_rate",
    "momentum",
    "nesterov",
    "beta_1",
}


@dataclass(frozen=True)
class OwnLoss:
    """A loss and a weight for each output.

    Attributes:
        target_scale: Undoes the scaling of a regression's labels, as the loss expects their units.
    """

    losses: tuple[Any, ...]
    weights: tuple[float, ...]
    target_scale: tuple[float, float]

    def __call__(self, pairs: Sequence[Sequence[tf.Tensor]]) -> tf.Tensor:
        """Takes each output's labels and values."""
        return tf.add_n(
            [
                weight * tf.reduce_mean(loss(self.as_given(labels, outputs), outputs))
                for loss, weight, (labels, outputs) in zip(
                    self.losses, self.weights, pairs, strict=True
                )
                if loss is not None
            ]
        )

    def as_given(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        if self.target_scale != (0, 1):
            labels = self.target_scale[0] + self.target_scale[1] * labels
        if len(labels.shape) < len(outputs.shape) and outputs.shape[-1] == 1:
            return tf.cast(labels, outputs.dtype)[..., tf.newaxis]
        return tf.convert_to_tensor(labels)


class _Function(tf.keras.losses.Loss):
    """Keras then applies any mask that the output carries."""

    def __init__(self, function: Any) -> None:
        super().__init__(name=getattr(function, "__name__", "loss").strip("<>"))
        self.call = function


def own_loss(model: tf.keras.Model, outputs: Any, target_scale: tuple[float, float]) -> Any:
    """Returns an `OwnLoss`, or None if the model wasn't compiled with one."""
    for method in ("train_step", "compute_loss"):
        if getattr(type(model), method).__module__.partition(".")[0] not in ("keras", "tf_keras"):
            raise InputError(
                f"The model has its own {method}, which can't run here, since each client's steps "
                f"must stay apart. Move its loss into compile or add_loss, {_IGNORE}."
            )
    if not (given := getattr(model, "loss", None)):
        return None
    names = sorted(outputs) if isinstance(outputs, dict) else getattr(model, "output_names", None)
    count = len(tf.nest.flatten(outputs))

    def for_each_output(value: Any, default: Any) -> list[Any]:
        if isinstance(value, dict):
            if not value.keys() <= set(names or ()):
                raise InputError(f"compile names the outputs {list(value)}, but they are {names}.")
            return [value.get(name, default) for name in names or ()]
        return list(value) if isinstance(value, list | tuple) else [value or default] * count

    losses = [each and tf.keras.losses.get(each) for each in for_each_output(given, None)]
    return OwnLoss(
        tuple(
            each if isinstance(each, tf.keras.losses.Loss | None) else _Function(each)
            for each in losses
        ),
        tuple(map(float, for_each_output(_configuration(model).get("loss_weights"), 1))),
        target_scale,
    )


def client_settings(model: tf.keras.Model) -> dict[str, Any]:
    """Returns the settings under which clients step as the model's own optimiser would."""
    if (optimizer := getattr(model, "optimizer", None)) is None:
        return {}
    kind, config = type(optimizer), optimizer.get_config()
    if (name := kind.__name__.lower()) not in _OPTIMIZERS or "keras" not in kind.__module__:
        odd = ""
    else:
        usual = kind().get_config()
        changed = [key for key in config if key not in _FREE and config[key] != usual.get(key)]
        changed += ["learning_rate schedule"] * isinstance(config["learning_rate"], dict)
        if not changed:
            return {
                "client_optimizer": "nesterov" if config.get("nesterov") else name,
                "client_learning_rate": float(
                    np.format_float_positional(np.float32(config["learning_rate"]))
                ),
                "client_momentum": float(f"{config.get('beta_1', config.get('momentum', 0)):.6g}"),
            }
        odd = f" with its {changed[0]}"
    raise InputError(
        f"The model is compiled with {kind.__name__}{odd}, which clients can't run. Compile it "
        f"with SGD, Adam, RMSprop or Adagrad, set --client-optimizer, {_IGNORE}."
    )


def _configuration(model: tf.keras.Model) -> dict[str, Any]:
    # Keras warns of each lambda that it would have to save.
    with warnings.catch_warnings(action="ignore"):
        return model.get_compile_config() or {}
