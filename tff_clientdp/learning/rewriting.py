"""Swaps operations for others while a graph is traced."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_callbacks

# From an operation's kind, inputs and first output, to what stands in for that output, if anything.
Rewrite = Callable[[str, Sequence[tf.Tensor], tf.Tensor], tf.Tensor | None]


@contextlib.contextmanager
def rewriting(*rewrites: Rewrite) -> Iterator[None]:
    """Applies to this thread. Don't nest it: TensorFlow would drop the outer block's results."""

    def swap(kind: str, inputs: Any, _: Any, outputs: Any, *more: Any, **where: Any) -> Any:
        # Outside a function, the operation is a new weight's initialiser.
        for rewrite in rewrites if outputs and tf.inside_function() else ():
            if (other := rewrite(kind, inputs, outputs[0])) is not None:
                other.set_shape(outputs[0].shape)
                return [other]
        return None

    op_callbacks.add_op_callback(swap)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(swap)
