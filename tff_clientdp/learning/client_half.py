"""A clipping rule's client half, as a graph that can't remember a client."""

from typing import Any

import tensorflow as tf

from tff_clientdp.errors import InputError
from tff_clientdp.learning.runtime import graph
from tff_clientdp.privacy.clipping.rule import Clipping, Released

_XP = tf.experimental.numpy


class ClientHalf:
    """The rule's Python runs once, before any client is seen.

    How often a graph is traced depends on the clients' sizes, so a rule could otherwise count that.

    Attributes:
        statistics: How many the rule asks for.
    """

    def __init__(self, rule: Clipping, released: Released, layers: int) -> None:
        def propose(released: Released, norms: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            scales, statistics = rule.at_client(norms, released, _XP)
            scales = _XP.asarray(scales, tf.float64) * tf.ones([layers], tf.float64)
            statistics = tf.reshape(_XP.asarray(statistics, tf.float64), [-1])
            return tf.ensure_shape(scales, [layers]), statistics

        specs = Released(*(tf.TensorSpec(value.shape, value.dtype) for value in released))
        traced: Any = graph(propose, specs, tf.TensorSpec([layers], tf.float64))
        self._definition = traced.graph.as_graph_def()
        self._refuse_state(traced.graph)
        self._inputs, self._outputs = (
            [t.name for t in ts] for ts in (traced.inputs, traced.outputs)
        )
        self._constants = [tensor.numpy() for tensor in traced.captured_inputs]
        self.statistics: int = traced.output_shapes[1].num_elements()

    def __call__(self, released: Released, norms: tf.Tensor) -> list[tf.Tensor]:
        """Returns one client's scales and statistics, as the rule proposes them."""
        if tf.executing_eagerly():
            return graph(lambda: self(released, norms))()
        given = map(tf.identity, [*released, norms, *self._constants])
        inputs = dict(zip(self._inputs, given, strict=True))
        return tf.graph_util.import_graph_def(self._definition, inputs, self._outputs)

    def _refuse_state(self, traced: tf.Graph) -> None:
        functions = self._definition.library.function
        nodes = [*self._definition.node, *(node for each in functions for node in each.node_def)]
        stateful = [op.type for op in traced.get_operations() if op.op_def.is_stateful]
        if found := stateful + [node.op for node in nodes if "PyFunc" in node.op]:
            raise InputError(
                f"The clipping rule's at_client runs {found[0]}, which could carry one client's "
                "norms to another. Compute only from its arguments, with xp."
            )
