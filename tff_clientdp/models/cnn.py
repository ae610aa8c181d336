"""The CNN, and the recipe that it shares with the language models.

Under a constant clip norm, each client takes one step, so long that nearly every update is scaled
to that norm. The server then moves as far as the noise allows. With a short step or another rule,
the clients' updates are averaged as they are.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tff_clientdp.backends.protocol import Network, image_input
from tff_clientdp.data.population import WHOLE_CLIENT, FederatedData
from tff_clientdp.models.spec import ADAPTIVE_RATES, ModelSpec, Outlook, Values, rounded
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.runtime import Shape, tf


class Normalising(ModelSpec):
    """The signal is the number of all updates, over the deviation of their sum's noise.

    Attributes:
        rounds: Those at a signal of 1,000, where the weights move `distance` clip norms in all.
        examples: The most that a client draws in a round.
        updates: The most that all clients send in all.
        long_rate: A client's step that is sure to pass a clip norm of 1.
    """

    rounds: int
    distance: float
    examples: int
    updates: int
    long_rate = 100.0

    def usual_clipping(self, is_table: bool) -> str:
        return "fixed"

    def fill_plan(self, values: Values, outlook: Outlook) -> None:
        values.fill(rounds=round(self.rounds * min(max(outlook.signal / 1000, 0.02), 3) ** 0.55))
        rate = min(self.updates / values["rounds"] / outlook.clients, 1.0)
        values.fill(sampling_rate=rate, max_examples=self.examples)
        values.fill(batch_size=values["max_examples"])
        step = ADAPTIVE_RATES.get(values["client_optimizer"], self.plain_client_rate)
        is_plain = values["client_optimizer"] in (None, "sgd", "nesterov")
        if outlook.rule.is_constant and is_plain and values.local_steps(WHOLE_CLIENT) == 1:
            step = self.long_rate * values.clip_length(outlook.rule)
        values.fill(client_learning_rate=step)
        if outlook.rule.is_constant and "clip_norm" in outlook.rule.fields:
            values.fill(clip_norm=max(values["client_learning_rate"] / self.long_rate, 1e-9))

    def fill_steps(
        self, values: Values, outlook: Outlook, data: FederatedData, plan: Callable[[], Plan]
    ) -> None:
        planned = plan()
        rounds, clip_norm = planned.rounds, values.clip_length(outlook.rule)
        values.fill(averaging=max(1 - 1 / (0.1 * rounds + 1), 0), eval_every=math.ceil(rounds / 10))
        is_scaled = 2 * values["client_learning_rate"] >= self.long_rate * clip_norm
        if values["server_optimizer"] == "adam" or not (outlook.rule.is_constant and is_scaled):
            return
        signal = sum(planned.clients_per_round) / max(math.hypot(*planned.deviations), 1e-9) / 1000
        # Longer steps than this are unstable, even without noise.
        step = min(self.distance * max(signal, 1e-9) / rounds, 2 * self.distance / self.rounds)
        values.fill(server_momentum=min(max(1 - 8 / rounds, 0), 0.8))
        values.fill(
            server_learning_rate=rounded(step * (1 - values["server_momentum"]) / clip_norm)
        )


def cnn(input_shape: Shape, outputs: int) -> tf.keras.Model:
    """Few weights to noise, and activations that the noise can't blow up."""
    from tff_clientdp.backends.keras.layers import Standardised

    layers = tf.keras.layers
    return tf.keras.Sequential(
        [
            *image_input(input_shape),
            layers.Conv2D(16, 5, strides=2, padding="same", activation="relu"),
            layers.MaxPooling2D(padding="same"),
            Standardised(),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(padding="same"),
            layers.Flatten(),
            Standardised(),
            layers.Dense(outputs, kernel_initializer="zeros"),
        ]
    )


class Cnn(Normalising):
    name, reads_images, plain_client_rate = "cnn", True, 0.1
    rounds, distance, examples, updates = 70, 90, 64, 40_000

    def network(self, settings: Any, data: FederatedData) -> Network:
        return Network(cnn, is_dense=False)
