"""A LoRA adapter on a pretrained language model, and its recipe.

Each client takes one step on one window of its text, so long that every update is scaled to the
clip norm. The constants were fitted with distilgpt2, on a validation split of Shakespeare's roles.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from tff_clientdp.backends.protocol import Network
from tff_clientdp.data.population import WHOLE_CLIENT, FederatedData
from tff_clientdp.models.spec import ADAPTIVE_RATES, ModelSpec, Outlook, Values, rounded
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.runtime import require_torch

_ROUNDS, _UPDATES, _RANK = 40, 2400, 8
# Under Adam, noise alone would move each weight this far in all, or less at a weaker signal.
_WALK, _FULL_SIGNAL = 0.056, 500
_LONG_RATE = 1000.0


class Lora(ModelSpec):
    name, reads_tokens, plain_client_rate = "lora", True, 0.1

    def network(self, settings: Any, data: Any) -> Network:
        require_torch("A pretrained language model")
        from tff_clientdp.backends.torch.lora import AdaptedModel

        build = functools.partial(AdaptedModel, data.vocabulary.pin, settings.lora_rank)
        return Network(build, is_pretrained=True)

    def usual_clipping(self, is_table: bool) -> str:
        return "fixed"

    def fill_plan(self, values: Values, outlook: Outlook) -> None:
        values.fill(rounds=_ROUNDS, lora_rank=_RANK, max_examples=1)
        rate = min(_UPDATES / values["rounds"] / outlook.clients, 1.0)
        values.fill(sampling_rate=rate, batch_size=values["max_examples"])
        step = ADAPTIVE_RATES.get(values["client_optimizer"], self.plain_client_rate)
        is_plain = values["client_optimizer"] in (None, "sgd", "nesterov")
        if outlook.rule.is_constant and is_plain and values.local_steps(WHOLE_CLIENT) == 1:
            step = _LONG_RATE * values.clip_length(outlook.rule)
        values.fill(client_learning_rate=step)

    def fill_steps(
        self, values: Values, outlook: Outlook, data: FederatedData, plan: Callable[[], Plan]
    ) -> None:
        planned = plan()
        rounds = planned.rounds
        values.fill(server_optimizer="adam", eval_every=rounds, averaging=max(1 - 5 / rounds, 0))
        if values["server_optimizer"] == "adam":
            signal = sum(planned.clients_per_round) / max(math.hypot(*planned.deviations), 1e-9)
            walk = _WALK * math.sqrt(min(signal / _FULL_SIGNAL, 1))
            step = rounded(walk / math.sqrt(max(rounds, _ROUNDS / 2)))
            values.fill(server_momentum=0.8, server_learning_rate=step)
