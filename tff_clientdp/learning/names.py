"""Keras numbers its layers and metrics through a whole process, as in `dense_7`."""

import tensorflow as tf


def restart_names() -> None:
    """Keeps the next model's names from showing how many models were built before it."""
    getattr(tf.keras.backend, "reset_uids", tf.keras.backend.clear_session)()
