"""Fixed against adaptive clipping at one total ε, with the search for the fixed norm paid for."""

import argparse
import warnings
from dataclasses import replace
from typing import Any

import common
import pandas as pd
from clipping_study import CASES, FIXED_NORMS, STEPS, UNTUNED, Scorer, table_clients
from table_sources import UNFITTED

import tff_clientdp as cdp

SEARCHED, REPEATS = ["writers-8", "guPrenat-1", "baseball-1"], 8


def clients_of(arguments: argparse.Namespace, name: str) -> tuple[Any, Scorer]:
    """A search picks its winner by the data's own test part, so the score comes from others."""
    if name in UNFITTED:
        return table_clients(name, validation=False)
    new = common.natural_clients(arguments, name)

    def score(results: Any) -> float:
        return (results.model.predict_proba(new.test_features).argmax(1) == new.test_labels).mean()

    return common.natural_clients(arguments, name, validation=True), score


def study(arguments: argparse.Namespace, case: str) -> pd.DataFrame:
    clients, model, epsilon = CASES[case]
    (data, score), rows = clients_of(arguments, clients), []
    for seed in range(1 if arguments.quick else REPEATS):
        folder = arguments.runs / "fair" / f"{case}-{seed}"
        settings = cdp.Settings(
            model=model, epsilon=epsilon, eval_every=50, seed=seed, **STEPS[model]
        )
        settings = replace(settings, rounds=2) if arguments.quick else settings
        runs = {
            "fixed, searched": cdp.sweep(
                data,
                {"clip_norm": FIXED_NORMS},
                replace(settings, clipping="fixed"),
                select=True,
                out=folder / "search",
            )
        }
        for label in list(UNTUNED)[:2]:
            runs[label] = cdp.train(
                data, replace(settings, clipping=UNTUNED[label]), out=folder / label
            )
        rows += [
            {"case": case, "rule": label, "score": score(results)}
            | {key: results.summary[key] for key in ("epsilon", "noise_multiplier")}
            for label, results in runs.items()
        ]
    groups = pd.DataFrame(rows).groupby(["case", "rule"], sort=False)
    return groups.mean().join(groups["score"].agg(["median", "min", "max"])).reset_index()


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--only", nargs="+", choices=SEARCHED, default=SEARCHED)
    arguments = common.parse(options)
    warnings.simplefilter("ignore", cdp.PrivacyWarning)
    cases = arguments.only[-1:] if arguments.quick else arguments.only
    table = pd.concat(study(arguments, case) for case in cases)
    common.save_table(table, arguments.results / "fair_tuning.csv")


if __name__ == "__main__":
    main()
