"""What a backend is given in a round, and what it returns. The server does all the rest."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import pandas as pd

from tff_clientdp.backends.optimizers import ClientOptimizer, OptimizerState, ServerOptimizer
from tff_clientdp.data.baseline import ByClient
from tff_clientdp.data.population import FederatedData, Partition
from tff_clientdp.errors import InputError
from tff_clientdp.privacy.clipping import Released
from tff_clientdp.privacy.mechanisms.gaussian import Mechanism, MechanismState
from tff_clientdp.runtime import Cores, Shape, tf
from tff_clientdp.tables.curves import Curves
from tff_clientdp.tables.sparse_rows import Features


@dataclass(frozen=True, eq=False)
class Cohort:
    """One round's clients.

    Attributes:
        rows: Their rows in training order, one client after another.
        keys: Two random int64 values a client, from which its own draws follow.
        clients: Their numbers in the population. A slot without a client has 0, and no rows.
    """

    rows: np.ndarray
    sizes: np.ndarray
    keys: np.ndarray
    clients: np.ndarray

    @classmethod
    def of(cls, partition: Partition, clients: np.ndarray, rng: np.random.Generator) -> Cohort:
        keys = rng.integers(2**62, size=(len(clients), 2))
        return cls(partition.rows(clients), partition.sizes(clients), keys, clients)

    def __len__(self) -> int:
        return len(self.sizes)

    def shuffled(self, batch_size: int) -> Cohort:
        """Orders each client's rows by its own key."""
        if self.sizes.max(initial=0) <= batch_size:
            return self
        owners, places = self._places()
        draws = pd.util.hash_array(self.keys[owners, 0] + places) / 2.0**64
        # Within one batch, the order would change nothing but the rounding.
        draws = np.where(self.sizes[owners] > batch_size, draws, 0)
        # Whole numbers, so that a client's place in the cohort rounds none of its draws.
        order = np.argsort((owners << 33) + (draws * 2**32).astype(np.int64), kind="stable")
        return replace(self, rows=self.rows[order])

    def capped(self, most: int | np.ndarray) -> Cohort:
        """Keeps each client's first rows. `most` is one number, or one for each client."""
        (owners, places), sizes = self._places(), np.minimum(self.sizes, most)
        return replace(self, rows=self.rows[places < sizes[owners]], sizes=sizes)

    def filled_to(self, count: int) -> Cohort:
        """Adds clients without rows."""
        more = (0, count - len(self))
        sizes, clients = np.pad(self.sizes, more), np.pad(self.clients, more)
        return Cohort(self.rows, sizes, np.pad(self.keys, [more, (0, 0)]), clients)

    def take(self, wanted: np.ndarray) -> Cohort:
        rows = self.rows[np.repeat(wanted, self.sizes)]
        return Cohort(rows, self.sizes[wanted], self.keys[wanted], self.clients[wanted])

    def rows_by_client(self) -> list[np.ndarray]:
        return np.split(self.rows, np.cumsum(self.sizes))[:-1]

    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's client, and its place among that client's rows."""
        owners = np.repeat(np.arange(len(self)), self.sizes)
        return owners, np.arange(len(owners)) - (np.cumsum(self.sizes) - self.sizes)[owners]


class State(NamedTuple):
    """A tree of NumPy arrays. It is the same on every engine, so a run can change engines."""

    weights: np.ndarray
    optimizer: OptimizerState
    mechanism: MechanismState


@dataclass(frozen=True)
class Algorithm:
    """A client takes the same batches each epoch."""

    mechanism: Mechanism
    server: ServerOptimizer
    batch_size: int
    local_epochs: int
    client_learning_rate: float
    client_learning_rate_decay: float = 1.0
    client_optimizer: ClientOptimizer = field(default_factory=ClientOptimizer)
    max_steps: int | None = None

    @property
    def is_plain(self) -> bool:
        """Whether clients run plain SGD through all their epochs, as the shortcuts assume."""
        return self.client_optimizer.is_plain and not (self.max_steps and self.local_epochs > 1)

    def learning_rate_at(self, state: State) -> float:
        rounds_done = int(state.mechanism.rounds_done)
        return self.client_learning_rate * self.client_learning_rate_decay**rounds_done

    def initial_state(self, weights: np.ndarray) -> State:
        state = State(
            weights, self.server.initial_state(len(weights)), self.mechanism.first_state()
        )
        return tf.nest.map_structure(np.asarray, state)


class Work(NamedTuple):
    weights: np.ndarray
    learning_rate: float
    cohort: Cohort


class Totals(NamedTuple):
    """What some clients add up to.

    Attributes:
        updates: The sum of the scaled updates. For diagnostics, that of the whole ones follows.
        norms: Each update's, in no set order.
    """

    updates: np.ndarray
    statistics: np.ndarray
    norms: np.ndarray

    def plus(self, parts: Iterable[Totals]) -> Totals:
        updates, statistics, norms = self.updates.copy(), self.statistics.copy(), [self.norms]
        for part in parts:
            updates += part.updates
            statistics += part.statistics
            norms.append(part.norms)
        return Totals(updates, statistics, np.concatenate(norms))


class Trainer(Protocol):
    """Turns clients' examples into updates. This is all that a backend has to do in a round.

    A client's update must follow from the weights, its own rows and its own key alone. It is
    scaled by `Mechanism.weigh`, and by nothing else, before it joins the sum.
    """

    def norms(self, work: Work) -> tuple[np.ndarray, Any]:
        """Returns the updates' norms, and those of the updates that there is room to keep."""

    def totals(self, work: Work, released: Released, kept: Any = None) -> Totals:
        """Trains the clients whose updates aren't in `kept`, and adds them all up."""


@dataclass(frozen=True, eq=False)
class Workload:
    """The clients' examples, and a backend's way to train on them. It can be pickled for Ray.

    Attributes:
        weights: The factor on each example's loss, or on each of its tokens'. None stands for 1.
        shapes: Those of the trainable weights, which travel as one float32 vector.
        frozen: The other weights. Every client starts from these, and none can change them.
    """

    features: Features
    labels: np.ndarray
    weights: np.ndarray | None
    partition: Partition
    shapes: tuple[Shape, ...]
    frozen: tuple[np.ndarray, ...]

    runs_on_tff: ClassVar[bool] = False

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)

    def trainer(self, algorithm: Algorithm, cores: Cores, diagnostics: bool) -> Trainer:
        raise NotImplementedError


KERAS_FILE, MODULE_FILE = "model.keras", "model.safetensors"
ADAPTER_FILE, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
# Models and figures carry it, since nothing else in them is particular to this package.
MARK = "Written by tff_clientdp"


class Saved(Protocol):
    """A trained network, as it predicts and as it is stored.

    Attributes:
        native: The framework's own model.
        input_shape: That of one example, if the model fixes it.
    """

    @property
    def native(self) -> Any: ...

    @property
    def input_shape(self) -> Shape | None: ...

    @property
    def description(self) -> dict[str, Any]:
        """What `model.json` must hold for the network to be built again."""

    def outputs(self, examples: Features, is_table: bool = False) -> Any: ...

    def reader(self, length: int) -> Callable[[list[int]], np.ndarray]:
        """Returns a function from a growing text to the outputs for its next token."""

    def files(self) -> dict[str, bytes]:
        """The first has the weights."""

    def load(self, content: bytes) -> None:
        """Takes the weights of such a file."""


class Prepared(Protocol):
    """A backend's model, once it has been checked against a run's data. It is the server's copy.

    Attributes:
        data: With its labels as the model takes them.
        task: A `Workload`, with its `objective`.
        tracked: How many of the weights, at their end, are moving statistics.
        is_pretrained: Whether its baseline is itself before training, and no constant guess.
        is_stateless: Whether an example always gets the same answer.
    """

    data: FederatedData
    task: Any
    first_weights: np.ndarray
    tracked: int
    is_pretrained: bool

    @property
    def is_stateless(self) -> bool: ...

    @property
    def test_features(self) -> Features:
        """As the trained layers take them, like those of `for_statistics`."""

    @property
    def for_statistics(self) -> ByClient: ...

    @property
    def scoring(self) -> Any:
        """Runs the model over the examples that give the scores."""

    def client_settings(self) -> dict[str, Any]:
        """Returns those that the user's model brings along."""

    def fingerprint(self) -> dict[str, Any]:
        """Returns, as JSON values, what tells this model from any other."""

    def use_frozen(self, frozen: tuple[np.ndarray, ...]) -> None:
        """Takes a stored run's frozen weights, which may have been drawn at random."""

    def constrained(self, weights: np.ndarray) -> np.ndarray:
        """Noise and averaging can break a constraint that every client kept."""

    def with_probe(self, basis: np.ndarray, blocks: int, output: int) -> ModelFunction:
        """For an audit: the model with a last feature, and two tensors that only canaries reach."""

    def saved(self, weights: np.ndarray) -> Saved: ...


ModelFunction = Callable[..., Any]

# The server holds some 60 bytes for each, between the noise, the optimiser and the checkpoint.
MAX_WEIGHTS = 100_000_000
MAX_RANK = 256  # of a LoRA adapter


class Network(NamedTuple):
    """How to build a model, and what is known of it beforehand.

    Attributes:
        function: Takes no argument, as in TFF, or `(input_shape, outputs)`.
        is_dense: Whether a built-in model has only layers that need no tracing to be trusted.
        fixed_features: Builds a layer without weights, which each image passes once, ahead of it.
        curves: Those that are appended to a table's rows ahead of it.
        is_pretrained: Whether it is a language model with an adapter, in PyTorch.
    """

    function: ModelFunction
    is_built_in: bool = True
    is_linear: bool = False
    is_dense: bool = True
    fixed_features: Callable[[], tf.keras.layers.Layer] | None = None
    curves: Curves | None = None
    is_pretrained: bool = False

    def builder(self, input_shape: Any, outputs: Any) -> Callable[[], tf.keras.Model]:
        parameters = inspect.signature(self.function).parameters.values()
        if any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters):
            return functools.partial(self.function, input_shape, outputs)
        return self.function


def check_weight_count(weights: int) -> None:
    if weights > MAX_WEIGHTS:
        raise InputError(
            f"The model has {weights:,} weights to train, and the limit is {MAX_WEIGHTS:,}. Make "
            "its layers smaller, or freeze some."
        )


def image_shape(shape: Shape) -> Shape | None:
    """Returns height × width × channels. A flat square, as LEAF stores images, counts too."""
    if len(shape) == 1 and (side := math.isqrt(shape[0])) ** 2 == shape[0] >= 64:
        return side, side, 1
    return (*shape, 1)[:3] if len(shape) in (2, 3) else None


def image_input(shape: Shape) -> list[Any]:
    reshaping = [] if len(shape) == 3 else [tf.keras.layers.Reshape(image_shape(shape))]
    return [tf.keras.Input(shape), *reshaping]
