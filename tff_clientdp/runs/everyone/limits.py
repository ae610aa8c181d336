"""The settings under which a ledger of Gaussian releases covers the whole run."""

from tff_clientdp.errors import InputError, check_number
from tff_clientdp.runs.defaults import example_rule
from tff_clientdp.runs.settings import Settings

_JOINS = "every client joins every round, since only that composes exactly with the other releases"
_CENTRAL = "a trusted server reads the rows, to learn the encoding and the scores"
_INDEPENDENT = "every client joins every round, so correlating the noise would gain nothing"
# Each setting's allowed values besides None, and why.
_ALLOWED: dict[str, tuple[tuple[object, ...], str]] = {
    "trust": (("central",), _CENTRAL),
    "correlation": (("none",), _INDEPENDENT),
    "sampling": (("poisson",), _JOINS),
    "sampling_rate": ((1,), _JOINS),
    "clients_per_round": ((), _JOINS),
    "min_separation": ((), _JOINS),
    "max_participations": ((), _JOINS),
    "noise_multiplier": ((), "the noise follows from --epsilon, the budget for the whole run"),
    "accountant": (("pld",), "the releases compose exactly, as by pld"),
    "model": (("linear", "mlp"), "only linear and mlp are known to score each row on its own"),
    "diagnostics": ((False,), "no exact fact about the clients is recorded"),
}


def refuse_unproved(settings: Settings) -> None:
    for name, (allowed, reason) in _ALLOWED.items():
        if getattr(settings, name) not in (None, *allowed):
            raise InputError(
                f"With --protect-everyone, {reason}. Leave out --{name.replace('_', '-')} "
                f"({name}=), or leave out --protect-everyone."
            )
    rule = example_rule(settings.clipping or "fixed")
    if rule.no_guarantee or not rule.bounds_updates:
        raise InputError(
            f"Clipping {rule.name} gives no guarantee, so --protect-everyone would protect nobody. "
            "Use fixed or adaptive clipping."
        )
    if settings.epsilon is not None:
        check_number("epsilon", settings.epsilon, at_least=1e-3, at_most=1000)
    if settings.delta is not None:
        check_number("delta", settings.delta, at_least=1e-30, at_most=0.1)
