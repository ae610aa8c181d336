"""Refuses models through which one client could reach another's update, or the outside."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from tff_clientdp.errors import InputError
from tff_clientdp.learning import randomness
from tff_clientdp.learning.models import all_layers
from tff_clientdp.learning.randomness import ClientStream
from tff_clientdp.learning.runtime import graph
from tff_clientdp.learning.task import Traits
from tff_clientdp.learning.vectors import digest

BatchLoss = Callable[[tf.keras.Model], tf.Tensor]

# TensorFlow marks these as stateful, though none carries anything from one call to the next.
_HARMLESS = (
    *("ReadVariableOp", "ResourceGather", "VariableShape", "VarIsInitializedOp", "LookupTableFind"),
    *("LookupTableSize", "StatefulPartitionedCall", "While", "If", "Case", "TensorArray"),
    *("Assert", "CheckNumerics", "Print", "CudnnRNN"),
)
_WRITES = ("Assign", "ResourceScatter", "ResourceStridedSliceAssign")
_LARGE_TABLE = 2**14


class _Operation(NamedTuple):
    scope: str  # the name of the outermost operation that holds it, which tells the layer
    node: Any
    is_read: bool


def refuse_leaky_layers(model: tf.keras.Model, examples: Any = None) -> None:
    """Refuses layers that remember clients' data outside the clipped, noised weights.

    Running on `examples` shows whether a trainable batch normalisation really does.
    """
    normalising = [
        x for x in all_layers(model) if isinstance(x, tf.keras.layers.BatchNormalization)
    ]
    before = {id(layer): digest(layer.get_weights()) for layer in normalising}
    if normalising and examples is not None:
        model(examples, training=True)
    for layer in all_layers(model):
        if id(layer) in before and (
            layer.trainable
            if examples is None
            else before[id(layer)] != digest(layer.get_weights())
        ):
            remedy = (
                "Use GroupNormalization or LayerNormalization, set trainable=False, or call its "
                "model with training=False."
            )
        elif isinstance(layer, tf.keras.layers.RNN) and layer.stateful:
            remedy = "Set stateful=False."
        else:
            continue
        raise InputError(
            f"{_named(layer)} keeps state from clients' examples that is neither clipped nor "
            f"noised. {remedy}"
        )


class TracedStep:
    """A training step's graph, to be inspected. `loss` gives a model's loss on unprotected data."""

    def __init__(self, model: tf.keras.Model, loss: BatchLoss) -> None:
        self._model, self._stream = model, ClientStream(model)

        def step() -> tuple[tf.Tensor, Any]:
            self._stream.start(tf.zeros([2], tf.int64))
            with tf.GradientTape() as tape, self._stream.capturing():
                value = loss(model)
            return value, tape.gradient(value, model.trainable_weights)

        self._step: Any = graph(step, users_code=True)
        definition = self._step.graph.as_graph_def()
        library = {each.signature.name: each for each in definition.library.function}
        self._operations = list(_operations(definition.node, [], library))
        kinds = {node.op for _, node, _ in self._operations if randomness.SCOPE not in node.name}
        writes = any(kind.startswith(_WRITES) for kind in kinds)
        slopes = enumerate(
            zip(self._step.structured_outputs[1], model.trainable_weights, strict=True)
        )
        self.traits = Traits(
            is_random=self._stream.used,
            writes_variables=writes,
            tables=tuple(
                number
                for number, (slope, weight) in slopes
                if isinstance(slope, tf.IndexedSlices) and len(weight.shape) == 2
                # A write could change rows that are never put back.
                if np.prod(weight.shape) >= _LARGE_TABLE and not writes
            ),
        )

    def refuse_shared_state(self) -> None:
        """Refuses operations with a state that isn't set anew for each client."""
        own = {id(each.handle) for each in (*self._model.variables, self._stream.position)}
        others = [each for each in self._variables_read() if id(each.handle) not in own]
        if any(randomness.SCOPE in each.name for each in others):
            raise InputError(
                "The model draws random numbers in a tf.function that all its copies share, so "
                "one client could change another's draws. Remove that decorator."
            )
        for scope, node, is_read in self._operations:
            if node.op.startswith(_WRITES):
                if others and randomness.SCOPE not in node.name:
                    raise InputError(
                        f"{self._layer_at(scope)} writes to a variable, and the model uses one "
                        "that isn't its own, so one client could change another's update. Make "
                        "each variable, and any Keras seed generator, inside a layer."
                    )
            elif _keeps_state(node, is_read):
                raise InputError(
                    f"{self._layer_at(scope)} runs {node.op}, whose state can't be kept apart for "
                    "each client, so one client could change another's update. Write the layer "
                    "in plain TensorFlow operations, and draw with tf.random.uniform or normal."
                )

    def refuse_unlike(self, twin: "TracedStep") -> None:
        """Refuses a model whose copies differ, since other clients decide who trains in which."""
        twin.refuse_shared_state()
        trained = {id(each.handle) for each in self._model.trainable_weights}
        if any(id(each.handle) in trained for each in twin._variables_read()):
            raise InputError(
                "The compiled loss reads the model's weights, which each client has its own copy "
                "of. Move that part of it into a layer's add_loss."
            )
        twin._model.set_weights(self._model.get_weights())
        if np.allclose(self.loss(), twin.loss(), rtol=1e-6, atol=0, equal_nan=True):
            return
        unlike = (
            ours.scope
            for ours, theirs in zip(self._operations, twin._operations, strict=False)
            if ours.node.op == "Const" and ours.node.attr["value"] != theirs.node.attr["value"]
        )
        raise InputError(
            f"{self._layer_at(next(unlike, ''))} computes differently each time that it is built, "
            "even with the same weights. Keep random constants in weights, and draw inside `call` "
            "with tf.random, not with NumPy or Python."
        )

    def loss(self) -> np.ndarray:
        before = self._model.get_weights()
        loss, _ = self._step()
        self._model.set_weights(before)
        return loss.numpy()

    def _variables_read(self) -> list[tf.Variable]:
        """Leaves out a generator's state, which nothing reads any more."""
        return [each for each in self._step.graph.variables if "StateVar" not in each.name]

    def _layer_at(self, scope: str) -> str:
        layers = {layer.name: layer for layer in all_layers(self._model)}
        # A graph numbers the scopes of a name that it has seen before.
        names = (
            name for part in scope.split("/")[::-1] for name in (part, part.rpartition("_")[0])
        )
        return next((_named(layers[name]) for name in names if name in layers), "The model")


def _operations(
    nodes: Sequence[Any], results: Sequence[str], library: Mapping[str, Any], scope: str = ""
) -> Iterator[_Operation]:
    """Yields a graph's operations, and those of the functions that they call."""
    read = {name.partition(":")[0] for name in (*results, *(i for n in nodes for i in n.input))}
    for node in nodes:
        yield _Operation(scope or node.name, node, node.name in read)
        for _, value in sorted(node.attr.items()):
            for called in (value.func, *value.list.func):
                if function := library.get(called.name):
                    returned = list(function.ret.values())
                    yield from _operations(function.node_def, returned, library, scope or node.name)


def _keeps_state(node: Any, is_read: bool) -> bool:
    if node.op in randomness.REPLACED_OPERATIONS:
        return is_read
    if node.op.startswith(_HARMLESS):
        return "dropout" in node.attr and node.attr["dropout"].f > 0
    definition = op_def_registry.get(node.op)
    return definition is None or definition.is_stateful or "seed2" in node.attr


def _named(layer: tf.keras.layers.Layer) -> str:
    return f"Layer {layer.name!r} ({type(layer).__name__})"
