"""A user's model file. The run in own_file/ holds the hash of these bytes, so change none."""

import tensorflow as tf


def network():
    layers = tf.keras.layers
    random_base = layers.Dense(6, "tanh", trainable=False)
    body = [layers.Flatten(), random_base, layers.Dense(10, "softmax")]
    return tf.keras.Sequential([tf.keras.Input([8, 8, 1]), *body])
