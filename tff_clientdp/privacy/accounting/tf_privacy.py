"""ε as TensorFlow Privacy states it. TensorFlow is imported only when a figure is asked for."""

import importlib.util
import re
from functools import lru_cache

from tff_clientdp.privacy.accounting.events import MAX_NOISE_MULTIPLIER, events_of
from tff_clientdp.privacy.noise import IndependentNoise
from tff_clientdp.privacy.plan import Plan

_MIN_NOISE_MULTIPLIER = 0.01


def obstacle(plan: Plan) -> str | None:
    """Returns why TensorFlow Privacy can't account for a plan and what to do, or None."""
    if not events_of(plan).are_poisson or plan.noise != IndependentNoise():
        return (
            "The tf-privacy accountant covers only Poisson sampling, with independent noise. "
            "Use poisson sampling, or the rdp accountant."
        )
    if len(set(plan.clients_per_round)) > 1 or len(set(plan.noise_multipliers)) > 1:
        return (
            "The tf-privacy accountant needs the same cohort size and noise multiplier in every "
            "round. Use the pld or rdp accountant for a schedule."
        )
    if 0 < min(plan.noise_multipliers, default=0) < _MIN_NOISE_MULTIPLIER:
        return (
            f"The tf-privacy accountant needs a noise_multiplier of at least "
            f"{_MIN_NOISE_MULTIPLIER}. Raise it, or use the rdp accountant."
        )
    if importlib.util.find_spec("tensorflow_privacy") is None:
        return (
            "The tf-privacy accountant needs tensorflow-privacy, which needs Python 3.11. There, "
            "run `pip install tensorflow-privacy==0.9.0`; or use the rdp accountant, which "
            "computes the same bound."
        )
    return None


@lru_cache(maxsize=32)
def stated_epsilon(plan: Plan) -> float:
    """Returns the figure in its privacy statement, which is rounded to three decimals."""
    import tensorflow_privacy

    cohort = plan.clients_per_round[0]
    statement = tensorflow_privacy.compute_dp_sgd_privacy_statement(
        number_of_examples=plan.clients,
        batch_size=cohort,
        # It rounds epochs up to whole steps, so a whole number of rounds could cost one more.
        num_epochs=(plan.rounds - 0.5) * cohort / plan.clients,
        noise_multiplier=min(plan.noise_multipliers[0], MAX_NOISE_MULTIPLIER),
        delta=plan.delta,
        used_microbatching=False,  # or it halves the noise
    )
    (figure,) = re.findall(r"Epsilon assuming Poisson sampling \(\*\):\s*(\S+)", statement)
    return float(figure)
