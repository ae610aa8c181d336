"""Fixed against adaptive clipping: two data sets, two budgets, three seeds."""

import argparse
from dataclasses import replace
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from common import parse, parser, save_figure, save_table

import tff_clientdp as cdp

SETTINGS = cdp.Settings(
    model="mlp", rounds=100, clients_per_round=100, delta=1e-5, eval_every=100, seed=0
)
BUDGETS = (1, 8)
FIXED_NORMS = (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3)
# The first is the default. The last two start 100 times below and above it.
ADAPTIVE = {
    "adaptive": cdp.AdaptiveClipping(),
    "quantile 0.1": cdp.AdaptiveClipping(target_quantile=0.1),
    "quantile 0.9": cdp.AdaptiveClipping(target_quantile=0.9),
    "from 0.001": cdp.AdaptiveClipping(initial_clip_norm=0.001),
    "from 10": cdp.AdaptiveClipping(initial_clip_norm=10),
}


def study(arguments: argparse.Namespace, name: str, data: Any, budget: float) -> tuple[Any, Any]:
    """Returns a table of every rule's accuracy, and the adaptive rules' rounds."""
    rules = {f"fixed {norm:g}": cdp.FixedClipping(norm) for norm in FIXED_NORMS} | ADAPTIVE
    settings = replace(SETTINGS, epsilon=budget, diagnostics=True)
    if arguments.quick:
        rules = {label: rules[label] for label in ("fixed 1", "adaptive")}
        settings = replace(settings, rounds=2)
    results = cdp.sweep(
        data,
        {"clipping": list(rules.values())},
        settings,
        repeats=1 if arguments.quick else 3,
        out=arguments.runs / "clipping" / f"{name}-{budget}",
    )
    labels = dict(zip(results.table["label"], rules, strict=True))
    table = results.table.replace({"label": labels}).assign(data=name, budget=budget)
    columns = ["data", "budget", "label", "accuracy", "accuracy_std", "clip_norm"]
    return table.reindex(columns=columns), results.rounds.replace({"label": labels})


def draw_accuracy(axes: plt.Axes, table: pd.DataFrame) -> None:
    fixed = table[table["label"].str.startswith("fixed")]
    axes.errorbar(
        fixed["clip_norm"], fixed["accuracy"], fixed["accuracy_std"], fmt="ko-", label="fixed"
    )
    for index, row in enumerate(table[table["label"].isin(ADAPTIVE)].itertuples()):
        axes.axhline(row.accuracy, color=f"C{index}", label=row.label)
        spread = row.accuracy - row.accuracy_std, row.accuracy + row.accuracy_std
        axes.axhspan(*spread, color=f"C{index}", alpha=0.15, linewidth=0)
    axes.set(xscale="log", xlabel="Fixed clip norm", ylabel="Test accuracy")


def draw_tracking(axes: plt.Axes, rounds: pd.DataFrame) -> None:
    for index, label in enumerate(ADAPTIVE):
        run = rounds[(rounds["label"] == label) & (rounds["repeat"] == 0)]
        axes.plot(run["round"], run["clip_norm"], color=f"C{index}")
        axes.plot(run["round"], run["not_private_norm_quantile"], ":", color=f"C{index}")
    axes.set(yscale="log", xlabel="Round", ylabel="Clip norm (dotted: true quantile)")


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--fashion", default="fashion-mnist", help="or a folder of its IDX files")
    arguments, studies = parse(options), {}
    for name, source in {"MNIST": arguments.data, "Fashion-MNIST": arguments.fashion}.items():
        data = cdp.load_data(source, clients=3000, examples_per_client=20)
        for budget in BUDGETS[-1:] if arguments.quick else BUDGETS:
            studies[f"{name}, ε = {budget}"] = study(arguments, name, data, budget)
    figure, axes = plt.subplots(2, len(studies), figsize=(13, 6.5))
    for (title, (table, rounds)), above, below in zip(studies.items(), *axes, strict=True):
        draw_accuracy(above, table)
        draw_tracking(below, rounds)
        above.set_title(title)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    save_figure(figure, arguments.results / "clipping.png")
    save_table(
        pd.concat(table for table, _ in studies.values()), arguments.results / "clipping.csv"
    )


if __name__ == "__main__":
    main()
