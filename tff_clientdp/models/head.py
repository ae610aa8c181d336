"""A linear classifier on an image encoder's features, and its recipe.

Such features all but separate the classes, so most gradients soon shrink far below any clip norm,
and would drown in its noise. Each client's gradient is therefore scaled to that norm. The constants
were fitted with dinov2-small, on a validation split of CIFAR-10's training images.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tff_clientdp.data.population import WHOLE_CLIENT, FederatedData
from tff_clientdp.models.dense import Linear, training_and_noise
from tff_clientdp.models.spec import Outlook, Values, rounded
from tff_clientdp.privacy.plan import Plan

_ROUNDS, _LONG_RATE = 30, 1000.0
# How far the weights move in all, for rows of length 1: at most, and for each unit of signal.
_FARTHEST, _BY_SIGNAL = 1500, 1.3


class Head(Linear):
    """With a short step, another rule or a value to predict, it follows the recipe of `linear`."""

    name = "head"

    def usual_clipping(self, is_table: bool) -> str:
        return "fixed"

    def takes_every_client(self, is_table: bool) -> bool:
        return True

    def fill_plan(self, values: Values, outlook: Outlook) -> None:
        values.fill(rounds=_ROUNDS, sampling_rate=1.0)
        super().fill_plan(values, outlook)

    def fill_steps(
        self, values: Values, outlook: Outlook, data: FederatedData, plan: Callable[[], Plan]
    ) -> None:
        is_plain = (
            values["client_optimizer"] in (None, "sgd") and values["server_optimizer"] != "adam"
        )
        if data.classes and outlook.rule.is_constant and is_plain:
            values.fill(batch_size=WHOLE_CLIENT, client_loss="sum")
            length = values.clip_length(outlook.rule)
            if values.local_steps(WHOLE_CLIENT) == 1:
                values.fill(client_learning_rate=_LONG_RATE * length)
            if (values["client_learning_rate"] or 0) >= _LONG_RATE * length / 10:
                _fill_server_step(values, data, plan(), length)
                return
        super().fill_steps(values, outlook, data, plan)


def _fill_server_step(values: Values, data: Any, plan: Plan, length: float) -> None:
    training, noise = training_and_noise(data, plan)
    # Of protected arrays nothing is learnt, so their rows are taken to have length 1.
    share, row = training / plan.clients, math.sqrt(data.gradients.trace) if data.gradients else 1
    distance = 1 / (noise / share / _BY_SIGNAL + 1 / _FARTHEST) / row
    # The fewer the classes, the more a client's gradient agrees with the others'.
    distance *= min((len(data.classes) - 1) / 9, 1)
    values.fill(server_momentum=0.0, averaging=max(1 - 1 / (0.15 * plan.rounds), 0))
    step = distance * (1 - values["server_momentum"]) / plan.rounds / share
    values.fill(server_learning_rate=rounded(step / length))
