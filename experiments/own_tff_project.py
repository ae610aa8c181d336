"""An ordinary TFF script, made private by the factory and by Poisson sampling."""

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from sklearn.datasets import load_digits

import tff_clientdp as cdp

COHORT, ROUNDS = 40, 15

images, labels = load_digits(return_X_y=True)
images = (images / 16).astype(np.float32)
clients = [
    tf.data.Dataset.from_tensors((images[start : start + 5], labels[start : start + 5]))
    for start in range(0, 1500, 5)
]


def model_fn() -> tff.learning.models.VariableModel:
    model = tf.keras.Sequential([tf.keras.Input([64]), tf.keras.layers.Dense(10)])
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return tff.learning.models.from_keras_model(model, loss, clients[0].element_spec)


factory = cdp.dp_aggregator(noise_multiplier=1.0, clients_per_round=COHORT)
process = tff.learning.algorithms.build_unweighted_fed_avg(
    model_fn,
    tff.learning.optimizers.build_sgdm(0.5),
    tff.learning.optimizers.build_sgdm(2.0, momentum=0.8),
    model_aggregator=factory,
)
with cdp.tff_worker():
    state = process.initialize()
    for _ in range(ROUNDS):
        state = process.next(state, cdp.poisson_cohort(clients, COHORT)).state

kernel, bias = state.global_model_weights.trainable
accuracy = np.mean((images[1500:] @ kernel + bias).argmax(axis=1) == labels[1500:])
epsilon = factory.epsilon(state, len(clients), delta=1e-4, sampling="poisson")
print(f"accuracy {accuracy:.2f} at ε = {epsilon:.3f}")
assert accuracy > 0.4, "the model didn't learn"
