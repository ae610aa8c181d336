"""Trains the built-in networks at their defaults on MNIST's writers and Shakespeare's roles."""

import common
import pandas as pd

import tff_clientdp as cdp

RUNS = {
    "writers-cnn-1": ("cnn", 1),
    "writers-cnn-8": ("cnn", 8),
    "writers-scatter-1": ("scatter", 1),
    "writers-scatter-8": ("scatter", 8),
    "roles-rnn-1": ("rnn", 1),
    "roles-rnn-8": ("rnn", 8),
    "roles-transformer-8": ("transformer", 8),
}


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--plays", default="shakespeare", help="or a folder of the plays")
    options.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    options.add_argument("--seeds", type=int, default=3)
    arguments = common.parse(options)
    for name in arguments.only:
        (model, epsilon), is_text = RUNS[name], name.startswith("roles")
        data = (
            cdp.load_data(arguments.plays)
            if is_text
            else cdp.load_data(arguments.data, partition="writers")
        )
        for seed in range(arguments.seeds):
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
