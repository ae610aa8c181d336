"""Trains the built-in networks at their defaults on MNIST's writers and Shakespeare's roles."""

import common
import pandas as pd

import tff_clientdp as cdp

RUNS = {
    "writers-cnn-1": ("cnn", 1),
    "writers-cnn-8": ("cnn", 8),
    "writers-scatter-1": ("scatter", 1),
    "writers-scatter-8": ("scatter", 8),
    "roles-ngram-1": ("ngram", 1),
    "roles-ngram-8": ("ngram", 8),
    "roles-rnn-8": ("rnn", 8),
    "roles-transformer-8": ("transformer", 8),
}


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    options.add_argument("--seeds", type=int, default=3, help="rnn and transformer get one")
    arguments = common.parse(options)
    for name in arguments.only[:1] if arguments.quick else arguments.only:
        (model, epsilon), data = RUNS[name], common.natural_clients(arguments, name.split("-")[0])
        for seed in range(1 if model in ("rnn", "transformer") else arguments.seeds):
            settings = cdp.Settings(
                model=model, epsilon=epsilon, seed=seed, rounds=2 if arguments.quick else None
            )
            cdp.train(data, settings, out=arguments.runs / "natural" / f"{name}_{seed}")
    rows = []
    for model_file in sorted((arguments.runs / "natural").glob("*/model.json")):
        summary = cdp.load_results(model_file.parent).summary
        row = {key: summary.get(key) for key in ("accuracy", "perplexity", "rounds")}
        row |= {order: each["accuracy"] for order, each in summary.get("ngrams", {}).items()}
        rows.append(
            {"run": model_file.parent.name, "constant": summary["constant"]["accuracy"]} | row
        )
    common.save_table(pd.DataFrame(rows), arguments.results / "natural_clients.csv")


if __name__ == "__main__":
    main()
