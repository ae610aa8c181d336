"""scikit-learn estimators, which train a table's model with client-level privacy."""

from __future__ import annotations

import contextlib
import io
import tempfile
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from tff_clientdp import api
from tff_clientdp.data.table_loader import from_table
from tff_clientdp.errors import InputError, PrivacyWarning
from tff_clientdp.runs.model_loading import load_model
from tff_clientdp.runs.settings import Execution, Settings
from tff_clientdp.runs.storage.folder import save_model
from tff_clientdp.tables.cells import as_text, fold
from tff_clientdp.tables.declared import PublicSource

_CLIENT, _LABEL = "(groups)", "(y)"
_EACH_FIT = (
    "ε covers this one fit. Cross-validation and grid searches fit many times, and each fit spends "
    "again. Their scores have no noise, and nor has a transformer that was fitted to these rows."
)
_EACH_ROW = "one row, as no groups were given. A person who has several rows is protected less"


class _PrivateEstimator(BaseEstimator):
    _task = ""

    def __init__(
        self,
        epsilon: float | None = None,
        *,
        delta: float | None = None,
        classes: Iterable[object] | None = None,
        categorical_columns: Iterable[str] = (),
        public: PublicSource | None = None,
        budget: str | Path | None = None,
        settings: Settings | None = None,
        random_state: int | None = None,
    ) -> None:
        self.epsilon, self.delta, self.classes = epsilon, delta, classes
        self.categorical_columns, self.public, self.budget = categorical_columns, public, budget
        self.settings, self.random_state = settings, random_state

    def fit(self, X: Any, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Spends ε on the rows, and keeps none of them.

        Args:
            X: A DataFrame or an array. It may hold raw categories, dates, text and gaps.
            groups: Each row's client. Without them, each row is a client.
        """
        table = self._as_table(X, reset=True)
        if y is None:
            raise InputError("This estimator requires y to be passed, but the target y is None.")
        labels = check_array(
            column_or_1d(y, warn=True), ensure_2d=False, dtype=None, input_name="y"
        )
        check_consistent_length(table, labels, groups)
        self._check_labels(labels)
        ids = np.arange(len(table)) if groups is None else column_or_1d(groups)
        data: Any = from_table(
            table.assign(**{_CLIENT: ids, _LABEL: labels}),
            client_column=_CLIENT,
            label_column=_LABEL,
            task=self._task,
            classes=self.classes,
            categorical_columns=self.categorical_columns,
            public=self.public,
        )
        who = _EACH_ROW if groups is None else "all the rows that share one of the groups"
        subject = data.subject._replace(client=who, label="y")
        data = replace(data, subject=subject, facts=(_EACH_FIT,))
        given = {"epsilon": self.epsilon, "delta": self.delta, "seed": self.random_state}
        given = {name: value for name, value in given.items() if value is not None}
        settings = replace(self.settings or Settings(), **given)  # type: ignore[arg-type]
        warnings.warn(_EACH_FIT, PrivacyWarning, stacklevel=2)
        with (
            contextlib.redirect_stderr(io.StringIO()),
            warnings.catch_warnings(record=True) as caught,
        ):
            results = api.train(
                data, settings, budget=self.budget, execution=Execution(progress=False)
            )
        for each in caught:
            warnings.warn(each.message, stacklevel=2)
        self.model_, self.summary_, self.statement_ = (
            results.model,
            results.summary,
            results.statement,
        )
        self._note_classes(labels)
        return self

    def _as_table(self, X: Any, reset: bool) -> pd.DataFrame:
        if not isinstance(X, pd.DataFrame):
            X = check_array(X, dtype=None, ensure_all_finite=False)
        validate_data(self, X, reset=reset, skip_check_array=True)
        names = getattr(self, "feature_names_in_", [f"x{n}" for n in range(X.shape[1])])
        return pd.DataFrame(X).set_axis(list(map(fold, names)), axis=1).reset_index(drop=True)

    def _predicted(self, X: Any) -> pd.DataFrame:
        check_is_fitted(self)
        return self.model_.predict_table(self._as_table(X, reset=False))

    def _check_labels(self, labels: np.ndarray) -> None:
        pass

    def _note_classes(self, labels: np.ndarray) -> None:
        pass

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.non_deterministic = self.random_state is None
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """The model travels as its own files, so that it needs nothing of Keras's pickling."""
        state = dict(super().__getstate__())
        return state | ({"model_": self.model_.files()} if "model_" in state else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "model_" in state:
            with tempfile.TemporaryDirectory() as folder:
                save_model(Path(folder), state["model_"])
                self.model_ = load_model(folder)


class PrivateClassifier(ClassifierMixin, _PrivateEstimator):
    """A classifier that hides, at (ε, δ), whether any one client's rows were in the data.

    **Each fit spends ε again,** as in cross-validation, and a transformer that is fitted before it
    in a `Pipeline` is outside ε. It needs none: it learns its own encoding privately.

    Args:
        epsilon: By default that of `settings`, or else 8.
        classes: The labels, if they are public. By default those that many clients hold.
        categorical_columns: As in `from_table`. So is `public`.
        budget: A budget file, to which each fit is charged.
        settings: Any others, such as the model.
        random_state: For experiments only: whoever knows it can subtract the noise.

    Attributes:
        model_: The trained model, which has `effects` and `export`.
        statement_: The privacy statement. `summary_` has ε and the noised scores.
    """

    _task = "classification"

    def predict(self, X: Any) -> np.ndarray:
        """Returns the likeliest class of each row."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Returns each row's probabilities, in the order of `classes_`."""
        return self._predicted(X).iloc[:, 1:].to_numpy()[:, self._order]

    def _check_labels(self, labels: np.ndarray) -> None:
        check_classification_targets(labels)

    def _note_classes(self, labels: np.ndarray) -> None:
        """Only the published classes are kept, and only the labels' type is read."""
        names = list(map(as_text, self.model_.classes or ()))
        if self.model_.labels_are_text:
            classes = np.array(names, object if labels.dtype == object else str)
        elif labels.dtype == object:
            classes = self.model_.labels
        else:
            classes = self.model_.labels.astype(labels.dtype)
        self._order = np.argsort(classes)
        self.classes_ = classes[self._order]


class PrivateRegressor(RegressorMixin, _PrivateEstimator):
    """A regressor with the arguments and the guarantee of `PrivateClassifier`.

    **Each fit spends ε again,** as in cross-validation, and a transformer that is fitted before it
    in a `Pipeline` is outside ε.
    """

    _task = "regression"

    def predict(self, X: Any) -> np.ndarray:
        """Returns each row's value."""
        return self._predicted(X)["prediction"].to_numpy(float)
