"""The scatter model at its defaults, on the paper's split and under a real guarantee."""

import argparse
from dataclasses import replace

import matplotlib.pyplot as plt
import pandas as pd
from common import parse, parser, save_figure, save_table

import tff_clientdp as cdp

# For each population: δ, and the paper's accuracy at a nominal ε of 8.
POPULATIONS = {100: (1e-3, 0.78), 1000: (1e-5, 0.92), 10_000: (1e-6, 0.96)}
# These fill in the curve between and beside ε = 1 and 8.
OTHER_BUDGETS = {100: [0.5, 2, 4], 1000: [0.25, 0.5, 2], 10_000: []}
# No constant of the defaults was fitted to this population and budget.
UNSEEN_CLIENTS, UNSEEN_EPSILON = 200, 2.5


def scores(arguments: argparse.Namespace, clients: int) -> pd.DataFrame:
    data = cdp.load_data(arguments.data, clients=clients, examples_per_client=600)
    settings = cdp.Settings(model="scatter", delta=POPULATIONS[clients][0], eval_every=1000, seed=0)
    studies = [("table", [1, 8], 3), ("curve", OTHER_BUDGETS[clients], 3 if clients == 100 else 1)]
    if arguments.quick:
        settings, studies = replace(settings, rounds=2, clients_per_round=5), [("table", [8], 1)]
    tables = [
        cdp.sweep(
            data,
            {"epsilon": budgets},
            settings,
            repeats=seeds,
            out=arguments.runs / "scatter" / f"{name}-{clients}",
        ).table.assign(budget=budgets)
        for name, budgets, seeds in studies
        if budgets
    ]
    return pd.concat(tables).sort_values("budget").assign(clients=clients).drop(columns="label")


def defaults_against_tuning(arguments: argparse.Namespace) -> pd.DataFrame:
    """Tunes rounds and the server's rate around the defaults, on the validation split."""
    data = cdp.load_data(
        arguments.data, clients=UNSEEN_CLIENTS, examples_per_client=600, validation=True
    )
    settings = cdp.Settings(model="scatter", epsilon=UNSEEN_EPSILON, eval_every=1000, seed=0)
    settings = replace(settings, rounds=2, clients_per_round=5) if arguments.quick else settings
    out = arguments.runs / "scatter"
    defaults = cdp.sweep(data, {}, settings, out=out / "unseen-defaults")
    chosen = defaults.summary["runs"][0]["settings"]
    lengths, rates = ([2], [2]) if arguments.quick else ([0.5, 1.5], [0.5, 1, 2])
    grid = {
        "rounds": [round(chosen["rounds"] * factor) for factor in lengths],
        "server_learning_rate": [round(chosen["server_learning_rate"] * f) for f in rates],
    }
    tuned = cdp.sweep(data, grid, settings, out=out / "unseen-grid")
    table = pd.concat([defaults.table.assign(label="defaults"), tuned.table])
    return table[["label", "accuracy", "epsilon", "rounds"]]


def accuracy_figure(table: pd.DataFrame) -> plt.Figure:
    figure, axes = plt.subplots(figsize=(7, 4))
    for clients, rows in table.groupby("clients"):
        (line,) = axes.plot(rows["budget"], rows["accuracy"], "o-", label=f"{clients:,} clients")
        axes.plot(8, POPULATIONS[clients][1], "x", color=line.get_color(), markersize=9, mew=2)
    axes.plot([], "kx", label="Geyer et al. (nominal ε)")
    axes.set(xscale="log", yscale="logit", xlabel="ε", ylabel="MNIST test accuracy")
    axes.minorticks_off()
    for ticks, set_ticks in (
        ([0.25, 0.5, 1, 2, 4, 8], axes.set_xticks),
        ([0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995], axes.set_yticks),
    ):
        set_ticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=4)
    return figure


def main() -> None:
    arguments = parse(parser(__doc__))
    table = pd.concat([scores(arguments, clients) for clients in POPULATIONS])
    save_table(table, arguments.results / "scatter.csv")
    save_figure(accuracy_figure(table), arguments.results / "scatter.png")
    save_table(defaults_against_tuning(arguments), arguments.results / "scatter_defaults.csv")


if __name__ == "__main__":
    main()
