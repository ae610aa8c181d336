"""Decides how each column of a table is encoded, from what is declared and from sums alone.

The same code reads public test data exactly, and protected clients through noise.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from tff_clientdp.errors import InputError
from tff_clientdp.privacy.statistics import ClientIndex, octaves
from tff_clientdp.privacy.sums import (
    KINDS,
    SCALES,
    TEXT_CENTRES,
    TOKENS,
    UNITS,
    VECTORS,
    WHITENING,
    Allocation,
    Share,
    Sums,
)
from tff_clientdp.tables import cells
from tff_clientdp.tables.declared import QUANTITIES, Declared, Options
from tff_clientdp.tables.embedded import Embedded
from tff_clientdp.tables.encoding import Encoding
from tff_clientdp.tables.features import (
    CENTURY_FROM,
    NumericFeatures,
    TokenFeatures,
    VectorFeatures,
)
from tff_clientdp.tables.fitting.kinds import LARGEST_CLASS, Kind, learn_kinds
from tff_clientdp.tables.fitting.names import (
    MIN_SHARE,
    TEXT_VALUES,
    as_columns,
    label_shares,
    learn_labels,
    learn_tokens,
    varies,
)
from tff_clientdp.tables.fitting.scales import (
    Known,
    Spectrum,
    as_numeric,
    learn_spreads,
    spectrum_of_public,
    whiten,
)
from tff_clientdp.tables.labels import Labels
from tff_clientdp.tables.pretrained.encoders import Encoders
from tff_clientdp.tables.table import Table, listing, warn

_MIN_VALUES = 4
_BINS = 20
_STANDARD_ERRORS = 4
_MAX_CLASSES = 32
_ROUNDING = 1e-12
_VECTOR_NORM = 3
# Below this signal, a feature for each value costs more than it gains.
_SIGNAL_FOR_CODES = 2000


def are_ids(values: np.ndarray, labels: np.ndarray, owners: np.ndarray) -> bool:
    """Whether clients who share a whole number agree on the label, beyond the number's trend.

    `labels` are class numbers or float targets, and `owners` the rows' client numbers.
    """
    known = ~np.isnan(values)
    values, labels, owners = values[known], labels[known], owners[known]
    if (values % 1).any():
        return False
    distinct, codes = np.unique(values, return_inverse=True)
    if len(distinct) < _MIN_VALUES:
        return False
    # With a bin for each value, the trend would explain everything.
    count = min(_BINS, max(len(distinct) // 4, 2))
    edges = np.unique(np.quantile(values, np.linspace(0, 1, count + 1)))
    bins = np.searchsorted(edges[1:-1], values)
    # A holding is one client's rows of one value.
    holdings, holding = np.unique(np.int64(owners) * len(distinct) + codes, return_inverse=True)
    held_values = holdings % len(distinct)
    holders = np.bincount(held_values)
    pairs = max(int(holders @ (holders - 1)), 1)
    squares = products = trend_variance = 0.0
    for outcome in _outcomes(labels):
        trend = _means(outcome, bins)[bins]
        effects = _means(outcome - trend, holding)
        squares += np.sum(effects**2)
        products += np.sum(np.bincount(held_values, effects) ** 2)
        trend_variance += trend.var(ddof=1)
    covariance = (products - squares) / pairs
    standard_error = squares / len(holdings) / np.sqrt(pairs / 2)
    return bool(covariance > max(_STANDARD_ERRORS * standard_error, trend_variance, _ROUNDING))


def _outcomes(labels: np.ndarray) -> Iterable[np.ndarray]:
    if labels.dtype.kind == "f":
        return [labels]
    commonest = np.argsort(-np.bincount(labels), kind="stable")[:_MAX_CLASSES]
    return (labels == label for label in commonest)


def _means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return np.bincount(groups, values) / np.maximum(np.bincount(groups), 1)


_NORMAL = special.ndtri((np.arange(2000) + 0.5) / 2000)
_HEADINGS = {
    **dict.fromkeys(("number", "measure"), "numbers"),
    **dict.fromkeys(("date", "moment"), "dates"),
    **{
        "time": "times",
        "category": "categories",
        "id": "numbers and also categories",
        "vector": "vectors",
        "text": "text",
    },
    **{"embedded": "text, through the encoder", "image": "photos", "": "left out"},
}


class FittedTable(NamedTuple):
    labels: Labels
    encoding: Encoding
    spectrum: Spectrum


def table_shares(options: Options, declared: Declared, has_encoder: bool) -> dict[Share, float]:
    """Returns the statistics that a table may need, each with the most columns that it may have."""
    needs, names = label_shares(options, declared), [] if declared.encoding else options.features
    has_photos, names = options.image in names, [name for name in names if name != options.image]
    kinds = [declared.kinds.get(name) for name in names]
    unknown = kinds.count(None)
    needs[KINDS] = needs.get(KINDS, 0) + 1.5 * unknown
    needs[UNITS] = needs[KINDS]
    open_names = [n for n in names if n not in declared.scales and n not in declared.tokens]
    needs[SCALES] = sum(declared.kinds.get(n, "number") in QUANTITIES for n in open_names)
    needs[TOKENS], needs[VECTORS] = len(open_names), len(options.vectors)
    needs[TEXT_CENTRES] = has_encoder * (unknown + kinds.count("text")) + has_photos
    needs[WHITENING] = declared.whitens * 8 * len(names) ** 2
    return {share: columns for share, columns in needs.items() if columns}


def fit_table(
    rows: Table,
    index: ClientIndex,
    allocation: Allocation,
    options: Options,
    declared: Declared,
    encoders: Encoders,
) -> FittedTable:
    """Returns an encoding whose columns are in order of name."""
    vectors, encoder = options.vectors, encoders.get("text")
    photos = [options.image] if options.image else []
    names = [n for n in options.features if n not in vectors + photos and not declared.encoding]
    names = [options.label, *names]
    kinds = learn_kinds(rows, index, allocation, names, options, declared)
    labels = learn_labels(rows, index, allocation, kinds.pop(options.label), options, declared)
    if declared.encoding:
        encoding = Encoding.from_json(declared.encoding)
        return FittedTable(labels, encoding, spectrum_of_public(encoding))
    known = _quantities(rows, index, allocation, kinds, declared)
    # Hashing needs no knowledge of a column, so it serves for a quantity that wasn't found.
    rest = {n: "category" if k.name in QUANTITIES else k.name for n, k in kinds.items()}
    rest = {name: kind for name, kind in rest.items() if name not in known}
    for name in sorted(rest.keys() & declared.tokens.keys()):
        listed = declared.tokens[name]
        column = TokenFeatures(name, rest.pop(name), listed, 0, 1.0, True)
        known[name] = Known(column, np.ones(len(listed)) / len(listed))
    if allocation.sums.is_exact:
        _refuse_unread(rest, options)
        # Noise would drown the agreement among the few clients who share an id.
        rest |= dict.fromkeys(_id_columns(rows, index, known, labels, options), "code")
    elif allocation.signal > _SIGNAL_FOR_CODES:
        rest |= dict.fromkeys(_possible_codes(known, kinds, declared, options), "code")
    seen = learn_tokens(rows, index, allocation, rest)
    texts = [name for name in rest if seen[name].kind == "text" and encoder]
    if encoder and not texts:
        raise InputError(
            "--text-encoder (text_encoder=) is given, but no column is read as text. That takes "
            f"over {TEXT_VALUES} different values, mostly of two words or more. Name the columns "
            "with --text-columns (text_columns=)."
        )
    seen = {name: each for name, each in seen.items() if name not in texts}
    kept = {*options.categorical, *options.text}
    tokens = as_columns(seen, allocation, options.public, kept)
    if not (known or tokens or texts or vectors or photos):
        repeated = [name for name in seen if len(seen[name].counts) < len(rows)]
        tokens = as_columns(seen, allocation, options.public, repeated)
    for name, column in tokens.items():
        if name in known and isinstance(number := known[name].column, NumericFeatures):
            known[name] = known[name]._replace(column=replace(number, ids=column))
        else:
            held = np.array([seen[name].counts[token] for token in column.listed])
            known[name] = Known(column, held / max(held.sum(), allocation.clients))
    for name in sorted(seen.keys() - known.keys()):
        reason = "no two clients share a value" if varies(seen[name]) else "it never varies"
        warn(f"Column {name!r} is left out: in the test data {reason}.")
    if not (known or texts or vectors or photos):
        raise InputError(
            f"No column of {rows.name} can serve as a feature. It needs one besides the client "
            "and the label, with values that vary in the test data."
        )
    encoding, spectrum = whiten(rows, index, allocation, known, declared.whitens)
    for name in vectors:
        cost = allocation.cost(VECTORS, len(vectors)) / len(vectors)
        columns = [*encoding.columns, _vector(rows, index, name, allocation.sums, cost)]
        encoding = replace(encoding, columns=sorted(columns, key=lambda column: column.name))
        # It isn't centred, so most of its length may lie in one direction.
        spectrum = Spectrum(spectrum.top + _VECTOR_NORM**2 / 2, spectrum.trace + _VECTOR_NORM**2)
    for name in (through := texts + photos):
        cost = allocation.cost(TEXT_CENTRES, len(through)) / len(through)
        encoder = encoders["image" if name in photos else "text"]
        embedded = Embedded.fit(name, rows, index, encoder, allocation.sums, cost)
        columns = sorted([*encoding.columns, embedded], key=lambda column: column.name)
        encoding = replace(encoding, columns=columns, encoders=encoders)
        spectrum = spectrum.with_text(embedded.width)
    return FittedTable(labels, encoding, spectrum)


def how_read(source: str, names: list[str], encoding: Encoding) -> str:
    """Lists the columns by kind, for the data's owner."""
    kinds = {
        c.name: "embedded"
        if isinstance(c, Embedded) and c.kind == "text"
        else "id"
        if getattr(c, "ids", 0)
        else c.kind
        for c in encoding.columns
    }
    groups: dict[str, list[str]] = {heading: [] for heading in _HEADINGS.values()}
    for name in names:
        groups[_HEADINGS[kinds.get(name, "").partition(":")[0]]].append(name)
    return "\n".join(
        [
            f"{source}, the columns are read as",
            *(f"  {heading}: {listing(found)}" for heading, found in groups.items() if found),
            "  To overrule that, use --numeric-columns, --categorical-columns, --text-columns or "
            "--ignore-columns (numeric_columns= and so on).",
        ]
    )


def _quantities(
    rows: Table,
    index: ClientIndex,
    allocation: Allocation,
    kinds: Mapping[str, Kind],
    declared: Declared,
) -> dict[str, Known]:
    columns = {
        n: NumericFeatures(
            n, k.reader, k.notation, century_from=CENTURY_FROM, has_cycles=k.has_clock
        )
        for n, k in kinds.items()
        if k.name in QUANTITIES
    }
    known = {}
    for name in columns.keys() & declared.scales.keys():
        mean, scale = declared.scales[name]
        known[name] = Known(replace(columns[name], mean=mean, scale=scale), mean + scale * _NORMAL)
    readers = {n: functools.partial(c.read, rows) for n, c in columns.items() if n not in known}
    if readers:
        cost = allocation.cost(SCALES, len(readers))
        spreads = learn_spreads(allocation.sums, SCALES.name, cost, index, readers)
        known |= {name: Known(*as_numeric(columns[name], each)) for name, each in spreads.items()}
    return known


def _refuse_unread(rest: Mapping[str, str], options: Options) -> None:
    if unread := sorted(rest.keys() & options.numeric):
        raise InputError(
            f"The test data's values in the numeric column {listing(unread)} are not numbers, "
            "dates or times."
        )


def _id_columns(
    rows: Table, index: ClientIndex, known: Mapping[str, Known], labels: Labels, options: Options
) -> list[str]:
    outcomes, labelled = labels.encode(rows, lenient=True)
    return [
        name
        for name, (column, _) in known.items()
        if isinstance(column, NumericFeatures)
        and column.kind == "measure"
        and name not in options.numeric
        if are_ids(column.read(rows)[labelled], outcomes, index.owners[labelled])
        or _has_words(rows, column)
    ]


def _has_words(rows: Table, column: NumericFeatures) -> bool:
    """Whether a few whole numbers stand beside words, as K does among school grades."""
    values = rows.numbers(column.name, cells.read_measure, column.notation)
    numbers = np.unique(values[np.isfinite(values)])
    return (
        np.isinf(values).mean() > MIN_SHARE
        and len(numbers) <= LARGEST_CLASS
        and not (numbers % 1).any()
    )


def _possible_codes(
    known: Mapping[str, Known], kinds: Mapping[str, Kind], declared: Declared, options: Options
) -> list[str]:
    """Whole numbers may be categories. Those that many clients hold then get a feature each."""
    return [
        name
        for name, (_, sample) in known.items()
        if name not in {*options.numeric, *declared.kinds} and kinds[name].are_whole
        if not np.isin(sample[~np.isnan(sample)].round(6), (0, 1)).all()
    ]


def _vector(rows: Table, index: ClientIndex, name: str, sums: Sums, cost: float) -> VectorFeatures:
    """Its scale is a power of two, so that its values keep their digits."""
    values = rows.arrays(name).reshape(len(rows), -1).astype(float)
    lengths = index.means(np.sqrt(np.square(values).sum(axis=1)))
    usual = octaves(sums, VECTORS.name, cost, lengths, guess=8, span=14).quantile(0.5)
    return VectorFeatures(
        name, "vector", values.shape[1], 2.0 ** round(np.log2(_VECTOR_NORM) - usual)
    )
