"""What a run is asked to do, and how it is carried out.

One declaration gives a setting's check, flag, help, default and row in the reference.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, Never, TypeVar

from tff_clientdp.backends.protocol import MAX_RANK
from tff_clientdp.errors import InputError, check_choice, check_count, check_number, check_switch
from tff_clientdp.models import MODELS, spec_of
from tff_clientdp.privacy.clipping import CLIPPINGS, Clipping, as_rule
from tff_clientdp.privacy.mechanisms import CHOICES, CORRELATIONS, TRUSTS, USUAL_SAMPLING, noise_of
from tff_clientdp.privacy.mechanisms.banded import MAX_BANDS
from tff_clientdp.privacy.participation import MAX_CLIENTS, PARTICIPATIONS
from tff_clientdp.privacy.plan import ACCOUNTANTS
from tff_clientdp.privacy.schedules import Schedule, as_schedule
from tff_clientdp.tables.cells import as_text


class Form(NamedTuple):
    """How a value is typed on the command line, and checked. A switch is parsed by `bool`."""

    parse: Callable[[str], Any]
    placeholder: str
    check: Callable[[str, Any], Any]


class Setting(NamedTuple):
    """`rule` says what the default is, where it is no plain value."""

    form: Form
    help: str
    default: Any
    rule: str | None
    for_planning: bool

    @property
    def default_text(self) -> str:
        if self.rule or self.default is None or self.default is False:
            return self.rule or ("off" if self.default is False else "")
        return f"`{self.default}`" if isinstance(self.default, str) else f"{self.default:g}"


def setting(
    form: Form,
    help: str,
    default: Any = None,
    rule: str | None = None,
    *,
    preset: bool = False,
    for_planning: bool = False,
    secret: bool = False,
) -> Any:
    """Returns a dataclass field.

    Args:
        default: Also the value of runs that were stored before the setting existed, so it must
            leave their results as they were.
        preset: Whether the field holds its default from the start, in place of None.
        for_planning: Whether ε depends on it, so that `epsilon` and `calibrate` take it too.
    """
    declared = {"setting": Setting(form, help, default, rule, for_planning)}
    return dataclasses.field(
        default=default if preset else None, repr=not secret, metadata=declared
    )


def declared(holder: Any) -> dict[str, Setting]:
    fields = dataclasses.fields(holder)
    return {field.name: field.metadata["setting"] for field in fields if field.metadata}


def check_fields(holder: Any) -> None:
    """Turns each given field of a frozen dataclass into plain values, or refuses it by name."""
    for name, each in declared(holder).items():
        if (value := getattr(holder, name)) is not None:
            object.__setattr__(holder, name, each.form.check(name, value))


def numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def count(placeholder: str = "N", at_least: int = 1, at_most: int = 10**9) -> Form:
    return Form(int, placeholder, partial(check_count, at_least=at_least, at_most=at_most))


def counts(placeholder: str, at_most: int) -> Form:
    def check(name: str, value: Any) -> tuple[int, ...]:
        return tuple(
            check_count(name, each, at_least=0, at_most=at_most)
            for each in as_schedule(name, value)
        )

    return Form(numbers, placeholder, check)


def number(placeholder: str, **bounds: float) -> Form:
    return Form(float, placeholder, partial(check_number, **bounds or {"above": 0}))


def schedule(letter: str, **bounds: float) -> Form:
    def check(name: str, value: Any) -> float | Sequence[float]:
        values = as_schedule(name, value)
        check_number(name, min(values), **bounds)
        return values if len(values) > 1 else values[0]

    return Form(numbers, f"{letter}[,{letter}...]", check)


def choice(names: Collection[str], own: str | None = None) -> Form:
    """`own` is how users name one of their own in a file. They may also pass the object."""
    options = [*names, *filter(None, [own])]

    def check(name: str, value: Any) -> Any:
        is_own = own and (".py:" in value if isinstance(value, str) else callable(value))
        if not is_own:
            check_choice(name, value, options)
        return value

    return Form(str, "|".join(options), check)


SWITCH = Form(bool, "", check_switch)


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


def _check_source(name: str, value: Any) -> str:
    if not isinstance(value, str | Path):
        raise InputError(f"{name} must be a name or a folder, not a {type(value).__name__}.")
    return str(value)


def _named_numbers(text: str) -> str | dict[str, float]:
    pairs = (part.rpartition("=") for part in text.split(","))
    return {name: float(value) for name, _, value in pairs} if "=" in text else text


def _check_class_weight(name: str, value: Any) -> str | dict[str, float]:
    if isinstance(value, Mapping):
        weights = {as_text(key): value[key] for key in value}
        return {key: check_number(name, w, at_least=0, at_most=1e9) for key, w in weights.items()}
    if not isinstance(value, str) or value != "balanced":
        raise InputError(f"{name} is balanced, or a weight for each class, as in no=1,yes=5.")
    return value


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
    trust: str | Unset = setting(
        choice(TRUSTS),
        "Who adds the noise",
        "central",
        "`central`, or `sites` where the data has some",
        for_planning=True,
    )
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
        "How many of a cohort, or of the sites, may side with the server against the secure sum",
        rule="0; of sites, 1",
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
        "auto",
        "`auto`: `curves` for a table, `head` for photos through an encoder, `scatter` for other "
        "photos, `linear` for arrays, and a language model for text",
        preset=True,
    )
    hidden: Sequence[int] | None = setting(
        counts("600,100", at_most=100_000),
        "The widths of the layers of `mlp`, `rnn` or `transformer`, or the number of `scatter`'s "
        "features or of curves",
        rule="64; for `scatter` and `curves`, fewer under heavier noise",
    )
    pretrained: str | Path | None = setting(
        Form(str, "NAME_OR_FOLDER", _check_source),
        "A causal language model to fine-tune, by its name on Hugging Face or its folder. It "
        "needs the extra `torch`",
    )
    lora_rank: int | None = setting(
        count("R", at_most=MAX_RANK), "The rank of the adapter that is trained on it", rule="8"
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
    class_weight: str | Mapping[Any, float] | None = setting(
        Form(_named_numbers, "CLASS=W,...|balanced", _check_class_weight),
        "A factor on the loss of each class's examples. `balanced` makes all classes count alike",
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
        "What is calibrated after training in `linear`, `curves` or `mlp`, which then starts "
        "from the constant guess. Without public test data, the budget pays for that",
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

    @property
    def model_file(self) -> Path | None:
        """The file of a model that is given as FILE.py:FUNCTION."""
        is_file = isinstance(self.model, str) and self.model not in MODELS
        return Path(str(self.model).rpartition(":")[0]) if is_file else None

    def as_json(self) -> dict[str, Any]:
        """Returns the fields as JSON values, naming a model without the path to it."""
        if isinstance(self.model, str):
            model = self.model.replace("\\", "/").rpartition("/")[2]
        else:
            model = getattr(self.model, "__name__", type(self.model).__name__)
        rule = self.clipping.as_settings() if isinstance(self.clipping, Clipping) else {}
        fields = vars(self) | {"model": model} | rule
        if self.pretrained and Path(self.pretrained).expanduser().is_dir():
            fields["pretrained"] = "a folder"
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
        if self.diagnostics and self.trust and noise_of({"trust": self.trust}).by_clients:
            raise InputError("diagnostics read the clients' updates, so they need trust central.")
        if self.test_tuning not in (None, "none") and not spec_of(self.model).has_dense_head:
            raise InputError("test_tuning is for the models linear, curves and mlp. Leave it out.")
        if self.class_weight is not None and self.test_tuning not in (None, "none"):
            raise InputError("test_tuning would undo class_weight. Leave one of them out.")
        if self.pretrained and self.model not in ("auto", "lora"):
            raise InputError("pretrained is the model. Leave out --model.")
        if not self.pretrained and (self.model == "lora" or self.lora_rank):
            raise InputError("LoRA needs a model to adapt. Give --pretrained (pretrained=).")
        spec_of(self.model).check_widths(self.hidden)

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

    model_file_hash: str | None = None
    noise_filter: Sequence[float] | None = None
    sites: int | None = None

    @property
    def rule(self) -> Clipping:
        if isinstance(self.clipping, Clipping):
            return self.clipping
        kind = CLIPPINGS[self.clipping]
        return kind(**{field: getattr(self, name) for name, field in kind.fields.items()})
