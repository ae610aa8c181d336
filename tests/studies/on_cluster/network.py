"""A model and a clipping rule that are given as FILE.py:NAME."""

import tensorflow as tf

import tff_clientdp as cdp


def build(input_shape, outputs):
    from parts.pausing import Pausing

    return tf.keras.Sequential([tf.keras.Input(input_shape), Pausing(outputs)])


class Halving(cdp.ClippingRule):
    def at_client(self, norms, released, xp):
        return 0.5, 0.0
