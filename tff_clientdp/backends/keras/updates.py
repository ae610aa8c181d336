"""The updates of several clients, which need not be formed in order to be clipped and summed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tff_clientdp.privacy.mechanisms.gaussian import norm

_ROUNDING = 2.0**-24  # of one float32 operation
# A bound is loose if its allowance for rounding is more than this share of the squared norm.
_MOST_SLACK = 2.0**-8


class Factors(NamedTuple):
    """Client c's kernel is `inputs[c]ᵀ · coefficients[c]`.

    Attributes:
        loose: The clients whose product has to be formed, since its factors nearly cancel.
    """

    inputs: tf.Tensor
    coefficients: tf.Tensor
    loose: tf.Tensor

    def of_client(self, client: tf.Tensor) -> tf.Tensor:
        product = tf.matmul(self.inputs[client], self.coefficients[client], transpose_a=True)
        return tf.reshape(product, [self._size])

    def scaled_sum(self, scales: tf.Tensor, finite: tf.Tensor) -> tf.Tensor:
        # The inputs need no zeroing: a task holds only finite ones.
        scaled = self.coefficients * scales[:, None, None]
        scaled = tf.where((finite & ~self.loose)[:, None, None], scaled, 0)
        # With the longer side last, the product is a third faster.
        shared = tf.transpose(tf.matmul(as_matrix(scaled), as_matrix(self.inputs), True))
        return tf.foldl(
            lambda total, client: total + scales[client] * self.of_client(client),
            tf.where(finite & self.loose)[:, 0],
            tf.reshape(shared, [self._size]),
            parallel_iterations=1,
        )

    @property
    def _size(self) -> int:
        return self.inputs.shape[-1] * self.coefficients.shape[-1]


class Formed(NamedTuple):
    """Client c's layer is `rows[c]`."""

    rows: tf.Tensor

    @classmethod
    def of(cls, layers: tf.Tensor) -> Formed:
        return cls(tf.reshape(layers, [tf.shape(layers)[0], layers.shape[1:].num_elements()]))

    def norms(self, clients: tf.Tensor) -> tf.Tensor:
        return norm(self.rows)

    def scaled_sum(self, scales: tf.Tensor, finite: tf.Tensor) -> tf.Tensor:
        return (scales[None] @ tf.where(finite[:, None], self.rows, 0))[0]

    def of_client(self, client: tf.Tensor) -> tf.Tensor:
        return self.rows[client]


class TouchedRows(NamedTuple):
    """A table of `length` rows, of which `owners[i]` moved row `places[i]` by `values[i]`.

    No client lists a row twice, so its squares add up to its squared norm.
    """

    owners: tf.Tensor
    places: tf.Tensor
    values: tf.Tensor
    length: tf.Tensor

    def norms(self, clients: tf.Tensor) -> tf.Tensor:
        squares = tf.square(norm(self.values))
        return tf.sqrt(tf.math.unsorted_segment_sum(squares, self.owners, clients))

    def scaled_sum(self, scales: tf.Tensor, finite: tf.Tensor) -> tf.Tensor:
        scales, finite = (tf.gather(each, self.owners)[:, None] for each in (scales, finite))
        scaled = tf.where(finite, scales * self.values, 0)
        return tf.reshape(tf.math.unsorted_segment_sum(scaled, self.places, self.length), [-1])

    def of_client(self, client: tf.Tensor) -> tf.Tensor:
        places = tf.where(self.owners == client, self.places, -1)
        return tf.reshape(tf.math.unsorted_segment_sum(self.values, places, self.length), [-1])


class Updates(NamedTuple):
    """Some clients' updates, layer by layer.

    Attributes:
        norms: Client × layer. None is below the true norm.
    """

    norms: tf.Tensor
    layers: tuple[Factors | Formed | TouchedRows, ...]

    @classmethod
    def of(cls, layers: Iterable[Formed | TouchedRows], clients: tf.Tensor) -> Updates:
        layers = tuple(layers)
        return cls(tf.stack([layer.norms(clients) for layer in layers], axis=1), layers)

    @classmethod
    def from_layers(cls, layers: Sequence[tf.Tensor]) -> Updates:
        return cls.of(map(Formed.of, layers), tf.shape(layers[0])[0])

    @classmethod
    def from_factors(
        cls, inputs: tf.Tensor, gram: tf.Tensor, coefficients: tf.Tensor, rest: Sequence[tf.Tensor]
    ) -> Updates:
        """Takes the first layer's norms from `gram`, which is `inputs · inputsᵀ`."""
        squared, slack = _squared_norms(inputs, gram, coefficients)
        is_tight = (slack <= _MOST_SLACK * (squared + slack)) & tf.math.is_finite(squared)
        factors, loose = Factors(inputs, coefficients, ~is_tight), tf.where(~is_tight)
        exact = tf.map_fn(
            lambda client: norm(factors.of_client(client)),
            loose[:, 0],
            fn_output_signature=tf.float64,
            parallel_iterations=1,
        )
        first = tf.tensor_scatter_nd_update(tf.sqrt(squared + slack), loose, exact)
        formed = tuple(map(Formed.of, rest))
        norms = [first, *(norm(layer.rows) for layer in formed)]
        return cls(tf.stack(norms, axis=1), (factors, *formed))

    def scaled_sum(self, scales: tf.Tensor) -> tf.Tensor:
        """Returns one vector. `scales` are client × layer. What isn't finite counts as zero."""
        finite = tf.math.is_finite(norm(self.norms))
        by_layer = tf.unstack(tf.cast(scales, tf.float32), len(self.layers), axis=1)
        pairs = zip(self.layers, by_layer, strict=True)
        return tf.concat([layer.scaled_sum(scale, finite) for layer, scale in pairs], axis=0)

    def scaled(self, client: tf.Tensor, scales: tf.Tensor) -> tf.Tensor:
        """Forms one client's scaled update, as one vector."""
        by_layer = tf.unstack(tf.cast(scales[client], tf.float32), len(self.layers))
        layers = (layer.of_client(client) for layer in self.layers)
        return tf.concat(list(map(tf.math.multiply_no_nan, layers, by_layer)), axis=0)

    def spec(self) -> Updates:
        def for_any_chunk(part: tf.Tensor) -> tf.TensorSpec:
            shape = [None] * part.ndim
            return tf.TensorSpec(
                [*shape[1:], part.shape[-1]] if part.ndim > 1 else shape, part.dtype
            )

        return tf.nest.map_structure(for_any_chunk, self)

    def bytes(self) -> int:
        return sum(part.dtype.size * part.shape.num_elements() for part in tf.nest.flatten(self))


def _squared_norms(
    inputs: tf.Tensor, gram: tf.Tensor, coefficients: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each ‖XᵀA‖² = Σ Gᵢⱼ aᵢ·aⱼ, and the most that float32 rounding can have hidden of it.

    In any order of summation, a product of d values errs by at most γ‖xᵢ‖‖xⱼ‖, with
    γ = du / (1 − du) (Higham, 2002, section 3.1). So the total errs by at most γS², where
    S = Σ‖xᵢ‖‖aᵢ‖. Summing a client's n rows at the end adds up to 2nu·S². Only a slack with
    du < 2⁻⁸ is ever used, so 2% more covers the denominators, and the float64 work here.
    """
    gram, coefficients = tf.cast(gram, tf.float64), tf.cast(coefficients, tf.float64)
    products = tf.matmul(coefficients, coefficients, transpose_b=True)
    # The small constant stands in for products that vanish in float32.
    sizes = tf.sqrt((tf.linalg.diag_part(gram) + 1e-25) * tf.linalg.diag_part(products))
    operations = inputs.shape[-1] + 2 * tf.cast(tf.shape(gram)[-1], tf.float64)
    slack = 1.02 * operations * _ROUNDING * tf.square(tf.reduce_sum(sizes, axis=-1))
    return tf.reduce_sum(gram * products, axis=[1, 2]), slack


def as_matrix(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tensor, [-1, tensor.shape[-1]])
