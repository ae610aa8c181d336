"""Every mechanism at one budget, on MNIST's writers and Shakespeare's roles."""

import argparse
from dataclasses import replace
from pathlib import Path

import common
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import tff_clientdp as cdp

MECHANISMS = {
    "Poisson": {},
    "Banded": {"correlation": "banded"},
    "Turns": {"sampling": "min-separation"},
    "BLT": {"correlation": "blt"},
    "Distributed": {"trust": "distributed"},
    "Local": {"trust": "local"},
}
# The clients, the settings, the budgets and the seeds. All else is the default.
CASES = {
    "writers": ("writers", cdp.Settings(model="cnn", clients_per_round=100, rounds=50), (8, 1), 3),
    "rare writers": (
        "writers",
        cdp.Settings(model="cnn", clients_per_round=16, rounds=300),
        (8,),
        3,
    ),
    "roles": ("roles", cdp.Settings(model="ngram", clients_per_round=100, rounds=40), (8, 1), 1),
}


def server_bytes(folder: Path) -> int:
    """Returns the size of all that the server keeps from one round to the next."""
    with np.load(folder / "private" / "checkpoint.npz") as stored:
        return sum(stored[name].nbytes for name in stored if name not in ("header", "schedules"))


def run(data, settings: cdp.Settings, folder: Path) -> dict[str, float]:
    summary = cdp.train(data, settings, out=folder).summary
    return {
        "accuracy": summary["accuracy"],
        "constant": summary["constant"]["accuracy"],
        "noise_multiplier": summary["noise_multiplier"],
        "bytes_a_turn": summary["bytes_sent"] / summary["client_updates"],
        "server_bytes": server_bytes(folder),
    }


def study(arguments: argparse.Namespace, case: str) -> pd.DataFrame:
    clients, settings, budgets, seeds = CASES[case]
    if arguments.quick:
        settings, budgets, seeds = replace(settings, rounds=2, clients_per_round=4), [8], 1
    data, rows = common.natural_clients(arguments, clients), []
    for epsilon in budgets:
        for name, mechanism in MECHANISMS.items():
            for seed in range(seeds):
                folder = arguments.runs / "mechanisms" / f"{case}-{epsilon}-{name}-{seed}"
                found = run(
                    data, replace(settings, epsilon=epsilon, seed=seed, **mechanism), folder
                )
                rows.append({"case": case, "epsilon": epsilon, "mechanism": name} | found)
    groups = pd.DataFrame(rows).groupby(["case", "epsilon", "mechanism"], sort=False)
    return groups.mean().assign(accuracy_std=groups["accuracy"].std()).reset_index()


def draw(table: pd.DataFrame) -> plt.Figure:
    groups = table.groupby(["case", "epsilon"], sort=False)
    figure, panels = plt.subplots(1, len(groups), figsize=(12, 2.8), sharey=True, squeeze=False)
    for axes, ((case, epsilon), rows) in zip(panels[0], groups, strict=True):
        axes.barh(rows["mechanism"], rows["accuracy"], xerr=rows["accuracy_std"].fillna(0))
        axes.axvline(rows["constant"].iloc[0], color="black", linestyle=":")
        axes.set(title=f"{case.capitalize()}, ε = {epsilon}")
    panels[0, 0].invert_yaxis()
    figure.supxlabel("Test accuracy (dotted: a constant guess)", fontsize="medium")
    return figure


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    arguments = common.parse(options)
    cases = arguments.only[:1] if arguments.quick else arguments.only
    table = pd.concat(study(arguments, case) for case in cases)
    common.save_figure(draw(table), arguments.results / "mechanisms.png")
    common.save_table(table, arguments.results / "mechanisms.csv")


if __name__ == "__main__":
    main()
