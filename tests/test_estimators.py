"""The estimators work wherever scikit-learn's own do."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.metrics import get_scorer
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

import tff_clientdp as cdp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "Age": RNG.uniform(20, 80, 3000),
        "luck": RNG.normal(size=3000),
        "city": RNG.choice(["a", "b"], 3000),
    }
)
ILL = np.where(np.abs(X["Age"] - 50) > 15, 10, 2)


def test_a_classifier_in_a_pipeline_is_scored_inspected_and_pickled():
    estimator = cdp.PrivateClassifier(3, random_state=0)
    pipeline = make_pipeline(FunctionTransformer(), estimator)
    with pytest.warns(cdp.PrivacyWarning, match="Cross-validation"):
        pipeline.fit(X, ILL, privateclassifier__groups=np.arange(3000) // 2)
    assert estimator.classes_.tolist() == [2, 10] and estimator.summary_["epsilon"] == 3
    assert "share one of the groups" in estimator.statement_
    assert get_scorer("roc_auc")(pipeline, X, ILL) > 0.95 and pipeline.score(X, ILL) > 0.9
    importances = permutation_importance(pipeline, X, ILL, n_repeats=1).importances_mean
    assert importances[0] > 0.3 > 0.03 > importances[1:].max()
    low, middle, high = partial_dependence(pipeline, X[:200], ["Age"], grid_resolution=3)[
        "average"
    ][0]
    assert min(low, high) > 0.8 > 0.2 > middle
    again = pickle.loads(pickle.dumps(pipeline))
    np.testing.assert_allclose(again.predict_proba(X), pipeline.predict_proba(X))


def test_without_groups_each_row_is_a_client_and_every_fold_is_charged(tmp_path):
    budget, rows = cdp.budget(tmp_path / "budget.json", 8), X[["Age", "luck"]].to_numpy()
    estimator = cdp.PrivateRegressor(3, budget=budget, random_state=0)
    assert cross_val_score(estimator, rows, (X["Age"] - 50) ** 2, cv=2).min() > 0.8
    assert len(budget.summary["charges"]) == 2
    assert "A client is one row" in estimator.fit(rows, X["Age"]).statement_


def few_rounds(kind):
    return kind(10_000, random_state=0, settings=cdp.Settings(rounds=20))


CANNOT_APPLY = {"check_fit2d_1sample": "One client is too few to publish a class of."}


@pytest.mark.slow
@parametrize_with_checks(
    [few_rounds(cdp.PrivateClassifier), few_rounds(cdp.PrivateRegressor)],
    expected_failed_checks=lambda _: CANNOT_APPLY,
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)
