"""Reproduces Geyer, Klein and Nabi (2017), and trains their model under a real guarantee."""

import argparse
import math
from dataclasses import replace
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import pandas as pd
from common import LONGEST, parse, parser, save_figure, update

import tff_clientdp as cdp


class Row(NamedTuple):
    """A row of the paper's table. Its cohort is the mean that its client updates imply."""

    clients: int
    delta: float
    rounds: int
    cohort: int
    accuracy: float
    client_updates: int


NO_PRIVACY = Row(100, 1e-3, 380, 100, 0.97, 38_000)
SMALL = Row(100, 1e-3, 11, 50, 0.78, 550)
MEDIUM = Row(1000, 1e-5, 54, 220, 0.92, 11_880)
LARGE = Row(10_000, 1e-6, 412, 508, 0.96, 209_500)
GROWING = (20, 30, 40, 45, 45, 45, *[50] * 30)
PAPER_FIGURES = ("accuracy", "rounds", "client_updates")
CURVES = {
    "accuracy": "Test accuracy",
    "not_private_between_client_variance": "Between-client variance",
    "not_private_update_scale": "Update scale",
}


class Run(NamedTuple):
    name: str
    row: Row
    settings: cdp.Settings
    seeds: int = 3
    engine: str = "fast"


def paper_model(input_shape: tuple[int, ...], outputs: int) -> Any:
    from tensorflow import keras

    def dense(inputs: int, units: int, activation: str | None = None) -> Any:
        start = keras.initializers.TruncatedNormal(stddev=1 / math.sqrt(inputs))
        return keras.layers.Dense(units, activation, use_bias=False, kernel_initializer=start)

    body = [dense(math.prod(input_shape), 600, "relu"), dense(600, 100, "relu")]
    return keras.Sequential(
        [keras.Input(input_shape), keras.layers.Flatten(), *body, dense(100, outputs)]
    )


def as_in_the_paper(row: Row) -> cdp.Settings:
    """Takes the noise at which the moments accountant stops after the row's rounds."""
    noise = cdp.calibrate_noise(8, row.cohort / row.clients, row.rounds, row.delta, "moments")
    return cdp.Settings(
        model=paper_model,
        clipping="median",
        sampling="fixed",
        accountant="moments",
        epsilon=8,
        delta=row.delta,
        noise_multiplier=noise,
        clients_per_round=row.cohort,
        batch_size=60,
        local_epochs=4,
        client_learning_rate=0.1,
        client_learning_rate_decay=0.1 ** (40 / 27_000),
        server_momentum=0,
        diagnostics=True,
        seed=0,
    )


def with_a_guarantee(row: Row) -> cdp.Settings:
    """Expects a tenth fewer clients, so that random cohorts stay within the paper's updates."""
    return replace(
        as_in_the_paper(row),
        clipping=cdp.AdaptiveClipping(initial_clip_norm=1.0),
        sampling="poisson",
        accountant="pld",
        noise_multiplier=None,
        rounds=row.rounds,
        clients_per_round=0.9 * row.cohort,
        diagnostics=False,
    )


def all_runs() -> list[Run]:
    small = as_in_the_paper(SMALL)
    plain = replace(small, clipping="none", clients_per_round=100, rounds=NO_PRIVACY.rounds)
    by_budget = replace(small, noise_multiplier=None, rounds=SMALL.rounds)
    cohorts = {"constant-30": 30, "constant-45": 45, "growing": GROWING}
    return [
        Run("paper-100", SMALL, small),
        Run("paper-100-tff", SMALL, replace(small, diagnostics=False), seeds=1, engine="tff"),
        Run("paper-100-growing", SMALL, replace(by_budget, clients_per_round=range(30, 71, 4))),
        Run("paper-100-pld", SMALL, replace(by_budget, accountant="pld")),
        Run("guarantee-100", SMALL, with_a_guarantee(SMALL)),
        *(Run(f"cohort-{m}", SMALL, as_in_the_paper(SMALL._replace(cohort=m))) for m in (20, 100)),
        *(
            Run(name, SMALL, replace(small, noise_multiplier=1, clients_per_round=cohort))
            for name, cohort in cohorts.items()
        ),
        Run("paper-1000", MEDIUM, as_in_the_paper(MEDIUM)),
        Run("guarantee-1000", MEDIUM, with_a_guarantee(MEDIUM), seeds=1),
        Run("no-privacy", NO_PRIVACY, plain, seeds=1),
        Run("paper-10000", LARGE, as_in_the_paper(LARGE), seeds=1),
    ]


def by_round(axes: plt.Axes, curves: pd.DataFrame, labels: dict[str, str], column: str) -> None:
    for name, label in labels.items():
        if not (curve := curves[curves["run"] == name].dropna(subset=column)).empty:
            axes.plot(curve["round"], curve[column], marker=".", markersize=4, label=label)
    axes.set_xlabel("Round")
    axes.legend()


def rows_figure(curves: pd.DataFrame) -> plt.Figure:
    labels = {f"paper-{clients}": f"K = {clients:,}" for clients in (100, 1000, 10_000)}
    labels["no-privacy"] = "K = 100, no privacy"
    figure, all_axes = plt.subplots(1, 3, figsize=(12, 3.6))
    for axes, (column, title) in zip(all_axes, CURVES.items(), strict=True):
        by_round(axes, curves, labels, column)
        axes.set(title=title, xscale="log", yscale="linear" if column == "accuracy" else "log")
    return figure


def cohorts_figure(curves: pd.DataFrame, table: pd.DataFrame) -> plt.Figure:
    figure, (trade, growth) = plt.subplots(1, 2, figsize=(9, 3.6))
    rows = table[table["run"].isin(["cohort-20", "paper-100", "cohort-100"])]
    rows = rows.sort_values("client_updates")
    ticks = [
        f"m = {row.client_updates / row.rounds:g}\nσ = {row.noise_multiplier:g}"
        for row in rows.itertuples()
    ]
    trade.errorbar(ticks, rows["accuracy"], rows.get("accuracy_std"), marker="o", capsize=3)
    trade.set(title="Cohort against noise, 11 rounds", ylabel="Test accuracy", xmargin=0.15)
    labels = {"constant-30": "m = 30", "constant-45": "m = 45", "growing": "m from 20 to 50"}
    by_round(growth, curves, labels, "accuracy")
    growth.set_title("Constant against growing cohorts, σ = 1")
    return figure


def train(run: Run, arguments: argparse.Namespace) -> Any:
    if arguments.quick:
        tiny = replace(run.settings, rounds=1, clients_per_round=3, local_epochs=1)
        run = run._replace(settings=tiny, seeds=1)
    return cdp.sweep(
        cdp.load_data(arguments.data, clients=run.row.clients, examples_per_client=600),
        {},
        run.settings,
        repeats=run.seeds,
        out=arguments.runs / "reproduction" / run.name,
        execution=cdp.Execution(engine=run.engine),
    )


def main() -> None:
    runs, options = {run.name: run for run in all_runs()}, parser(__doc__)
    usual = [name for name in runs if name not in LONGEST]
    options.add_argument("--only", nargs="+", choices=runs, default=usual, help="these runs")
    arguments = parse(options)
    for name in arguments.only:
        results = train(runs[name], arguments)
        paper = {f"paper_{n}": getattr(runs[name].row, n) for n in PAPER_FIGURES}
        scores = results.table.drop(columns="label").assign(**paper)
        means = results.rounds.filter(["round", *CURVES]).groupby("round", as_index=False).mean()
        table = update(arguments.results / "reproduction.csv", name, scores)
        curves = update(arguments.results / "reproduction_rounds.csv", name, means)
    print(table.to_string(index=False))
    curves = curves.reindex(columns=["run", "round", *CURVES])
    save_figure(rows_figure(curves), arguments.results / "reproduction.png")
    save_figure(cohorts_figure(curves, table), arguments.results / "cohorts.png")


if __name__ == "__main__":
    main()
