"""Chooses the executor of TensorFlow's that runs a graph fastest."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tff_clientdp.learning.runtime import graph, lightly_called


def on_one_core(function: Callable[..., Any], *specs: Any) -> Callable[..., Any]:
    """Traces `function`, and runs it in the caller's thread wherever that is safe and pays."""
    sequential = [] if tf.config.get_visible_devices("GPU") else ["SINGLE_THREADED_EXECUTOR"]
    # Loops are traced differently for each executor.
    for executor in (*sequential, "DEFAULT"):
        with tf.experimental.function_executor_type(executor):
            traced: Any = graph(function, *specs)
        definition = traced.graph.as_graph_def()
        inner = (node for each in definition.library.function for node in each.node_def)
        if all(map(_suits_sequence, (*definition.node, *inner))):
            break

    call = lightly_called(traced)

    def run(*tensors: Any) -> Any:
        with tf.experimental.function_executor_type(executor):
            return call(*tensors)

    return run


def _suits_sequence(node: Any) -> bool:
    """That executor deadlocks on most nested functions, and lacks oneDNN's convolutions."""
    calls = any(value.func.name or value.list.func for value in node.attr.values())
    is_compiled = "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b
    return "Conv" not in node.op and (not calls or is_compiled or node.op.endswith("While"))
