"""The linear model and the MLP, with their recipes for tables and for images.

On a table, every client sends its summed gradient in every round. Clipping that at the median
would cut nearly every client with a rare outcome or a large cost, so the norm is set as high as
the noise allows.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tff_clientdp.backends.protocol import Network, check_weight_count, image_shape
from tff_clientdp.data.baseline import GradientStatistics
from tff_clientdp.data.population import WHOLE_CLIENT, FederatedData
from tff_clientdp.models.spec import ADAPTIVE_RATES, ModelSpec, Outlook, Values, rounded
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.runtime import Shape, tf

# Bias and noise balance when the share that is clipped is about this many times the noise's norm.
_CLIPPED_PER_NOISE = 6
_LEAST_QUANTILE = 0.3
# The share of the constant's loss that the noise may add.
_BEARABLE_HARM = 1 / 50
# The most that whitening stretches a feature, squared.
_WHITENED_SCALE = 10
# Several local steps add up like one while they go this share of the way to the client's optimum.
_SHORT_OF_OPTIMUM = 0.3
# These optimisers' first steps follow little more than the gradient's signs.
_BY_SIGN, _BY_SIGN_DISTANCE = (*ADAPTIVE_RATES, "adagrad"), 2


def dense(
    input_shape: Shape, outputs: int, hidden: tuple[int, ...] = (), use_bias: bool = True
) -> tf.keras.Model:
    widths = [math.prod(input_shape), *hidden, outputs]
    check_weight_count(sum(map(math.prod, itertools.pairwise(widths))))
    body = [tf.keras.layers.Dense(width, activation="relu") for width in hidden]
    first = "glorot_uniform" if hidden else "zeros"
    head = tf.keras.layers.Dense(outputs, use_bias=use_bias, kernel_initializer=first)
    return tf.keras.Sequential(
        [tf.keras.Input(input_shape), tf.keras.layers.Flatten(), *body, head]
    )


class Linear(ModelSpec):
    name, has_dense_head = "linear", True
    # On images, a client's step is this over the largest eigenvalue of their second moment.
    image_step = 20.0

    def network(self, settings: Any, data: FederatedData) -> Network:
        widths = tuple(settings.hidden or ())
        return Network(functools.partial(dense, hidden=widths), is_linear=not widths)

    def usual_clipping(self, is_table: bool) -> str:
        return "fixed" if is_table else "adaptive"

    def takes_every_client(self, is_table: bool) -> bool:
        return is_table

    def fill_plan(self, values: Values, outlook: Outlook) -> None:
        if outlook.is_table:
            tuning = "bias-and-scale" if outlook.rule.is_constant else "scale"
            values.fill(sampling_rate=1.0, test_tuning="none" if values["class_weight"] else tuning)

    def fill_steps(
        self, values: Values, outlook: Outlook, data: FederatedData, plan: Callable[[], Plan]
    ) -> None:
        # A stored run has its settings already, and may lack the gradients.
        if outlook.is_table and data.gradients:
            _fill_for_table(values, self.as_the_head_sees(values, data, plan()), data, plan())
        elif data.protected is None and data.classes and image_shape(data.features.shape[1:]):
            assert data.gradients is not None
            rate = rounded(min(self.image_step / data.gradients.top, 2))
            rate = ADAPTIVE_RATES.get(values["client_optimizer"], rate)
            values.fill(client_learning_rate=rate, averaging=max(1 - 10 / plan().rounds, 0))
            if "target_quantile" in outlook.rule.fields:
                # An adaptive norm takes some 23 rounds to grow tenfold.
                values.fill(clip_norm=rounded(max(values["client_learning_rate"] / 5, 0.1)))

    def as_the_head_sees(self, values: Values, data: Any, plan: Plan) -> GradientStatistics:
        return data.gradients


class Auto(Linear):
    """Stands for the model that suits the data, until the data is known."""

    name = "auto"


def training_and_noise(data: FederatedData, plan: Plan) -> tuple[float, float]:
    """Returns the clients who train, and the noise of the mean over all rounds, in clip norms."""
    training = float(plan.clients)
    if data.protected and data.statistics:
        training = data.statistics.clients * (1 - data.protected.test_fraction)
    return training, min(math.hypot(*plan.deviations / plan.clients_per_round) / plan.rounds, 1e6)


class Mlp(Linear):
    name, hidden, image_step = "mlp", (64,), 5.0

    def as_the_head_sees(self, values: Values, data: Any, plan: Plan) -> GradientStatistics:
        """The hidden layers start out keeping a row's length, and ReLU gives its units a mean."""
        seen = data.gradients
        return replace(seen, top=max(seen.top, 1 + seen.trace / math.pi))


def _fill_for_table(
    values: Values, seen: GradientStatistics, data: FederatedData, plan: Plan
) -> None:
    """It works in units of a usual client's mean gradient. For values, the loss is ½ error²."""
    assert data.encoding is not None
    rounds, outputs = plan.rounds, len(data.classes or [0])
    # Of the loss's Hessian in the outputs, at the constant: the largest eigenvalue, and the trace.
    curvature, total_curvature, constant_loss = 1.0, 1.0, 0.5
    mean_weight = stretch = 1.0
    if outputs > 1:
        shares = data.baseline.shares
        if values["class_weight"]:
            # The weights act like other shares of the classes, and lengthen every gradient.
            weights = data.class_weights(values["class_weight"])
            mean_weight = max(float(shares @ weights), 1e-9)
            shares = np.maximum(shares * weights / mean_weight, 1e-9)
            stretch = float(weights @ shares) / mean_weight / 2 + 0.5
        curvature = float(min(2 * np.max(shares * (1 - shares)), shares.max()))
        total_curvature, constant_loss = float(1 - shares @ shares), float(-shares @ np.log(shares))
    training, noise = training_and_noise(data, plan)
    rows, has_clients = training * seen.mean_size, data.test_owners is not None or data.protected
    mean_size = rows / plan.clients
    clipped = _CLIPPED_PER_NOISE * noise * math.sqrt(seen.trace * max(outputs - 1, 1))
    quantile = max(1 - clipped * plan.clients / training, _LEAST_QUANTILE)
    bound = max(float(2 ** seen.norms.quantile(quantile)) / mean_size, 1e-3)
    # Without test clients to size them by, clients send their mean, which is shorter than a row's.
    bound = stretch * (bound if has_clients else bound / 2)
    values.fill(batch_size=WHOLE_CLIENT, client_loss="sum" if has_clients else "mean")
    # The slope of a squared error is twice the error.
    unit_rate = 1 / mean_size / mean_weight / (1 if outputs > 1 else 2)
    length = _fill_client_rate(values, seen, unit_rate, curvature, bound, outputs)
    if "clip_norm" in plan.clipping.fields:
        values.fill(clip_norm=rounded(bound * length))
    used = values.clip_length(plan.clipping) / length

    # How far the weights may move in all stands in for a penalty: that of ridge regression with
    # the usual weight of 1, or more where the noise would otherwise do harm.
    hashed = max(_largest_bucket(column) for column in data.encoding["columns"])
    rows = max(rows, 4 * len(data.test_labels))
    distance = rows / max(_WHITENED_SCALE, hashed**2) / min(outputs, 2)
    if noise:
        harm = seen.trace * total_curvature * (noise * used / curvature) ** 2 / 2
        bearable = _BEARABLE_HARM * max(constant_loss, 1e-6)
        distance = min(distance, (bearable / max(harm, 1e-30)) ** 0.75 / curvature)
    if outputs > 1 and values["client_optimizer"] in _BY_SIGN:
        # Such updates keep pointing to the commonest class, so going far would ruin the bias.
        distance = min(distance, _BY_SIGN_DISTANCE / bound)
    values.fill(averaging=max(1 - 3 / rounds, 0))
    if values["server_optimizer"] != "adam":
        values.fill(server_momentum=min(max(1 - 10 / rounds, 0), 0.9))
        step = min(1 / (curvature * seen.top), distance * (1 - values["server_momentum"]) / rounds)
        values.fill(server_learning_rate=rounded(step / length))


def _fill_client_rate(
    values: Values,
    seen: GradientStatistics,
    unit_rate: float,
    curvature: float,
    bound: float,
    outputs: int,
) -> float:
    """Returns how many times as long an update is as one step on the summed loss at `unit_rate`."""
    steps = values.local_steps(seen.mean_size)
    if values["client_optimizer"] in _BY_SIGN:
        # These move each weight that a row reaches by about the rate.
        values.fill(client_learning_rate=ADAPTIVE_RATES["adam"])
        return values["client_learning_rate"] * steps * math.sqrt(seen.trace * outputs) / bound
    examples = min(seen.mean_size, values["max_examples"] or math.inf)
    batch = examples / math.ceil(examples / values["batch_size"])
    gradients = steps * (batch if values["client_loss"] == "sum" else 1) / seen.mean_size
    is_one_step = values.local_steps(WHOLE_CLIENT) == 1
    caution = 1 if is_one_step else min(_SHORT_OF_OPTIMUM / (curvature * seen.trace), 1)
    values.fill(client_learning_rate=rounded(caution * unit_rate / gradients))
    return values["client_learning_rate"] * gradients / unit_rate


def _largest_bucket(column: dict[str, Any]) -> float:
    tokens = column.get("ids") or column
    return tokens["scale"] if tokens.get("buckets") else 0.0
