"""How each kind of column is recognised, and what features it gives."""

import json

import numpy as np
import pandas as pd
import pytest

import tff_clientdp as cdp
from tff_clientdp.runs.storage.stored_tables import encode_rows, stored_encoding
from tff_clientdp.tables.sparse_rows import SparseRows
from tff_clientdp.tables.table import DataWarning

ROWS = 6000
RNG = np.random.default_rng(0)
FILMS, COIN = RNG.integers(300, size=ROWS), RNG.random(ROWS)
IS_LIKED = np.random.default_rng(1).random(300)[FILMS] > COIN


def load(y=IS_LIKED, options=None, **columns):
    table = pd.DataFrame({"id": np.arange(ROWS) // 10, "y": y} | columns)
    return cdp.from_table(
        table, client_column="id", label_column="y", protect_everyone=False, **options or {}
    )


def read_as(data):
    (notice,) = [each for each in data.notices if "columns are read as" in each]
    return notice.splitlines()[1].split(":")[0].strip()


@pytest.mark.parametrize(
    ("cells", "options", "kind"),
    [
        (FILMS, {}, "numbers and also categories"),
        (FILMS, {"numeric_columns": "x"}, "numbers"),
        (np.round(100 * COIN), {}, "numbers"),
        (np.round(100 * COIN), {"categorical_columns": "x"}, "categories"),
        (pd.Categorical(10_000 + FILMS % 7), {}, "categories"),
        ([f"film {film}, a story" for film in FILMS], {}, "text"),
        ([f"film {film % 3}" for film in FILMS], {"text_columns": "x"}, "text"),
        ([f"{film % 24}:{film % 60:02}" for film in FILMS], {}, "times"),
        ([f"{1 + film % 28:02}Sep2024" for film in FILMS], {}, "dates"),
        ([f"{value:.2f} EUR" for value in COIN], {}, "numbers"),
        ([f"{film % 9} {'kg' if film % 2 else 'lb'}" for film in FILMS], {}, "categories"),
    ],
)
def test_a_column_is_recognised_or_overruled_and_the_terminal_says_how(cells, options, kind):
    data = load(x=cells, options=options)
    assert read_as(data) == kind
    assert stored_encoding(data.encoding).width == data.features.shape[1]


def test_amounts_read_as_their_numbers_and_another_unit_as_missing():
    plain, amounts = load(x=COIN.round(2)), load(x=[f"{value:.2f} EUR" for value in COIN])
    np.testing.assert_array_equal(amounts.features, plain.features)
    with pytest.warns(DataWarning) as warned:
        odd = encode_rows(amounts.encoding, pd.DataFrame({"x": ["9 USD", "", "9 EUR"]}))
    assert "'9 USD' is not a number in eur" in str(warned[0].message)
    assert odd[0] == odd[1] != odd[2]


def test_a_column_cannot_be_declared_two_things_or_numbers_that_it_is_not():
    with pytest.raises(cdp.InputError, match="more than one of"):
        load(x=FILMS, options={"numeric_columns": "x", "text_columns": "x"})
    with pytest.raises(cdp.InputError, match="numeric column 'x'"):
        load(x=np.where(IS_LIKED, "a", "b"), options={"numeric_columns": "x"})


def test_the_test_features_are_whitened():
    data = load(a=COIN, b=FILMS / 7, c=COIN + FILMS / 300)
    spreads = np.linalg.eigvalsh(np.cov(data.test_features.T))
    # c follows from a and b, and the direction that they lack is not blown up.
    assert spreads == pytest.approx([0, 0.9, 0.95], abs=0.03)


def test_many_ids_take_memory_by_the_row_and_index_as_dense_rows():
    data = load(x=[f"item{number}" for number in RNG.integers(3000, size=ROWS)])
    features = data.features
    assert isinstance(features, SparseRows) and features.shape[1] > 10_000
    assert features.raw.nnz == len(features)
    assert (features[:3].dtype, features[:3].shape) == (np.float32, (3, features.shape[1]))
    assert "item" not in json.dumps(data.shareable)


def test_a_word_is_listed_only_if_five_test_clients_use_it():
    texts = [
        f"{'good' if liked else 'poor'} said client{n // 10}" for n, liked in enumerate(IS_LIKED)
    ]
    (column,) = load(x=texts).encoding["columns"]
    assert column["listed"] == ["good", "poor", "said"]


@pytest.mark.parametrize("cells", [COIN, FILMS, [f"film {film}, a story" for film in FILMS]])
def test_a_row_is_encoded_alike_in_any_company(cells):
    rows = pd.DataFrame({"x": cells, "z": np.exp(9 * COIN)})
    encoding = json.loads(json.dumps(load(**rows).encoding))
    together = encode_rows(encoding, rows)
    np.testing.assert_array_equal(encode_rows(encoding, rows[77:78])[:], together[77:78])
