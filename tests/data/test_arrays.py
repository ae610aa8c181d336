import functools
from collections import namedtuple

import numpy as np
import pytest

import tff_clientdp as cdp
from tff_clientdp.errors import InputError

from_arrays = functools.partial(cdp.from_arrays, protect_everyone=False)
from_client_data = functools.partial(cdp.from_client_data, protect_everyone=False)
X = np.arange(24).reshape(4, 2, 3)
Y = np.array([b"no", b"yes", b"no", b"yes"])
Example = namedtuple("Example", "label pixels")


class Clients(dict):
    """Has the two members of a ClientData that are read."""

    client_ids = property(list)
    create_tf_dataset_for_client = dict.__getitem__


def test_arrays_keep_their_shape_and_values():
    data = from_arrays(X, Y, [7, 3, 7, 7], test=(X, Y))
    assert (data.features.dtype, data.classes, data.encoding) == (np.float32, ("no", "yes"), None)
    np.testing.assert_array_equal(data.features[data.partition.rows(np.array([1]))], X[[0, 2, 3]])


def test_about_the_stated_share_is_held_out():
    values = np.arange(5000)
    data = from_arrays(values, values / 7, values, test_fraction=0.3)
    assert data.clients == pytest.approx(3500, abs=100)
    fewer = from_arrays(values[:999], values[:999] / 7, values[:999], test_fraction=0.3)
    assert set(fewer.test_features.flat) == {x for x in data.test_features.flat if x < 999}
    assert data.target_scale[0] == pytest.approx(data.test_features.mean() / 7, rel=0.005)
    assert not set(data.features.flat) & set(data.test_features.flat)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"features": np.where(X == 7, np.nan, X)}, r"row 1, feature \[0, 1\]: nan"),
        ({"features": X * 1e300}, "float32"),
        ({"features": X + 2**24}, "beyond 16,777,216"),
        ({"features": np.array([1, "b", 3, 4], object)}, "from_table"),
        ({"features": [[1], [1, 2], [1], [1]]}, "differ in shape"),
        ({"features": X[:, 0]}, r"shape \(3,\)"),
        ({"labels": np.eye(4)}, "has one label an example"),
        ({"client_ids": [1, 2]}, "one client id for each"),
        ({"client_ids": ["a", "b", float("nan"), "a"]}, "row 2: a blank"),
        ({"client_ids": [1] * 4, "test": None}, "only one client"),
        ({"test": X}, "pair"),
        ({"test": (X[:1], [b"ill"])}, "two classes"),
    ],
)
def test_bad_arrays(changes, message):
    arguments = {"features": X, "labels": Y, "client_ids": range(4), "test": (X, Y)}
    with pytest.raises(InputError, match=message):
        from_arrays(**arguments | changes)


@pytest.mark.parametrize(
    "elements",
    [
        list(zip(X, Y, strict=True)),
        [{"x": x, "y": y, "weight": 1} for x, y in zip(X, Y, strict=True)],
        [Example(y, x) for x, y in zip(X, Y[:, None], strict=True)],
        [(X[:3], Y[:3]), (X[3:], Y[3:])],
        [{"pixels": X, "label": Y[:, None]}],
    ],
)
def test_client_data(elements):
    data = from_client_data(Clients(b=elements, a=[]), test=Clients(c=elements))
    assert (data.partition.sizes().tolist(), data.labels.tolist()) == ([0, 4], [0, 1, 0, 1])
    np.testing.assert_array_equal(data.features, X)


def test_client_data_holds_out_the_same_clients_as_arrays():
    ids = [f"c{i:02}" for i in range(30)]
    source = Clients({name: [([i], i % 2)] for i, name in enumerate(ids)})
    same = from_arrays(np.arange(30), np.arange(30) % 2, ids)
    assert from_client_data(source).fingerprint() == same.fingerprint()


def test_one_clients_type_of_label_changes_no_other_clients():
    source = Clients(a=[([0], True)], b=[([0], 0.5)])
    data = from_client_data(source, test=Clients(t=[([0], True)]), classes=[1, True, 0.5])
    assert data.labels.tolist() == [1, 2]


def test_unusual_fields_must_be_named():
    source, test = (Clients({name: [{"a": X, "b": Y, "c": Y}]}) for name in "st")
    with pytest.raises(InputError, match=r"'a', 'b', 'c'.*feature_key"):
        from_client_data(source, test=test)
    assert from_client_data(source, test=test, feature_key="a", label_key="b").clients == 1


@pytest.mark.parametrize(
    ("elements", "message"),
    [
        ([(X[0] + 2**24, b"no")], "client data.*float32"),
        ([(X[0], b"no"), (X[0, :1], b"no")], "Pad them"),
        ([([1, 2], [2, 3])], "one label"),
        ([(X[0], b"maybe")], "row 0 of client 'a': 'maybe'"),
        ([({"p": 1}, b"no")], "shape {'p'"),
        ([(X[0], b"no"), (X[0] / 2, b"no")], "one dtype"),
        ([], "has an example"),
    ],
)
def test_bad_client_data(elements, message):
    with pytest.raises(InputError, match=message):
        from_client_data(Clients(a=elements), test=Clients(t=[(X, Y)]))


def test_a_lists_places_cannot_hide_who_is_on_it():
    data = from_client_data([[([n], n % 2)] for n in range(40)])
    with pytest.raises(InputError, match="a dict in place of a list"):
        cdp.train(data, cdp.Settings(population=50))
