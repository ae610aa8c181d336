"""Smooths the two places where TFF's way of calling the factory trips its users."""

import sys
from typing import Any

import tensorflow_federated as tff


class NextRound(tff.framework.ConcreteComputation):
    """An aggregator's `next`, which takes the clients' `value` under the name `values` too."""

    def __init__(self, computation: tff.framework.ConcreteComputation) -> None:
        super().__init__(
            computation_proto=tff.framework.ConcreteComputation.get_proto(computation),
            context_stack=tff.framework.get_context_stack(),
            annotated_type=computation.type_signature,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "values" in kwargs and "value" not in kwargs:
            kwargs["value"] = kwargs.pop("values")
        return super().__call__(*args, **kwargs)


def add_remedy_to_type_errors(refused: type, remedy: str) -> None:
    """Makes TFF follow the name of the class `refused` with `remedy`, where it rejects one.

    TFF's builders check a type before they call any of its methods, so none of those can speak.
    """
    checks: Any = sys.modules["tensorflow_federated.python.common_libs.py_typecheck"]
    name_of = checks.type_string

    def name_and_remedy(found: Any) -> str:
        is_refused = isinstance(found, type) and issubclass(found, refused)
        return f"{name_of(found)}. {remedy}" if is_refused else name_of(found)

    checks.type_string = name_and_remedy
