"""What a model's `compile` call asks for: its loss, its metrics, its optimiser and its labels."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tff_clientdp.data.population import FederatedData
from tff_clientdp.errors import InputError
from tff_clientdp.tables.cells import read_number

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
        padding: A negative label that Keras's own losses would take for a target.
    """

    losses: tuple[Any, ...]
    weights: tuple[float, ...]
    padding: int | None

    def __call__(self, pairs: Sequence[Sequence[tf.Tensor]], example_weights: Any) -> tf.Tensor:
        """Takes each output's labels and values, as `as_in_keras` gives them."""
        totals = [
            weight
            * tf.cast(tf.reduce_sum(loss(*pair, by_step(example_weights, pair[1]))), tf.float32)
            for loss, weight, pair in zip(self.losses, self.weights, pairs, strict=True)
            if loss is not None
        ]
        return tf.add_n(totals)

    def as_in_keras(self, labels: tf.Tensor, outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Gives the labels the outputs' rank, and turns their padding into the outputs' mask."""
        labels = tf.convert_to_tensor(labels)
        if self.padding is not None and len(outputs.shape) > 2:
            real = tf.not_equal(labels, self.padding)
            labels = tf.where(real, labels, tf.zeros_like(labels))
            real = tf.reduce_any(real, -1) if len(real.shape) == len(outputs.shape) else real
            mask = getattr(outputs, "_keras_mask", None)
            outputs._keras_mask = real if mask is None else real & mask
        if len(labels.shape) < len(outputs.shape) and outputs.shape[-1] == 1:
            labels = tf.cast(labels, outputs.dtype)[..., tf.newaxis]
        return labels, outputs

    def is_one_of(self, pattern: str) -> bool:
        """Whether the first output's loss is one of Keras's own whose name has this pattern."""
        loss = self.losses[0]
        name = loss.name if isinstance(loss, _Function) else type(loss).__name__
        return _is_keras_loss(loss) and bool(re.search(pattern, name, re.I))


def by_step(weights: Any, outputs: tf.Tensor) -> Any:
    """Keras 3 can't join one weight for each example to a mask for each step."""
    is_masked = weights is not None and getattr(outputs, "_keras_mask", None) is not None
    return (
        weights[:, None] if is_masked and len(weights.shape) < len(outputs.shape) - 1 else weights
    )


class _Function(tf.keras.losses.Loss):
    """Keras then applies any mask that the output carries."""

    def __init__(self, function: Any) -> None:
        super().__init__(name=getattr(function, "__name__", "loss").strip("<>"))
        self.call = function


def _is_keras_loss(loss: Any) -> bool:
    made = loss.call if isinstance(loss, _Function) else type(loss)
    return getattr(made, "__module__", "").partition(".")[0] in ("keras", "tf_keras")


def own_loss(model: tf.keras.Model, outputs: Any, padding: int | None) -> OwnLoss | None:
    """Returns an `OwnLoss`, or None if the model wasn't compiled with one."""
    for method in ("train_step", "compute_loss"):
        if getattr(type(model), method).__module__.partition(".")[0] not in ("keras", "tf_keras"):
            raise InputError(
                f"The model has its own {method}, which can't run here, since each client's steps "
                f"must stay apart. Move its loss into compile or add_loss, {_IGNORE}."
            )
    if not (given := getattr(model, "loss", None)):
        if getattr(model, "optimizer", None) is not None and model.losses:
            raise InputError(
                "The model is compiled without a loss, so Keras would train it on its add_loss "
                f"terms alone. If you mean that, compile it with a loss that returns 0, {_IGNORE}."
            )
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
    losses = [x if isinstance(x, tf.keras.losses.Loss | None) else _Function(x) for x in losses]
    # A loss of the user's own, or one that ignores a class, sees to the padding itself.
    is_blind = all(
        _is_keras_loss(each) and each.get_config().get("ignore_class") is None
        for each in losses
        if each is not None
    )
    weights = for_each_output(_configuration(model).get("loss_weights"), 1)
    masked = padding if is_blind and (padding or 0) < 0 else None
    return OwnLoss(tuple(losses), tuple(map(float, weights)), masked)


def with_labels_as_given(data: FederatedData, own: OwnLoss, probes: np.ndarray) -> FederatedData:
    """Classes are numbered from 0, but a compiled loss expects the numbers that the user gave.

    They keep their places only where the output has one unit for each, or one for two classes.
    """
    values = np.array([read_number(name, ".") for name in data.classes or ()])
    if not len(values) or not np.isfinite(values).all():
        return data
    width = probes.shape[1] if probes.ndim == 2 else 0
    if width > 1 and np.isin(values, np.arange(width)).all():
        return data if np.array_equal(values, np.arange(width)) else data.renumbered(values, width)
    if (width, len(values)) == (1, 2):
        is_flag = values.tolist() == [0, 1] and not own.is_one_of("error|huber|cosh|poisson")
        if is_flag or is_squashed(probes) or own.is_one_of("binary|hinge"):
            return data
    return data if width == len(values) else data.as_regression(values)


def is_squashed(probes: np.ndarray) -> bool:
    return bool(((probes >= 0) & (probes <= 1)).all())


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
        # Its ε stands outside the root, where today's has it inside.
        changed += ["legacy rule"] * (name == "rmsprop" and "legacy" in kind.__module__)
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
