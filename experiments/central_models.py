"""The splits of the real tables, and the models without privacy that ours are measured against.

Skill is (the constant's loss − ours) / (the constant's loss − the central model's). Each seed keeps
another fifth of the clients from the run altogether, and scores on those.
"""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, OrdinalEncoder, StandardScaler
from table_sources import Source

# Hints for the central model alone.
IDS, TEXTS = {"movieId"}, {"title"}


def central_model(table: pd.DataFrame, source: Source):
    features = source.features.split()
    numbers = [name for name in table[features].select_dtypes("number") if name not in IDS]
    texts = [name for name in features if name in TEXTS]
    # One of covid's times is so far out that, left uncut, it would ruin the central model.
    scaler = make_pipeline(
        SimpleImputer(add_indicator=True), MinMaxScaler(clip=True), StandardScaler()
    )
    encoder = make_column_transformer(
        (scaler, numbers),
        (OneHotEncoder(handle_unknown="ignore"), sorted({*features} - {*numbers, *texts})),
        *((CountVectorizer(binary=True), name) for name in texts),
    )
    head = Ridge() if source.is_regression else LogisticRegression(max_iter=2000)
    return make_pipeline(encoder, head)


def loss(model, rows: pd.DataFrame, classes: np.ndarray | None) -> float:
    if classes is None:
        return mean_squared_error(rows["label"], model.predict(rows))
    return log_loss(rows["label"], model.predict_proba(rows), labels=classes)


def split(table: pd.DataFrame, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns the rows that a run gets, and those of a fifth of the clients, to score it on."""
    table = table.fillna(dict.fromkeys(table.select_dtypes(object), ""))
    clients = table["client"].unique()
    is_new = table["client"].isin(clients[np.random.default_rng(seed).random(len(clients)) < 0.2])
    return table[~is_new], table[is_new]


def boosted_trees(table: pd.DataFrame, source: Source):
    """They take a category's 250 commonest values, and no text."""
    features = [name for name in source.features.split() if name not in TEXTS]
    numbers = list(table[features].select_dtypes("number"))
    names = [name for name in features if name not in numbers]
    coder = OrdinalEncoder(
        handle_unknown="use_encoded_value", unknown_value=np.nan, max_categories=250
    )
    kind = HistGradientBoostingRegressor if source.is_regression else HistGradientBoostingClassifier
    trees = kind(
        categorical_features=np.arange(len(features)) < len(names),
        early_stopping=True,
        random_state=0,
    )
    return make_pipeline(make_column_transformer((coder, names), ("passthrough", numbers)), trees)


def baselines(source: Source, seen: pd.DataFrame, new: pd.DataFrame, classes) -> list[float]:
    """Returns the losses of the constant guess, the central linear model and boosted trees."""
    dummy = DummyRegressor() if source.is_regression else DummyClassifier()
    models = dummy, central_model(seen, source), boosted_trees(seen, source)
    return [loss(model.fit(seen, seen["label"]), new, classes) for model in models]


def with_skill(means: pd.DataFrame) -> pd.DataFrame:
    gain, possible = (means["constant"] - means[name] for name in ("loss", "central"))
    return means.assign(
        skill=(gain / possible).where(possible > 0), over_constant=means["loss"] / means["constant"]
    )
