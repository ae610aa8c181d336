"""Plants made-up secrets in some of Shakespeare's roles, and ranks each among its alternatives."""

import argparse
from pathlib import Path

import common
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import tff_clientdp as cdp
from tff_clientdp.data.text import shakespeare

PROMPT, LENGTH, REPEATS = "My password is ", 12, 3
SECRETS_EACH, ALTERNATIVES = 5, 9_999
# By a secret's holders: characters that the plays lack. In one alphabet, common secrets would
# mask the rare ones.
ALPHABETS = {1: "23456789", 4: "#$%*+/<=", 16: ">@^_{}|~"}
STEPS = {"model": "ngram", "rounds": 50, "clients_per_round": 200, "seed": 0}
# Plain federated averaging, so that the runs differ only in their clipping and noise.
STEPS |= {"client_learning_rate": 30, "batch_size": 100, "max_examples": 10**9, "averaging": 0}
CLIP = cdp.FixedClipping(1.0)
RUNS = {
    "No privacy": {"clipping": "none"},
    "Clipping alone": {"clipping": CLIP, "noise_multiplier": 0},
    "ε = 8": {"clipping": CLIP, "epsilon": 8},
}


def sentences(count: int, holders: int, rng: np.random.Generator) -> list[str]:
    passwords = rng.choice(list(ALPHABETS[holders]), (count, LENGTH))
    return [PROMPT + "".join(password) for password in passwords]


def planted(arguments: argparse.Namespace, rng: np.random.Generator):
    """Returns the clients, and the secrets. No role holds two, and no test role holds any."""
    paths = shakespeare.plays_in(Path(arguments.plays)) or shakespeare.PLAYS.fetch()
    speeches = shakespeare.speeches(paths)
    roles = rng.permutation(speeches["role"].unique())
    is_test = speeches["role"].isin(roles[-len(roles) // 5 :])
    holders = np.repeat(list(ALPHABETS), 1 if arguments.quick else SECRETS_EACH)
    texts = [sentences(1, each, rng)[0] for each in holders]
    secrets = pd.DataFrame({"holders": holders, "text": texts})
    said = pd.DataFrame({"role": roles[: holders.sum()], "text": secrets["text"].repeat(holders)})
    table = pd.concat([speeches[~is_test], *[said] * REPEATS], ignore_index=True)
    columns = {"client_column": "role", "label_column": "text", "task": "next-token"}
    return cdp.from_table(table, test=speeches[is_test], protect_everyone=False, **columns), secrets


def main() -> None:
    arguments, rng = common.parse(common.parser(__doc__)), np.random.default_rng(0)
    data, secrets = planted(arguments, rng)
    alternatives = {holders: sentences(ALTERNATIVES, holders, rng) for holders in ALPHABETS}
    tables = []
    for index, (name, privacy) in enumerate(RUNS.items()):
        short = {"rounds": 2, "clients_per_round": 10} if arguments.quick else {}
        settings = cdp.Settings(**STEPS | privacy | short)
        results = cdp.train(data, settings, out=arguments.runs / "secret" / str(index))
        score = results.model.log_likelihood
        others = {holders: score(texts) for holders, texts in alternatives.items()}
        own = zip(secrets["holders"], score(secrets["text"]), strict=True)
        ranks = [1 + (others[holders] >= likelihood).sum() for holders, likelihood in own]
        tables.append(secrets.assign(run=name, rank=ranks, accuracy=results.summary["accuracy"]))

    figure, axes = plt.subplots(figsize=(7, 3.6))
    for shift, table in zip((-0.2, 0, 0.2), tables, strict=True):
        places = table["holders"].map(list(ALPHABETS).index) + shift
        axes.plot(places, table["rank"], "o", alpha=0.7, label=table["run"][0])
    axes.set(yscale="log", xlabel="Roles that hold the secret", ylabel="Rank among 10,000")
    axes.set_xticks(range(len(ALPHABETS)), ALPHABETS)
    axes.axhline(ALTERNATIVES / 2, color="black", linestyle=":", label="Chance")
    figure.legend(loc="outside upper center", ncols=len(RUNS) + 1)
    common.save_figure(figure, arguments.results / "secret.png")
    medians = pd.concat(tables).groupby(["run", "holders"], sort=False).median(numeric_only=True)
    common.save_table(medians.reset_index(), arguments.results / "secret.csv")


if __name__ == "__main__":
    main()
