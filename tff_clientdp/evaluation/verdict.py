"""What to tell a user whose run went wrong. It follows from released values and test data alone."""

from collections.abc import Mapping
from typing import Any

# A model's mean prediction may be off by this share of the mean label before it counts as biased.
_MOST_BIAS = 0.15


def verdict(summary: Mapping[str, Any]) -> str | None:
    """Returns the trouble with a finished or diverged run and the likely remedy, if it has any."""
    is_clipped, is_noised = summary["clip_norm"] is not None, summary["update_noise_multiplier"] > 0
    if summary["diverged"]:
        noise = ", lower the noise or fix the clip norm" if is_noised else ""
        return (
            f"Training diverged in round {summary['rounds']:,}, and was stopped. Lower "
            f"--client-learning-rate, --server-learning-rate or --server-momentum{noise}."
        )
    if summary.get("learnt_nothing", False) is None:
        return (
            "The noised scores can't tell whether the model beats a constant guess. More clients, "
            "a larger --epsilon or a larger --test-fraction would narrow their intervals."
        )
    if not summary.get("learnt_nothing"):
        return None
    if is_clipped and _is_biased(summary):
        remedy = (
            "Its mean prediction is off, as when clipping cuts the clients with rare outcomes or "
            "large values. Raise --clip-norm or --target-quantile."
        )
    elif is_noised:
        remedy = (
            "The noise may drown the signal: use more clients, a larger --epsilon, or fewer "
            "features or weights. A run with --clipping none shows whether there is any."
        )
    else:
        remedy = (
            "The features may say little of new clients' labels, or the test data may be too "
            "small to tell. Try other features, more test data or another learning rate."
        )
    return f"The model learnt nothing: it is not clearly better than a constant guess. {remedy}"


def _is_biased(summary: Mapping[str, Any]) -> bool:
    if None in (summary.get("mean_label"), summary.get("mean_prediction")):
        return False
    low, high = summary["intervals"]["mean_label"]
    predicted, observed = summary["mean_prediction"], summary["mean_label"]
    is_far = abs(predicted - observed) > _MOST_BIAS * abs(observed)
    return is_far and not low <= predicted <= high
