"""Can an observer of the released model tell whether a client with unusual data took part?

Each target holds one image of random specks under a random label, and takes part by a coin toss.
The observer knows the targets' data and everyone else's. They train a reference model without
the targets and without noise, and see how much more the released model favours a target's label.
"""

import argparse
from dataclasses import replace
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from common import parse, parser, save_figure, save_table
from sklearn.metrics import roc_auc_score, roc_curve

import tff_clientdp as cdp

DELTA = 1e-5
SETTINGS = cdp.Settings(
    rounds=20,
    sampling_rate=1,
    delta=DELTA,
    server_momentum=0.9,
    eval_every=20,
    client_learning_rate=0.1,
    averaging=0,
)
CONDITIONS = {
    "no privacy": replace(SETTINGS, clipping="none"),
    "ε = 8": replace(SETTINGS, clipping=cdp.FixedClipping(0.1), epsilon=8),
    "ε = 1": replace(SETTINGS, clipping=cdp.FixedClipping(0.1), epsilon=1),
}
TARGETS = 200


def trained(mnist: Any, images: np.ndarray, labels: np.ndarray, settings: cdp.Settings) -> Any:
    """Trains on MNIST's clients, and a client more for each of `images`."""
    everyone = np.arange(mnist.clients)
    rows, owners = mnist.partition.rows(everyone), np.repeat(everyone, mnist.partition.sizes())
    data = cdp.from_arrays(
        np.concatenate([mnist.features[rows], images]),
        np.concatenate([mnist.labels[rows], labels]),
        np.concatenate([owners, mnist.clients + np.arange(len(images))]),
        test=(mnist.test_features, mnist.test_labels),
        protect_everyone=False,
    )
    return cdp.train(data, settings, execution=cdp.Execution(progress=False))


def margins(results: Any, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    logits = results.model.keras(images).numpy()
    return logits[np.arange(len(labels)), labels] - logits.mean(axis=1)


def attack(mnist: Any, settings: cdp.Settings, trials: int) -> pd.DataFrame:
    rng, shape = np.random.default_rng(0), mnist.features.shape[1:]
    noiseless = replace(settings, epsilon=None, noise_multiplier=0, seed=0)
    reference, outcomes = trained(mnist, mnist.features[:0], mnist.labels[:0], noiseless), []
    for trial in range(trials):
        images = rng.choice(np.float32([-1, 1]), (TARGETS, *shape))
        labels, took_part = rng.integers(10, size=TARGETS), rng.random(TARGETS) < 0.5
        released = trained(
            mnist, images[took_part], labels[took_part], replace(settings, seed=trial)
        )
        score = margins(released, images, labels) - margins(reference, images, labels)
        accuracy = released.summary["accuracy"]
        outcomes.append(
            pd.DataFrame({"took_part": took_part, "score": score, "accuracy": accuracy})
        )
    return pd.concat(outcomes)


def highest_true_rate(false_rate: np.ndarray, epsilon: float) -> np.ndarray:
    """Returns what (ε, δ) allows any attack."""
    return np.minimum(
        np.exp(epsilon) * false_rate + DELTA, 1 - np.exp(-epsilon) * (1 - DELTA - false_rate)
    )


def main(arguments: argparse.Namespace) -> None:
    clients, trials = (10, 1) if arguments.quick else (1000, 5)
    mnist = cdp.load_data(arguments.data, clients=clients, examples_per_client=60)
    figure, axes = plt.subplots(figsize=(5.5, 4.6))
    rows, grid = [], np.concatenate([[0], np.geomspace(1e-6, 1, 400)])
    for label, settings in CONDITIONS.items():
        outcomes = attack(mnist, settings, trials)
        false_rate, true_rate, _ = roc_curve(outcomes["took_part"], outcomes["score"])
        (line,) = axes.plot(false_rate, true_rate, label=label, linewidth=2)
        if settings.epsilon:
            bound = highest_true_rate(grid, settings.epsilon)
            axes.plot(grid, bound, "--", color=line.get_color(), label=f"bound at {label}")
        rows.append(
            {
                "condition": label,
                "auc": roc_auc_score(outcomes["took_part"], outcomes["score"]),
                "true_rate_at_5_percent": true_rate[false_rate <= 0.05].max(),
                "accuracy": outcomes["accuracy"].mean(),
            }
        )
    axes.plot([0, 1], [0, 1], "k:", label="guessing")
    axes.set(xlabel="False positive rate", ylabel="True positive rate", title="Did it take part?")
    axes.legend(loc="lower right")
    save_figure(figure, arguments.results / "attack.png")
    save_table(pd.DataFrame(rows), arguments.results / "attack.csv")


if __name__ == "__main__":
    main(parse(parser(__doc__)))
