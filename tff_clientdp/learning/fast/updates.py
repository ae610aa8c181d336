"""The updates of several clients, which need not be formed in order to be clipped and summed."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from tff_clientdp.learning import mechanism

_ROUNDING = 2.0**-24  # of one float32 operation
# A bound is loose if its allowance for rounding is more than this share of the squared norm.
_MOST_SLACK = 2.0**-8


class Updates(NamedTuple):
    """Client c's update is `inputs[c]ᵀ · coefficients[c]`, if given, followed by `formed[c]`.

    Attributes:
        loose: The clients whose product has to be formed, since its factors nearly cancel.
    """

    norms: tf.Tensor
    formed: tf.Tensor
    inputs: tf.Tensor | None = None
    coefficients: tf.Tensor | None = None
    loose: tf.Tensor | None = None

    @classmethod
    def from_vectors(cls, formed: tf.Tensor) -> Updates:
        return cls(mechanism.update_norm(formed), formed)

    @classmethod
    def from_factors(
        cls, formed: tf.Tensor, inputs: tf.Tensor, gram: tf.Tensor, coefficients: tf.Tensor
    ) -> Updates:
        """Takes the norms from `gram`, which is `inputs · inputsᵀ`, never understating one."""
        squared, slack = _squared_norms(inputs, gram, coefficients)
        is_loose = ~(slack <= _MOST_SLACK * (squared + slack)) | ~tf.math.is_finite(squared)
        loose = tf.where(is_loose)
        exact = tf.map_fn(
            lambda client: mechanism.update_norm(_product(inputs, coefficients, client)),
            loose[:, 0],
            fn_output_signature=tf.float64,
            parallel_iterations=1,
        )
        squared = tf.tensor_scatter_nd_update(squared + slack, loose, tf.square(exact))
        norms = tf.sqrt(squared + tf.square(mechanism.update_norm(formed)))
        return cls(norms, formed, inputs, coefficients, is_loose)

    def clipped_sum(self, clip_norm: tf.Tensor) -> tf.Tensor:
        scales = mechanism.clip_scale(self.norms, clip_norm)
        # Below float32's normal range a scale could round far upwards.
        scales = tf.cast(tf.where(scales > 1e-37, scales, 0), tf.float32)
        formed = (scales[tf.newaxis] @ mechanism.finite_or_zero(self.formed, self.norms))[0]
        if self.loose is None:
            return formed
        inputs, coefficients, finite = self.inputs, self.coefficients, tf.math.is_finite(self.norms)
        # The inputs need no zeroing: a task holds only finite ones.
        shared = (finite & ~self.loose)[:, None, None]
        scaled = tf.where(shared, coefficients * scales[:, None, None], 0)
        kernel = tf.matmul(as_matrix(inputs), as_matrix(scaled), transpose_a=True)
        kernel = tf.foldl(
            lambda total, client: total + scales[client] * _product(inputs, coefficients, client),
            tf.where(finite & self.loose)[:, 0],
            tf.reshape(kernel, [inputs.shape[-1] * coefficients.shape[-1]]),
            parallel_iterations=1,
        )
        return tf.concat([kernel, formed], axis=0)

    def bytes(self) -> int:
        return sum(4 * part.shape.num_elements() for part in self[1:4] if part is not None)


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


def _product(inputs: tf.Tensor, coefficients: tf.Tensor, client: tf.Tensor) -> tf.Tensor:
    product = tf.matmul(inputs[client], coefficients[client], transpose_a=True)
    return tf.reshape(product, [inputs.shape[-1] * coefficients.shape[-1]])


def as_matrix(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tensor, [-1, tensor.shape[-1]])
