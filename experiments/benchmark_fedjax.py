"""Times FedJAX for benchmark.py: prints each workload's seconds a round. Needs fedjax.

It takes the jit backend. The other, pmap, fails on JAX 0.10.
"""

import json
import sys

import fedjax
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import workloads
from workloads import CLASSES, CLIP_NORM, LEARNING_RATE, NOISE_MULTIPLIER, WIDTH, WORKLOADS


def network(name: str, x: jax.Array) -> jax.Array:
    workload = WORKLOADS[name]
    if name == "CNN":
        for channels in (8, 16):
            x = jax.nn.relu(hk.Conv2D(channels, 3, padding="VALID")(x))
            x = hk.max_pool(x, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        x = jax.nn.relu(hk.Linear(32)(hk.Flatten()(x)))
    elif name == "GRU":
        core, x = hk.GRU(64), hk.Embed(workload.vocabulary, 16)(x.T)
        _, x = hk.dynamic_unroll(core, x, core.initial_state(x.shape[1]))
    elif name == "embedding":
        x = jax.nn.relu(hk.Linear(32)(hk.Embed(workload.vocabulary, 16)(x).mean(axis=1)))
    elif name == "transformer":
        x = transformer(hk.Embed(workload.vocabulary, WIDTH)(x))
    else:
        x = hk.nets.MLP(workload.hidden, activate_final=True)(hk.Flatten()(x))
    return hk.Linear(CLASSES)(x)


def transformer(x: jax.Array) -> jax.Array:
    x += hk.get_parameter("positions", x.shape[1:], init=hk.initializers.RandomUniform(-0.05, 0.05))
    heads, first = workloads.HEADS, hk.initializers.VarianceScaling()
    for _ in range(workloads.BLOCKS):
        x += hk.MultiHeadAttention(heads, WIDTH // heads, w_init=first)(x, x, x)
        x = hk.LayerNorm(-1, True, True)(x)
        x = hk.LayerNorm(-1, True, True)(x + hk.nets.MLP([workloads.INNER_WIDTH, WIDTH])(x))
    return x.mean(axis=1)


def seconds_a_round(name: str, seconds: float) -> float:
    workload, rng = WORKLOADS[name], np.random.default_rng(0)
    features, labels = workload.data()
    model = hk.without_apply_rng(hk.transform(lambda x: network(name, x)))
    state = model.init(jax.random.key(0), features[:1]), jax.random.key(1)

    def loss(weights, batch):
        logits = model.apply(weights, batch["x"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()

    def step(weights, batch):
        slopes = jax.grad(loss)(weights, batch)
        return jax.tree.map(lambda w, slope: w - LEARNING_RATE * slope, weights, slopes)

    def clipped_update(first, last):
        update = jax.tree.map(jnp.subtract, first, last)
        return fedjax.tree_util.tree_clip_by_global_norm(update, CLIP_NORM)

    @jax.jit
    def noised_step(weights, key, total):
        key, drawn = jax.random.split(key)
        noise, scale = optax.tree.random_like(drawn, total), NOISE_MULTIPLIER * CLIP_NORM
        move = jax.tree.map(lambda t, n: (t + scale * n) / workload.cohort, total, noise)
        return jax.tree.map(jnp.subtract, weights, move), key

    def batches(client: int) -> list[dict]:
        """Plain slices, which are faster than FedJAX's shuffled batches."""
        first, size = client * workload.examples, workload.batch_size
        rows = [slice(at, at + size) for at in range(first, first + workload.examples, size)]
        return [{"x": features[each], "y": labels[each]} for each in rows] * workload.epochs

    train = fedjax.for_each_client(lambda weights, _: weights, step, clipped_update)

    def run_round() -> None:
        nonlocal state
        cohort = rng.choice(workload.clients, workload.cohort, replace=False)
        updates = train(state[0], [(client, batches(client), ()) for client in cohort])
        total = fedjax.tree_util.tree_sum(update for _, update in updates)
        state = jax.block_until_ready(noised_step(*state, total))

    return workloads.median_seconds(run_round, seconds)


if __name__ == "__main__":
    seconds, *names = sys.argv[1:]
    print(json.dumps({name: seconds_a_round(name, float(seconds)) for name in names}))
