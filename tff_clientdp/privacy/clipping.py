"""The clipping rules. Each has a half that runs at one client, and a half at the server.

A rule only proposes, and the mechanism enforces the bounds that ε needs. Under a rule with a norm
for each layer, a layer is one tensor of weights. The whole update is then within the Euclidean
norm of those norms, and every layer gets the noise for that.
"""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from tff_clientdp.errors import InputError, check_number
from tff_clientdp.privacy.schedules import Schedule, as_schedule
from tff_clientdp.runtime import graph, tf
from tff_clientdp.user_code import from_file

# Inside these, neither a norm nor the noise can underflow or overflow in float32.
MIN_CLIP_NORM = 1e-10
MAX_CLIP_NORM = 1e10

# Float64 values, of NumPy or of TensorFlow. A rule computes on them through `xp`, which is
# `numpy` or `tf.experimental.numpy`.
Array: TypeAlias = Any


class Released(NamedTuple):
    """What is public when a round starts.

    Attributes:
        clip_norm: The rule's state: one norm, or one for each layer. The mechanism holds the
            whole update to their Euclidean norm.
    """

    rounds_done: Array
    clip_norm: Array


class Clipping:
    """A rule only proposes. Whatever it returns, the mechanism enforces the bounds that ε needs.

    Attributes:
        sentence: For the statement.
        fields: The field that each setting fills, by the setting's name.
        is_constant: Whether the clip norm is the same in every round.
        bounds_updates: If not, there is no noise either.
        reads_norms: Whether `from_norms` sets the clip norm, from every norm and without noise.
        no_guarantee: Why there is none, where either of those two breaks it.
    """

    name: ClassVar[str]
    sentence: ClassVar[str]
    fields: ClassVar[Mapping[str, str]] = {}
    is_constant: ClassVar[bool] = False
    bounds_updates: ClassVar[bool] = True
    reads_norms: ClassVar[bool] = False
    no_guarantee: ClassVar[str | None] = None

    def first_clip_norm(self, layers: int) -> float | list[float]:
        raise NotImplementedError

    def statistic_bound(self, clip_norms: int) -> float:
        """Returns the most that one client's statistics measure, as a Euclidean norm."""
        return 0.0

    def at_client(self, norms: Array, released: Released, xp: Any) -> tuple[Array, Array]:
        """Returns scales for the layers and any statistics, from one update's norms by layer."""
        return 1.0, 0.0

    def at_server(self, means: Array, released: Released, xp: Any) -> Array:
        """Returns the next clip norm, from the statistics' noised means."""
        return released.clip_norm

    def measurements(self, means: Array, xp: Any) -> dict[str, Array]:
        return {}

    def from_norms(self, norms: Array, released: Released, xp: Any) -> Array:
        raise NotImplementedError

    def denominator(self, expected_cohort: Array, statistics: Array) -> Array:
        """The real cohort's size would reveal a client."""
        return expected_cohort

    def as_settings(self) -> dict[str, Any]:
        values = {setting: getattr(self, field) for setting, field in self.fields.items()}
        return {"clipping": self.name, **values}


def check_clip_norm(name: str, value: object) -> float:
    if isinstance(value, list | tuple):
        raise InputError(
            f"{name} must be one number under this clipping. One for each round needs scheduled "
            "clipping, and one for each layer per-layer-fixed."
        )
    return check_number(name, value, at_least=MIN_CLIP_NORM, at_most=MAX_CLIP_NORM)


@dataclass(frozen=True)
class NoClipping(Clipping):
    """Averages over the clients who came, who count themselves. A round with none is skipped."""

    name = "none"
    sentence = "Updates are not clipped."
    bounds_updates = False
    no_guarantee = "Updates are neither clipped nor noised, so there is no privacy guarantee."

    def first_clip_norm(self, layers: int) -> float:
        return math.inf

    def at_client(self, norms: Array, released: Released, xp: Any) -> tuple[Array, Array]:
        return 1.0, 1.0

    def denominator(self, expected_cohort: Array, statistics: Array) -> Array:
        return statistics[0]


@dataclass(frozen=True)
class ScheduledClipping(Clipping):
    """Takes a clip norm for each round. The last one holds for any rounds that follow."""

    clip_norms: Schedule = 1.0

    name = "scheduled"
    sentence = "Each update is clipped to a norm that was chosen for its round before training."
    fields: ClassVar[Mapping[str, str]] = {"clip_norm": "clip_norms"}

    def __post_init__(self) -> None:
        norms = as_schedule("clip_norms", self.clip_norms)
        object.__setattr__(
            self, "clip_norms", tuple(check_clip_norm("clip_norms", c) for c in norms)
        )

    def first_clip_norm(self, layers: int) -> float:
        return as_schedule("clip_norms", self.clip_norms)[0]

    def at_server(self, means: Array, released: Released, xp: Any) -> Array:
        norms = as_schedule("clip_norms", self.clip_norms)
        return xp.asarray(norms, "float64")[xp.minimum(released.rounds_done + 1, len(norms) - 1)]


@dataclass(frozen=True)
class MedianClipping(Clipping):
    """Clips to the median of the round's norms (Geyer et al., 2017).

    The median is released without noise, so this rule gives no guarantee.
    """

    name = "median"
    sentence = "Each update is clipped to the median of the round's norms."
    reads_norms = True
    no_guarantee = (
        "Median clipping releases the median norm without noise, so there is no privacy "
        "guarantee and its ε is only nominal."
    )

    def first_clip_norm(self, layers: int) -> float:
        return 1.0  # used only until the first client comes

    def from_norms(self, norms: Array, released: Released, xp: Any) -> Array:
        count = xp.size(norms)
        middle = xp.sort(norms)[(count - 1) // 2 : count // 2 + 1]
        return xp.where(count > 0, xp.mean(middle), released.clip_norm)


@dataclass(frozen=True)
class AdaptiveClipping(Clipping):
    """Moves the clip norm towards a quantile of the updates' norms (arXiv 1905.03871).

    The noised count that steers it is paid for out of `noise_multiplier`, so ε is the same as
    with fixed clipping.
    """

    initial_clip_norm: float = 0.1
    target_quantile: float = 0.5
    learning_rate: float = 0.2

    name = "adaptive"
    sentence = "Each update is clipped to a norm that a noised count steers. ε includes that count."
    fields: ClassVar[Mapping[str, str]] = {
        "clip_norm": "initial_clip_norm",
        "target_quantile": "target_quantile",
        "clip_learning_rate": "learning_rate",
    }

    def __post_init__(self) -> None:
        check_clip_norm("initial_clip_norm", self.initial_clip_norm)
        check_number("target_quantile", self.target_quantile, at_least=0, at_most=1)
        check_number("learning_rate", self.learning_rate, above=0)

    def first_clip_norm(self, layers: int) -> float | list[float]:
        return self.initial_clip_norm

    def statistic_bound(self, clip_norms: int) -> float:
        return max(self.target_quantile, 1 - self.target_quantile) * math.sqrt(clip_norms)

    def at_client(self, norms: Array, released: Released, xp: Any) -> tuple[Array, Array]:
        return 1.0, self.votes(xp.sqrt(xp.sum(norms * norms)), released, xp)

    def at_server(self, means: Array, released: Released, xp: Any) -> Array:
        too_few = float(self.target_quantile) - self._unclipped_shares(means, xp)
        return released.clip_norm * xp.exp(float(self.learning_rate) * too_few)

    def measurements(self, means: Array, xp: Any) -> dict[str, Array]:
        return {"unclipped_share": xp.mean(self._unclipped_shares(means, xp))}

    def votes(self, norms: Array, released: Released, xp: Any) -> Array:
        """Votes are centred on the target, so that clients who abstain don't move the norm."""
        return xp.asarray(norms <= released.clip_norm, "float64") - float(self.target_quantile)

    def _unclipped_shares(self, means: Array, xp: Any) -> Array:
        return xp.minimum(xp.maximum(float(self.target_quantile) + means, 0.0), 1.0)


@dataclass(frozen=True)
class FixedClipping(Clipping):
    """Clips every update to one norm, chosen before training."""

    clip_norm: float = 1.0

    name = "fixed"
    sentence = "Each update is clipped to one fixed norm."
    fields: ClassVar[Mapping[str, str]] = {"clip_norm": "clip_norm"}
    is_constant = True

    def __post_init__(self) -> None:
        check_clip_norm("clip_norm", self.clip_norm)

    def first_clip_norm(self, layers: int) -> float | list[float]:
        return self.clip_norm


@dataclass(frozen=True)
class PerLayerFixedClipping(FixedClipping):
    """Takes a clip norm for each layer, or one for the whole update, to be shared out equally."""

    clip_norm: Schedule = 1.0  # type: ignore[assignment]

    name = "per-layer-fixed"
    sentence = "Each layer of an update is clipped to a fixed norm of its own."

    def __post_init__(self) -> None:
        norms = tuple(
            check_clip_norm("clip_norm", c) for c in as_schedule("clip_norm", self.clip_norm)
        )
        object.__setattr__(self, "clip_norm", norms if len(norms) > 1 else norms[0])

    def first_clip_norm(self, layers: int) -> list[float]:
        norms = as_schedule("clip_norm", self.clip_norm)
        if len(norms) not in (1, layers):
            raise InputError(
                f"clip_norm has {len(norms)} values, but an update has {layers} tensors. Give one "
                "for each, or one for the whole."
            )
        return list(norms) if len(norms) > 1 else _shared_out(norms[0], layers)

    def at_client(self, norms: Array, released: Released, xp: Any) -> tuple[Array, Array]:
        return _scales(norms, released, xp), 0.0


@dataclass(frozen=True)
class PerLayerAdaptiveClipping(AdaptiveClipping):
    """Each layer's clip norm follows a quantile of its own, from a share of the initial norm."""

    name = "per-layer-adaptive"
    sentence = (
        "Each layer of an update is clipped to a norm that a noised count of its own steers. "
        "ε includes all those counts."
    )

    def first_clip_norm(self, layers: int) -> list[float]:
        return _shared_out(self.initial_clip_norm, layers)

    def at_client(self, norms: Array, released: Released, xp: Any) -> tuple[Array, Array]:
        return _scales(norms, released, xp), self.votes(norms, released, xp)


def _shared_out(clip_norm: float, layers: int) -> list[float]:
    return [clip_norm / math.sqrt(layers)] * layers


def _scales(norms: Array, released: Released, xp: Any) -> Array:
    return 1 / xp.maximum(norms / released.clip_norm, 1.0)


class ClippingRule(Clipping):
    """Subclass this for a rule of your own, and override any of four methods.

    - `first_clip_norm(layers)`: one norm, or one for each layer.
    - `at_client(norms, released, xp)`: a scale for each layer, and any statistics or 0, from
      one client's norms by layer. It may keep no state.
    - `statistic_bound(clip_norms)`: the most that those statistics measure, as a Euclidean norm.
    - `at_server(means, released, xp)`: the next clip norm, from the statistics' noised means.

    `released` has `clip_norm` and `rounds_done`, and `xp` has NumPy's functions. Whatever the
    rule returns, updates are held to the clip norm and statistics to their bound, and both are
    noised inside the round's one event. So ε is the same as with fixed clipping.
    """

    def first_clip_norm(self, layers: int) -> float | list[float]:
        return 1.0


@dataclass(frozen=True, eq=False)
class CustomClipping(Clipping):
    """Passes on only those four methods, so that a rule has no say in anything else."""

    rule: Clipping
    description: str

    name = "custom"
    sentence = (
        "Each update is scaled by the user's own rule, and then held to the clip norm. ε includes "
        "the rule's statistics, but not any data from which its code was written."
    )

    @classmethod
    def of(cls, given: Any) -> CustomClipping:
        """Takes a rule, its class, or FILE.py:CLASS."""
        if isinstance(given, str) and ".py:" in given:
            given = from_file(given, "clipping", "class")
        if isinstance(given, type) and issubclass(given, Clipping):
            try:
                given = given()
            except TypeError as error:
                raise InputError(f"The clipping rule can't be made by itself: {error}") from error
        if not isinstance(given, Clipping):
            raise InputError(
                "clipping must be a rule such as AdaptiveClipping() or FixedClipping(1.0), or one "
                f"of your own that subclasses ClippingRule, not {given!r}."
            )
        return given if type(given) is cls else cls(given, _describe(given))

    def first_clip_norm(self, layers: int) -> float | list[float]:
        first = np.array(self.rule.first_clip_norm(layers))
        for norm in first.ravel().tolist():
            check_clip_norm("The clipping rule's first_clip_norm", norm)
        return first.tolist()

    def statistic_bound(self, clip_norms: int) -> float:
        return self.rule.statistic_bound(clip_norms)

    def at_client(self, norms: Array, released: Released, xp: Any) -> tuple[Array, Array]:
        try:
            scales, statistics = self.rule.at_client(norms, released, xp)
        except Exception as error:
            raise InputError(
                "The clipping rule's at_client must return scales and statistics, computed with "
                f"xp and with no `if` on a norm. It failed with: {error!r}"
            ) from error
        if not self.statistic_bound(math.prod(released.clip_norm.shape)) and _is_set(statistics):
            raise InputError("The clipping rule returns statistics, so give it a statistic_bound.")
        return scales, statistics

    def at_server(self, means: Array, released: Released, xp: Any) -> Array:
        return self.rule.at_server(means, released, xp)

    def as_settings(self) -> dict[str, Any]:
        return {"clipping": self.name, "clipping_rule": self.description}


def _describe(rule: Clipping) -> str:
    """The rule's values and code count as a setting, so that an edit is noticed."""
    members = inspect.getmembers(rule, lambda m: _is_plain(m) or inspect.ismethod(m))
    own = {n: m for n, m in members if n[0] != "_" or n in vars(rule)}
    parts = [
        (name, _code_of(member) if callable(member) else member)
        for name, member in own.items()
        if not callable(member) or not str(member.__module__).startswith("tff_clientdp.")
    ]
    return f"{type(rule).__name__}, {hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"


def _is_set(statistics: Array) -> bool:
    return not isinstance(statistics, int | float) or statistics != 0


def _is_plain(value: object) -> bool:
    return isinstance(value, str | int | float | tuple | list | np.ndarray)


def _code_of(method: Any) -> tuple[object, ...]:
    code = method.__code__
    return code.co_code, code.co_names, [each for each in code.co_consts if _is_plain(each)]


_BUILT_IN: tuple[type[Clipping], ...] = (
    AdaptiveClipping,
    FixedClipping,
    PerLayerFixedClipping,
    PerLayerAdaptiveClipping,
    ScheduledClipping,
    MedianClipping,
    NoClipping,
)
CLIPPINGS = {kind.name: kind for kind in _BUILT_IN}


def kind_named(name: str) -> type[Clipping]:
    return CLIPPINGS.get(name, CustomClipping)


def as_rule(given: Any) -> Clipping:
    """Returns a built-in rule as its own class, and any other rule behind a guard.

    A subclass of a built-in rule counts as that rule, unless it overrides one of its methods.
    """
    kind: Any = next((each for each in type(given).__mro__ if each in _BUILT_IN), None)
    if kind is not None:
        methods = [name for name in dir(kind) if name[0] != "_" and callable(getattr(kind, name))]
        if all(getattr(type(given), name) is getattr(kind, name) for name in methods):
            return kind(**{f.name: getattr(given, f.name) for f in dataclasses.fields(kind)})
    return CustomClipping.of(given)


class ClientHalf:
    """The rule's Python runs once, before any client is seen.

    How often a graph is traced depends on the clients' sizes, so a rule could otherwise count that.

    Attributes:
        statistics: How many the rule asks for.
    """

    def __init__(self, rule: Clipping, released: Released, layers: int) -> None:
        def propose(released: Released, norms: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            scales, statistics = rule.at_client(norms, released, tf.experimental.numpy)
            scales = tf.experimental.numpy.asarray(scales, tf.float64) * tf.ones(
                [layers], tf.float64
            )
            statistics = tf.reshape(tf.experimental.numpy.asarray(statistics, tf.float64), [-1])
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
