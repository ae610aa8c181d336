"""A linear layer on fixed wavelet features of images, and its recipe.

Each client takes one step on all its images. Under a constant clip norm, which does best, the step
is so long that nearly every update is scaled to that norm. The constants were fitted on a
validation split of MNIST's training images, with two digits a client.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tff_clientdp.backends.protocol import Network
from tff_clientdp.data.population import FederatedData
from tff_clientdp.errors import InputError
from tff_clientdp.models.dense import dense
from tff_clientdp.models.spec import ADAPTIVE_RATES, ModelSpec, Outlook, Values
from tff_clientdp.privacy.plan import Plan

_CLIP_NORM, _WHOLE_CLIENT = 0.1, 1_000_000
FINE_FEATURES, COARSE_FEATURES = 1920, 864
# Below this signal, the noise is so heavy that fewer features do better.
_COARSE_BELOW = 60


class Scatter(ModelSpec):
    name, reads_images, hidden = "scatter", True, (FINE_FEATURES,)

    def network(self, settings: Any, data: FederatedData) -> Network:
        from tff_clientdp.backends.keras.scattering import Scattering

        features = functools.partial(Scattering, COARSE_FEATURES in settings.hidden)
        return Network(functools.partial(dense, use_bias=False), fixed_features=features)

    def check_widths(self, hidden: Sequence[int] | None) -> None:
        if hidden not in (None, (FINE_FEATURES,), (COARSE_FEATURES,)):
            raise InputError(f"For scatter, hidden is {FINE_FEATURES} or {COARSE_FEATURES}.")

    def usual_clipping(self, is_table: bool) -> str:
        return "fixed"

    def fill_plan(self, values: Values, outlook: Outlook) -> None:
        values.fill(rounds=round(min(max(10 * outlook.signal**0.3, 10), 200)))
        # Larger cohorts cost time and gain next to nothing.
        updates = 600 * math.sqrt(outlook.clients)
        values.fill(
            sampling_rate=min(updates / values["rounds"] / outlook.clients, 1.0),
            batch_size=_WHOLE_CLIENT,
            clip_norm=_CLIP_NORM,
            hidden=(COARSE_FEATURES if outlook.signal < _COARSE_BELOW else FINE_FEATURES,),
        )

    def fill_steps(
        self, values: Values, outlook: Outlook, data: FederatedData, plan: Callable[[], Plan]
    ) -> None:
        rounds, is_constant = plan().rounds, outlook.rule.is_constant
        # How far the weights may move in all. While privacy is what limits accuracy, this leaves
        # noise of deviation 2 to 4 on each logit.
        distance = 2.3 / (1 / (outlook.signal + 25) + 1 / 6000)
        # Under another rule, the step keeps the median update near the usual clip norm.
        length = values.clip_length(outlook.rule) if is_constant else _CLIP_NORM
        step = length * (1e4 if is_constant else distance / 20)
        values.fill(
            client_learning_rate=ADAPTIVE_RATES.get(values["client_optimizer"], step),
            averaging=max(1 - 1 / (0.15 * rounds), 0),
        )
        if values["server_optimizer"] != "adam":
            values.fill(server_momentum=max(1 - 20 / rounds, 0.0))
            step = distance * (1 - values["server_momentum"]) / rounds
            values.fill(server_learning_rate=step / length)
