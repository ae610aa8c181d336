"""Cheaper ways to compute what Keras's layers do. On a CPU, their own spend much on transposing."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tff_clientdp.learning.fast import recurrence
from tff_clientdp.learning.models import all_layers


def make_lean(model: tf.keras.Model) -> None:
    """Changes how the model's plain recurrent and normalising layers compute, but not what."""
    for layer in all_layers(model):
        if recurrence.suits(layer):
            call = functools.partial(recurrence.call, layer, layer.call)
        elif _normalises_last_axis(layer):
            call = functools.partial(_normalise, layer)
        else:
            continue
        vars(layer)["call"] = tf.autograph.experimental.do_not_convert(call)


def _normalises_last_axis(layer: Any) -> bool:
    if type(layer) is not tf.keras.layers.LayerNormalization or not layer.built:
        return False
    # Keras 2 counts its axes from the front once it is built, and only then fuses the last ones.
    is_last = tf.nest.flatten(layer.axis) == [-1] or getattr(layer, "_fused", False)
    is_usual = layer.scale and layer.center and not getattr(layer, "rms_scaling", False)
    return is_last and is_usual and len(layer.gamma.shape) == 1 and layer.compute_dtype == "float32"


def _normalise(layer: Any, inputs: tf.Tensor, **_: Any) -> tf.Tensor:
    centred = inputs - tf.reduce_mean(inputs, -1, keepdims=True)
    variance = tf.reduce_mean(centred * centred, -1, keepdims=True)
    return centred * tf.math.rsqrt(variance + layer.epsilon) * layer.gamma + layer.beta


def einsum_as_product(kind: str, inputs: Sequence[tf.Tensor], output: tf.Tensor) -> Any:
    """A `Rewrite`."""
    if kind != "Einsum" or len(inputs) != 2:
        return None
    *given, wanted = output.op.get_attr("equation").decode().replace("->", ",").split(",")
    letters = "".join([*given, wanted])
    # No ellipsis, no diagonal, and no axis that is summed on its own.
    if "." in letters or any(len(set(axes)) < len(axes) for axes in given):
        return None
    if any(letters.count(axis) < 2 for axis in letters) or not all([*given, wanted]):
        return None
    return _product(list(zip(given, inputs, strict=True)), wanted)


def _product(operands: list[tuple[str, tf.Tensor]], wanted: str) -> tf.Tensor:
    """Every tensor keeps its last axis last, so that moving the others copies whole rows."""
    if wanted[-1] not in operands[1][0]:
        operands.reverse()
    (left, _), (right, _) = operands
    shared = [axis for axis in wanted if axis in left and axis in right]
    summed = [axis for axis in left if axis not in wanted]
    lengths: dict[str, Any] = {}
    matrices, order, flips = [], list(shared), []
    for axes, tensor in operands:
        own = {a: tensor.shape[n] or tf.shape(tensor)[n] for n, a in enumerate(axes)}
        free = [axis for axis in wanted if axis in axes and axis not in shared]
        flips.append(axes[-1] in summed)
        groups = [free, summed] if flips[-1] else [summed, free]
        moved = _moved(tensor, axes, [*shared, *groups[0], *groups[1]])
        sizes = [math.prod(own[axis] for axis in group) for group in groups]
        matrices.append(tf.reshape(moved, [*(own[axis] for axis in shared), *sizes]))
        lengths, order = lengths | {axis: own[axis] for axis in free}, order + free
    product = tf.matmul(*matrices, transpose_a=not flips[0], transpose_b=flips[1])
    shape = [*tf.unstack(tf.shape(product)[: len(shared)], len(shared)), *lengths.values()]
    return _moved(tf.reshape(product, shape), order, wanted)


def _moved(tensor: tf.Tensor, axes: Sequence[str], order: Sequence[str]) -> tf.Tensor:
    return tensor if [*axes] == [*order] else tf.transpose(tensor, [*map(axes.index, order)])
