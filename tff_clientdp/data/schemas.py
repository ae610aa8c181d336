"""The three forms of a user's data: a table, arrays and texts. Each is fitted, and then encoded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import sparse

from tff_clientdp.data.arrays import MAX_EXACT_INTEGER, arrays_in, learn_forms, packed, parts_of
from tff_clientdp.data.clients import Examples
from tff_clientdp.data.text import (
    PADDING,
    TOKEN_UNITS,
    AnyVocabulary,
    PretrainedVocabulary,
    Vocabulary,
    split,
    vocabulary_of,
)
from tff_clientdp.errors import InputError, TooFewClientsError, check_choice
from tff_clientdp.jsonable import as_json, of_json
from tff_clientdp.privacy.statistics import ClientIndex
from tff_clientdp.privacy.sums import (
    CONSTANT,
    FORMS,
    GROUPS,
    NORMS,
    SIZES,
    VOCABULARY,
    Allocation,
    Share,
)
from tff_clientdp.tables.cells import as_text, token
from tff_clientdp.tables.declared import Declared, Options, labels_of_model, of_model, template
from tff_clientdp.tables.encoding import Encoding
from tff_clientdp.tables.fitting import fit_table, how_read, table_shares
from tff_clientdp.tables.fitting.kinds import learn_kinds
from tff_clientdp.tables.fitting.names import label_shares, learn_groups, learn_labels
from tff_clientdp.tables.labels import Labels
from tff_clientdp.tables.pretrained.encoders import ENCODERS, CellFeatures, Encoders, Pixels
from tff_clientdp.tables.sparse_rows import Features, subset
from tff_clientdp.tables.table import listing, warn

# Below this signal, not even the constant guess is reliable.
_LEAST_SIGNAL = 50
_FRAME_FACT = (
    "The table came with typed columns, and how it was made is outside the guarantee. pandas "
    "chooses a column's type from all its rows, so one client's cell can change how the others' "
    "ids, labels and categories are spelt, as 007 or 7. A CSV file, or dtype=str, rules that out."
)
_ENCODER_FACT = (
    "Each text or photo passes on its own through a pretrained encoder, which is taken as public. "
    "One that was trained on the clients' records is outside the guarantee."
)
_OTHER_ENCODER = (
    "The stored run had another {0.title}, or none. To resume it, give {0.flag} as it was, with "
    "the same files."
)

# All that was learnt of the records, as JSON values.
Fitted = dict[str, Any]


class Encoded(NamedTuple):
    """`owners` gives each example's client, by its position among the ids."""

    features: Features
    labels: np.ndarray
    owners: np.ndarray
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None


class Schema(Protocol):
    """How records of one form become examples. Each example depends on its own client alone."""

    @property
    def asked(self) -> dict[str, Any]:
        """The options that a stored run must keep, as JSON values."""

    @property
    def facts(self) -> tuple[str, ...]:
        """For the statement: what is taken as public."""

    @property
    def shares(self) -> dict[Share, float]:
        """The statistics that `fit` and the run may ask for, each with its most columns."""

    @property
    def remedy(self) -> tuple[str, dict[str, Any] | None]:
        """What to declare where the clients are too few, and any template for it."""

    @property
    def computed(self) -> Iterable[CellFeatures]:
        """What it computes from each cell, and is worth keeping."""

    def inheriting(self, model: dict[str, Any]) -> Schema:
        """Returns one that takes from a run's `model.json` what it would otherwise learn."""

    def fit(self, examples: Examples, allocation: Allocation) -> Fitted: ...

    def encode(self, examples: Examples, fitted: Fitted, lenient: bool) -> Encoded:
        """With `lenient`, no record can make it fail."""

    def fields(self, fitted: Fitted) -> dict[str, Any]:
        """Returns those of `FederatedData` that follow from the fitting."""

    def notices(self, fitted: Fitted, source: str) -> list[str]:
        """Tells the data's owner what was learnt, and from what `source`."""


@dataclass(frozen=True, eq=False)
class TableSchema:
    """`is_typed` says that another program chose the columns' types."""

    options: Options
    declared: Declared
    encoders: Encoders = field(default_factory=dict)
    is_typed: bool = False

    @property
    def asked(self) -> dict[str, Any]:
        return asdict(self.options) | {"declared": asdict(self.declared)}

    @property
    def facts(self) -> tuple[str, ...]:
        return (
            "The column names are public. The client id is not a feature.",
            "Each row is encoded on its own. A cell that can't be read counts as missing, an "
            "unlisted category or word is hashed or sets no feature, and a row without a label is "
            "left out.",
            *([_ENCODER_FACT] if self.encoders else []),
            *([_FRAME_FACT] if self.is_typed else []),
        )

    @property
    def shares(self) -> dict[Share, float]:
        needs = table_shares(self.options, self.declared, "text" in self.encoders)
        if self.options.group and self.options.group not in self.declared.tokens:
            needs[GROUPS] = 1
        return needs | dict.fromkeys((SIZES, CONSTANT, NORMS), 1.0)

    @property
    def remedy(self) -> tuple[str, dict[str, Any] | None]:
        remedy = (
            "Declare what is public with --public FILE (public=): the label's classes or range, "
            "and each column's range or categories, as in "
            '{"classes": ["no", "yes"], "columns": {"age": {"range": [18, 90]}, '
            '"city": {"categories": ["Oslo", "Rome"]}}}'
        )
        return remedy, template(self.options)

    @property
    def computed(self) -> Iterable[CellFeatures]:
        return self.encoders.values()

    def inheriting(self, model: dict[str, Any]) -> Schema:
        if not model["encoding"]:
            raise InputError("The run to start from was not trained on a table's columns.")
        declared = of_model(model, self.options, self.encoders)
        if self.declared.classes not in (None, declared.classes):
            raise InputError("The run to start from has other classes. Leave out --classes.")
        return replace(self, declared=declared)

    def fit(self, examples: Examples, allocation: Allocation) -> Fitted:
        if allocation.signal < _LEAST_SIGNAL and not self.declared.covers(self.options):
            raise TooFewClientsError("an encoding")
        labels, encoding, spectrum = fit_table(
            examples.rows,
            ClientIndex(examples.owners),
            allocation,
            self.options,
            self.declared,
            self.encoders,
        )
        return {
            "options": asdict(self.options),
            "encoding": encoding.to_json(),
            "labels": as_json(labels),
            "spectrum": None if allocation.sums.is_exact else list(spectrum),
            **({"groups": self._groups(examples, allocation)} if self.options.group else {}),
        }

    def _groups(self, examples: Examples, allocation: Allocation) -> list[str]:
        column = str(self.options.group)
        declared = self.declared.tokens.get(column)
        return declared or learn_groups(
            examples.rows, ClientIndex(examples.owners), allocation, column
        )

    def encode(self, examples: Examples, fitted: Fitted, lenient: bool) -> Encoded:
        encoding = self.encoding_of(fitted)
        return _labelled(encoding.encode(examples.rows), examples, fitted, lenient)

    def fields(self, fitted: Fitted) -> dict[str, Any]:
        return _label_fields(fitted) | {"encoding": fitted["encoding"]}

    def notices(self, fitted: Fitted, source: str) -> list[str]:
        encoding = Encoding.from_json(fitted["encoding"])
        return [how_read(source, self.options.features, encoding), _task_notice(fitted)]

    def encoding_of(self, fitted: Fitted) -> Any:
        """Our encoder remembers the texts that it has embedded, and may lie elsewhere."""
        stored = Encoding.from_json(fitted["encoding"])
        encoders = dict(self.encoders)
        for kind in ENCODERS:
            then, now = (each.get(kind.kind) for each in (stored.encoders, self.encoders))
            if (then and then.pin.sha256) == (now and now.pin.sha256):
                continue
            # Its repository may have moved on, or have files that the run didn't read.
            is_same = then and now and then.pin.name == now.pin.name
            if not (
                then and now and is_same and (now.pin.name or {*then.pin.files} < {*now.pin.files})
            ):
                raise InputError(_OTHER_ENCODER.format(kind.role))
            encoders[kind.kind] = kind(replace(then.pin, folder=now.pin.folder), folder=now.folder)
        return replace(stored, encoders=encoders)


@dataclass(frozen=True, eq=False)
class ArraySchema:
    """Features that are used as they are given.

    Attributes:
        options: Those of the label, if each example has one.
        questions: How many inputs or labels have a form to learn.
        width: For several labels an example, the number of classes, if it is declared.
        columns: For arrays in a table's cells, whether each column has numbers or characters.
        pixels: Reads a column of photos, which is then the only one.
    """

    options: Options | None
    questions: int
    padding: int | None = None
    width: int | None = None
    columns: dict[str, str] = field(default_factory=dict)
    inherited: Declared | None = None
    pixels: Pixels | None = None

    facts = (
        "The features and labels are used as given, and their shapes and types are public. Any "
        "earlier scaling or encoding that was fitted to the clients' records is outside the "
        "guarantee.",
    )
    remedy = ("Declare the labels with --classes (classes=), which makes them public", None)

    @property
    def asked(self) -> dict[str, Any]:
        options = asdict(self.options) if self.options else {}
        return options | {"padding": self.padding, "width": self.width, "columns": self.columns}

    @property
    def shares(self) -> dict[Share, float]:
        needs: dict[Share, float] = {FORMS: self.questions} if self.questions else {}
        if self.options is None:
            return needs
        return needs | label_shares(self.options, self._declared) | {SIZES: 1, CONSTANT: 1}

    @property
    def computed(self) -> Iterable[CellFeatures]:
        return [self.pixels] if self.pixels else []

    def inheriting(self, model: dict[str, Any]) -> Schema:
        if model["encoding"] or model.get("vocabulary"):
            raise InputError("The run to start from was trained on a table or on text.")
        inherited = labels_of_model(model, self.options) if self.options else None
        return replace(self, inherited=inherited)

    def fit(self, examples: Examples, allocation: Allocation) -> Fitted:
        index, options = ClientIndex(examples.owners), self.options
        parts = {} if self.columns else parts_of(examples.features)
        integers = {name: part for name, part in parts.items() if part.dtype == np.int64}
        targets = {} if options else parts_of(examples.targets)
        fitted = learn_forms(integers, targets, index, allocation, self.padding)
        if options is None:
            return fitted
        asked = examples.rows, index, allocation
        (kind,) = learn_kinds(*asked, [options.label], options, self._declared).values()
        labels = learn_labels(*asked, kind, options, self._declared)
        return fitted | {"options": asdict(options), "encoding": None, "labels": as_json(labels)}

    def encode(self, examples: Examples, fitted: Fitted, lenient: bool) -> Encoded:
        if self.pixels:
            images, is_there = self.pixels.images(examples.rows, *self.columns)
            rows, owners = examples.rows.take(is_there), examples.owners[is_there]
            kept = replace(examples, rows=rows, owners=owners)
            return _labelled(images if is_there.all() else images[is_there], kept, fitted, lenient)
        if self.columns:
            return _labelled(arrays_in(examples.rows, self.columns), examples, fitted, lenient)
        parts = {
            name: _as_fitted(part, name in fitted["large"], examples.rows.name, lenient)
            for name, part in parts_of(examples.features).items()
        }
        features = parts[""] if "" in parts else packed(parts, examples.rows.name)
        if self.options is None:
            return Encoded(
                features, np.asarray(examples.targets), examples.owners, examples.weights
            )
        return _labelled(features, examples, fitted, lenient)

    def fields(self, fitted: Fitted) -> dict[str, Any]:
        if self.options is not None:
            return _label_fields(fitted) | {"array_columns": self.columns}
        padding = 0 if self.padding is None and self._pads_with_zero(fitted) else self.padding
        widths = {name: self.width or form["width"] for name, form in fitted["targets"].items()}
        return {"classes": None, "padding": padding, "class_counts": widths}

    def notices(self, fitted: Fitted, source: str) -> list[str]:
        if self.options is not None:
            return [_task_notice(fitted)]
        pads = (
            "The label 0 comes only at the ends of the sequences, so it is taken as padding. If it "
            "is a class, pass padding=-1."
        )
        return [pads] if self.padding is None and self._pads_with_zero(fitted) else []

    @property
    def _declared(self) -> Declared:
        return self.inherited or Declared(classes=self.options.classes if self.options else None)

    def _pads_with_zero(self, fitted: Fitted) -> bool:
        return any(form["pads_with_zero"] for form in fitted["targets"].values())


def _labelled(features: Features, examples: Examples, fitted: Fitted, lenient: bool) -> Encoded:
    values, kept = of_json(Labels, fitted["labels"]).encode(examples.rows, lenient)
    features = features if kept.all() else subset(features, kept)
    weights = None if examples.weights is None else examples.weights[kept]
    groups = None
    if (names := fitted.get("groups")) is not None:
        places, column = {name: n for n, name in enumerate(names)}, fitted["options"]["group"]
        groups = examples.rows.map(column, lambda c: places.get(token(c), len(names)), np.int16)[
            kept
        ]
    return Encoded(features, values, examples.owners[kept], weights, groups)


def _label_fields(fitted: Fitted) -> dict[str, Any]:
    labels = of_json(Labels, fitted["labels"])
    return {"classes": labels.classes, "target_scale": labels.target_scale}


def _task_notice(fitted: Fitted) -> str:
    classes = fitted["labels"]["classes"]
    task = f"the classes {listing(classes)}" if classes else "a value, by regression"
    return f"The model predicts {task}. To overrule that, use --task or --classes."


def _as_fitted(part: np.ndarray, is_large: bool, name: str, lenient: bool) -> np.ndarray:
    if is_large and part.dtype != np.int64:
        raise InputError(f"The test data's features are integers, but those of {name} are not.")
    if is_large or part.dtype != np.int64:
        return part
    if part.size and not -MAX_EXACT_INTEGER <= part.min() <= part.max() <= MAX_EXACT_INTEGER:
        problem = (
            f"In {name}, some integers are beyond {MAX_EXACT_INTEGER:,}, where float32 rounds "
            "them. They are kept as int64 only if the test data, or many clients, have such ones."
        )
        if not lenient:
            raise InputError(problem)
        warn(problem)
    return part.astype(np.float32)


TASK = "next-token"
_VOTES = 100
_PRETRAINED_FACT = (
    "The pretrained model and its tokenizer are taken as public. Whatever it has learnt of these "
    "clients already is outside the guarantee."
)


@dataclass(frozen=True)
class TextSchema:
    """The texts in one column, for a language model. `tokens` is a declared vocabulary."""

    column: str
    unit: str = TOKEN_UNITS[0]
    tokens: list[str] | None = None
    pretrained: PretrainedVocabulary | None = None

    remedy = ("Declare a public vocabulary with --classes (classes=)", None)
    computed = ()

    def __post_init__(self) -> None:
        check_choice("tokens", self.unit, TOKEN_UNITS)

    @property
    def asked(self) -> dict[str, Any]:
        return {"column": self.column, "unit": self.unit, "tokens": self.tokens}

    @property
    def facts(self) -> tuple[str, ...]:
        windows = "Each client's texts are cut into windows on their own."
        return (windows, _PRETRAINED_FACT) if self.pretrained is not None else (windows,)

    @property
    def shares(self) -> dict[Share, float]:
        # All of ASCII is in any vocabulary of characters, so few are left to learn.
        return (
            {}
            if self.tokens or self.pretrained is not None
            else {VOCABULARY: 1 if self.unit == "words" else 0.01}
        )

    def inheriting(self, model: dict[str, Any]) -> Schema:
        if not (vocabulary := model.get("vocabulary")):
            raise InputError("The run to start from is no language model.")
        if "pretrained" in vocabulary or self.pretrained is not None:
            if repr(vocabulary_of(vocabulary)) != repr(self.pretrained):
                raise InputError("The run to start from has another pretrained model, or none.")
            return self
        return replace(self, unit=vocabulary["unit"], tokens=vocabulary["tokens"])

    def fit(self, examples: Examples, allocation: Allocation) -> Fitted:
        if self.pretrained is not None:
            return self.pretrained.to_json(is_shared=False)
        if self.tokens is not None:
            listed = tuple(dict.fromkeys([*self.tokens, *" " * (self.unit != "words")]))
        elif not (listed := Vocabulary.of(self.unit, self._votes(examples, allocation)).tokens):
            raise TooFewClientsError("any word")
        return {"tokens": list(listed)}

    def encode(self, examples: Examples, fitted: Fitted, lenient: bool) -> Encoded:
        vocabulary = self.fields(fitted)["vocabulary"]
        tokens = (_joined(texts, vocabulary) for texts in self._texts_by_client(examples))
        features, labels, sizes = windows(tokens, vocabulary.window, vocabulary.padding)
        return Encoded(features, labels, np.arange(len(sizes)).repeat(sizes))

    def fields(self, fitted: Fitted) -> dict[str, Any]:
        vocabulary = vocabulary_of({"unit": self.unit} | fitted)
        if isinstance(vocabulary, PretrainedVocabulary) and self.pretrained is not None:
            # A stored run keeps to its own commit, and its folder may have moved.
            stored = replace(vocabulary.pin, folder=self.pretrained.pin.folder)
            vocabulary = (
                self.pretrained if stored == self.pretrained.pin else PretrainedVocabulary(stored)
            )
        return {"classes": None, "padding": vocabulary.padding, "vocabulary": vocabulary}

    def notices(self, fitted: Fitted, source: str) -> list[str]:
        if self.unit != "words" or self.tokens is not None:
            return []
        return [f"{source}, the vocabulary has {len(fitted['tokens']):,} words."]

    def _votes(self, examples: Examples, allocation: Allocation) -> dict[str, float]:
        given = Vocabulary.of(self.unit, {}).tokens
        used = [
            Counter(split(" ".join(each), self.unit)) for each in self._texts_by_client(examples)
        ]
        tokens = sorted(set().union(*used))
        places = {token: place for place, token in enumerate(tokens)}
        # Votes are all but equal, so that a client with too many keeps those that it uses most.
        cells = [
            (client, places[token], 1 + 1e-9 * min(count, 100))
            for client, counts in enumerate(used)
            for token, count in counts.items()
            if allocation.sums.is_exact or token not in given
        ]
        rows, columns, values = np.reshape(cells, (-1, 3)).T
        shape = len(used), len(tokens)
        votes = sparse.csr_matrix((values, (rows.astype(int), columns.astype(int))), shape)
        cost, delta = allocation.cost(VOCABULARY), allocation.names_delta
        return allocation.sums.names(VOCABULARY.name, cost, votes, tokens, _VOTES, delta)

    def _texts_by_client(self, examples: Examples) -> list[list[str]]:
        texts: list[list[str]] = [[] for _ in examples.ids]
        cells = examples.rows.map(self.column, as_text, object)
        for owner, text in zip(examples.owners, cells, strict=True):
            if text:
                texts[owner].append(text)
        return texts


def _joined(texts: list[str], vocabulary: AnyVocabulary) -> list[int]:
    end = vocabulary.end
    return [end, *(n for text in texts for n in (*vocabulary.encode(text), end))]


def windows(
    clients: Iterable[list[int]], length: int, padding: int = PADDING
) -> tuple[np.ndarray, ...]:
    """Returns the tokens, those that follow them, and each client's number of windows."""
    pairs = []
    for tokens in clients:
        pair = np.array([tokens[:-1], tokens[1:]], np.int32)
        pair = np.pad(pair, [(0, 0), (0, -pair.shape[1] % length)], constant_values=padding)
        pairs.append(pair.reshape(2, pair.shape[1] // length, length))
    features, labels = np.concatenate(pairs, axis=1)
    return features.clip(0).astype(np.float32), labels, np.array([pair.shape[1] for pair in pairs])
