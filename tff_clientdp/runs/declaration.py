"""One declaration gives a setting's check, flag, help, default and row in the reference."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from tff_clientdp.errors import check_choice, check_count, check_number, check_switch
from tff_clientdp.privacy.schedules import as_schedule


class Form(NamedTuple):
    """How a value is typed on the command line, and checked. A switch is parsed by `bool`."""

    parse: Callable[[str], Any]
    placeholder: str
    check: Callable[[str, Any], Any]


class Setting(NamedTuple):
    """`rule` says what the default is, where it is no plain value."""

    form: Form
    help: str
    default: Any
    rule: str | None
    for_planning: bool

    @property
    def default_text(self) -> str:
        if self.rule or self.default is None or self.default is False:
            return self.rule or ("off" if self.default is False else "")
        return f"`{self.default}`" if isinstance(self.default, str) else f"{self.default:g}"


def setting(
    form: Form,
    help: str,
    default: Any = None,
    rule: str | None = None,
    *,
    preset: bool = False,
    for_planning: bool = False,
    secret: bool = False,
) -> Any:
    """Returns a dataclass field.

    Args:
        default: Also the value of runs that were stored before the setting existed, so it must
            leave their results as they were.
        preset: Whether the field holds its default from the start, in place of None.
        for_planning: Whether ε depends on it, so that `epsilon` and `calibrate` take it too.
    """
    declared = {"setting": Setting(form, help, default, rule, for_planning)}
    return dataclasses.field(
        default=default if preset else None, repr=not secret, metadata=declared
    )


def declared(holder: Any) -> dict[str, Setting]:
    fields = dataclasses.fields(holder)
    return {field.name: field.metadata["setting"] for field in fields if field.metadata}


def check_fields(holder: Any) -> None:
    """Turns each given field of a frozen dataclass into plain values, or refuses it by name."""
    for name, each in declared(holder).items():
        if (value := getattr(holder, name)) is not None:
            object.__setattr__(holder, name, each.form.check(name, value))


def numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def count(placeholder: str = "N", at_least: int = 1, at_most: int = 10**9) -> Form:
    return Form(int, placeholder, partial(check_count, at_least=at_least, at_most=at_most))


def counts(placeholder: str, at_most: int) -> Form:
    def check(name: str, value: Any) -> tuple[int, ...]:
        return tuple(check_count(name, each, at_most=at_most) for each in as_schedule(name, value))

    return Form(numbers, placeholder, check)


def number(placeholder: str, **bounds: float) -> Form:
    return Form(float, placeholder, partial(check_number, **bounds or {"above": 0}))


def schedule(letter: str, **bounds: float) -> Form:
    def check(name: str, value: Any) -> float | Sequence[float]:
        values = as_schedule(name, value)
        check_number(name, min(values), **bounds)
        return values if len(values) > 1 else values[0]

    return Form(numbers, f"{letter}[,{letter}...]", check)


def choice(names: Collection[str], own: str | None = None) -> Form:
    """`own` is how users name one of their own in a file. They may also pass the object."""
    options = [*names, *filter(None, [own])]

    def check(name: str, value: Any) -> Any:
        is_own = own and (".py:" in value if isinstance(value, str) else callable(value))
        if not is_own:
            check_choice(name, value, options)
        return value

    return Form(str, "|".join(options), check)


SWITCH = Form(bool, "", check_switch)
