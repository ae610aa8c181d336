"""Scores the defaults on real tables, with the splits of central_models.py.

Skill is measured against the better of a central linear model and central boosted trees.
A run is told the task and nothing else. Its own noised scores are set beside those on new clients.
"""

import contextlib
import io
import warnings

import central_models
import common
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score
from table_sources import TABLES, UNSEEN, Source

import tff_clientdp as cdp

MODELS = ("linear", "curves")
SMALL = (100, 300, 1000)
SMALL_TABLES = ("rwm5yr", "randhie_cost", "flights_july", "egsingle", "guPrenat", "muscatine")
# What a class gets that was too rare to be published.
UNNAMED_CHANCE = 1e-3
AUC_GAPS = (0.07, 0.1)
# The splits of the seeds before this one were in view when the budget was shared out.
FIRST_SEED = 8


def loss_of(model, rows: pd.DataFrame, classes: np.ndarray | None) -> float:
    if classes is None:
        return central_models.loss(model, rows, None)
    known = pd.DataFrame(model.predict_proba(rows), columns=model.classes)
    chances = known.reindex(columns=list(map(str, classes)), fill_value=UNNAMED_CHANCE)
    return log_loss(rows["label"], chances.div(chances.sum(axis=1), axis=0), labels=classes)


def mean_over_label(model, rows: pd.DataFrame, classes: np.ndarray | None) -> float:
    """Returns the mean prediction over the mean label, for a value or the rarer of two classes."""
    if classes is None:
        return model.predict(rows).mean() / rows["label"].mean()
    rarer = rows["label"].astype(str).value_counts(normalize=True).tail(1)
    if len(classes) > 2 or rarer.index[0] not in model.classes:
        return np.nan
    return model.predict_proba(rows)[:, model.classes.index(rarer.index[0])].mean() / rarer.iloc[0]


def trial(source: Source, seen: pd.DataFrame, new: pd.DataFrame, classes, settings) -> dict:
    task = "regression" if source.is_regression else "classification"
    columns = {"client_column": "client", "label_column": "label"}
    with contextlib.redirect_stderr(io.StringIO()):
        table = cdp.from_table(seen, **columns, task=task)
        try:
            run = cdp.train(table, settings, execution=cdp.Execution(progress=False))
        except cdp.InputError as error:
            if "too few clients" not in str(error):
                raise
            return {"refused": 1}
    summary, loss = run.summary, loss_of(run.model, new, classes)
    truths = {"rmse": loss**0.5} if classes is None else {"log_loss": loss}
    if classes is not None and len(classes) == len(run.model.classes) == 2:
        truths["auc"] = roc_auc_score(
            new["label"] == classes[1], run.model.predict_proba(new)[:, 1]
        )
    printed = {name: summary[name] for name in truths if summary[name] is not None}
    auc_error = abs(printed["auc"] - truths["auc"]) if "auc" in printed else np.nan
    return {
        "refused": 0,
        "loss": loss,
        "weights": summary["parameters"],
        "mean_over_label": mean_over_label(run.model, new, classes),
        "prints_its_loss": float(bool(printed.keys() - {"auc"})),
        "auc_error": auc_error,
        # An AUC that isn't printed counts as a miss.
        **{f"auc_within_{gap}": float(auc_error <= gap) for gap in AUC_GAPS if "auc" in truths},
        "says_it_learnt": float(summary["learnt_nothing"] is False),
        "says_it_did_not": float(summary["learnt_nothing"] is True),
        "training_epsilon": summary["training_epsilon"],
    }


def trials(source: Source, most: int | None, seed: int, budgets: list, validation: bool) -> list:
    """`most` is how many clients the run gets, if not all. A refused run counts as the constant."""
    table = source.read()
    classes = None if source.is_regression else np.unique(table["label"])
    seen, new = central_models.split(table, seed)
    if validation:
        seen, new = central_models.split(seen, seed + 100)
    kept = np.random.default_rng(seed).permutation(seen["client"].unique())[:most]
    seen = seen[seen["client"].isin(kept)]
    constant, linear, trees = central_models.baselines(source, seen, new, classes)
    known = {"constant": constant, "central_linear": linear, "central_trees": trees}
    return [
        {"epsilon": epsilon, "model": model, "clients": len(kept), **known, "loss": constant}
        | trial(source, seen, new, classes, cdp.Settings(epsilon=epsilon, model=model, seed=seed))
        for epsilon in budgets
        for model in MODELS
    ]


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--tables", nargs="+", default=list(TABLES))
    options.add_argument("--epsilons", nargs="+", type=float, default=[1, 3])
    options.add_argument("--seeds", type=int, default=5)
    options.add_argument("--small", action="store_true", help=f"cut tables to {SMALL} clients")
    options.add_argument("--validation", action="store_true", help="score inside the run's part")
    arguments = common.parse(options)
    names, budgets = arguments.tables, arguments.epsilons
    seeds = range(FIRST_SEED, FIRST_SEED + arguments.seeds)
    if arguments.quick:
        names, budgets, seeds = ["rwm5yr", "egsingle"], [3], range(1)
    if arguments.small:
        names = [name for name in names if name in SMALL_TABLES]
    warnings.simplefilter("ignore")
    runs = pd.DataFrame(
        {"table": name, "fitted_on": name not in UNSEEN, "cut_to": most or "all", **row}
        for name in names
        for most in (SMALL if arguments.small else [None])
        for seed in seeds
        for row in trials(TABLES[name], most, seed, budgets, arguments.validation)
    )
    keys = ["table", "fitted_on", "cut_to", "epsilon", "model"]
    runs["over_linear"] = np.repeat(runs["loss"][::2].to_numpy(), 2) - runs["loss"]
    grouped = runs.assign(over_constant=runs["loss"] / runs["constant"]).groupby(keys, sort=False)
    means, worst = grouped.mean(), grouped["over_constant"].max()
    means = central_models.with_skill(
        means.assign(central=means.filter(like="central_").min(axis=1))
    )
    possible = (means["constant"] - means["central"]).where(means["skill"].notna())
    # What the curves add to the linear model's skill, and its standard error over the seeds.
    means["over_linear"] /= possible
    means["over_linear_error"] = grouped["over_linear"].sem() / possible
    name = "everyone" + "_small" * arguments.small + "_validation" * arguments.validation
    table = means.assign(worst_over_constant=worst).reset_index()
    common.save_table(table, arguments.results / f"{name}.csv")


if __name__ == "__main__":
    main()
