"""Fixed against adaptive clipping, whole and by layer, on natural clients."""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import common
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, mean_squared_error
from table_sources import UNFITTED

import tff_clientdp as cdp

# The clients, the model and the budget.
CASES = {
    "writers-8": ("writers", "mlp", 8),
    "writers-1": ("writers", "mlp", 1),
    "roles-8": ("roles", "ngram", 8),
    "guPrenat-1": ("guPrenat", "linear", 1),
    "baseball-1": ("baseball", "linear", 1),
}
# Plain federated averaging, so that the rules differ in nothing but their clipping.
_PLAIN = {"rounds": 50, "batch_size": 100, "max_examples": 10**9, "averaging": 0}
STEPS = {
    "mlp": _PLAIN | {"client_learning_rate": 0.1},
    "ngram": _PLAIN | {"client_learning_rate": 30, "server_learning_rate": 1},
    "linear": {"test_tuning": "scale"},
}
FIXED_NORMS = (0.03, 0.1, 0.3, 1, 3, 10)
UNTUNED = {
    "adaptive": cdp.AdaptiveClipping(),
    "adaptive, quantile 0.9": cdp.AdaptiveClipping(target_quantile=0.9),
    "adaptive, per layer": cdp.PerLayerAdaptiveClipping(),
}
Scorer = Callable[[Any], float]


def table_clients(name: str, validation: bool) -> tuple[Any, Scorer]:
    """Scores the share of a constant's loss that a model removes, on clients that no run sees."""
    source = UNFITTED[name]
    table = source.read()
    clients = table["client"].unique()
    fifths = dict(
        zip(clients, np.random.default_rng(0).integers(5, size=len(clients)), strict=True)
    )
    fifth = table["client"].map(fifths)
    seen, new = table[fifth > 1], table[fifth == int(validation)]
    task = "regression" if source.is_regression else None
    data = cdp.from_table(
        seen, client_column="client", label_column="label", task=task, protect_everyone=False
    )

    def score(results: Any) -> float:
        if source.is_regression:
            loss, ours = mean_squared_error, results.model.predict(new)
            constant = [seen["label"].mean()] * len(new)
        else:
            loss, ours = log_loss, results.model.predict_proba(new)
            constant = [seen["label"].value_counts(normalize=True).sort_index()] * len(new)
        return 1 - loss(new["label"], ours) / loss(new["label"], np.array(constant))

    return data, score


def scores(
    arguments: argparse.Namespace, case: str, rules: dict[str, Any], validation: bool
) -> pd.DataFrame:
    clients, model, epsilon = CASES[case]
    data, score = (
        table_clients(clients, validation)
        if clients in UNFITTED
        else (
            common.natural_clients(arguments, clients, validation),
            lambda results: results.summary["accuracy"],
        )
    )
    settings = cdp.Settings(model=model, epsilon=epsilon, eval_every=50)
    settings = replace(settings, rounds=2) if arguments.quick else settings
    split, rows = "validation" if validation else "test", []
    for label, rule in rules.items():
        found = []
        for seed in range(1 if validation or arguments.quick or clients == "roles" else 3):
            folder = arguments.runs / "clipping" / f"{case}-{split}" / f"{label}-{seed}"
            steps = STEPS[model] | ({"rounds": 2} if arguments.quick else {}) if rule else {}
            if model == "ngram":
                steps |= {"clients_per_round": round(3 * data.clients**0.5)}
            asked = replace(settings, clipping=rule, seed=seed, **steps)
            found.append(score(cdp.train(data, asked, out=folder)))
        spread = pd.Series(found).std()
        rows.append(
            {"case": case, "split": split, "rule": label, "score": np.mean(found), "std": spread}
        )
    return pd.DataFrame(rows)


def study(arguments: argparse.Namespace, case: str) -> pd.DataFrame:
    """Chooses the fixed norm on the validation split, and scores each rule on the test split."""
    norms = FIXED_NORMS[:2] if arguments.quick else FIXED_NORMS
    fixed = {f"fixed {norm:g}": cdp.FixedClipping(norm) for norm in norms}
    trials = scores(arguments, case, fixed | UNTUNED, validation=True)
    best = norms[trials["score"][: len(norms)].argmax()]
    tuned = {
        f"fixed {best:g}": cdp.FixedClipping(best),
        f"fixed {best:g}, per layer": cdp.PerLayerFixedClipping(best),
    }
    own = {"the table's default": None} if CASES[case][0] in UNFITTED else {}
    final = scores(arguments, case, tuned | UNTUNED | own, validation=False)
    return pd.concat([trials.assign(clip_norm=pd.Series(norms)), final])


def draw(studies: dict[str, pd.DataFrame]) -> plt.Figure:
    figure, panels = plt.subplots(1, len(studies), figsize=(13, 3.2), squeeze=False)
    for axes, (case, table) in zip(panels[0], studies.items(), strict=True):
        trials = table[table["split"] == "validation"].set_index("rule")
        axes.semilogx(trials["clip_norm"], trials["score"], "ko-", label="fixed")
        for index, label in enumerate(UNTUNED):
            axes.axhline(trials.loc[label, "score"], color=f"C{index}", label=label)
        clients, _, epsilon = CASES[case]
        axes.set(title=f"{clients}, ε = {epsilon}", xlabel="Fixed clip norm")
    panels[0, 0].set_ylabel("Validation score")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    arguments = common.parse(options)
    warnings.simplefilter("ignore", cdp.PrivacyWarning)
    cases = arguments.only[-1:] if arguments.quick else arguments.only
    studies = {case: study(arguments, case) for case in cases}
    common.save_figure(draw(studies), arguments.results / "clipping.png")
    common.save_table(pd.concat(studies.values()), arguments.results / "clipping.csv")


if __name__ == "__main__":
    main()
