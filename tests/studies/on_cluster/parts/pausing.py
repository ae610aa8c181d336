"""A module beside the user's script. Its layer holds up a node, so that it is lost in mid-round."""

import time
from pathlib import Path

import numpy as np
import tensorflow as tf


def pause(_):
    while Path("armed").exists():
        Path("paused").touch()
        time.sleep(0.05)
    return np.float32(0)


class Pausing(tf.keras.layers.Dense):
    def call(self, inputs, training=False):
        zero = tf.numpy_function(pause, [inputs], tf.float32, stateful=False) if training else 0.0
        return super().call(inputs + tf.reshape(zero, []))
