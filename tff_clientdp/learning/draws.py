"""The standard normal draws from which a round's noise is made."""

import tensorflow as tf

from tff_clientdp.privacy.secret import Secret


def draws_for(secret: Secret, round_index: int, size: int) -> tf.Tensor:
    if secret.seeded:
        return philox_draws(
            tf.constant(secret.noise_key()), tf.constant(round_index, tf.int64), size
        )
    return standard_normal(tf.constant(secret.uniform(f"noise {round_index}", size)))


def philox_draws(key: tf.Tensor, round_index: tf.Tensor, size: int) -> tf.Tensor:
    """Takes one stream a round, of which each number is used once."""
    seed = tf.bitwise.bitwise_xor(key, tf.stack([tf.zeros([], tf.int64), round_index]))
    return standard_normal(
        tf.random.stateless_uniform([size], seed, dtype=tf.float64, alg="philox")
    )


def standard_normal(uniform: tf.Tensor) -> tf.Tensor:
    """Takes multiples of 2⁻⁵² in [0, 1)."""
    # TensorFlow's own normal sampler stops at 5.68σ, which alone can exceed δ. This reaches 8.2σ.
    return tf.math.ndtri(uniform + 2.0**-53)
