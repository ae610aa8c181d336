"""Keeps clients apart, and refuses models through which one could reach another's update.

A seeded operation keeps its place in its stream from call to call. One client's size would then
decide which masks the next ones get, so each client's random layers get a stream of its own.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_callbacks, op_def_registry

from tff_clientdp.backends.keras.layers import all_layers, frozen_weights
from tff_clientdp.backends.keras.task import Traits
from tff_clientdp.errors import InputError
from tff_clientdp.runtime import digest, graph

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


SCOPE = "client_stream"

# Each stateful operation's twin, from a seed, the result's type and the operation's own inputs.
_STATELESS: dict[str, Callable[..., tf.Tensor]] = {
    "RandomUniform": lambda seed, dtype, shape: tf.random.stateless_uniform(
        shape, seed, dtype=dtype
    ),
    "RandomUniformInt": lambda seed, dtype, shape, low, high: tf.random.stateless_uniform(
        shape, seed, low, high, dtype
    ),
    "RandomStandardNormal": lambda seed, dtype, shape: tf.random.stateless_normal(
        shape, seed, dtype=dtype
    ),
    "TruncatedNormal": lambda seed, dtype, shape: tf.random.stateless_truncated_normal(
        shape, seed, dtype=dtype
    ),
    "Multinomial": lambda seed, dtype, logits, count: tf.random.stateless_categorical(
        logits, count, seed, dtype
    ),
    "RandomShuffle": lambda seed, dtype, values: tf.random.experimental.stateless_shuffle(
        values, seed
    ),
    # A `tf.random.Generator` reads its key and counter through this one.
    "RngReadAndSkip": lambda seed, dtype, *generator: tf.random.stateless_uniform(
        [3], seed, None, None, dtype
    ),
}
REPLACED_OPERATIONS = frozenset(_STATELESS)


class ClientStream:
    """Serves one copy of a model.

    Attributes:
        used: Whether the model has been seen to draw from it.
    """

    def __init__(self, model: tf.keras.Model) -> None:
        self.position = tf.Variable(lambda: tf.zeros([2], tf.int64), trainable=False, name=SCOPE)
        # Keras 3's layers draw from seeds that they keep in variables beside their weights.
        self._seeds = [
            each for each in model.variables if "seed_generator" in getattr(each, "name", "")
        ]
        self.used = bool(self._seeds)

    def start(self, key: tf.Tensor) -> None:
        """Makes all that follows depend on `key`, two int64 values, and on nothing before it."""
        with tf.name_scope(SCOPE):
            self.position.assign(key)
            for seed in self._seeds:
                draw = tf.random.stateless_uniform([2], self._next_seed(), 0, 2**30, tf.int32)
                seed.assign(tf.cast(draw, seed.dtype))

    def capturing(self, *others: Rewrite) -> contextlib.AbstractContextManager[None]:
        """Makes the random operations that this thread traces in the block draw from the stream."""
        return rewriting(self._replace, *others)

    def _replace(self, kind: str, inputs: Sequence[tf.Tensor], output: tf.Tensor) -> Any:
        if kind not in _STATELESS:
            return None
        self.used = True
        with tf.name_scope(SCOPE):
            return _STATELESS[kind](self._next_seed(), output.dtype, *inputs)

    def _next_seed(self) -> tf.Tensor:
        return tf.convert_to_tensor(self.position.assign_add([0, 1]))


def step_key(key: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
    """Returns the key for one of a client's steps, or a key for each of several."""
    return key + tf.cast(step, tf.int64)[..., tf.newaxis] * tf.constant([0, 2**32], tf.int64)


def restart_names() -> None:
    """Keeps the next model's names, such as `dense_7`, from showing how many came before it."""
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


def refuse_leaky_layers(model: tf.keras.Model, tracks_statistics: bool = True) -> None:
    """Refuses layers that remember clients' data outside the clipped, noised sums."""
    for layer in all_layers(model):
        is_normalising = isinstance(layer, tf.keras.layers.BatchNormalization) and layer.trainable
        if is_normalising and not tracks_statistics:
            remedy = "Use GroupNormalization or LayerNormalization, or train it with cdp.train."
        elif is_normalising and getattr(layer, "renorm", False):
            remedy = "Set renorm=False."
        elif isinstance(layer, tf.keras.layers.RNN) and layer.stateful:
            remedy = "Set stateful=False."
        else:
            continue
        raise InputError(
            f"{_named(layer)} keeps state from clients' examples that is neither clipped nor "
            f"noised. {remedy}"
        )


def refuse_lost_state(model: tf.keras.Model, examples: Any, tracked: list[Any]) -> None:
    """Refuses a frozen weight that training moves and predictions read. Each client resets it."""
    kept = [weight for weight in frozen_weights(model) if id(weight) not in map(id, tracked)]
    if not kept:
        return
    first, before = model.get_weights(), [weight.numpy() for weight in kept]
    model(examples, training=True)
    for weight, value in zip(kept, before, strict=True):
        if not np.array_equal(moved := weight.numpy(), value):
            outputs = []
            for each in (value, value, moved):
                weight.assign(each)
                outputs.append(digest(tf.nest.flatten(model(examples, training=False))))
            if outputs[0] == outputs[1] != outputs[2]:
                owners = [x for x in all_layers(model) if id(weight) in map(id, x.weights)]
                raise InputError(
                    f"{_named(owners[-1])} learns a weight that isn't trainable, which would be "
                    "lost after each client. Make it trainable, or use BatchNormalization."
                )
    model.set_weights(first)


class TracedStep:
    """A training step's graph, to be inspected. `loss` gives a model's loss on unprotected data."""

    def __init__(self, model: tf.keras.Model, loss: BatchLoss) -> None:
        self._model, self._stream = model, ClientStream(model)

        def step() -> tuple[tf.Tensor, Any, Any]:
            self._stream.start(tf.zeros([2], tf.int64))
            with tf.GradientTape() as tape, self._stream.capturing():
                value = loss(model)
            constrained = [w.constraint(w) for w in model.trainable_weights if w.constraint]
            return value, tape.gradient(value, model.trainable_weights), constrained

        self._step: Any = graph(step, users_code=True)
        definition = self._step.graph.as_graph_def()
        library = {each.signature.name: each for each in definition.library.function}
        self._operations = list(_operations(definition.node, [], library))
        kinds = {node.op for _, node, _ in self._operations if SCOPE not in node.name}
        writes = any(kind.startswith(_WRITES) for kind in kinds)
        grads = enumerate(
            zip(self._step.structured_outputs[1], model.trainable_weights, strict=True)
        )
        self.traits = Traits(
            is_random=self._stream.used,
            writes_variables=writes,
            has_constraints=bool(self._step.structured_outputs[2]),
            wants_onednn=any("Conv" in kind or kind == "Einsum" for kind in kinds),
            tables=tuple(
                number
                for number, (grad, weight) in grads
                if isinstance(grad, tf.IndexedSlices) and len(weight.shape) == 2
                # A write could change rows that are never put back.
                if np.prod(weight.shape) >= _LARGE_TABLE and not (writes or weight.constraint)
            ),
        )

    def refuse_shared_state(self) -> None:
        """Refuses operations with a state that isn't set anew for each client."""
        variables = (*self._model.variables, self._stream.position)
        own = {id(each.handle) for each in variables if hasattr(each, "handle")}
        others = [each for each in self._variables_read() if id(each.handle) not in own]
        if any(SCOPE in each.name for each in others):
            raise InputError(
                "The model draws random numbers in a tf.function that all its copies share, so "
                "one client could change another's draws. Remove that decorator."
            )
        for scope, node, is_read in self._operations:
            if node.op.startswith(_WRITES):
                if others and SCOPE not in node.name:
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
        loss, *_ = self._step()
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
    if node.op in REPLACED_OPERATIONS:
        return is_read
    if node.op.startswith(_HARMLESS):
        return "dropout" in node.attr and node.attr["dropout"].f > 0
    definition = op_def_registry.get(node.op)
    return definition is None or definition.is_stateful or "seed2" in node.attr


def _named(layer: tf.keras.layers.Layer) -> str:
    return f"Layer {layer.name!r} ({type(layer).__name__})"
