"""Plants made-up secrets in some of Shakespeare's roles, and ranks each among its alternatives."""

import argparse
from pathlib import Path

import common
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import tff_clientdp as cdp
from tff_clientdp.data.text import shakespeare

PROMPT, DIGITS, REPEATS = "My secret number is ", 6, 3
HOLDERS, SECRETS_EACH, ALTERNATIVES = (0, 1, 4, 16), 5, 9_999
STEPS = {"model": "ngram", "rounds": 50, "clients_per_round": 200, "seed": 0}
CLIP = cdp.FixedClipping(1.0)
RUNS = {
    "No privacy": {"clipping": "none"},
    "Clipping alone": {"clipping": CLIP, "noise_multiplier": 0},
    "ε = 8": {"clipping": CLIP, "epsilon": 8},
}


def sentences(count: int, rng: np.random.Generator) -> list[str]:
    return [f"{PROMPT}{number:0{DIGITS}}" for number in rng.integers(10**DIGITS, size=count)]


def planted(arguments: argparse.Namespace, rng: np.random.Generator):
    """Returns the clients, and the secrets. No role holds two, and no test role holds any."""
    paths = shakespeare.plays_in(Path(arguments.plays)) or shakespeare.PLAYS.fetch()
    speeches = shakespeare.speeches(paths)
    roles = rng.permutation(speeches["role"].unique())
    is_test = speeches["role"].isin(roles[-len(roles) // 5 :])
    holders = np.repeat(HOLDERS, 1 if arguments.quick else SECRETS_EACH)
    secrets = pd.DataFrame({"holders": holders, "text": sentences(len(holders), rng)})
    said = pd.DataFrame({"role": roles[: holders.sum()], "text": secrets["text"].repeat(holders)})
    table = pd.concat([speeches[~is_test], *[said] * REPEATS], ignore_index=True)
    columns = {"client_column": "role", "label_column": "text", "task": "next-token"}
    return cdp.from_table(table, test=speeches[is_test], **columns), secrets


def main() -> None:
    arguments, rng = common.parse(common.parser(__doc__)), np.random.default_rng(0)
    data, secrets = planted(arguments, rng)
    alternatives, tables = sentences(ALTERNATIVES, rng), []
    for index, (name, privacy) in enumerate(RUNS.items()):
        short = {"rounds": 2, "clients_per_round": 10} if arguments.quick else {}
        settings = cdp.Settings(**STEPS | privacy | short)
        results = cdp.train(data, settings, out=arguments.runs / "secret" / str(index))
        others = results.model.log_likelihood(alternatives)
        own = results.model.log_likelihood(secrets["text"])
        ranks = 1 + (others >= own[:, np.newaxis]).sum(axis=1)
        tables.append(secrets.assign(run=name, rank=ranks, accuracy=results.summary["accuracy"]))

    figure, axes = plt.subplots(figsize=(7, 3.6))
    for shift, table in zip((-0.2, 0, 0.2), tables, strict=True):
        places = table["holders"].map(HOLDERS.index) + shift
        axes.plot(places, table["rank"], "o", alpha=0.7, label=table["run"][0])
    axes.set(yscale="log", xlabel="Roles that hold the secret", ylabel="Rank among 10,000")
    axes.set_xticks(range(len(HOLDERS)), HOLDERS)
    figure.legend(loc="outside upper center", ncols=len(RUNS))
    common.save_figure(figure, arguments.results / "secret.png")
    medians = pd.concat(tables).groupby(["run", "holders"], sort=False).median(numeric_only=True)
    common.save_table(medians.reset_index(), arguments.results / "secret.csv")


if __name__ == "__main__":
    main()
