"""Training settings for the built-in cnn, rnn and transformer, from public facts alone.

The constants affect only accuracy. docs/natural_clients.md says what they were fitted on.
"""

from typing import Any

from tff_clientdp.privacy.plan import Plan
from tff_clientdp.runs.settings import Settings


def applies(settings: Settings) -> bool:
    return settings.model == "cnn" and settings.max_examples is not None


def privacy_defaults(settings: Settings, clients: int, epsilon: float) -> dict[str, Any]:
    return {}


def defaults(settings: Settings, plan: Plan) -> dict[str, Any]:
    return {"normalised_cnn": True}
