"""What the package raises and warns with, and the argument checks that every layer shares."""

import math
import numbers
from collections.abc import Collection


class InputError(ValueError):
    """Bad input. The message names the cause and, where there is one, the remedy."""


class ClientFailure(InputError):
    """The model fails on some client's examples. `detail` may quote them, so it isn't shared."""

    def __init__(self, detail: str) -> None:
        super().__init__(
            "The model fails on a client's examples, as an embedding does on a token past its "
            "end. Its message was shown as a warning."
        )
        self.detail = detail[-500:]


class InterruptionError(InputError):
    """A file or a machine failed. That says nothing of a run, which can be resumed."""


class TooFewClientsError(InputError):
    """A fitter raises it with what doesn't stand out from the noise, and a run adds the remedy."""


class PrivacyWarning(UserWarning):
    """The settings are valid, but protect less than a reader might think."""


def check_number(
    name: str,
    value: object,
    *,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
) -> float:
    """Returns `value` as a finite Python float inside the bounds, or refuses it by name."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}.")
    number = float(value)
    for broken, rule, bound in (
        (above is not None and number <= above, "above", above),
        (at_least is not None and number < at_least, "at least", at_least),
        (below is not None and number >= below, "below", below),
        (at_most is not None and number > at_most, "at most", at_most),
    ):
        if broken:
            raise InputError(f"{name} must be {rule} {bound:,}, not {value!r}.")
    return number


def check_count(name: str, value: object, *, at_least: int = 1, at_most: int | None = None) -> int:
    """Returns `value` as a Python int inside the bounds, or refuses it by name."""
    number = check_number(name, value, at_least=at_least, at_most=at_most)
    if not number.is_integer():
        raise InputError(f"{name} must be a whole number, not {value!r}.")
    return int(number)


def check_switch(name: str, value: object) -> bool:
    if value not in (True, False):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def is_out_of_memory(error: BaseException) -> bool:
    """TensorFlow has an error of its own for that, and PyTorch and onnxruntime only a text."""
    is_said = any(text in str(error) for text in ("can't allocate memory", "Failed to allocate"))
    is_typed = isinstance(error, MemoryError) or type(error).__name__ == "ResourceExhaustedError"
    return is_said or is_typed
