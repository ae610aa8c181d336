"""Turns a table's rows into features, by an encoding that is kept as plain JSON."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from scipy import linalg, sparse

from tff_clientdp.errors import InputError
from tff_clientdp.jsonable import of_json
from tff_clientdp.tables.embedded import Embedded
from tff_clientdp.tables.features import (
    STEPS,
    Lookup,
    NumericFeatures,
    TokenFeatures,
    VectorFeatures,
    id_tokens,
    on_grid,
    read_tokens,
)
from tff_clientdp.tables.pretrained.encoders import ENCODERS, Encoders, ImageEncoder
from tff_clientdp.tables.pretrained.pins import Pin
from tff_clientdp.tables.sparse_rows import Features, SparseRows, stacked_blocks
from tff_clientdp.tables.table import Table

VERSION = 2
MAX_DENSE_WIDTH = 64
_ROWS_PER_BLOCK = 8192

Column = NumericFeatures | TokenFeatures | Embedded | VectorFeatures


def pins_in(encoding: Mapping[str, Any] | None) -> dict[str, dict[str, Any]]:
    """Returns those of an encoding's encoders, by their keys in it."""
    return {kind.key: encoding[kind.key] for kind in ENCODERS if encoding and kind.key in encoding}


def is_embedded_photos(encoding: Mapping[str, Any] | None) -> bool:
    """Returns whether every feature comes from an image encoder."""
    if not encoding or list(pins_in(encoding)) != [ImageEncoder.key]:
        return False
    return all("centre" in column for column in encoding["columns"])


def with_encoders_at(encoding: dict[str, Any] | None, **sources: str | Path | None) -> Any:
    """Returns the encoding, with each encoder that is named to be found at its source."""
    for kind in ENCODERS:
        if (source := sources.get(kind.role.option)) is None:
            continue
        if not (encoding and kind.key in encoding):
            raise InputError(
                f"This model was trained without a {kind.role.title}. Leave out {kind.role.flag}."
            )
        encoding = encoding | {kind.key: Pin(**encoding[kind.key]).at(source, kind.role).to_json()}
    return encoding


@dataclass(frozen=True)
class Encoding:
    """Version 2. A row is its embedded columns, listed tokens, quantities, buckets and vectors.

    Attributes:
        centre: What is taken from each of the first features after the embedded ones, in units
            of 1 / STEPS.
        whitening: What those are then multiplied by, in the same units.
        encoders: Those of any embedded texts and photos.
    """

    columns: Sequence[Column]
    centre: list[int]
    whitening: list[list[int]]
    encoders: Encoders = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Encoding:
        columns = list(map(_column, stored["columns"]))
        kinds = {column.kind for column in columns if isinstance(column, Embedded)}
        encoders = {e.kind: e(Pin(**stored[e.key])) for e in ENCODERS if e.kind in kinds}
        return cls(columns, stored["centre"], stored["whitening"], encoders)

    def to_json(self) -> dict[str, Any]:
        stored = {"version": VERSION, **vars(self), "columns": list(map(asdict, self.columns))}
        del stored["encoders"]
        return stored | {each.key: each.pin.to_json() for each in self.encoders.values()}

    @property
    def width(self) -> int:
        ids = [c.ids for c in self.columns if isinstance(c, NumericFeatures) and c.ids]
        return sum(column.width for column in (*self.columns, *ids))

    @property
    def token_shares(self) -> dict[str, np.ndarray]:
        """The share of the rows that has each listed token, by column, where that is known."""
        found, place = {}, 0
        for column in self.columns:
            tokens = column.ids if isinstance(column, NumericFeatures) else column
            if isinstance(tokens, TokenFeatures):
                end = place + len(tokens.listed)
                found[column.name], place = np.array(self.centre[place:end]) / STEPS, end
        return found

    def encode(self, table: Table) -> Features:
        raw, head = RawRows(self.columns, table, self.encoders), self._head()
        if raw.buckets or raw.width > MAX_DENSE_WIDTH:
            return SparseRows(raw.joined(), *head)
        features = np.empty((len(table), raw.width), np.float32)
        for rows, block in raw.blocks():
            features[rows] = SparseRows(block, *head)[:]
        features += 0  # Whether a sum is 0 or -0 can depend on its order.
        return features

    def _head(self) -> tuple[np.ndarray, np.ndarray]:
        texts = [column for column in self.columns if isinstance(column, Embedded)]
        centre = np.concatenate([*(text.centre for text in texts), self.centre]) / STEPS
        scales = on_grid(np.array([text.scale for text in texts for _ in text.centre]))
        whitening = np.reshape(self.whitening, (len(self.centre),) * 2) / STEPS
        return centre, linalg.block_diag(np.diag(scales), whitening)


class RawRows:
    """A table's features before they are centred and whitened, held column by column."""

    def __init__(
        self, columns: Sequence[Column], table: Table, encoders: Encoders | None = None
    ) -> None:
        """Without the encoders, the embedded columns are left out."""
        edges = np.cumsum([0, *(c.width for c in columns if isinstance(c, NumericFeatures))])
        self._quantities = np.empty((len(table), edges[-1]), np.float32, order="F")
        places = map(slice, edges, edges[1:])
        tokens: list[tuple[Lookup, Lookup]] = []
        texts: list[Lookup] = []
        vectors: list[Lookup] = []
        for column in columns:
            if isinstance(column, Embedded):
                texts += [column.encode(table, encoders[column.kind])] if encoders else []
                continue
            if isinstance(column, TokenFeatures):
                tokens.append(_tokens(table, column))
                continue
            if isinstance(column, VectorFeatures):
                vectors.append(column.encode(table))
                continue
            values = column.read(table)
            self._quantities[:, next(places)] = column.encode(table, values)
            if column.ids and column.reads_words:
                tokens.append(_tokens(table, column.ids))
            elif column.ids:
                tokens.append(column.ids.encode(table, *id_tokens(values)))
        self._listed = texts + [listed for listed, _ in tokens if listed.distinct.shape[1]]
        self._hashed = [hashed for _, hashed in tokens if hashed.distinct.shape[1]] + vectors
        self.buckets = sum(part.distinct.shape[1] for part in self._hashed)
        listed = sum(part.distinct.shape[1] for part in self._listed)
        self.width = listed + int(edges[-1]) + self.buckets

    def blocks(self) -> Iterator[tuple[slice, sparse.csr_matrix]]:
        for start in range(0, len(self._quantities), _ROWS_PER_BLOCK):
            rows = slice(start, start + _ROWS_PER_BLOCK)
            parts = [
                *(part.distinct[part.codes[rows]] for part in self._listed),
                sparse.csr_matrix(self._quantities[rows]),
                *(part.distinct[part.codes[rows]] for part in self._hashed),
            ]
            yield rows, sparse.hstack(parts, "csr").sorted_indices()

    def joined(self) -> sparse.csr_matrix:
        size = np.count_nonzero(self._quantities) + sum(p.size for p in self._listed + self._hashed)
        return stacked_blocks(self.blocks(), (len(self._quantities), self.width), size)


def _tokens(table: Table, column: TokenFeatures) -> tuple[Lookup, Lookup]:
    found = read_tokens(table, column.name, column.kind, column.merges_missing)
    return column.encode(table, *found)


def _column(entry: dict[str, Any]) -> Column:
    by_key: dict[str, Any] = {"listed": TokenFeatures, "centre": Embedded, "width": VectorFeatures}
    return of_json(next((by_key[key] for key in by_key if key in entry), NumericFeatures), entry)
