"""What a run is asked to do, and how it is carried out. No TensorFlow."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Never, TypeVar

from tff_clientdp.errors import InputError
from tff_clientdp.models import MODELS, spec_of
from tff_clientdp.privacy.choices import CHOICES, USUAL_SAMPLING
from tff_clientdp.privacy.clipping import CLIPPINGS, Clipping, as_rule
from tff_clientdp.privacy.noise import CORRELATIONS, TRUSTS
from tff_clientdp.privacy.noise.banded import MAX_BANDS
from tff_clientdp.privacy.participation import MAX_CLIENTS, PARTICIPATIONS
from tff_clientdp.privacy.plan import ACCOUNTANTS
from tff_clientdp.privacy.schedules import Schedule
from tff_clientdp.runs.declaration import (
    SWITCH,
    Form,
    check_fields,
    choice,
    count,
    counts,
    number,
    schedule,
    setting,
)

_ADDRESS = Form(str, "local|ADDRESS", lambda _, address: address)


@dataclass(frozen=True, kw_only=True)
class Execution:
    """Where and how visibly a run trains. It may change when a run resumes.

    `progress` shows a bar on standard error. docs/reference.md describes the other fields.
    """

    engine: str = setting(
        choice(("fast", "tff")), "`tff` is TensorFlow Federated's own runtime", "fast", preset=True
    )
    workers: int | None = setting(
        count(at_most=10_000), "Threads, or Ray workers", rule="one for each core"
    )
    ray: str | None = setting(_ADDRESS, "Spread the runs, or one run's cohort, over Ray")
    progress: bool = True
    tensorboard: bool = setting(
        SWITCH, "Log the rounds to `tensorboard/` in the run's folder", False, preset=True
    )

    def __post_init__(self) -> None:
        check_fields(self)


SCHEDULES = ("noise_multiplier", "clients_per_round", "sampling_rate")

_RULE_NAMES = choice(CLIPPINGS, own="FILE.py:CLASS")
_SHARE = number("F", at_least=0, below=1)

Unset = TypeVar("Unset")


def _check_clipping(name: str, value: Any) -> Any:
    return value if isinstance(value, Clipping) else _RULE_NAMES.check(name, value)


@dataclass(frozen=True, kw_only=True)
class _Fields(Generic[Unset]):
    """`Unset` is None in what a user asks for, and nothing at all once the gaps are filled."""

    rounds: int | None = setting(
        count("T"),
        "Two of rounds, noise multiplier and epsilon give the third. With all three, "
        "the run stops before the round that would pass either limit",
        rule="50",
        for_planning=True,
    )
    noise_multiplier: Schedule | None = setting(
        schedule("Z"),
        "The noise's deviation over the clip norm, or one value for each round. "
        "0 gives no guarantee",
        rule="from the budget",
        for_planning=True,
    )
    epsilon: float | None = setting(
        number("E"), "The budget", rule="8, unless the noise is given", for_planning=True
    )
    delta: float | Unset = setting(
        number("D"), "The budget's δ", rule="1e-5, or 0.1/K if smaller", for_planning=True
    )
    accountant: str = setting(
        choice(ACCOUNTANTS),
        "Computes ε. `pld` is the tightest",
        "pld",
        preset=True,
        for_planning=True,
    )

    population: int | None = setting(
        count(at_most=MAX_CLIENTS),
        "A public number of slots, at least the real number of "
        "clients. It then stands for K in every default and every shared file",
        for_planning=True,
    )
    clients_per_round: Schedule | None = setting(
        schedule("M"),
        "The expected cohort, or one value for each round",
        rule="3√K, at most K; on a table, all",
        for_planning=True,
    )
    sampling_rate: Schedule | None = setting(
        schedule("Q"), "The cohort as a share of K instead", for_planning=True
    )
    sampling: str = setting(
        choice(PARTICIPATIONS),
        "Cohorts of a `fixed` size cost a far larger ε. Under `min-separation` clients take turns",
        USUAL_SAMPLING,
        "`poisson`, or what the noise needs",
        preset=True,
        for_planning=True,
    )
    min_separation: int | None = setting(
        count("B"), "The fewest rounds between a client's turns", rule="⌊K/m⌋", for_planning=True
    )
    max_participations: int | None = setting(
        count(), "The most turns of a client", rule="⌈T/B⌉", for_planning=True
    )
    correlation: str | Unset = setting(
        choice(CORRELATIONS),
        "Noise that later rounds partly take back",
        "none",
        for_planning=True,
    )
    bands: int | None = setting(
        count(at_most=MAX_BANDS),
        "How many rounds banded noise spreads over. Under turns, at most `--min-separation`",
        rule="the best for the budget, up to 32",
        for_planning=True,
    )
    trust: str | Unset = setting(choice(TRUSTS), "Who adds the noise", "central", for_planning=True)
    bits: int | None = setting(
        count(at_least=8, at_most=32),
        "How many bits each value of an update takes in the secure sum",
        rule="16",
        for_planning=True,
    )
    max_dropouts: int | None = setting(
        count(at_least=0),
        "The secure sum releases nothing if more of a cohort drop out",
        rule="0, or what `--client-dropout` rarely passes",
        for_planning=True,
    )
    max_colluders: int | None = setting(
        count(at_least=0),
        "How many of a cohort may side with the server against the secure sum",
        rule="0",
        for_planning=True,
    )

    clipping: str | Clipping | Unset = setting(
        _RULE_NAMES._replace(check=_check_clipping),
        "The clipping rule. `median` and `none` give no guarantee",
        "adaptive",
        "`adaptive`, or `fixed` where the model's recipe says so",
        for_planning=True,
    )
    clip_norm: Schedule | Unset = setting(
        schedule("C", above=0),
        "The fixed norm or the first adaptive one. Some rules take one for each round or layer",
        0.1,
        "1 if fixed, 0.1 if adaptive",
    )
    target_quantile: float | Unset = setting(
        number("P", at_least=0, at_most=1),
        "The share of updates that adaptive clipping leaves whole",
        0.5,
    )
    clip_learning_rate: float | Unset = setting(
        number("R"), "How fast the adaptive norm moves", 0.2
    )

    model: str | Callable[..., Any] = setting(
        choice(MODELS, own="FILE.py:FUNCTION"),
        "A built-in model, or your own",
        "linear",
        preset=True,
    )
    hidden: Sequence[int] | None = setting(
        counts("600,100", at_most=100_000),
        "The widths of the layers of `mlp`, `rnn` or `transformer`",
        rule="64",
    )
    loss: str | Unset = setting(
        choice(("compiled", "standard")),
        "Whether your model's `compile` call gives the loss, metrics and client optimiser",
        "standard",
        "`compiled`",
    )

    batch_size: int | Unset = setting(
        count("B"),
        "How many examples a client takes for a step. It shuffles them once a round",
        100,
    )
    local_epochs: int | Unset = setting(
        count(), "How often a client goes through its batches in a round", 1
    )
    client_loss: str | Unset = setting(
        choice(("mean", "sum")), "How a batch's losses are combined for its step", "mean"
    )
    max_examples: int | None = setting(count(), "Each round, a client draws at most this many")
    max_steps: int | None = setting(count(), "A client stops after this many steps")
    client_optimizer: str | Unset = setting(
        choice(("sgd", "nesterov", "adam", "rmsprop", "adagrad")),
        "The clients' optimiser, which starts afresh for each client and round",
        "sgd",
    )
    client_momentum: float | Unset = setting(
        _SHARE,
        "The momentum of a client's steps. For Adam it is β₁",
        0.0,
        "0; 0.9 for Adam and Nesterov",
    )
    fedprox: float | Unset = setting(
        number("MU", at_least=0), "FedProx's μ, which keeps a client near the round's weights", 0.0
    )
    client_dropout: float | Unset = setting(
        _SHARE, "The share of a cohort that drops out, and counts as empty. ε stays the same", 0.0
    )
    client_learning_rate: float | Unset = setting(
        number("R"), "A client's step", 0.1, "0.1; 0.001 for Adam and RMSprop"
    )
    client_learning_rate_decay: float | Unset = setting(
        number("F", above=0, at_most=1),
        "The factor on a client's step from one round to the next",
        1.0,
    )
    server_optimizer: str | Unset = setting(
        choice(("sgd", "adam")), "Applies the noised mean update", "sgd"
    )
    server_learning_rate: float | Unset = setting(
        number("R"), "The server's step", 1.0, "1, or 0.03 for Adam"
    )
    server_momentum: float | None = setting(
        _SHARE,
        "The momentum of the server's steps. For Adam it is β₁",
        rule="0 to 0.9, less under noise; 0.9 for Adam",
    )
    averaging: float | Unset = setting(
        _SHARE, "Score and save a moving average of the weights, with this decay", 0.0
    )

    test_tuning: str | Unset = setting(
        choice(("none", "scale", "bias-and-scale")),
        "What is calibrated after training in `linear` or `mlp`, which then starts from the "
        "constant guess. Without public test data, the budget pays for that",
        "none",
    )

    eval_every: int | None = setting(
        count(),
        "Rounds between scores on public test data. The last round is always scored",
        rule="about 50 scores a run",
    )
    diagnostics: bool = setting(
        SWITCH,
        "Record the real cohort size, a quantile of the true norms, the between-client "
        "variance and the update scale. NOT PRIVATE. Fast engine only",
        False,
        preset=True,
    )
    seed: int | None = setting(
        count(at_least=0, at_most=2**53),
        "For experiments only: whoever knows it can subtract the noise",
        secret=True,
    )

    def __post_init__(self) -> None:
        check_fields(self)

    @property
    def choices(self) -> Any:
        """The fields that choose the participation and the noise, but for `sampling`."""
        return {name: getattr(self, name, None) for name in CHOICES}

    def as_json(self) -> dict[str, Any]:
        """Returns the fields as JSON values, naming a model function without its folder."""
        if isinstance(self.model, str):
            model = self.model.replace("\\", "/").rpartition("/")[2]
        else:
            model = getattr(self.model, "__name__", type(self.model).__name__)
        rule = self.clipping.as_settings() if isinstance(self.clipping, Clipping) else {}
        fields = vars(self) | {"model": model} | rule
        return {name: list(v) if isinstance(v, tuple) else v for name, v in fields.items()}


@dataclass(frozen=True, kw_only=True)
class Settings(_Fields[None]):
    """Everything that changes a run's result. None takes a default made from public facts.

    Two of `rounds`, `noise_multiplier` and `epsilon` give the third; with all three, the run
    stops at whichever limit comes first. The manual describes each field.

    >>> from tff_clientdp import FixedClipping
    >>> Settings(epsilon=2, clipping=FixedClipping(0.5)).clip_norm
    0.5
    """

    def __post_init__(self) -> None:
        check_fields(self)
        if self.clipping is not None and self.clipping not in tuple(CLIPPINGS):
            self._take(as_rule(self.clipping))
        if self.clients_per_round is not None and self.sampling_rate is not None:
            raise InputError("Give only one of clients_per_round and sampling_rate.")
        if self.diagnostics and self.trust not in (None, "central"):
            raise InputError("diagnostics read the clients' updates, so they need trust central.")
        if self.test_tuning not in (None, "none") and not spec_of(self.model).has_dense_head:
            raise InputError("test_tuning is for the models linear and mlp. Leave it out.")
        if self.hidden is not None and not spec_of(self.model).hidden:
            raise InputError("hidden sets the layers of mlp, rnn or transformer. Name the model.")

    def _take(self, rule: Clipping) -> None:
        """A built-in rule becomes its name and its fields, which `replace` can then change."""
        fields = rule.as_settings() if rule.name in CLIPPINGS else {"clipping": rule}
        for name, value in fields.items():
            if name != "clipping" and getattr(self, name) not in (None, value):
                warnings.warn(
                    f"{name}={getattr(self, name)} gives way to the {value} of {rule}. "
                    "Give only one of them.",
                    stacklevel=4,
                )
            object.__setattr__(self, name, value)
        check_fields(self)


@dataclass(frozen=True, kw_only=True)
class FilledSettings(_Fields[Never]):
    """Settings with their defaults, which a later release can't change for a stored run.

    `server_momentum` stays None until the model's size is known. `noise_filter` holds the
    parameters of correlated noise, once a plan has optimised them.
    """

    coarse_features: bool = False
    normalised_cnn: bool = False
    model_file_hash: str | None = None
    noise_filter: Sequence[float] | None = None

    @property
    def rule(self) -> Clipping:
        if isinstance(self.clipping, Clipping):
            return self.clipping
        kind = CLIPPINGS[self.clipping]
        return kind(**{field: getattr(self, name) for name, field in kind.fields.items()})
