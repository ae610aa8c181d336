"""What a user asks of the fitting, and declares to be public so that it need not be learnt."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import msgspec

from tff_clientdp.errors import InputError, check_choice, check_number
from tff_clientdp.tables import cells
from tff_clientdp.tables.encoding import Encoding
from tff_clientdp.tables.features import FORGIVING_READERS, MAX_MAGNITUDE, NumericFeatures, words
from tff_clientdp.tables.labels import TASKS, check_classes
from tff_clientdp.tables.pretrained.encoders import Encoders
from tff_clientdp.tables.table import listing


@dataclass(frozen=True)
class Options:
    """JSON values. `typed_categorical` are the columns whose own type says they are categories."""

    label: str
    task: str | None
    classes: list[str] | None
    features: list[str] = field(default_factory=list)
    categorical: list[str] = field(default_factory=list)
    public: list[str] = field(default_factory=list)
    decimal: str | None = "."
    date_order: str | None = None
    numeric: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    typed_categorical: list[str] = field(default_factory=list)
    vectors: list[str] = field(default_factory=list)
    group: str | None = None
    image: str | None = None

    def __post_init__(self) -> None:
        numeric, categorical, text = map(set, (self.numeric, self.categorical, self.text))
        if twice := numeric & categorical | numeric & text | categorical & text:
            raise InputError(
                f"The column {listing(sorted(twice))} is listed as more than one of numeric, "
                "categorical and text. Choose one."
            )


PublicSource: TypeAlias = str | Path | Mapping[str, Any]

# Each kind of quantity, and its reader that takes a bad cell as missing.
QUANTITIES = {"number": "measure", "date": "moment", "time": "time"}
KINDS = (*QUANTITIES, "category", "text")
# The kind that each fact implies.
_FACTS = {
    **dict.fromkeys(("range", "mean", "scale"), "number"),
    **{"categories": "category", "words": "text", "kind": ""},
}
_EXAMPLE = '{"columns": {"age": {"range": [18, 90]}, "city": {"categories": ["Oslo", "Rome"]}}}'


@dataclass(frozen=True)
class Declared:
    """JSON values, by the name of the column. The label's column may be among them.

    Attributes:
        scales: A quantity's mean and deviation.
        tokens: The categories or words that get a feature each.
        encoding: A whole encoding, which leaves nothing to learn of the features.
    """

    kinds: dict[str, str] = field(default_factory=dict)
    scales: dict[str, list[float]] = field(default_factory=dict)
    tokens: dict[str, list[str]] = field(default_factory=dict)
    classes: list[str] | None = None
    whitens: bool = True
    encoding: dict[str, Any] | None = None

    def in_words(self, options: Options, has_test_data: bool = False) -> list[str]:
        """Lists what the user declared, for the statement."""
        listed = {
            "the classes or tokens": (self.classes or []),
            "the range or scale of": sorted(self.scales),
            "the categories or words of": sorted(self.tokens),
            "the kind of": sorted({*self.kinds, *options.numeric} - {*self.scales, *self.tokens}),
            "the test data's values of": options.public if has_test_data else [],
        }
        said = {
            "the test data": has_test_data,
            f"the task, {options.task}": options.task,
            "a whole encoding, from a model.json": self.encoding,
        }
        return [what for what in said if said[what]] + [
            f"{what} {listing(names)}" for what, names in listed.items() if names
        ]

    def covers(self, options: Options) -> bool:
        """Whether nothing is left to learn but the constant guess."""
        has_label = bool(self.classes) or options.label in self.scales
        listed = {*self.scales, *self.tokens, options.image}
        return has_label and bool(self.encoding or listed >= set(options.features))


def read_declared(source: PublicSource | None, options: Options) -> Declared:
    """Joins the facts in `source` to those that the table's options give."""
    facts = {} if source is None else read_facts(source)
    declared = of_model(facts, options) if "encoding" in facts else _of_columns(facts, options)
    typed = [name for name in options.typed_categorical if name not in options.numeric]
    kinds = dict.fromkeys(typed, "category") | declared.kinds
    named = {"number": options.numeric, "category": options.categorical, "text": options.text}
    for kind, names in named.items():
        for name in names:
            said = declared.kinds.get(name, kind)
            if said != kind and not (kind == "number" and said in QUANTITIES):
                raise InputError(f"The column {name!r} is declared as both {kind} and {said}.")
            # A numeric column may hold dates or times too, so its cells still vote.
            kinds |= {} if kind == "number" else {name: said}
    if options.task is not None:
        check_choice("task", options.task, TASKS)
    classes = options.classes or declared.classes
    if classes and (options.task == "regression" or options.label in declared.scales):
        raise InputError("Regression has no classes. Leave out the classes or the task.")
    if options.task == "classification" and options.label in declared.scales:
        raise InputError("The label's range or scale is for regression. Declare its classes.")
    if options.task == "regression" and kinds.get(options.label, "number") != "number":
        raise InputError("Regression needs a label whose kind is number.")
    return replace(declared, kinds=kinds, classes=classes)


def template(options: Options) -> dict[str, Any]:
    """Returns facts for the user to fill in. It follows from the header alone."""
    blank = {"range": None, "categories": None}
    label = {} if options.task == "classification" else {options.label: {"range": None}}
    classes = {} if options.task == "regression" else {"classes": None}
    return classes | {"columns": label | dict.fromkeys(options.features, blank)}


def read_facts(source: PublicSource) -> Mapping[str, Any]:
    facts: Any = source
    if isinstance(source, str | Path):
        try:
            facts = json.loads(Path(source).expanduser().read_bytes())
        except OSError as error:
            raise InputError(
                f"The public facts {source} can't be read: {error.strerror}."
            ) from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{source} is not JSON: {error}. Write it as {_EXAMPLE}") from None
    if not isinstance(facts, Mapping):
        raise InputError(f"The public facts must be a JSON file or a dict, such as {_EXAMPLE}")
    return facts


def _of_columns(facts: Mapping[str, Any], options: Options) -> Declared:
    columns = facts.get("columns", {})
    if facts.keys() - {"columns", "classes", "whitening"} or not isinstance(columns, Mapping):
        raise InputError(f"The public facts are columns, classes and whitening, as in {_EXAMPLE}")
    if not isinstance(whitens := facts.get("whitening", True), bool):
        raise InputError("whitening is true or false. To give one, declare a whole model.json.")
    classes, kinds, scales, tokens = facts.get("classes"), {}, {}, {}
    for given, said in columns.items():
        if isinstance(said, Mapping) and said and not any(said.values()):
            continue  # An entry of the template that was left as it is.
        said = (
            {k: v for k, v in said.items() if v is not None} if isinstance(said, Mapping) else said
        )
        name = _known(cells.fold(given), options)
        kind = kinds[name] = _kind(name, said)
        if said.keys() & {"range", "mean", "scale"}:
            scales[name] = _scale(name, said, QUANTITIES[kind], options)
        if (listed := said.get("categories", said.get("words"))) is None:
            continue
        if not isinstance(listed, list | tuple) or not listed:
            raise InputError(f"The categories or words of {name!r} must be a list of some.")
        if name == options.label:
            classes = listed
        elif kind == "text":
            tokens[name] = sorted({word for each in listed for word in words(each)})
        else:
            tokens[name] = sorted(set(map(cells.token, listed)))
    classes = None if classes is None else check_classes(classes)
    return Declared(kinds, scales, tokens, classes, whitens)


def _known(name: str, options: Options) -> str:
    if name not in (*options.features, options.label):
        raise InputError(
            f"The public facts or the earlier model name the column {name!r}, which is neither the "
            f"label nor among the features, {listing(options.features)}."
        )
    return name


def _kind(name: str, said: Any) -> str:
    if not isinstance(said, Mapping) or not said or said.keys() - _FACTS.keys():
        raise InputError(
            f"The public facts of {name!r} must be some of {', '.join(_FACTS)}, as in {_EXAMPLE}"
        )
    implied = {_FACTS[fact] for fact in said} - {""}
    kind = said.get("kind", min(implied, default=""))
    check_choice(f"The kind of {name!r}", kind, KINDS)
    if implied - {"number" if kind in QUANTITIES else kind}:
        raise InputError(f"The public facts of {name!r} don't all fit the kind {kind}.")
    return kind


def _scale(name: str, said: Mapping[str, Any], reader: str, options: Options) -> list[float]:
    def value(given: Any) -> float:
        notation = options.date_order if reader == "moment" else "."
        number = FORGIVING_READERS[reader](given, notation) if isinstance(given, str) else given
        if isinstance(given, str) and not math.isfinite(number):
            raise InputError(f"{given!r} is no value of {name!r}. For dates, set its kind to date.")
        return check_number(name, number, at_least=-MAX_MAGNITUDE, at_most=MAX_MAGNITUDE)

    ends = said.get("range")
    if said.keys() - {"kind"} == {"mean", "scale"}:
        mean, scale = value(said["mean"]), check_number(f"The scale of {name!r}", said["scale"])
    elif said.keys() - {"kind"} == {"range"} and isinstance(ends, list | tuple) and len(ends) == 2:
        low, high = map(value, ends)
        mean, scale = (low + high) / 2, (high - low) / 4
    else:
        raise InputError(f"Give {name!r} either a range, as [low, high], or a mean and a scale.")
    if not scale > 1 / MAX_MAGNITUDE:
        raise InputError(f"The range of {name!r} must rise, and its scale be above 0.")
    return [mean, scale]


def of_model(
    model: Mapping[str, Any], options: Options, encoders: Encoders | None = None
) -> Declared:
    """Takes the `model.json` of an earlier run. Its encoders must be among those given."""
    try:
        encoding = Encoding.from_json(model["encoding"])
    except (KeyError, TypeError, ValueError, msgspec.ValidationError):
        encoding = None
    if encoding is None:
        raise InputError("That model.json holds no encoding of this version. Train it again.")
    given = {kind: each for kind, each in (encoders or {}).items() if kind in encoding.encoders}
    for kind, each in encoding.encoders.items():
        if kind not in given or given[kind].pin.sha256 != each.pin.sha256:
            raise InputError(
                f"That model needs its own {each.role.title}. Give it, with --start-from."
            )
    columns = [
        replace(column, kind=QUANTITIES.get(column.kind, column.kind))
        if isinstance(column, NumericFeatures)
        else column
        for column in encoding.columns
    ]
    if options.label in [_known(column.name, options) for column in columns]:
        raise InputError(f"The public model takes the label, {options.label!r}, as a feature.")
    declared = labels_of_model(model, options)
    encoding = replace(encoding, columns=columns, encoders=given)
    return replace(declared, encoding=encoding.to_json())


def labels_of_model(model: Mapping[str, Any], options: Options) -> Declared:
    if model.get("classes"):
        label: dict[str, Any] = {"categories": model["classes"]}
    else:
        label = dict(zip(("mean", "scale"), model.get("target_scale") or (), strict=False))
    return _of_columns({"columns": {options.label: label} if label else {}}, options)
