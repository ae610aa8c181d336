"""The standard normal draws from which a round's noise is made."""

import tensorflow as tf

from tff_clientdp.privacy.secret import Secret


def draws_for(secret: Secret, round_index: int, size: int) -> tf.Tensor:
    return standard_normal(tf.constant(secret.uniform(f"noise {round_index}", size)))


def philox_draws(key: tf.Tensor, round_index: tf.Tensor, size: int) -> tf.Tensor:
    """For TFF's runtime, which has no ChaCha. It takes one stream a round."""
    seed = tf.bitwise.bitwise_xor(key, tf.stack([tf.zeros([], tf.int64), round_index]))
    return standard_normal(
        tf.random.stateless_uniform([size], seed, dtype=tf.float64, alg="philox")
    )


def standard_normal(uniform: tf.Tensor) -> tf.Tensor:
    """Takes multiples of 2⁻⁵² in [0, 1)."""
    # TensorFlow's own normal sampler stops at 5.68σ, which alone can exceed δ. This reaches 8.2σ.
    return tf.math.ndtri(uniform + 2.0**-53)
