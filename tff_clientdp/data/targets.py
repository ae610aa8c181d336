"""A population whose examples have a label for each token, or several labels or values."""

import sys

import numpy as np

from tff_clientdp.data.clients import Examples, TestOrigin
from tff_clientdp.data.fields import parts_of, shape_of
from tff_clientdp.data.population import FederatedData
from tff_clientdp.errors import InputError

_FACT = (
    "The features and labels are used as given, and their shapes and types are public. Any earlier "
    "scaling or encoding that was fitted to the clients' records is outside the guarantee."
)


def with_targets(
    name: str, train: Examples, test: Examples, origin: TestOrigin, padding: int | None
) -> FederatedData:
    features, test_features, labels, test_labels = (
        np.asarray(each) for each in (train.features, test.features, train.targets, test.targets)
    )
    for what, ours, theirs in (
        ("features", features, test_features),
        ("labels", labels, test_labels),
    ):
        if shape_of(ours) != shape_of(theirs):
            raise InputError(
                f"The clients' {what} have the shape {shape_of(ours)}, but those of the test data "
                f"have {shape_of(theirs)}. Pad them to one shape."
            )
    if labels.dtype != test_labels.dtype:
        raise InputError(
            f"The clients' labels are {labels.dtype}, but the test data's are {test_labels.dtype}."
        )
    notices = list(origin.notices)
    if padding is None and any(map(_pads_with_zero, parts_of(test_labels).values())):
        padding = 0
        notices.append(
            "The label 0 comes only at the ends of the test sequences, so it is taken as padding. "
            "If it is a class, pass padding=-1."
        )
    for notice in notices:
        print(f"note: {notice}", file=sys.stderr)
    return FederatedData(
        name,
        features,
        labels,
        train.partition(np.ones(len(labels), bool)),
        test_features,
        test_labels,
        classes=None,
        public_facts=(train.count_fact, origin.fact, _FACT),
        test_owners=test.owners if test.has_ids else None,
        notices=tuple(notices),
        ids_are_public=origin.ids_are_public,
        padding=padding,
    )


def _pads_with_zero(labels: np.ndarray) -> bool:
    if labels.ndim != 2 or labels.dtype.kind != "i" or labels.max() < 2 or labels.min() != 0:
        return False
    edges = np.diff(labels == 0, axis=1).sum(axis=1)
    return bool(edges.max() <= 1 and min(np.sum(labels[:, end] == 0) for end in (0, -1)) == 0)
