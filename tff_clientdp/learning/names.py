"""Keras numbers its layers and metrics through a whole process, as in `dense_7`."""

import contextlib
import sys
from collections.abc import Iterator

import tensorflow as tf


def restart_names() -> None:
    """Keeps the next model's names from showing how many models were built before it."""
    getattr(tf.keras.backend, "reset_uids", tf.keras.backend.clear_session)()


@contextlib.contextmanager
def names_kept() -> Iterator[None]:
    """Keeps the copies that an engine builds, as the clients' sizes need, out of later names.

    Keras 3 counts in each thread apart, and so needs nothing.
    """
    counts: dict = getattr(
        sys.modules.get("keras.src.backend"), "get_default_graph_uid_map", dict
    )()
    before = dict(counts)
    try:
        yield
    finally:
        counts.clear()
        counts.update(before)
