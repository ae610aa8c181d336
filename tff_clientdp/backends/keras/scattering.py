"""Fixed wavelet features, under which a linear layer learns well from few noisy updates.

This is a scattering transform (Bruna and Mallat, 2013) that keeps each wavelet's sign, where the
original takes a modulus. An image's features depend on that image alone, so they cost no privacy.
The two dozen constants were tuned on MNIST's training images, which are taken as public for that.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tff_clientdp.errors import InputError

_INPUT_SIDE = 28
_SIDE = 24  # of the straightened image
_SPAN = 2.2  # standard deviations of ink from its centre to its border
_ANGLES = 6  # in half a turn
_FIRST_CELLS = 6  # a side, for the first order
_SECOND_CELLS = 4
_SECOND_MAPS = 66
_FLOOR = 1e-3  # responses below this count as background


@dataclass(frozen=True)
class _Design:
    edge: tuple[float, float]  # the wavelet's width across the line and along it, in pixels
    ridge: tuple[float, float]
    ridge_frequency: float
    edge_weight: float
    power: float  # compresses the pooled responses
    pooling: float  # the window's width, in cells
    angle_contrast: float  # the share of the neighbouring angles that is taken away


_FINE = _Design((0.85, 0.8), (1.1, 1.85), 1.2, 1.6, power=0.1, pooling=0.75, angle_contrast=0.6)
_COARSE = _Design((0.45, 0.3), (3.4, 1.45), 1.0, 3.0, power=0.25, pooling=0.9, angle_contrast=-0.5)


@tf.keras.utils.register_keras_serializable(package="tff_clientdp")
class Scattering(tf.keras.layers.Layer):
    """Turns H×W×C images with values in [0, 1] into flat features of norm 1. It has no weights.

    There are 1,920 features, or 864 smoother ones with `coarse`, which bear heavy noise better.
    An image with several channels gets 36 more for each, which hold its colours. A blank image
    gives zeros.

    >>> Scattering()(np.ones((2, 8, 8, 1), np.float32)).shape.as_list()
    [2, 1920]
    """

    def __init__(self, coarse: bool = False, **kwargs: Any) -> None:
        # Keras passes its own arguments, which differ by version, when it loads a model.
        super().__init__(**kwargs)
        self.coarse = coarse

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "coarse": self.coarse}

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, int]:
        if len(input_shape) != 4 or input_shape[-1] is None:
            raise InputError(
                "The scatter model needs images of shape height × width × channels, not examples "
                f"of shape {tuple(input_shape[1:])}. Reshape them, or choose another model."
            )
        colours = input_shape[-1] if input_shape[-1] > 1 else 0
        second_order = 0 if self.coarse else _SECOND_MAPS * _SECOND_CELLS**2
        return input_shape[0], (4 * _ANGLES + colours) * _FIRST_CELLS**2 + second_order

    def call(self, images: tf.Tensor) -> tf.Tensor:
        shape = self.compute_output_shape(images.shape)
        images = _straighten(tf.cast(images, tf.float32))
        grey = tf.reduce_mean(images, axis=-1, keepdims=True)
        features = _shape_features(grey, self.coarse)
        if images.shape[-1] > 1:
            colours = _flatten(_pool(images - grey, _FIRST_CELLS, 0.5))
            features = tf.concat([features, 0.5 * _unit(colours, floor=0.1)], axis=1)
        return tf.ensure_shape(_unit(features), shape)


def _straighten(images: tf.Tensor) -> tf.Tensor:
    """Centres, deskews and rescales each image by the moments of its brightness."""
    channels = images.shape[-1]
    if tuple(images.shape[1:3]) != (_INPUT_SIDE, _INPUT_SIDE):
        images = tf.image.resize(images, (_INPUT_SIDE, _INPUT_SIDE), antialias=True)
    mass = _flatten(tf.reduce_mean(tf.abs(images), axis=-1)) + 1e-9
    y, x = np.indices((_INPUT_SIDE, _INPUT_SIDE), np.float32).reshape(2, -1)
    moments = tf.matmul(mass, np.stack([x, y, x * x, y * y, x * y], axis=1))
    mean_x, mean_y, xx, yy, xy = tf.unstack(moments / tf.reduce_sum(mass, 1, keepdims=True), axis=1)
    # A pixel's own spread keeps a single dot or line from dividing by zero.
    variance_y = yy - mean_y**2 + 1 / 12
    slant = (xy - mean_x * mean_y) / variance_y
    variance_x = xx - mean_x**2 + 1 / 12 - slant**2 * variance_y
    step_y = 2 * _SPAN / _SIDE * tf.sqrt(variance_y)
    # Width is evened out only half way, since it tells a 1 from a 0.
    step_x = step_y * (variance_x / variance_y) ** 0.25
    middle, shear, zero = (_SIDE - 1) / 2, slant * step_y, tf.zeros_like(slant)
    left, top = mean_x - middle * (step_x + shear), mean_y - middle * step_y
    straight = tf.raw_ops.ImageProjectiveTransformV3(
        images=images,
        transforms=tf.stack([step_x, shear, left, zero, step_y, top, zero, zero], axis=1),
        output_shape=(_SIDE, _SIDE),
        fill_value=0.0,
        interpolation="BILINEAR",
    )
    return tf.ensure_shape(straight, (None, _SIDE, _SIDE, channels))


def _shape_features(images: tf.Tensor, coarse: bool) -> tf.Tensor:
    """Scatters the images, and projects out what they share with any blob or ring.

    What all images have in common would otherwise use up most of a client's clip norm, and
    subtracting the data's own mean would cost privacy.
    """
    rings = _rings()
    features = _scatter(tf.concat([rings, images], axis=0), coarse)
    common, _ = tf.linalg.qr(tf.transpose(features[: len(rings)]))
    features = features[len(rings) :]
    return _unit(features - tf.matmul(features @ common, common, transpose_b=True))


def _scatter(images: tf.Tensor, coarse: bool) -> tf.Tensor:
    design = _COARSE if coarse else _FINE
    edge_filters = _wavelets(*_axes(3, _ANGLES), design.edge, 0.8, np.sin)
    ridge_filters = _wavelets(*_axes(4, _ANGLES), design.ridge, design.ridge_frequency, np.cos)
    edges = _first_order(images, edge_filters)
    ridges, valleys = tf.split(_first_order(images, ridge_filters), 2, axis=-1)
    blocks = [
        weight * _block(maps, _FIRST_CELLS, design.pooling, design.power, design.angle_contrast)
        for weight, maps in ((design.edge_weight, edges), (1.55, ridges), (1.3, valleys))
    ]
    if not coarse:
        blocks += [
            weight * _block(maps, _SECOND_CELLS, 0.55, 0.35, design.angle_contrast)
            for weight, parents in ((1.3, edges), (0.9, ridges))
            for maps in _second_order(parents)
        ]
    return _unit(tf.concat(blocks, axis=1))


def _first_order(images: tf.Tensor, filters: np.ndarray) -> tf.Tensor:
    """Returns, at half size, how far each angle and sign stands out from the rest at a pixel."""
    maps = _both_signs(tf.nn.conv2d(images, filters[:, :, None], 1, "SAME"))
    maps = tf.nn.relu(maps - 1.75 * tf.reduce_mean(maps, axis=-1, keepdims=True))
    return _compress(tf.nn.avg_pool2d(maps, 2, 2, "VALID"), 0.6)


def _second_order(maps: tf.Tensor) -> list[tf.Tensor]:
    """Filters over space and angle together, to find where lines bend, are short or are thin."""
    angles = maps.shape[-1]
    across, along = _axes(2, angles)
    turn = 2 * np.pi / angles * np.subtract.outer(np.arange(angles), np.arange(angles))
    near = np.exp(angles**2 / 21 * (np.cos(turn) - 1))

    def respond(in_space: np.ndarray, in_angle: np.ndarray) -> tf.Tensor:
        filters = in_space[:, :, None] * in_angle / np.abs(in_angle).sum(axis=0)
        return tf.nn.conv2d(maps, filters.astype(np.float32), 1, "SAME")

    widths = (1.4, 1.1)
    bends = respond(_wavelets(along, across, widths, 0.6, np.sin), near * np.sin(turn))
    short = respond(_wavelets(along, across, widths, 1.2, np.cos), near)
    if angles == _ANGLES:  # ridges, which are thin by definition
        return [_both_signs(bends), tf.nn.relu(short)]
    thin = respond(_wavelets(across, along, widths, 1.2, np.cos), near)
    return [_both_signs(bends), tf.nn.relu(short), tf.nn.relu(thin)]


def _block(
    maps: tf.Tensor, cells: int, pooling: float, power: float, angle_contrast: float
) -> tf.Tensor:
    """Pools and compresses maps, then roughly whitens them by taking away local averages."""
    count = maps.shape[-1]
    turn = np.roll(np.eye(min(count, 2 * _ANGLES)), 1, axis=0)
    neighbours = np.kron(np.eye(count // len(turn)), (turn + turn.T) / 2)
    over_angles = (np.eye(count) - 0.85 / count) @ (np.eye(count) - angle_contrast * neighbours)
    same = np.eye(cells**2)
    over_space = (same - 0.92 / cells**2) @ (same - 0.85 * _windows(cells, cells, 1.0))
    pooled = _compress(_pool(maps, cells, pooling), power)
    pooled = tf.tensordot(pooled, over_angles.astype(np.float32), [[1], [0]])
    return _unit(_flatten(tf.tensordot(pooled, over_space.astype(np.float32), [[1], [0]])))


def _pool(maps: tf.Tensor, cells: int, width: float) -> tf.Tensor:
    """Averages square maps around a grid of cells, giving shape (images, maps, cells²)."""
    side, count = maps.shape[-2:]
    windows = _windows(side, cells, width).astype(np.float32)
    return tf.tensordot(tf.reshape(maps, (-1, side**2, count)), windows, [[1], [0]])


def _windows(side: int, cells: int, width: float) -> np.ndarray:
    """Returns Gaussian weights that sum to 1 for each cell, with shape (side², cells²)."""
    distance = np.subtract.outer((np.arange(side) + 0.5) * cells / side, np.arange(cells) + 0.5)
    weights = np.exp(-0.5 * (distance / width) ** 2)
    weights /= weights.sum(axis=0)
    return np.kron(weights, weights)


def _axes(radius: int, angles: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns a filter's coordinates across a line and along it, with one line for each angle."""
    y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1][..., None]
    angle = np.arange(angles) * np.pi / _ANGLES
    return x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)


def _wavelets(
    u: np.ndarray, v: np.ndarray, widths: tuple[float, float], frequency: float, wave: np.ufunc
) -> np.ndarray:
    """Returns the odd or even part of Morlet wavelets that oscillate along `u`."""
    envelope = np.exp(-0.5 * ((u / widths[0]) ** 2 + (v / widths[1]) ** 2))
    carrier = wave(frequency * u)
    filters = envelope * (carrier - np.average(carrier, axis=(0, 1), weights=envelope))
    return (filters / np.abs(filters).sum(axis=(0, 1))).astype(np.float32)


def _rings() -> np.ndarray:
    """Draws soft upright ellipses of four sizes and two widths."""
    y, x = (np.indices((_SIDE, _SIDE, 1))[:2] + 0.5) * 2 / _SIDE - 1
    distances = [
        np.hypot(y, x / width) - radius for width in (0.85, 0.55) for radius in (0, 0.25, 0.5, 0.75)
    ]
    return np.exp(-0.5 * (np.array(distances, np.float32) / 0.25) ** 2)


def _both_signs(maps: tf.Tensor) -> tf.Tensor:
    return tf.nn.relu(tf.concat([maps, -maps], axis=-1))


def _compress(values: tf.Tensor, power: float) -> tf.Tensor:
    """Returns a root that is exactly zero at zero, and has a finite slope there."""
    return _FLOOR**power * (tf.exp(power * tf.math.log(1 + values / _FLOOR)) - 1)


def _flatten(values: tf.Tensor) -> tf.Tensor:
    return tf.reshape(values, (-1, values.shape[1:].num_elements()))


def _unit(rows: tf.Tensor, floor: float = 1e-4) -> tf.Tensor:
    return tf.math.l2_normalize(rows, axis=1, epsilon=floor**2)
