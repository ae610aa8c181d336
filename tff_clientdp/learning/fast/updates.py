"""The updates of several clients, which need not be formed in order to be clipped and summed."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from tff_clientdp.learning import mechanism


class Updates(NamedTuple):
    """Client c's update is `inputs[c]ᵀ · coefficients[c]`, if given, followed by `formed[c]`."""

    norms: tf.Tensor
    formed: tf.Tensor
    inputs: tf.Tensor | None = None
    coefficients: tf.Tensor | None = None

    @classmethod
    def from_vectors(cls, formed: tf.Tensor) -> Updates:
        return cls(mechanism.update_norm(formed), formed)

    @classmethod
    def from_factors(
        cls, formed: tf.Tensor, inputs: tf.Tensor, gram: tf.Tensor, coefficients: tf.Tensor
    ) -> Updates:
        """Takes the norms from `gram`, which is `inputs · inputsᵀ`, never understating one."""
        terms = tf.cast((gram @ coefficients) * coefficients, tf.float64)
        # Where examples cancel, rounding could hide part of a norm. The error scales with the
        # norm that they would have if none did, so a share of that is added. The small constant
        # stands in for squares that vanish in float32.
        input_norms = tf.sqrt(tf.cast(tf.linalg.diag_part(gram), tf.float64) + 1e-25)
        uncancelled = tf.reduce_sum(input_norms * mechanism.update_norm(coefficients), axis=-1)
        squared = tf.abs(tf.reduce_sum(terms, axis=[1, 2])) + 1e-6 * tf.square(uncancelled)
        norms = tf.sqrt(squared + tf.square(mechanism.update_norm(formed)))
        return cls(norms, formed, inputs, coefficients)

    def clipped_sum(self, clip_norm: tf.Tensor) -> tf.Tensor:
        scales = mechanism.clip_scale(self.norms, clip_norm)
        # Below float32's normal range a scale could round far upwards.
        scales = tf.cast(tf.where(scales > 1e-37, scales, 0), tf.float32)
        formed = (scales[tf.newaxis] @ mechanism.finite_or_zero(self.formed, self.norms))[0]
        if self.inputs is None:
            return formed
        # The inputs need no zeroing: `FederatedData` holds only finite ones.
        scaled = mechanism.finite_or_zero(self.coefficients, self.norms) * scales[:, None, None]
        kernel = tf.matmul(as_matrix(self.inputs), as_matrix(scaled), transpose_a=True)
        return tf.concat([tf.reshape(kernel, [-1]), formed], axis=0)

    def bytes(self) -> int:
        return sum(4 * part.shape.num_elements() for part in self[1:] if part is not None)


def as_matrix(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tensor, [-1, tensor.shape[-1]])
